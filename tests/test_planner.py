"""The static memory planner."""

import random
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mgrt
from mgrt._core.planner import plan_memory

BUFFERS = st.lists(
    st.builds(
        lambda nbytes, first, length: (nbytes, first, first + length),
        st.integers(0, 5000),
        st.integers(0, 20),
        st.integers(0, 8),
    ),
    max_size=40,
)


def padded(nbytes):
    return -(-nbytes // 64) * 64


@given(BUFFERS)
def test_live_buffers_never_overlap(buffers):
    offsets, total, lower_bound = plan_memory(buffers)
    placed = [(at, at + size, *life) for at, (size, *life) in zip(offsets, buffers, strict=True)]
    assert all(start % 64 == 0 and end <= total for start, end, _, _ in placed)
    for one, other in combinations(placed, 2):
        if one[2] <= other[3] and other[2] <= one[3]:
            assert max(one[0], other[0]) >= min(one[1], other[1])
    live = [sum(padded(n) for n, a, b in buffers if a <= step <= b) for step in range(30)]
    assert lower_bound == max(live) <= total


def test_a_chain_needs_two_buffers():
    _, total, lower_bound = plan_memory([(640, step, step + 1) for step in range(100)])
    assert total == lower_bound == 1280


def test_networks_with_skip_connections_come_near_the_bound():
    rng = random.Random(0)
    ratios = []
    for _ in range(50):
        lives = [(step, step + rng.choice([1, 1, 1, 2, 3, 12])) for step in range(200)]
        _, total, bound = plan_memory([(rng.randint(1, 64) * 1024, *life) for life in lives])
        ratios.append(total / bound)
    assert sum(ratios) / len(ratios) < 1.08
    assert max(ratios) < 1.25


def test_a_long_training_step_is_planned():
    # Half of these are live at once, which a quadratic method would not finish.
    rng = random.Random(0)
    steps = 50_000
    kept = [(rng.randint(1, 64) * 64, step, 2 * steps - step) for step in range(steps)]
    passing = [(rng.randint(1, 64) * 64, 2 * step, 2 * step + 2) for step in range(steps)]
    _, total, lower_bound = plan_memory(kept + passing)
    assert total < 1.05 * lower_bound


def test_impossible_buffers_are_refused():
    with pytest.raises(ValueError, match="no buffer"):
        plan_memory([(64, 2, 1)])
    with pytest.raises(mgrt.OutOfMemoryError):
        plan_memory([(2**62, 0, 1)] * 4)
