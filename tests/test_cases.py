"""Runs the case table: eagerly, compiled, unfused, with run-time sizes, and held to AVX2."""

import zlib

import numpy as np
import pytest
from cases import CASES, is_float, shape_of

import mgrt
from mgrt._core.graph import Block, primitives
from mgrt._core.primitive import Kind
from mgrt.ops.custom import operators as custom

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the references

# None is a multiple of a vector's length: one lies between two, and one is below any.
SIZES = (37, 19, 5)


def sampled(case, one_in):
    return zlib.crc32(str(case).encode()) % one_in == 0


def rows(cases, one_in=1):
    """A seeded sample runs by default, a smaller one on the stand-in GPU too, and all in full."""

    def marks(case):
        if case.full or not sampled(case, one_in):
            return [pytest.mark.full]
        return [pytest.mark.gpu_sample] if sampled(case, 48) else []

    return pytest.mark.parametrize(
        "case", [pytest.param(c, id=str(c), marks=marks(c)) for c in cases]
    )


def assert_matches(case, got, arrays):
    expected = case.expected(arrays)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if not is_float(got.dtype):
        np.testing.assert_array_equal(got, expected)
        return
    eps = float(mgrt.finfo(got.dtype).eps)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    if case.rounds_to is None:
        np.testing.assert_array_equal(got, expected)
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]))
    else:
        # A sum's error goes with the size of its terms, for which a large result stands.
        finite = abs(expected[np.isfinite(expected)])
        tolerance = eps * (2 if eps > 1e-4 else 32)
        floor = tolerance * max(np.quantile(finite, 0.9) if finite.size else 0, 0.1)
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=floor)


def with_constants(case, function):
    """`function` of the arrays that are passed, the rest captured; and a way to pick them."""
    fixed = ["constant" in text for text in case.inputs]
    constants = case.arrays(SIZES[0])

    def bound(*passed):
        given = iter(passed)
        return function(*(c if f else next(given) for c, f in zip(constants, fixed, strict=True)))

    return bound, lambda arrays: [a for a, f in zip(arrays, fixed, strict=True) if not f]


def check_compiled(case, sizes, **options):
    """Returns how many compilations the last size caused."""
    bound, passed = with_constants(case, case.function)
    compiled = mgrt.compile(bound, **options)
    for n in sizes:
        arrays, before = case.arrays(n), mgrt.counters()["compilations"]
        assert_matches(case, compiled(*passed(arrays)), arrays)
    return mgrt.counters()["compilations"] - before


@rows(CASES)
def test_eager(case, device):
    for n in SIZES[:2]:
        arrays = case.arrays(n)
        result = case.function(*(mgrt.asarray(array, device=device) for array in arrays))
        assert_matches(case, result.numpy(), arrays)


@rows(CASES)
def test_compiled_exactly_and_then_for_any_size(case, device):
    assert check_compiled(case, SIZES, device=device) == 0


@rows(CASES, one_in=3)
def test_unfused(case, device):
    check_compiled(case, SIZES[:1], device=device, opt_level=0)


@rows(CASES, one_in=5)
def test_avx2(case):
    with mgrt.env.override(cpu_features="avx2"):
        check_compiled(case, SIZES)


@pytest.mark.parametrize("case", [case for case in CASES if not case.full], ids=str)
def test_an_explicit_graph_needs_no_sizes(case):
    graph, arrays = mgrt.Graph(), case.arrays(SIZES[0])
    inputs = [
        graph.input(f"x{i}", shape_of(text, "n"), array.dtype)
        for i, (text, array) in enumerate(zip(case.inputs, arrays, strict=True))
    ]
    with graph.tracing():
        result, expected = case.function(*inputs), case.expected(arrays)
    assert (result.dtype, result.ndim) == (expected.dtype, expected.ndim)


def primitives_behind(value):
    found, pending, seen = set(), [value], set()
    while pending:
        op = pending.pop().op
        if op.id not in seen:
            seen.add(op.id)
            found.add(op.primitive.name)
            pending += op.inputs
            pending += [
                v for block in op.attributes if isinstance(block, Block) for v in block.results
            ]
    return found


TESTED_ELSEWHERE = {
    # These arise from how a function is called: with sizes that vary, or on overlapping Tensors.
    *("size_value", "strided_view", "update_strided"),
    # Gradients, control flow, dynamic sizes and the runtime's operators have tests of their own.
    *("alias", "fold", "stop_gradient", "unfold"),
    *("collective", "define_size", "host_call", "parameter", "repeat", "scan", "transfer"),
    *("recalled", "stretch", "unsigned_bits"),
}


def test_every_primitive_has_a_row():
    class Traced(Exception):
        pass

    covered = set()
    for case in (case for case in CASES if not case.full):

        def record(*arrays, case=case):
            covered.update(primitives_behind(case.function(*arrays).value))
            raise Traced  # before any kernel is compiled

        with pytest.raises(Traced):
            mgrt.compile(record)(*case.arrays(SIZES[0]))
    defined = {name for name, primitive in primitives.items() if primitive.kind is not Kind.LEAF}
    assert defined - covered - TESTED_ELSEWHERE - custom.defined.keys() == set()
