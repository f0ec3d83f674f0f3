"""Callbacks, printing, the order of operators, and programs that span nodes or run in parts."""

import numpy as np
import pytest

import mgrt
from mgrt.debug import callback

ONES = np.ones(2, np.float32)


@pytest.mark.gpu_sample
def test_callbacks_run_in_order_and_only_where_the_run_goes(device):
    seen = []

    def note(label, *, at):
        seen.append((label, at["x"].tolist()))

    def function(x):
        callback(note, "first", at={"x": x})
        x += 1
        mgrt.cond(x > 1, lambda: callback(note, "large", at={"x": x}), lambda: None)
        mgrt.scan(lambda c, _: (c * 2, callback(note, "step", at={"x": c})), x, length=2)

    for run in (function, mgrt.compile(function)):
        seen.clear()
        run(mgrt.asarray(0, device=device)), run(mgrt.asarray(4, device=device))
        assert seen[:3] == [("first", 0), ("step", 1), ("step", 2)]
        assert seen[3:] == [("first", 4), ("large", 5), ("step", 5), ("step", 10)]


def test_a_callback_may_raise_and_may_use_the_state_of_its_run():
    count, seen = mgrt.zeros(()), []

    def look(x):
        seen.append(float(count + 0) / float(x))

    @mgrt.compile
    def function(x):
        count[...] += 1
        callback(look, x)

    with pytest.raises(ZeroDivisionError):
        function(0.0)
    function(1.0), function(1.0)
    assert (seen, float(count)) == ([0, 1], 2)


def test_print(device, capsys):
    def function(x):
        for _ in range(2):
            mgrt.debug.print("{} {label}={total:.1f}", x, label="sum", total=x.sum())

    mgrt.compile(function, device=device)(ONES)
    function(mgrt.asarray(ONES, device=device))
    mgrt.debug.flush()
    assert capsys.readouterr().out == "[1. 1.] sum=2.0\n" * 4


def test_the_smallest_priority_runs_first_but_never_against_a_dependency():
    graph, order = mgrt.Graph(), []
    x = graph.input("x", (2,), mgrt.float32)
    with graph.priority(5):
        slow = mgrt.exp(x)
    for priority, value in [(2, x), (-9, slow), (1, x), (7, x)]:
        with graph.priority(priority):
            callback(lambda _, priority=priority: order.append(priority), value)
    graph.compile([])(ONES)
    assert order == [1, 2, -9, 7]


def test_fusion_keeps_to_priorities():
    graph = mgrt.Graph()
    x = graph.input("x", (2,), mgrt.float32)
    late = mgrt.exp(x)
    with graph.priority(-1):
        early = mgrt.sin(x)
    assert graph.compile([late + early]).ops == ("sin", "exp+add")


def test_an_extra_dependency_is_computed_though_nothing_reads_it():
    graph = mgrt.Graph()
    x, at = graph.input("x", (2,), mgrt.float32), graph.input("at", (), mgrt.int64)
    y, first = x + 1, mgrt.exp(x)
    graph.add_dependency(y, first)
    with graph.tracker("lookup"):
        graph.add_dependency(first, mgrt.tanh(mgrt.take(x, at)))
    executable = graph.compile([y * 2])
    assert executable(ONES, 1)[0].tolist() == [4, 4]
    with pytest.raises(IndexError, match="lookup") as caught:
        executable(ONES, 2)
    assert (caught.value.operator.primitive.name, caught.value.trackers) == ("take", ("lookup",))


@pytest.mark.gpu_sample
def test_a_program_spans_nodes(device):
    other = "cpu1" if device == "cpu" else "cpu"
    total = mgrt.zeros(2, device=device)

    def function(x):
        there = mgrt.exp(x).to_device(other) @ np.eye(2, dtype=np.float32)

        def step(carry, _):
            grown = mgrt.cond(x[0] > 0, lambda: there * 2, lambda: there * carry.to_device(other))
            return grown.to_device(device) + carry, None

        back = mgrt.scan(step, x, length=2)[0]
        total[...] += back
        return back, there + 1

    compiled = mgrt.compile(function)
    for values in ([1.0, 2.0], [-1.0, 0.5]):
        x = mgrt.asarray(values, device=device)
        back = function(x)[0].numpy()
        total[...] = 0
        for got, wanted in zip(compiled(x), function(x), strict=True):
            assert got.device is wanted.device
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-6)
        np.testing.assert_allclose(total.numpy(), 2 * back, rtol=1e-6)
    plan = compiled.executable(x).memory_plan()
    assert [str(arena.node) for arena in plan.arenas] == [device, other]
    assert all(arena.buffers for arena in plan.arenas)


def test_operands_on_different_nodes_are_copied():
    function = mgrt.compile(lambda x: x.to_device("cpu1") * 2 + x + x.to_device("cpu2"))
    assert function(ONES).tolist() == [4, 4]
    assert "copy" in function.executable(ONES).ops


def test_a_graph_takes_inputs_on_several_nodes(device):
    graph = mgrt.Graph()
    a = graph.input("a", (2,), mgrt.float32, device=device)
    b = graph.input("b", (2,), mgrt.float32, device="cpu1")
    executable, here = graph.compile([a * 3, b * 2 + a]), mgrt.ones(2, device=device)
    results = executable(here, mgrt.ones(4, device="cpu1")[::2])
    assert [(str(y.device), y.numpy()[0]) for y in results] == [(device, 3), ("cpu1", 3)]
    with pytest.raises(mgrt.DeviceError, match="'b' is on cpu2"):
        executable(here, mgrt.ones(2, device="cpu2"))


@pytest.fixture
def parted(device):
    graph = mgrt.Graph()
    early, late = mgrt.zeros((), device=device), mgrt.zeros((), device=device)
    x = graph.input("x", ("n",), mgrt.float32, device=device)
    shared = mgrt.exp(x * 0) + x
    with graph.priority(-1):
        graph.capture(late)[...] += shared.sum()
    count = graph.capture(early)
    count += 1
    return graph.compile_parts([[shared, count], [shared * x], [-shared]]), early, late


@pytest.mark.gpu_sample
def test_parts_share_work_and_keep_their_effects(parted):
    (first, second, third), early, late = parted
    x = np.float32([1, 2])
    first(x * 9)
    assert [each.tolist() for each in first(x=x)] == [[2, 3], 2]
    x[:] = 0
    assert (second()[0].tolist(), float(early), float(late)) == ([2, 6], 2, 0)
    assert (third()[0].tolist(), float(early), float(late)) == ([-2, -3], 2, 5)
    assert sum("exp" in step.name for step in first.memory_plan().steps) == 1


def test_parts_run_in_order(parted):
    (first, second, third), _, _ = parted
    for part, before in [(second, []), (third, [ONES])]:
        list(map(first, before))
        with pytest.raises(mgrt.GraphError, match="cannot run now"):
            part()
    second()
    with pytest.raises(mgrt.GraphError, match="part 2 is next"):
        second()
    with pytest.raises(TypeError, match="takes the inputs"):
        third(ONES)


def test_a_callback_may_be_given_an_ellipsis():
    given = []
    mgrt.debug.callback(lambda *arguments: given.extend(arguments), ..., mgrt.ones(1))
    assert given == [..., 1]
