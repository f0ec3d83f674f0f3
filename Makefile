# Settings of your own, such as `export MGRT_BUILD_MODE = quick`, go in local.mk.
-include local.mk

.PHONY: build
build:
	@mkdir -p build
	@flock build/lock .venv/bin/python setup.py --quiet build_ext --inplace
