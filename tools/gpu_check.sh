#!/bin/bash
# Builds mgrt beside a GPU, with the Python that is there and no network, and checks it.
#
#   tools/gpu_check.sh [tests] [sanitizer] [bench]    (default: all three)
#
# Logs go to $OUT, or build/gpu. PYTEST_ADDOPTS narrows the tests, and BENCH_OPTIONS goes to
# `python -m bench.gpu`. A stage that fails does not stop the later ones.
set -uo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
logs=${OUT:-build/gpu}
mkdir -p "$logs"
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
export MGRT_CACHE_DIR=${MGRT_CACHE_DIR:-$PWD/build/gpu/cache}

build() {
    nvidia-smi --query-gpu=name,driver_version --format=csv,noheader &&
        "$python" setup.py --quiet build_ext --inplace &&
        "$python" -c "import mgrt; mgrt.CompNode('gpu0')"
}

tests() {
    "$python" -m pytest --full -q -n "$(($(nproc) * 3 / 4 + 1))" --tb=short
}

sanitizer() {
    local tool failed=0 jobs=()
    for tool in memcheck racecheck synccheck; do
        compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
            "$python" -m pytest -q --tb=short -p no:cacheprovider tests/test_cuda_schedules.py \
            -k computes 2>&1 | sed "s/^/$tool: /" &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job" || failed=1; done
    return $failed
}

bench() {
    "$python" -m bench.gpu ${BENCH_OPTIONS:-}
}

# Runs a stage, and shows the end of its log.
stage() {
    local start=$SECONDS outcome=passed
    "$1" >"$logs/$1.log" 2>&1 || outcome=FAILED
    tail -n 40 "$logs/$1.log"
    echo "== $1 $outcome in $((SECONDS - start)) s"
    [ $outcome = passed ]
}

[ $# -gt 0 ] || set -- tests sanitizer bench
for name; do
    case $name in
        tests | sanitizer | bench) ;;
        *) echo "no stage is called '$name'; choose from tests, sanitizer, bench" >&2 && exit 2 ;;
    esac
done
stage build || exit 1
status=0
for name; do stage "$name" || status=1; done
exit $status
