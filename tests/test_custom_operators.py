"""Operators from shared libraries and from Python."""

import copy
import ctypes
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mgrt
from mgrt._core.graph import primitives
from mgrt.ops.custom.operators import defined

SOURCE = (Path(__file__).parents[1] / "examples/operators/signal.c").read_text()
X = np.arange(12, dtype=np.float32).reshape(2, 6) ** 2
TAPS = np.array([1, -2, 3], np.float32)


def correlated(x, taps=TAPS):
    return np.lib.stride_tricks.sliding_window_view(x, len(taps), axis=-1) @ taps


def forget_operators():
    for name in defined:
        del primitives[name]
    defined.clear()


@pytest.fixture(autouse=True)
def no_operators():
    forget_operators()
    yield
    forget_operators()


def build(folder, source):
    if shutil.which("cc") is None:
        pytest.skip("there is no C compiler")
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-I", mgrt.get_include(), "-xc", "-"]
    subprocess.run([*command, "-o", folder / "ops.so"], input=source, text=True, check=True)
    return folder / "ops.so"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("library"), SOURCE)


@pytest.fixture
def correlate(library):
    return mgrt.load_op_library(library)["signal.correlate"]


@pytest.mark.gpu_sample
def test_a_library_operator_runs_eagerly_and_compiled(correlate, device):
    taps = mgrt.asarray(TAPS, device=device)
    compiled = mgrt.compile(lambda x: correlate(x.T.T[:, ::-1] + 1, taps) * 2, device=device)
    for x in (X, X[:, :5], X[:1, :4], X[:0]):
        eager = correlate(mgrt.asarray(x, device=device), taps)
        np.testing.assert_array_equal(eager.numpy(), correlated(x))
        np.testing.assert_array_equal(compiled(x), correlated(x[:, ::-1] + 1) * 2)


def test_a_library_operator_runs_on_a_queue(correlate):
    result = correlate(mgrt.asarray(X, device="cpu0"), TAPS)
    np.testing.assert_array_equal(result.numpy(), correlated(X))


CUDA_LIBRARY = """
#include <mgrt/op.h>
const void *seen[3];
static const char *cpu(const mgrt_array *y, const mgrt_array *x) { return "on the host"; }
static const char *cuda(const mgrt_array *y, const mgrt_array *x, int device, void *stream) {
    seen[0] = y->data, seen[1] = x->data, seen[2] = stream;
    return x->shape[1] == 6 && y->size == 12 && device == 0 ? "on the device" : "misled";
}
static const mgrt_op ops[] = {{"where_am_i", "float32[...] -> float32[...]", cpu, cuda}};
MGRT_OP_LIBRARY(ops)
"""


@pytest.mark.gpu_sample
def test_each_node_calls_its_own_kernel(tmp_path, device):
    library, x = build(tmp_path, CUDA_LIBRARY), mgrt.asarray(X, device=device)
    (operator,) = mgrt.load_op_library(library).values()
    with pytest.raises(mgrt.Error, match="on the host" if device == "cpu" else "on the device"):
        operator(x)
    if device != "cpu":
        output, given, stream = (ctypes.c_void_p * 3).in_dll(ctypes.CDLL(library), "seen")
        assert output and given and stream == x.device.__cuda_stream__()[1]


def test_python_operators_are_saved_by_name(tmp_path):
    def define():
        host = mgrt.define_host_op(np.cumsum, "float32[n] -> float32[n]", name="running")
        return host, mgrt.define_elementwise(lambda x: x * x, name="squared")

    graph, (running, squared) = mgrt.Graph(), define()
    graph.compile([squared(running(graph.input("x", ("n",), "float32")))]).save(tmp_path / "saved")
    forget_operators()
    define()
    assert mgrt.load(tmp_path / "saved")(TAPS)[0].tolist() == [1, 1, 4]


def test_a_library_operator_is_an_ordinary_step(correlate):
    compiled = mgrt.compile(lambda x: correlate(x, TAPS))
    assert "signal.correlate" in compiled.executable(X).ops
    assert compiled.executable(X).prepare(X).program.script is None


def test_a_failing_kernel_raises_only_if_it_is_reached(correlate):
    @mgrt.compile
    def function(taken, taps):
        return mgrt.cond(taken, lambda: correlate(X, taps), lambda: mgrt.zeros((2, 4), dtype="f4"))

    np.testing.assert_array_equal(function(np.array(True), TAPS), correlated(X))
    assert not function(np.array(False), TAPS * np.nan).any()
    with pytest.raises(mgrt.Error, match=r"signal\.correlate: a tap is NaN"):
        function(np.array(True), TAPS * np.nan)


@pytest.mark.parametrize("x", [X.astype(np.float64), X[0, 0], X[:, :1]])
def test_inputs_must_fit_the_signature(correlate, x):
    with pytest.raises(mgrt.GraphError, match=r"signal\.correlate"):
        correlate(x, TAPS)


def test_a_library_operator_takes_a_gradient(library):
    def vjp(grad, x, taps, y):
        margin = mgrt.zeros((2, 2), dtype=x.dtype)
        return correlate(mgrt.concat([margin, grad, margin], axis=1), taps[::-1]), None

    (correlate,) = mgrt.load_op_library(library, vjps={"signal.correlate": vjp}).values()
    gradient = mgrt.grad(lambda x: mgrt.sum(correlate(x, TAPS)))(X)
    np.testing.assert_array_equal(gradient, [[1, -1, 2, 2, 1, 3]] * 2)


def test_a_missing_gradient_is_named(correlate):
    with pytest.raises(mgrt.GraphError, match=r"signal\.correlate has no gradient"):
        mgrt.grad(lambda x: mgrt.sum(correlate(x, TAPS)))(X)


def test_a_file_names_the_operator_and_loads_no_library(correlate, library, tmp_path):
    graph = mgrt.Graph()
    executable = graph.compile([correlate(graph.input("x", ("b", "n"), "float32"), TAPS)])
    executable.save(tmp_path / "saved")
    forget_operators()
    with pytest.raises(mgrt.ModelError, match=r"signal\.correlate"):
        mgrt.load(tmp_path / "saved")
    mgrt.load_op_library(library)
    np.testing.assert_array_equal(mgrt.load(tmp_path / "saved")(X)[0], correlated(X))


def test_an_onnx_model_finds_an_operator_by_its_onnx_name(correlate, tmp_path):
    parser = pytest.importorskip("onnx.parser")
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18, "example" : 1]>
        filter (float[2, N] x, float[3] taps) => (float[2, M] y) { y = example.Correlate(x, taps) }
    """)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    np.testing.assert_array_equal(mgrt.load(tmp_path / "model.onnx")(X, TAPS)[0], correlated(X))


def with_second(entry):
    return SOURCE.replace('"example::Correlate"},', f'"example::Correlate"}}, {entry}')


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (with_second('{"add", "int8[] -> int8[]", correlate}'), "already an operator named 'add'"),
        (with_second('{"other", "int8[n] -> int8[m]", correlate}'), "m is not a size"),
        (with_second('{"other", "int8[] -> int8[]"}'), "operator 1 lacks"),
        ("long* mgrt_op_library(void) { static long table[] = {7}; return table; }", "version 7"),
        ("int unrelated;", "no function mgrt_op_library"),
    ],
    ids=["clash", "signature", "kernel", "version", "entry"],
)
def test_a_bad_library_registers_nothing(tmp_path, source, message):
    before = mgrt.registered_ops()
    with pytest.raises(mgrt.Error, match=message):
        mgrt.load_op_library(build(tmp_path, source))
    assert mgrt.registered_ops() == before


def test_a_missing_or_foreign_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.so"):
        mgrt.load_op_library(tmp_path / "absent.so")
    with pytest.raises(mgrt.Error, match="cannot load the operator library"):
        mgrt.load_op_library(__file__)


def test_ids_depend_on_names_alone(correlate):
    ids = mgrt.registered_ops()
    assert ids["add"] == 0xFD16220FC35A9E7E
    assert "signal.correlate" in ids and len(set(ids.values())) == len(ids)


def test_an_elementwise_operator_fuses_and_has_a_gradient():
    @mgrt.define_elementwise
    def bump(x, width):
        return mgrt.where(abs(x) < width, 1 - x * x, 0)

    x = np.linspace(-2, 2, 9, dtype=np.float32)
    np.testing.assert_array_equal(bump(x, 1.0).numpy(), np.maximum(1 - x * x, 0))
    assert len(mgrt.compile(lambda x: bump(x + 1, 1.0) * 2).executable(x).ops) == 1
    gradient = mgrt.grad(lambda x: mgrt.sum(bump(x, 1.0)))(x)
    np.testing.assert_array_equal(gradient, np.where(abs(x) < 1, -2 * x, 0))
    assert mgrt.define_elementwise(lambda x, y: x, name="first")(x[:1], x).shape == (9,)
    with pytest.raises(mgrt.GraphError, match="not elementwise"):
        mgrt.define_elementwise(lambda x: x - mgrt.sum(x), name="centred")(x)


@pytest.mark.gpu_sample
def test_a_host_operator_calls_python_at_each_run(device):
    interpolate = mgrt.define_host_op(
        np.interp, "float32[...], float32[k], float32[k] -> float32[...]"
    )
    compiled = mgrt.compile(lambda x: interpolate(x / 64, TAPS[1:], TAPS[:2]) + 1, device=device)
    for x in (X, X[:, :3] + 1):
        expected = np.interp(x / 64, TAPS[1:], TAPS[:2]) + 1
        np.testing.assert_allclose(compiled(x), expected, atol=1e-6)


def test_a_host_operator_is_held_to_its_signature():
    scale = mgrt.define_host_op(
        lambda x, by: x[:3] * by, "float32[n], float32[] -> float32[n]", name="a"
    )
    np.testing.assert_array_equal(scale(TAPS, 2).numpy(), TAPS * 2)
    with pytest.raises(mgrt.GraphError, match=r"returned float32 \(3,\)"):
        scale(X[0], 2)


def test_an_operator_pickles_as_its_name():
    double = mgrt.define_elementwise(lambda x: x + x, name="double")
    pickled = pickle.dumps(double)
    assert pickle.loads(pickled) is double is copy.deepcopy(double)
    forget_operators()
    with pytest.raises(mgrt.GraphError, match="no operator named 'double'"):
        pickle.loads(pickled)
