"""`Executable.save`, `mgrt.load` of what it writes, and pickling."""

import json
import os
import pickle
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors
from cases import CASES
from fuzzing import rewritten
from ml_dtypes import bfloat16
from onnx_models import assert_same, floats, parse
from test_cases import SIZES, assert_matches, sampled, with_constants
from test_models import MODELS, OTHER_SHAPES, load_both

import mgrt
from mgrt.cli.comparison import relative_error
from mgrt.transforms.files import vocabulary

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the references

F32 = np.float32
VERSION_1 = Path(__file__).parent / "version1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(executable, path, **options):
    executable.save(path)
    return mgrt.load(path, **options)


def small():
    graph = mgrt.Graph(opt_level=1)
    x = graph.input("x", ("batch", 3), F32)
    with graph.tracker("layer"), graph.priority(2):
        y = mgrt.tanh(x @ floats(3, 20))
    y.name = "y"
    return graph.compile([y])


def test_a_graph_keeps_its_sizes_names_options_and_tags(path, device):
    original = small()
    loaded = reloaded(original, path, device=device, fusion=False)
    assert (loaded.inputs, loaded.outputs) == (original.inputs, original.outputs)
    assert loaded.options.chosen == {"opt_level": 1, "fusion": False}
    op = loaded.output_vars[0].op
    assert (op.trackers, op.priority, op.location[:15]) == (("layer",), 2, "test_saving.py:")
    for batch in (4, 7, 1, 0):
        assert_same(loaded(x=floats(batch, 3)), original(floats(batch, 3)))
    with pytest.raises(mgrt.GraphError, match="must have shape"):
        mgrt.load(path.read_bytes(), shapes={"x": (2, 3)})(floats(4, 3))


def test_a_file_is_safetensors_and_the_same_every_time(path):
    reloaded(small(), path).save(path.with_name("again"))
    first = path.read_bytes()
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["mgrt"])["format_version"] == 1
        np.testing.assert_array_equal(file.get_tensor("constant.0"), floats(3, 20))
    small().save(path)
    assert path.read_bytes() == first
    assert_same(mgrt.load(path.with_name("again"))(floats(2, 3)), small()(floats(2, 3)))


def test_a_compiled_function_serves_sizes_that_it_never_saw(path):
    weights = floats(5, 2).astype(bfloat16)

    @mgrt.compile
    def function(x):
        y = x @ weights
        if x.shape[0] > 1000:
            return y.sum(0)
        return y[::2] if x.shape[0] != 77 else -y

    loaded = reloaded(function.executable(floats(4, 5)), path)
    assert loaded.inputs == (("input0", F32, (None, 5)),)
    for rows in (4, 1, 77, 1001):
        assert_same(loaded(floats(rows, 5)), [function(floats(rows, 5))])


def test_python_numbers_stay_run_time_values_and_sizes(path):
    function = mgrt.compile(lambda x, count, scale: x[:count] * scale)
    loaded = reloaded(function.executable(floats(9), 3, 0.5), path)
    for count in (3, 20, -2):
        assert_same(loaded(floats(6), count, 2.0), [floats(6)[:count] * 2])
    with pytest.raises(mgrt.GraphError, match=r"does not serve .*float32\[2, 2\], 3, a Python"):
        loaded(floats(2, 2), 3, 0.5)


def test_a_size_that_python_needs_serves_the_calls_that_were_made(path):
    function = mgrt.compile(lambda x: sum(x[i] for i in range(x.shape[0])))
    function(floats(2, 3))
    loaded = reloaded(function.executable(floats(3, 3)), path)
    for shape in [(2, 3), (3, 3), (3, 8)]:
        assert_same(loaded(floats(*shape)), [floats(*shape).sum(0)])
    with pytest.raises(mgrt.GraphError, match=r"does not serve the arguments \(float32\[4, 3\]\)"):
        loaded(floats(4, 3))


def test_broadcasting_is_served_as_it_was_seen_and_never_wrongly(path):
    function = mgrt.compile(lambda a, b: (a + b).reshape(-1))
    loaded = reloaded(function.executable(floats(1, 3), floats(4, 3)), path)
    for rows in [(1, 4), (1, 6), (5, 5)]:
        a, b = (floats(n, 3) for n in rows)
        assert_same(loaded(a, b), [(a + b).ravel()])
    with pytest.raises(mgrt.GraphError, match=r"does not serve.*do not broadcast"):
        loaded(floats(2, 3), floats(4, 3))


def test_state_is_a_snapshot_and_stays_live(path, device):
    total, rng = mgrt.zeros(4, device=device), mgrt.random.default_rng(1, device=device)

    @mgrt.compile
    def step(x):
        total[1:3] += x
        return total * 1, rng.random(2)

    step(F32([1, 2]))
    loaded = reloaded(step.executable(F32([1, 2])), path, device=device)
    for _ in range(2):
        expected = step(F32([1, 1]))
        assert_same(loaded(F32([1, 1])), expected)
    assert [0, 3, 4, 0] in [tensor.numpy().tolist() for tensor in loaded.state.values()]
    assert mgrt.load(path)(F32([0, 0]))[0].tolist() == [0, 1, 2, 0]


def test_writes_to_arguments_and_to_overlapping_state(path):
    whole = mgrt.zeros(4)
    head, tail = whole[:3], whole[1:]

    def step(x):
        head[...] += x
        x[...] = tail

    loaded, x = reloaded(mgrt.compile(step).executable(mgrt.ones(3)), path), F32([1, 2, 3])
    loaded(x)
    assert x.tolist() == [2, 3, 0]


def test_control_flow_and_sizes_that_depend_on_data(path):
    @mgrt.compile
    def function(x, mode):
        _, sums = mgrt.scan(lambda total, item: (total + item,) * 2, F32(0), x, reverse=True)
        grown = mgrt.while_loop(lambda v: abs(v).sum() < 100, lambda v: v * 2, x)
        picked = mgrt.switch(mode, [lambda: x[x > 0], lambda: x[:2], lambda: x[6] + x[:1]])
        return sums, grown, picked, mgrt.grad(lambda v: (v**3).sum())(x)

    loaded = reloaded(function.executable(floats(8), np.array(0)), path)
    for count, mode in [(8, 0), (8, 2), (5, 1), (5, 0)]:
        assert_same(loaded(floats(count), np.array(mode)), function(floats(count), np.array(mode)))
    with pytest.raises((mgrt.GraphError, IndexError)):
        loaded(floats(5), np.array(2))


def test_dependencies_are_kept(path):
    graph = mgrt.Graph()
    x, index = graph.input("x", (3,), F32), graph.input("index", (1,), np.int64)
    y = x + 1
    graph.add_dependency(y, mgrt.take(x, index))
    with pytest.raises(IndexError):
        reloaded(graph.compile([y]), path)(floats(3), np.array([3]))


def test_an_onnx_model_loads_without_the_onnx_package(path):
    text = """(float[n, m] x) => (float[n, ?] y) {
        shape = Shape(x)
        rows = Gather(shape, zero)
        single = Equal(rows, one)
        z = If(single) <then_branch = a () => (p) {p = Neg(x)},
                        else_branch = b () => (q) {q = Relu(x)}>
        y = Mul(z, w)
    }"""
    model = parse(text, zero=0, one=1, w=F32([2]))
    mgrt.load(model, trainable=True).save(path)
    code = (
        "import sys; sys.modules['onnx'] = None; import mgrt, numpy as np;"
        "model = mgrt.load(sys.argv[1], trainable=True); print(list(model.state));"
        "[print(model(np.ones((n, 1), 'f'))[0].tolist()) for n in (1, 2)]"
    )
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['w']\n[[-2.0]]\n[[2.0], [2.0]]\n", "")
    mgrt.load(model).save(path)
    with pytest.raises(mgrt.GraphError, match="saved as constants"):
        mgrt.load(path, trainable=True)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "silero-vad" else pytest.mark.full) for n in OTHER_SHAPES],
)
def test_a_real_model_that_was_never_called(path, name):
    model, reference = load_both(name)
    loaded = reloaded(model, path)
    for shape in [None, *OTHER_SHAPES[name][-1:]]:
        inputs = MODELS[name].inputs(shape)
        assert relative_error(loaded(*inputs), reference(*inputs)) < 1e-3


def cases(one_in):
    def marks(case):
        quick = not case.full and sampled(case, one_in)
        return () if quick else pytest.mark.full

    # The one for `cond` puts a lambda in its graph.
    distinct = {case.name: case for case in CASES if case.name != "cond"}.values()
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=case.name, marks=marks(case)) for case in distinct]
    )


@cases(one_in=40)
def test_every_operator_round_trips(case):
    bound, passed = with_constants(case, case.function)
    executable = mgrt.compile(bound).executable(*passed(case.arrays(SIZES[0])))
    loaded = pickle.loads(pickle.dumps(executable))
    for n in SIZES[:2]:
        arrays = case.arrays(n)
        assert_matches(case, loaded(*passed(arrays))[0], arrays)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u8", "?"])
def test_a_comparison_with_a_python_int_round_trips(dtype):
    x = np.array([0, 1, 100]).astype(dtype)
    executable = mgrt.compile(lambda x: (x < 300, mgrt.equal(1, x))).executable(x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(executable))(x), (x < 300, x == 1))


def test_the_classes_of_attributes_have_distinct_names():
    assert len(vocabulary.records()) == len(list(vocabulary._records()))


def test_pickling_keeps_the_node_and_takes_a_snapshot(device):
    total = mgrt.zeros(2, device=device)
    step = mgrt.compile(lambda x: mgrt.add_update(total, x) * 1, device=device)
    exe = step.executable(F32([1, 2]))
    copy, its_total = pickle.loads(pickle.dumps((exe, total)))
    assert copy.node is exe.node
    assert [copy(F32([1, 2]))[0].tolist() for _ in range(2)] == [[1, 2], [2, 4]]
    assert (total.numpy().tolist(), its_total.numpy().tolist()) == ([0, 0], [2, 4])


def test_a_copied_model_is_trained_through_the_copy_of_its_state(path):
    weight = mgrt.ones(2)
    mgrt.compile(lambda x: x * weight).executable(floats(2)).save(path)
    model = mgrt.load(path)
    twin, weights = deepcopy((model, model.state))
    gradients = mgrt.grad(lambda _, x: twin(x)[0].sum())(weights, F32([3, 4]))
    assert gradients["state0"].tolist() == [3, 4]


def test_an_error_in_a_graph_can_be_pickled():
    graph = mgrt.Graph()
    x = graph.input("x", (2, 3), mgrt.float32)
    with pytest.raises(mgrt.GraphError) as raised, graph.tracker(lambda: "not picklable"):
        x @ x
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy)) == (mgrt.GraphError, str(raised.value))


def test_saving_to_a_pipe_writes_into_it(path):
    os.mkfifo(path)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    small().save(path)
    with open(reader, "rb") as pipe:
        assert mgrt.load(pipe.read()).inputs
    assert path.is_fifo()


@pytest.mark.parametrize(
    "call", [partial(mgrt.debug.callback, print), partial(mgrt.debug.print, "{}")]
)
def test_a_callback_cannot_be_saved(path, call):
    function = mgrt.compile(lambda x: call(x))
    with pytest.raises(mgrt.GraphError, match=r"test_saving\.py.*holds no code"):
        function.executable(floats(2)).save(path)
    assert not path.exists()


def test_saving_is_atomic(path, monkeypatch):
    path.write_bytes(b"before")

    def no_space(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        small().save(path)
    assert [(each, each.read_bytes()) for each in path.parent.iterdir()] == [(path, b"before")]


def test_any_truncation_or_alteration_is_a_model_error(path):
    small().save(path)
    content = path.read_bytes()
    for position in [*range(130), *range(130, len(content), 7)]:
        altered = bytearray(content)
        altered[position] ^= 1
        for damaged in (content[:position], bytes(altered)):
            with pytest.raises(mgrt.ModelError):
                mgrt.load(damaged)
    path.write_bytes(content + b" ")
    with pytest.raises(mgrt.ModelError, match=r"model\.safetensors: .*truncated or altered"):
        mgrt.load(path)


def test_other_versions_and_other_files_are_named(path):
    small().save(path)
    with pytest.raises(mgrt.ModelError, match="format version is 2"):
        mgrt.load(path.read_bytes().replace(b'format_version\\":1', b'format_version\\":2'))
    with pytest.raises(mgrt.ModelError, match="not a file that mgrt saved"):
        mgrt.load(safetensors.numpy.save({"weights": floats(2)}))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"primitive": "teleport"}, "primitive 'teleport'"),
        ({"attributes": [{"record": ["Popen", {"args": "true"}]}]}, "class 'Popen'"),
        ({"attributes": [{"error": "eval"}]}, "error 'eval'"),
        ({"inputs": [999]}, "reads the value 999"),
        ({"inputs": None}, "malformed"),
        ({"attributes": ["fast"]}, "tanh cannot take 1 operands and the attributes"),
    ],
)
def test_a_file_can_name_only_what_mgrt_defines(path, change, problem):
    small().save(path)
    with pytest.raises(mgrt.ModelError, match=problem):
        mgrt.load(with_operator_changed(path, "tanh", change))


def with_operator_changed(path, primitive, change):
    def edit(document):
        for trace in document["traces"]:
            for operator in trace["operators"]:
                operator.update(change if operator["primitive"] == primitive else {})

    return rewritten(path.read_bytes(), edit)


def moved(x):
    y = mgrt.sort(x[1:3], axis=0)
    y[1] = 0
    return y.sum(0)


@pytest.mark.parametrize("rows", [4, "n"])
@pytest.mark.parametrize(
    ("primitive", "attributes"),
    [
        ("slice", [[3, 0], [1, 1], [2, 3]]),
        ("slice", [[1, 0], [-2, 1], [2, 3]]),
        ("slice", [[1], [1], [2]]),
        ("update_slice", [[2, 0], [1, 1]]),
        ("sort", [2]),
        ("reduce", ["sum(); exit", [0], False, {"dtype": "float32"}]),
        ("reduce", ["sum", [0, 0], False, {"dtype": "float32"}]),
    ],
)
def test_a_file_cannot_reach_outside_a_buffer(path, rows, primitive, attributes):
    graph = mgrt.Graph()
    graph.compile([moved(graph.input("x", (rows, 3), F32))]).save(path)
    content = with_operator_changed(path, primitive, {"attributes": attributes})
    with pytest.raises(mgrt.ModelError if rows == 4 else mgrt.Error, match=f"{primitive} cannot"):
        mgrt.load(content)(floats(4, 3))


def test_a_declared_type_must_be_the_real_one(path):
    graph = mgrt.Graph()
    graph.compile([mgrt.tanh(graph.input("x", (2,), F32))]).save(path)
    change = {"outputs": [{"id": 1, "dtype": "float32", "shape": [3]}]}
    with pytest.raises(mgrt.ModelError, match=r"tanh gives float32\[2\], not float32\[3\]"):
        mgrt.load(with_operator_changed(path, "tanh", change))


def version_1_function(total):
    """What version1.safetensors was saved from. Never save it again: add a file instead."""
    kernel, table = np.linspace(-1, 1, 12, dtype=F32).reshape(2, 2, 3), np.arange(6, dtype=bfloat16)

    def function(x, index):
        features = mgrt.nn.softmax(mgrt.nn.conv(x, kernel, stride=2, padding=1), axis=1)
        rows = features.reshape(x.shape[0], -1)
        last, _ = mgrt.scan(lambda carry, row: (carry * 0.5 + row[0], None), F32(0), rows)
        mgrt.add_update(total, last)
        chosen = mgrt.cond(
            index > 2, lambda: mgrt.take(table, index), lambda: total.astype(bfloat16)
        )
        return rows[:, 1:] if x.shape[0] > 2 else rows, chosen, x[x > 0].sum()

    return function


def test_the_version_1_file_opens():
    loaded, function = mgrt.load(VERSION_1), version_1_function(mgrt.ones(()))
    for shape, index in [((2, 2, 9), 1), ((3, 2, 4), 4), ((3, 2, 4), 0)]:
        expected = function(mgrt.asarray(floats(*shape)), mgrt.asarray(index))
        assert_same(loaded(floats(*shape), np.array(index)), [each.numpy() for each in expected])
