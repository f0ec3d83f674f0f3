# Settings of your own, such as `export MGRT_BUILD_MODE = quick`, go in local.mk.
-include local.mk

PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(abspath $(BIN))/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
LOCK := $(if $(shell command -v flock),flock build/lock)
# The sanitizer's dlopen ignores its caller's search path, so NVRTC would not find this.
NVRTC_BUILTINS = $$(echo $(abspath .venv)/lib/*/site-packages/nvidia/*/lib/libnvrtc-builtins.so.*)
# Python never frees everything, and tests ask for more memory than there is.
SANITIZED = PYTHONMALLOC=malloc \
	LD_PRELOAD="$(foreach name,asan stdc++,$(shell $(CXX) -print-file-name=lib$(name).so)) $(NVRTC_BUILTINS)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2:quarantine_size_mb=32
CYTHON_SOURCES := $(shell find mgrt -name '*.pyx' -o -name '*.pxd')

.PHONY: run test test-full test-asan lint stubs build clean

run: .venv/runtime build
	$(BIN)/mgrt bench

test: .venv/dev build
	$(PYTEST)

test-full: .venv/dev build
	$(PYTEST) --full
	MGRT_GUARD_PAGES=start $(PYTEST) tests/test_cases.py tests/test_cpu_schedules.py \
		tests/test_routines.py tests/test_models.py
	$(MAKE) test-asan

# In a copy of the tree, as these modules load only where the sanitizer's library came first.
test-asan: .venv/dev
	mkdir -p build/asan
	find build/asan -mindepth 1 -maxdepth 1 ! -name build -exec rm -r {} +
	tar -c --exclude '*.so' *.md *.py *.toml bench docs examples mgrt tests tools \
		| tar -x -C build/asan
	cd build/asan && MGRT_BUILD_MODE=asan $(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	cd build/asan && $(SANITIZED) MGRT_GUARD_PAGES=end PYTHONPATH=$$PWD $(PYTEST)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(CYTHON_SOURCES)
	$(BIN)/python tools/stubs.py --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_cimports.py

stubs: .venv/dev
	$(BIN)/python tools/stubs.py

# Compiles what has changed, in place.
build: | .venv/runtime
	@mkdir -p build
	@$(LOCK) $(BIN)/python setup.py --quiet build_ext --inplace

clean:
	rm -rf build
	find mgrt -name '*.so' -delete

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The build's requirements go in the venv itself, so that `make build` can use them.
.venv/runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb")); \
		print(*project["build-system"]["requires"], sep="\n")' > .venv/build-requirements.txt
	$(BIN)/python -m pip install --quiet --requirement .venv/build-requirements.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	@touch $@

.venv/dev: .venv/runtime
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[dev]'
	@touch $@
