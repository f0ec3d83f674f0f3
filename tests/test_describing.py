"""Options, scopes, eager graphs, static inference, and the forms that a graph is shown in."""

import copy
import inspect
import json
import logging
import shutil
import subprocess
import threading

import numpy as np
import pytest

import mgrt
from bench.graphs import build_layers, measure

F32 = np.float32


@pytest.fixture
def graph():
    return mgrt.Graph()


# Options


@pytest.mark.parametrize(
    ("name", "given", "read"),
    [
        ("opt_level", np.int64(1), 1),
        ("fusion", 0, False),
        ("log_level", "info", "info"),
        ("memory_budget", "512MiB", 512 << 20),
        ("memory_budget", "1.5 GB", 1_500_000_000),
        ("memory_budget", None, None),
    ],
)
def test_options_are_typed(name, given, read):
    value = getattr(mgrt.Graph(**{name: given}).options, name)
    assert (value, type(value)) == (read, type(read))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("opt_level", True),
        ("opt_level", 3),
        ("fusion", "perhaps"),
        ("log_level", 1),
        ("memory_budget", -1),
        ("memory_budget", "12 apples"),
        ("memory_strategy", "fast"),
    ],
)
def test_bad_options_are_refused(name, value):
    with pytest.raises(mgrt.GraphError, match=f"{name} must be .*, got {value!r}"):
        mgrt.compile(abs, **{name: value})


def test_an_unknown_option_suggests_the_nearest(graph):
    with pytest.raises(mgrt.GraphError, match="did you mean 'sanity_check'"):
        mgrt.Graph(sanitycheck=True)
    with pytest.raises(mgrt.GraphError, match="did you mean 'memory_reuse'"):
        graph.options.memory_resue = False
    with pytest.raises(AttributeError, match="there are opt_level, fusion"):
        _ = graph.options.zzz


def test_defaults_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("MGRT_OPT_LEVEL", "1")
    monkeypatch.setenv("MGRT_FUSION", "off")
    options = mgrt.Graph(fusion=True).options
    assert (options.opt_level, options.fusion) == (1, True)
    assert copy.copy(options).as_dict() == options.as_dict()
    assert "opt_level=1, fusion=True" in repr(options)
    monkeypatch.setenv("MGRT_OPT_LEVEL", "fast")
    with pytest.raises(mgrt.GraphError, match="MGRT_OPT_LEVEL must be 0, 1 or 2"):
        _ = options.opt_level


def test_options_are_read_at_compile_and_have_effects(graph):
    x = graph.input("x", (64, 64), F32)
    y = mgrt.tanh(mgrt.exp(mgrt.sin(mgrt.cos(x * x + x))))

    def compiled(**options):
        for name, value in options.items():
            setattr(graph.options, name, value)
        return graph.compile([y])

    fused, plain = compiled(), compiled(opt_level=1)
    unfused, wasteful = compiled(fusion=False), compiled(memory_reuse=False)
    assert "multiply_add" in fused.ops[0]
    assert "multiply_add" not in plain.ops[0]
    assert (len(fused.ops), len(plain.ops), len(unfused.ops)) == (1, 1, 6)
    assert unfused.memory_plan().nbytes <= 2 * 64 * 64 * 4
    assert wasteful.memory_plan().nbytes == 5 * 64 * 64 * 4


@pytest.mark.parametrize("early", [False, True])
def test_the_arena_can_be_allocated_at_compile(early):
    graph = mgrt.Graph(fusion=False, allocate_at_compile=early)
    exe = graph.compile([mgrt.exp(mgrt.sin(graph.input("x", (64,), F32)))])
    exe.memory_plan()
    x, out = np.zeros(64, F32), np.zeros(64, F32)
    before = mgrt.counters()["allocations"]
    exe(x, out=out)
    assert mgrt.counters()["allocations"] - before == (0 if early else 1)


@pytest.mark.parametrize(("level", "count"), [("off", 0), ("info", 1), ("debug", 2)])
def test_the_log_level(caplog, level, count):
    with caplog.at_level(logging.DEBUG, "mgrt.graph"):
        mgrt.compile(lambda x: mgrt.tanh(x), log_level=level)(np.zeros(3, F32))
    messages = [record.message for record in caplog.records if record.name == "mgrt.graph"]
    assert len(messages) == count
    for message, part in zip(messages, ["1 steps on cpu, for (float32[3])", "tanh("], strict=False):
        assert part in message


# Scopes


def test_scopes_nest_and_are_per_thread(graph):
    x, made = graph.input("x", (2,), F32), []
    tag = object()
    with graph.priority(3), graph.tracker("outer"):
        with graph.priority(-1), graph.tracker(tag):
            inner = mgrt.sin(x)
            thread = threading.Thread(target=lambda: made.append(mgrt.exp(x)))
            thread.start()
            thread.join()
        outer = mgrt.cos(x)
    found = [(var.op.priority, var.op.trackers) for var in (inner, outer, made[0], x * 2)]
    assert found == [(-1, ("outer", tag)), (3, ("outer",)), (0, ()), (0, ())]
    with pytest.raises(TypeError):
        graph.priority(0.5)


def test_scopes_survive_replay_and_nest_in_the_callers(graph):
    x = graph.input("x", (None,), F32)
    with graph.priority(2), graph.tracker("inner"):
        y = mgrt.sin(x)
    exe = graph.compile([mgrt.cos(y)])
    other = mgrt.Graph()
    with other.priority(7), other.tracker("outer"):
        (z,) = exe(other.input("x", (3,), F32))
    sin, cos = z.op.inputs[0].op, z.op
    assert (sin.priority, sin.trackers, sin.location) == (2, ("outer", "inner"), y.op.location)
    assert (cos.priority, cos.trackers) == (7, ("outer",))


def test_priority_orders_the_steps_but_never_against_a_dependency(graph):
    x = graph.input("x", (4,), F32)
    with graph.priority(5):
        late = mgrt.sin(x)
    middle = mgrt.cos(x)
    with graph.priority(-5):
        early, last = mgrt.exp(x), mgrt.tanh(late)
    assert graph.compile([late, middle, early, last]).ops == ("exp", "cos", "sin", "tanh")


def test_origin_finds_a_var_by_its_id(graph):
    x, made = graph.input("x", (2,), F32), []

    def branch():
        with graph.tracker("branch"):
            made.append(mgrt.nn.softmax(x) * 3)
        return made[0]

    with graph.tracker("model"):
        y = mgrt.cond(x[0] > 0, branch, lambda: x)
        line = inspect.currentframe().f_lineno - 1
    assert graph.origin(y) == graph.origin(y.id) == (y.op, ("model",), f"{__file__}:{line}", None)
    assert graph.origin(made[0].id).trackers == ("model", "branch")
    assert graph.origin(x.id).operator is x.op
    for missing in (-1, 10**6, mgrt.Graph().input("x", (), F32)):
        with pytest.raises(mgrt.GraphError, match="has no var"):
            graph.origin(missing)


def test_an_error_at_insertion_carries_its_operator_and_tags(graph):
    x = graph.input("x", (2, 3), F32)
    with graph.tracker("encoder"):
        forward = mgrt.tanh(x).op
    with pytest.raises(mgrt.GraphError) as caught, graph.tracker(7), graph.gradient_of(forward):
        x @ x
    error = caught.value
    assert (error.operator.primitive.name, error.trackers) == ("matmul", (7,))
    assert (error.operator.forward, error.forward_trackers) == (forward, ("encoder",))
    assert str(error).endswith(f"in 7, in the gradient of {forward.name} in 'encoder')")
    with pytest.raises(mgrt.GraphError, match="in 'head'") as caught, graph.tracker("head"):
        mgrt.reshape(x, (-1, -1))
    assert caught.value.trackers == ("head",)


def test_errors_at_the_call_carry_them_too(graph, device):
    x, index = graph.input("x", (None,), F32, device), graph.input("index", (1,), np.int64)
    with graph.tracker("third"):
        third = x[2]
    with graph.tracker("look-up"):
        found = mgrt.take(x, index)
    exe = graph.compile([mgrt.tanh(found) + third])
    with pytest.raises(mgrt.GraphError, match="in 'third'") as caught:
        exe(np.zeros(2, F32), np.array([0]))
    assert caught.value.trackers == ("third",)
    with pytest.raises(IndexError, match="in 'look-up'") as caught:
        exe(np.zeros(3, F32), np.array([9]))
    assert (caught.value.operator.primitive.name, caught.value.trackers) == ("take", ("look-up",))


def test_a_gradient_knows_its_forward_operator(graph):
    x = graph.input("x", (3,), F32)

    def loss(x):
        with graph.priority(4), graph.tracker("layer"):
            y = mgrt.sin(x)
        return y.sum()

    origin = graph.origin(mgrt.grad(loss)(x))
    assert (origin.forward.primitive.name, origin.forward.trackers) == ("sin", ("layer",))
    assert origin.operator.priority == -4


def test_a_dependency_is_computed_with_its_var_transitively(graph):
    x, index = graph.input("x", (3,), F32), graph.input("index", (1,), np.int64)
    y, step = x * 2, mgrt.sin(x)
    before = graph.compile([y + 1])
    graph.add_dependency(y, step)
    graph.add_dependency(step, mgrt.take(x, index))
    graph.add_dependency(step, y)  # it orders nothing, so this is no cycle
    exe = graph.compile([y + 1])
    assert exe(F32([1, 2, 3]), np.array([2]))[0].tolist() == [3, 5, 7]
    assert "sin" in " ".join(exe.ops)
    with pytest.raises(IndexError):
        exe(F32([1, 2, 3]), np.array([3]))
    assert before(F32([1, 2, 3]))[0].tolist() == [3, 5, 7]
    assert len(graph.compile([x + 1]).ops) == 1


def test_a_dependency_cannot_be_in_a_branch_that_may_not_run(graph):
    x = graph.input("x", (), F32)
    outer = mgrt.sin(x)
    with pytest.raises(mgrt.GraphError, match="only a branch computes"):
        mgrt.cond(x > 0, lambda: graph.add_dependency(outer, mgrt.cos(x)), lambda: None)
    with pytest.raises(TypeError, match="expected a Var"):
        graph.add_dependency(outer, 3)


def test_callbacks_get_outputs(graph):
    x, seen = graph.input("x", (None,), F32), []
    a, b = x + 1, x * 3
    exe = graph.compile([a, b], callbacks=[(b, seen.append), (0, seen.append)])
    exe(F32([1, 2]))
    assert [each.tolist() for each in seen] == [[3, 6], [2, 3]]
    assert [var.id for var in exe.output_vars] == [a.id, b.id]
    with pytest.raises(mgrt.GraphError, match="not among the outputs"):
        graph.compile([a], callbacks={1: print})


def test_inputs_may_be_on_different_nodes(graph):
    x, y = graph.input("x", ("n",), F32, device="cpu"), graph.input("y", ("n",), F32, device="cpu0")
    exe = graph.compile([x * 2 + (y * 3).to_device("cpu")])
    assert exe(F32([1, 2]), F32([10, 20]))[0].tolist() == [32, 64]
    with pytest.raises(mgrt.GraphError, match="cannot write to an input on cpu0"):
        y += 1


# Eager graphs


def test_an_eager_graph_has_values_and_still_compiles(device):
    graph, given = mgrt.Graph(eager=True), F32([[1, -2, 3], [0, 5, -6]])
    x = graph.input("x", ("n", 3), F32, device, value=given)
    y = mgrt.nn.softmax(x) * x.shape[0]
    np.testing.assert_allclose(y.numpy().sum(1), [2, 2], rtol=1e-6)
    z = mgrt.cond(x.sum() > 0, lambda: x * 2, lambda: -x)
    z[0] = 7
    assert z.numpy().tolist() == [[7, 7, 7], [0, 10, -12]]
    assert graph.compile([z])(-given[[0, 1, 0]])[0].tolist() == [[7, 7, 7], [0, 5, -6], [1, -2, 3]]


def test_an_eager_graph_has_sizes_that_depend_on_data():
    graph = mgrt.Graph(eager=True)
    x = graph.input("x", (None,), F32, value=[1, -2, 3])
    assert (x[x > 0] * 2).numpy().tolist() == [2, 6]


def test_an_eager_graph_raises_at_the_insertion_and_leaves_state_to_its_runs():
    graph, total = mgrt.Graph(eager=True), mgrt.ones(2)
    x = graph.input("x", (None,), F32, value=[1, 2])
    for _ in range(2):
        with pytest.raises(IndexError) as caught, graph.tracker("look-up"):
            mgrt.take(x, np.array([5]))
        assert str(caught.value).count("look-up") == 1
    with pytest.raises(mgrt.GraphError, match=r"x\.shape\[0\] = 2"):
        x[4]
    mgrt.add_update(total, x)
    assert (graph.capture(total).numpy().tolist(), total.numpy().tolist()) == ([2, 3], [1, 1])
    graph.compile([])(F32([5, 5]))
    assert total.numpy().tolist() == [6, 6]


def test_only_an_eager_graph_takes_and_gives_values(graph):
    with pytest.raises(mgrt.GraphError, match="only if"):
        graph.input("x", (1,), F32, value=[1])
    with pytest.raises(mgrt.GraphError, match="no value until"):
        graph.input("x", (1,), F32).numpy()
    eager = mgrt.Graph(eager=True)
    assert (graph.eager, eager.eager) == (False, True)
    eager.input("x", ("n",), F32, value=[1, 2])
    for value, problem in [(None, "needs a value"), ([1], "shape"), (np.zeros(2), "dtype")]:
        with pytest.raises(mgrt.GraphError, match=problem):
            eager.input("y", ("n",), F32, value=value)


# Static inference


def test_shapes_and_values_are_classed(graph):
    x, w = graph.input("x", ("n", 3), F32), graph.input("w", (3,), F32)
    with graph.tracing():
        fixed, steps = mgrt.arange(3) * 2, mgrt.arange(x.shape[0] + 1) ** 2
    chosen = x[x > 0]
    with graph.tracing():
        count = mgrt.asarray(chosen.shape[0])
    assert {
        name: graph.infer(var)[:3]
        for name, var in {"fixed": fixed, "steps": steps, "w": w, "x": x * 2}.items()
    } == {
        "fixed": ("constant", "constant", (3,)),
        "steps": ("before_run", "before_run", (None,)),
        "w": ("constant", "dynamic", (3,)),
        "x": ("before_run", "dynamic", (None, 3)),
    }
    assert graph.infer(chosen, {"x": (2, 3)}) == ("dynamic", "dynamic", (None,), None)
    assert graph.infer(count, {"x": (2, 3)}) == ("constant", "dynamic", (), None)
    assert graph.infer(fixed).value.tolist() == [0, 2, 4]
    assert graph.infer(steps).value is None
    assert graph.infer(steps, {"x": (2, 3)}).value.tolist() == [0, 1, 4]
    assert graph.infer(steps, {"x": (999, 3)})[2:] == ((1000,), None)
    with pytest.raises(mgrt.GraphError, match="expects the shape"):
        graph.infer(steps, {"x": (2, 4)})


# JSON, text and Graphviz


@pytest.fixture
def result(graph):
    x = graph.input('x "in" \\', ("n", 2), F32)
    with graph.priority(1), graph.tracker('<b>"tag"</b>\n}'):
        y = mgrt.nn.softmax(x.reshape(-1) * np.nan)
    mgrt.debug.callback(print, y)
    return mgrt.cond(y[0] > 0, lambda: mgrt.sin(y), lambda: y)


def test_everything_has_json(graph, result):
    def parsed(item):
        return json.loads(item.to_json(), parse_constant=pytest.fail)

    whole, exe = parsed(graph), graph.compile([result])
    assert whole["id"] == graph.id
    assert [op["id"] for op in whole["operators"]] == [op.id for op in graph.operators]
    assert parsed(result.op)["inputs"] == [value.id for value in result.op.inputs]
    assert parsed(result) == {
        "id": result.id,
        "name": result.name,
        "operator": result.op.id,
        "graph": graph.id,
        "dtype": "float32",
        "shape": [{"size": 1}],
        "sizes": [{"symbol": ["n", 0]}, {"sum": [[2, {"size": 0}]]}],
        "constants": [],
    }
    described = parsed(exe)
    assert described["id"] == exe.id != graph.compile([result]).id
    assert described["graph"]["operators"] == whole["operators"]
    assert described["inputs"][0]["shape"] == ["n", 2]


def test_the_text_form(graph):
    x = graph.input("x", ("n",), F32)
    with graph.tracker("double"), graph.priority(1):
        y = x * 2
    mgrt.cond(graph.input("flag", (), bool), lambda: -y, lambda: y)
    assert str(graph).splitlines()[1:] == [
        "  x: float32[n] = input()",
        "  constant_1: float32[] = constant(2.0)  # 'double', priority 1",
        "  multiply_2: float32[n] = multiply(x, constant_1)  # 'double', priority 1",
        "  flag: bool[] = input()",
        "  reshape_4: bool[] = reshape(flag; ())",
        "  cond_6: float32[n] = cond(reshape_4, multiply_2)",
        "    block",
        "      negative_5: float32[n] = negative(multiply_2)",
        "      return negative_5",
        "    block",
        "      return multiply_2",
    ]


def test_graphviz_reads_the_dot_form(graph, result):
    text = graph.to_dot()
    assert f"op{result.op.inputs[1].op.id} -> op{result.op.id}" in text
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    drawn = subprocess.run(["dot", "-Tsvg"], input=text, capture_output=True, text=True, check=True)
    assert drawn.stderr == ""
    assert "&lt;b&gt;&quot;tag&quot;&lt;/b&gt;" in drawn.stdout


# Large graphs


def test_repeated_layers_share_their_kernels(graph):
    exe, before = graph.compile([build_layers(graph, 2_000)]), mgrt.counters()["kernels_built"]
    assert np.isfinite(exe(np.ones((4, 16), F32))[0]).all()
    assert mgrt.counters()["kernels_built"] - before < 5
    assert len(exe.ops) >= 400


@pytest.mark.full
def test_a_hundred_thousand_operators_compile_run_and_are_freed():
    assert list(measure(100_000)) == ["build", "compile", "run", "free"]
