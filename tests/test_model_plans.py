"""The planner on the real models."""

import itertools

import pytest

import mgrt
from bench.models import BENCHMARKS, UnavailableError

QUICK = ("silero-vad", "ocr-cls")


def layout(benchmark):
    try:
        plan = mgrt.load(benchmark.source.fetch()).prepare(*benchmark.inputs())
    except UnavailableError as error:
        pytest.skip(str(error))
    (arena,) = plan.arenas
    return plan, [buffer[:4] for buffer in arena.buffers]


@pytest.mark.parametrize(
    "benchmark",
    [
        pytest.param(each, id=each.name, marks=() if each.name in QUICK else pytest.mark.full)
        for each in BENCHMARKS
    ],
)
def test_a_plan_is_tight_sound_and_reproducible(benchmark):
    plan, buffers = layout(benchmark)
    peak = max(
        sum(-(-nbytes // 64) * 64 for _, nbytes, first, last in buffers if first <= step <= last)
        for step in range(len(plan.steps))
    )
    assert peak == plan.lower_bound <= plan.nbytes <= 1.02 * peak
    for a, b in itertools.combinations(sorted(buffers), 2):
        assert a[0] + a[1] <= b[0] or a[3] < b[2] or b[3] < a[2]
    assert layout(benchmark)[1] == buffers
