"""Size expressions against plain ints, and the guards that traces record."""

import operator
import random

import pytest

from mgrt import GraphError
from mgrt._core import sizes
from mgrt._core.evaluator import Evaluator
from mgrt._core.guards import SizeContext, as_dim, size_max, size_min

N, M, K = sizes.symbol("n", 2), sizes.symbol("m"), sizes.symbol("k", None)
ROW, COLUMN = sizes.axis("i", N), sizes.axis("j", 6)
SEEDS = range(8)


def random_expression(rng, leaves, depth):
    """A Dim, and a function that computes it from plain ints."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*leaves, rng.randint(-6, 6)])
        return leaf, lambda values: values.get(leaf, leaf)
    symbolic, plain = rng.choice(
        [(op, op) for op in (operator.add, operator.sub, operator.mul)]
        + [(op, op) for op in (operator.floordiv, operator.mod)]
        + [(sizes.maximum, max), (sizes.minimum, min)]
    )
    left, left_of = random_expression(rng, leaves, depth - 1)
    if plain in (operator.floordiv, operator.mod):
        right, right_of = rng.choice(
            [(d, lambda _, d=d: d) for d in (1, 2, 3, 4, 6, 12, -1, -3)]
            + [(N, lambda v: v[N]), (M + 1, lambda v: v[M] + 1), (2 * N, lambda v: 2 * v[N])]
        )
    else:
        right, right_of = random_expression(rng, leaves, depth - 1)
    return symbolic(left, right), lambda values: plain(left_of(values), right_of(values))


def random_values(rng):
    n = rng.choice([2, 2, 3, 4, 7, 12, 100])
    values = {N: n, M: rng.choice([0, 0, 1, 2, 5, 33]), K: rng.randint(-20, 20)}
    return {**values, ROW: rng.choice([0, n - 1, rng.randrange(n)]), COLUMN: rng.randrange(6)}


def cases(seed, leaves):
    rng = random.Random(seed)
    for _ in range(150):
        dim, compute = random_expression(rng, leaves, 3)
        yield dim, compute, [random_values(rng) for _ in range(8)]


@pytest.mark.parametrize("seed", SEEDS)
def test_arithmetic_agrees_with_ints(seed):
    for dim, compute, samples in cases(seed, [N, M, K, ROW, COLUMN]):
        for values in samples:
            assert sizes.substitute(dim, values) == compute(values), (dim, values)


@pytest.mark.parametrize("seed", SEEDS)
def test_bounds_are_never_wrong(seed):
    for dim, compute, samples in cases(seed, [N, M, K, ROW, COLUMN]):
        least, most = sizes.lowest(dim), -sizes.lowest(-dim)
        for values in samples:
            assert least <= compute(values) <= most, (dim, values)
            assert compute(values) >= 0 or not sizes.nonnegative(dim)


@pytest.mark.parametrize("seed", SEEDS)
def test_substituting_an_expression_composes(seed):
    for dim, compute, samples in cases(seed, [N, M, K]):
        replaced = sizes.substitute(dim, {K: N - 3 * M, M: N // 2})
        for values in samples:
            inner = {**values, K: values[N] - 3 * values[M], M: values[N] // 2}
            assert sizes.substitute(replaced, values) == compute(inner), (dim, values)


@pytest.mark.parametrize("seed", SEEDS)
def test_evaluator_agrees_with_ints(seed):
    for dim, compute, samples in cases(seed, [N, M, K]):
        evaluator = Evaluator([N, M, K], [dim, dim + 1])
        for values in samples:
            expected = compute(values)
            assert evaluator.evaluate([values[N], values[M], values[K]]) == [expected, expected + 1]


def test_evaluator_reports_overflow():
    with pytest.raises(OverflowError):
        Evaluator([N], [N * N]).evaluate([2**40])


def test_quotient_and_remainder_cancel():
    assert (K // N) * N + K % N == K
    assert (ROW * 6 + COLUMN) // 6 == ROW


@pytest.mark.parametrize("seed", SEEDS)
def test_an_answer_stays_true_wherever_its_guards_hold(seed):
    rng = random.Random(seed)
    comparisons = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
    for dim, compute, (hints, *others) in cases(seed, [N, M, K]):
        context, compare, bound = SizeContext(hints), rng.choice(comparisons), rng.randint(-2, 4)
        answer = compare(context.wrap(dim), bound)
        assert all(sizes.substitute(guard, hints) >= 0 for guard in context.guards)
        for values in (hints, *others):
            if all(sizes.substitute(guard, values) >= 0 for guard in context.guards):
                assert answer == compare(compute(values), bound), (dim, hints, values)


def test_certain_answers_and_arithmetic_take_no_guard():
    context = SizeContext({N: 5})
    n = context.wrap(N)
    assert (n == 1, n == 0, n >= 2, bool(n), n - n) == (False, False, True, True, 0)
    assert as_dim(size_max(size_min(n, 9), 1) * 2) == 2 * sizes.maximum(sizes.minimum(N, 9), 1)
    assert context.guards == []
    assert int(n) == 5
    assert set(context.guards) == {N - 5, 5 - N}


def test_without_hints_a_requirement_is_assumed_and_a_question_is_refused():
    context = SizeContext()
    assert context.require(M - 4)
    assert not context.require(-1 - M)
    with pytest.raises(GraphError, match="not known until the graph runs"):
        context.holds(M - 4)
