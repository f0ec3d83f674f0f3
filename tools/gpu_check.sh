#!/bin/bash
# Builds mgrt beside a GPU, with the Python that is there and no network, and checks it.
#
#   tools/gpu_check.sh [tests] [sanitizer] [bench]    (default: all three)
#
# Logs go to $OUT, or build/gpu. PYTEST_ADDOPTS narrows the tests, and BENCH_OPTIONS goes to
# `python -m bench.gpu`. A stage that fails does not stop the later ones.
#
# It ends within $TIME_LIMIT seconds (570): a stage gets an equal share of what is left, and is cut
# off there. Compiled code is kept, so name that stage alone in the next run.
set -uo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
logs=${OUT:-build/gpu}
mkdir -p "$logs"
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
export MGRT_CACHE_DIR=${MGRT_CACHE_DIR:-$PWD/build/gpu/cache}
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$PWD/build/gpu/inductor}
# GPU containers often run as root, for whom Open MPI starts nothing unless it is told twice.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
time_limit=${TIME_LIMIT:-570}
timing_seconds=45 # what the benchmark needs once everything is compiled

# Interrupts a command at the stage's deadline, so that pytest still prints what it found.
in_time() {
    timeout --signal INT --kill-after 5 "$((deadline > SECONDS ? deadline - SECONDS : 1))" "$@"
}

build() {
    nvidia-smi --query-gpu=name,driver_version --format=csv,noheader &&
        in_time "$python" setup.py --quiet build_ext --inplace &&
        "$python" -c "import mgrt; mgrt.CompNode('gpu0')"
}

tests() {
    in_time "$python" -m pytest --full -q -n "$(($(nproc) * 3 / 4 + 1))" --tb=short
}

sanitizer() {
    local tool failed=0 jobs=()
    for tool in memcheck racecheck synccheck; do
        in_time compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
            "$python" -m pytest -q --tb=short -p no:cacheprovider \
            tests/test_cuda_{schedules,library,routines}.py -k "computes or level or updates" 2>&1 |
            sed "s/^/$tool: /" &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job" || failed=1; done
    return $failed
}

bench() {
    in_time "$python" -m bench.gpu --patience $((deadline - SECONDS - timing_seconds)) \
        ${BENCH_OPTIONS:-}
}

# Runs a stage, the first of so many, and shows the end of its log.
stage() {
    local start=$SECONDS outcome=passed deadline=$((SECONDS + (time_limit - SECONDS) / $2))
    "$1" >"$logs/$1.log" 2>&1 || outcome=FAILED
    [ $outcome = passed ] || [ $SECONDS -lt $deadline ] || outcome="was CUT OFF"
    tail -n 40 "$logs/$1.log"
    echo "== $1 $outcome in $((SECONDS - start)) s"
    [ "$outcome" = passed ]
}

[ $# -gt 0 ] || set -- tests sanitizer bench
for name; do
    case $name in
        tests | sanitizer | bench) ;;
        *) echo "no stage is called '$name'; choose from tests, sanitizer, bench" >&2 && exit 2 ;;
    esac
done
stage build 1 || exit 1
status=0 left=$#
for name; do stage "$name" $((left--)) || status=1; done
exit $status
