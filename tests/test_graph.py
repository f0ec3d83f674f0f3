"""Insertion into graphs, and `mgrt.Graph`."""

import gc
import inspect
import subprocess
import sys
import weakref

import numpy as np
import pytest

import mgrt
from mgrt._core.primitive import Kind, Primitive

F32 = np.float32


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=F32).reshape(shape) / 7 - 1


@pytest.fixture
def graph():
    return mgrt.Graph()


def test_ids_names_and_owners(graph):
    x = graph.input("x", ("batch", 3), F32)
    y = mgrt.tanh(x)
    assert (x.name, x.graph, y.op.graph, y.op.inputs) == ("x", graph, graph, (x.value,))
    assert x.id < y.id
    assert y.name == y.op.name == f"tanh_{y.op.id}"
    other = mgrt.Graph()
    assert other.id != graph.id
    with pytest.raises(mgrt.GraphError, match="belongs to graph"):
        x + other.input("x", ("batch", 3), F32)
    with pytest.raises(mgrt.GraphError, match="belongs to graph"):
        other.compile([y])


def test_equal_operators_are_inserted_once(graph):
    x = graph.input("x", (3, 3), F32)
    assert (x * 2 + x.T).id == (x * 2.0 + x.T).id
    assert mgrt.nn.softmax(x).id == mgrt.nn.softmax(x).id
    assert (x @ ramp(3, 100)).id == (x @ ramp(3, 100)).id
    assert (x * 0.0).id != (x * -0.0).id
    assert (x + np.nan).id == (x + float("nan")).id


def test_attributes_that_python_calls_equal_are_told_apart(graph):
    tag = Primitive("test_tag", Kind.MOVEMENT, lambda sizes, x, mark: (x.dims, x.dtype))
    x = graph.input("x", (3,), F32)
    marks = [1, 1.0, True, 0.0, -0.0, 0, False, (1,), (1.0,), float("nan")]
    try:
        assert len({tag.apply((x,), (mark,)).id for mark in marks + marks}) == len(marks)
    finally:
        del mgrt._core.graph.primitives[tag.name]


def test_a_shape_error_names_the_operator_and_the_line(graph):
    x = graph.input("x", ("batch", 3), F32)
    with pytest.raises(mgrt.GraphError) as caught:
        x @ ramp(4, 2)
    line = inspect.currentframe().f_lineno - 1
    assert "matmul" in str(caught.value)
    assert str(caught.value).count(f"{__file__}:{line}") == 1
    with pytest.raises(mgrt.GraphError, match=r"add: the shapes \(batch, 3\) and \(2,\)"):
        x + ramp(2)


def test_python_numbers_are_weak(graph):
    small, wide = graph.input("small", (2,), np.uint8), graph.input("wide", (2,), np.float64)
    assert ((small + 1).dtype, (small + np.int64(1)).dtype) == (np.uint8, np.int64)
    assert (wide * 0.1).op.inputs[1].op.attributes[0].array == np.float64(0.1)
    with pytest.raises(OverflowError):
        small + 256


def test_numpy_defers_to_a_var(graph):
    x = graph.input("x", (2, 2), F32)
    for y in (ramp(2, 2) + x, ramp(2, 2) @ x, F32(2) * x, ramp(2) < x):
        assert isinstance(y, mgrt.Var)
    with pytest.raises(mgrt.GraphError, match="no value until"):
        np.sort(x)
    with pytest.raises(mgrt.GraphError, match=r"mgrt\.cond"):
        bool(x[0, 0] > 0)


def test_a_deep_graph_is_built_and_freed_without_recursion():
    graph = mgrt.Graph()
    x = view = graph.input("x", (2, 2), F32)
    for _ in range(100_000):
        x, view = x + 1, view.T
    assert len(graph.operators) > 200_000
    alive = weakref.ref(graph)
    del graph, x, view
    gc.collect()
    assert alive() is None


def test_an_operator_is_two_objects_for_the_collector():
    graph = mgrt.Graph()
    x, weights = graph.input("x", ("batch", 2), F32), graph.lift(np.eye(2, dtype=F32))
    gc.collect()
    before = len(gc.get_objects())
    for _ in range(1000):
        x = mgrt.tanh(x @ weights) + 1
    assert len(gc.get_objects()) - before < 2.1 * 3000


def test_a_graph_whose_tags_refer_to_it_is_freed():
    graph, tag = mgrt.Graph(), []
    with graph.tracker(tag):
        y = graph.input("x", (2,), F32) + 1
    tag += graph, y, y.op.inputs, y.op.outputs
    alive = weakref.ref(graph)
    del graph, tag, y
    gc.collect()
    assert alive() is None


def test_operators_whose_hashes_collide_stay_apart():
    graph = mgrt.Graph()
    xs = [graph.input(f"x{n}", (), F32) for n in range(70)]
    for _ in range(2):
        assert all((a - b).op.inputs == (a.value, b.value) for a in xs for b in xs)
        assert len(graph.operators) == 70 + 70 * 70


def test_options_are_validated(graph):
    graph.options.opt_level = 0
    assert (graph.options.opt_level, mgrt.Graph().options.opt_level) == (0, 2)
    with pytest.raises(mgrt.GraphError, match="0, 1 or 2"):
        graph.options.opt_level = "high"
    with pytest.raises(mgrt.GraphError, match="opt_level"):
        mgrt.Graph(optlevel=1)


def test_bad_inputs_are_refused(graph):
    graph.input("x", (1,), F32)
    with pytest.raises(mgrt.GraphError, match="already"):
        graph.input("x", (1,), F32)
    with pytest.raises(mgrt.GraphError, match=r"y\.shape\[0\]"):
        graph.input("y", (-1,), F32)


def test_an_executable_serves_every_size(graph, device):
    w = ramp(4, 2)
    x = graph.input("x", ("batch", 4), F32, device=device)
    y = mgrt.tanh(x @ w).reshape(-1)[1:] * x.shape[0]
    exe = graph.compile([y, mgrt.nn.softmax(x)])
    assert exe.graph is graph
    assert [(port.name, port.shape) for port in exe.inputs] == [("x", ("batch", 4))]
    for n in (3, 5, 1, 0, 8):
        first, second = exe(x=ramp(n, 4))
        np.testing.assert_allclose(first, np.tanh(ramp(n, 4) @ w).ravel()[1:] * n, atol=1e-5)
        np.testing.assert_allclose(second.sum(1), np.ones(n), atol=1e-5)


def test_an_executable_takes_only_the_inputs_that_it_needs(graph):
    a, _, c = (graph.input(name, (None,), F32) for name in "abc")
    exe = graph.compile([c + a.shape[0]])
    assert [port.name for port in exe.inputs] == ["a", "c"]
    np.testing.assert_array_equal(exe(ramp(5), ramp(2))[0], ramp(2) + 5)


def test_what_was_assumed_of_sizes_is_checked_at_the_call(graph):
    a, b = graph.input("a", ("n",), F32), graph.input("b", ("n",), F32)
    exe = graph.compile([a[3] + b])
    np.testing.assert_array_equal(exe(ramp(4), ramp(4))[0], ramp(4)[3] + ramp(4))
    with pytest.raises(mgrt.GraphError, match=r"n = 3.*test_graph\.py"):
        exe(ramp(3), ramp(3))
    with pytest.raises(mgrt.GraphError, match="'b'"):
        exe(ramp(4), ramp(5))


def test_state_and_branches_are_replayed(graph):
    total = mgrt.zeros(())
    x = graph.input("x", (None,), F32)
    y = mgrt.cond(x.sum() > 0, lambda: x * 2, lambda: -x)
    mgrt.add_update(total, y.sum())
    exe = graph.compile([y])
    assert exe(F32([1, 2]))[0].tolist() == [2, 4]
    assert exe(F32([-1, -2, 1]))[0].tolist() == [1, 2, -1]
    assert float(total) == 8


def test_host_data_joins_the_graph_as_constants(graph):
    x, state = graph.input("x", (2,), F32), mgrt.ones(2)
    total = mgrt.zeros_like(x)
    total += x @ ramp(2, 2)
    with graph.tracing():
        doubled = state * 2
    exe = graph.compile([total + doubled])
    assert [each.tensor is state for each in graph.state] == [True]
    for value in (1, 5):
        state[...] = value
        np.testing.assert_allclose(exe(ramp(2))[0], ramp(2) @ ramp(2, 2) + 2 * value, rtol=1e-6)


def test_an_executable_inlines(graph):
    exe = graph.compile([graph.input("x", (None,), F32) * 3])
    assert mgrt.compile(lambda x: exe(x + 1)[0] - 1)(F32([1, 2])).tolist() == [5, 8]


def test_importing_mgrt_loads_nothing_heavy():
    code = "import sys, mgrt; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "mgrt._core.tensor" in loaded.split()
    heavy = {"llvmlite", "onnx", "cuda", "rich", "mgrt.compiler", "mgrt.onnx", "numpy.random"}
    assert heavy.isdisjoint(loaded.split())
