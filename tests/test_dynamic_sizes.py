"""Sizes that only the data decides."""

import numpy as np
import pytest

import mgrt
from mgrt.ops.primitives.control import dynamic_size


def count_up(n):
    return mgrt.arange(dynamic_size(n)) * 2


@pytest.mark.gpu_sample
def test_a_new_count_compiles_and_plans_nothing(device):
    function = mgrt.compile(count_up, device=device)
    function(np.int32(4))
    before = mgrt.counters()
    for n in (0, 1, 3, 1000):
        np.testing.assert_array_equal(function(np.int32(n)), np.arange(n) * 2, strict=True)
    assert [mgrt.counters()[name] - before[name] for name in ("compilations", "plans")] == [0, 0]


def test_operators_follow_a_dynamic_size_down_to_nothing(device):
    weights = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)

    def kept(xp, x):
        rows = xp.tanh(x[x[:, 0] > 0] @ weights) @ weights
        return rows - rows.sum(axis=1, keepdims=True), rows.sum(axis=0), x * 2

    function = mgrt.compile(lambda x: kept(mgrt, x), device=device)
    for count in (40, 1, 0, 7):
        x = np.abs(np.random.default_rng(count).normal(size=(50, 4))).astype(np.float32)
        x[count:] *= -1
        for got, wanted in zip(function(x), kept(np, x), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4, strict=True)


def test_only_dynamic_vars_leave_the_plan_and_none_outlives_its_run():
    def function(x):
        y = mgrt.tanh(x @ x) @ x
        return mgrt.sort(y[y > 0]).sum()

    x, node = np.ones((32, 32), np.float32), mgrt.CompNode("cpu")
    executable = mgrt.compile(function).executable(x)
    executable(x)
    live = node.memory_stats()["live_bytes"]
    executable(-x), executable(x)
    assert node.memory_stats()["live_bytes"] <= live
    assert executable.memory_plan().nbytes >= 2 * x.nbytes
    assert executable.memory_plan().program.dynamic_slots


def test_dynamic_sizes_in_and_around_loops(device):
    def function(x):
        positive = x[x > 0]
        return mgrt.scan(lambda total, at: (total + x[x > at].sum(), total), x[0] * 0, positive)

    function = mgrt.compile(function, device=device)
    for x, expected in [([1, -5, 2, 3], [8, [0, 5, 8]]), ([0, 0, -1, 0], [0, []])]:
        assert [each.tolist() for each in function(np.array(x))] == expected


def test_what_was_assumed_of_a_size_is_checked_before_it_matters(device):
    add = mgrt.compile(lambda x: x[x > 0] + x[x < 0], device=device)
    assert add(np.array([1, -3, 2, -5])).tolist() == [-2, -3]
    with pytest.raises(mgrt.GraphError, match=r"add: needs .* be 1 .*test_dynamic") as caught:
        add(np.array([1, 3, 2, -5, -6]))
    assert caught.value.operator.primitive.name == "add"
    third = mgrt.compile(lambda x: x[x > 0][2], device=device)
    assert third(np.array([1, 2, 3])) == 3
    with pytest.raises(mgrt.GraphError, match="needs"):
        third(np.array([1, 2, -3]))


@pytest.mark.parametrize(
    ("function", "need"),
    [
        (lambda x: x[x > 5].max(), r"data in the shape \(count\d+,\), to be at least 1, .* = 0"),
        (lambda x: x[x > 5] @ x, "depends on the data.* to be 3, .* = 0"),
        (lambda x: x[x > 0].reshape(2, -1), "depends on the data.* = 3"),
    ],
)
def test_a_size_that_does_not_suit_says_what_was_needed(function, need):
    with pytest.raises(mgrt.GraphError, match=need):
        mgrt.compile(function)(np.ones(3))


def test_bad_counts_raise_and_the_next_run_works():
    function = mgrt.compile(count_up)
    with pytest.raises(mgrt.GraphError, match="cannot be negative"):
        function(np.int64(-1))
    with pytest.raises(mgrt.OutOfMemoryError):
        function(np.int64(2**62))
    assert function(np.int64(2)).tolist() == [0, 2]


def test_out_must_fit_a_dynamic_result():
    function, out = mgrt.compile(count_up), np.zeros(2, np.int64)
    assert function(np.int64(2), out=out) is out
    assert out.tolist() == [0, 2]
    with pytest.raises(mgrt.GraphError, match=r"shape \(3,\)"):
        function(np.int64(3), out=out)


def test_an_explicit_graph_needs_only_the_sizes_that_it_uses():
    graph = mgrt.Graph()
    x, y = (graph.input(name, ("n",), mgrt.int64) for name in "xy")
    ones, _ = mgrt.ones(x[x > 0].shape), y[y > 0]
    executable = graph.compile([ones])
    assert [port.name for port in executable.inputs] == ["x"]
    assert executable(np.array([3, 0, 1]))[0].tolist() == [1, 1]


def assigned(xp, a, b, x):
    target = x * 0
    target[:] = a
    return target


BROADCASTS = {
    "against a known size": lambda xp, a, b, x: a * x,
    "against another": lambda xp, a, b, x: xp.where(a > 1, b, a) * a - b,
    "against its own first": lambda xp, a, b, x: a - a[:1],
    "on an outer axis": lambda xp, a, b, x: (a[:, None] + x) @ x * b,
    "batches of matrices": lambda xp, a, b, x: (a[:, None, None] * x) @ (b[:, None] + x)[..., None],
    "a known batch": lambda xp, a, b, x: (a[:, None, None] + x) @ (x[:, None] * x)[..., None],
    "broadcast_to": lambda xp, a, b, x: xp.broadcast_to(a, (2, 4)) + 1,
    "broadcast_arrays": lambda xp, a, b, x: xp.stack(xp.broadcast_arrays(a, b)),
    "assignment": assigned,
    "einsum": lambda xp, a, b, x: xp.einsum("i,ij->j", a, b[:, None] + x),
    "einsum of three": lambda xp, a, b, x: xp.einsum("i,i,j->i", a, x, b),
}
# The positive and the negative elements: every pair of counts that matters.
SIGNED = [[1, 2, 3, 4], [5, 0, 0, 0], [2, -1, -2, -3], [1, 2, 3, -4], [1, 2, -3, -4], [3, -2, 0, 0]]


@pytest.mark.parametrize("name", BROADCASTS)
def test_a_dynamic_size_broadcasts_exactly_when_it_does_in_numpy(name, device):
    def function(xp, x):
        return BROADCASTS[name](xp, x[x > 0], x[x < 0], x)

    compiled = mgrt.compile(lambda x: function(mgrt, x), device=device)
    for x in np.float32([*SIGNED, [0, 0, 0, 0], [-1, 0, 0, 0]]):
        try:
            expected = function(np, x)
        except ValueError:
            with pytest.raises(mgrt.GraphError, match="needs"):
                compiled(x)
        else:
            np.testing.assert_array_equal(compiled(x), expected, strict=True)


def test_a_predicate_may_have_a_dynamic_size_of_one():
    function = mgrt.compile(lambda x: mgrt.cond(x[x > 0] > 1, lambda: x, lambda: -x))
    assert [function(np.float32([first, -1]))[1] for first in (2, 1)] == [-1, 1]
    with pytest.raises(mgrt.GraphError, match="needs"):
        function(np.float32([1, 1]))


@pytest.mark.parametrize("times", [mgrt.multiply, mgrt.matmul])
def test_gradients_are_summed_over_a_dynamic_size_that_broadcast(times, device):
    def total(x):
        return times(x[x > 0][:, None, None], x[x < 0][:, None, None]).sum()

    gradient = mgrt.compile(mgrt.grad(total), device=device)
    for x, expected in [
        ([2, -1, -2, -3], [-6, 2, 2, 2]),
        ([1, 2, -3, -4], [-3, -4, 1, 2]),
        ([5, 0, 0, 0], [0, 0, 0, 0]),
    ]:
        assert gradient(np.float32(x)).tolist() == expected


def test_a_dynamic_broadcast_survives_replay_and_saving(tmp_path):
    graph = mgrt.Graph()
    x, y = graph.input("x", ("n",), mgrt.float32), graph.input("y", ("m",), mgrt.float32)
    executable = graph.compile([x[x > 0] + y])
    executable.save(tmp_path / "sum.safetensors")
    for run in (executable, mgrt.load(tmp_path / "sum.safetensors")):
        assert run(np.float32([1, -1]), np.float32([1, 2, 3]))[0].tolist() == [2, 3, 4]
        assert run(np.float32([1, 2]), np.float32([5]))[0].tolist() == [6, 7]


@pytest.mark.parametrize("softmax", [mgrt.nn.softmax, mgrt.nn.log_softmax])
def test_softmax_over_an_axis_that_turns_out_empty(softmax, device):
    masked = mgrt.compile(lambda x: softmax(x[:, x[0] > 0]), device=device)
    graph = mgrt.Graph()
    declared = graph.compile([softmax(graph.input("x", (2, "n"), mgrt.float32, device))])
    for count in (3, 0):
        x = np.float32([[1, 2, 3], [4, 6, 8]]) * (count > 0)
        expected = softmax(mgrt.asarray(x[:, :count])).numpy()
        np.testing.assert_allclose(masked(x), expected, rtol=1e-6, strict=True)
        np.testing.assert_allclose(declared(x[:, :count])[0], expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("ask", [len, lambda x: x.size > 0, lambda x: x.shape[0] == 2])
def test_asking_for_such_a_size_says_that_the_data_decides(ask):
    with pytest.raises(mgrt.GraphError, match=r"depends on the data.*mgrt\.cond"):
        mgrt.compile(lambda x: x * ask(x[x > 0]))(np.ones(3))
