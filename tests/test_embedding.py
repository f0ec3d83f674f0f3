"""mgrt.api: bindings, from Python, from C and from other Cython projects."""

import ctypes
import gc
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from test_packaging import checkout, run  # noqa: F401

import mgrt
from mgrt.api import BoundRun

HERE = Path(__file__).parent
X = np.arange(4, dtype=np.float32)
needs_cc = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="it builds a library for Linux"
)


def doubled():
    return mgrt.compile(lambda x: x * 2)


def test_c_runs_a_binding_that_outlives_its_function():
    x, y, total = X.copy(), np.zeros_like(X), mgrt.zeros(4, dtype=mgrt.float32)

    def accumulate(x):
        total[...] += x
        return total * 2

    bound = BoundRun(mgrt.compile(accumulate), [x], [y])
    gc.collect()
    function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(bound.function)
    assert bound.native and function(bound.context) == 0
    x += 1
    assert function(bound.context) == 0 and bound.failure() is None
    np.testing.assert_array_equal(y, 4 * X + 2)


@pytest.mark.parametrize("looped", [False, True])
def test_a_failed_check_leaves_the_binding_usable(looped):
    def pick(x, indices):
        if looped:
            return mgrt.scan(lambda carry, i: (carry, x[i]), x[0], indices)[1]
        return x[indices]

    indices, y = np.array([1, 9]), np.zeros(2, np.float32)
    bound = BoundRun(mgrt.compile(pick), [X, indices], [y])
    with pytest.raises(IndexError, match="9"):
        bound()
    indices[1] = 3
    bound()
    assert bound.native and y.tolist() == [1, 3]


def test_dynamic_sizes_go_through_python():
    x, y = X.copy(), np.zeros(3, np.float32)
    bound = BoundRun(mgrt.compile(lambda x: x[x > 0]), [x], [y])
    bound()
    assert not bound.native and y.tolist() == [1, 2, 3]
    x[0] = 1
    with pytest.raises(mgrt.GraphError, match=r"\(4,\)"):
        bound()


@pytest.mark.gpu_sample
def test_a_binding_runs_on_any_node(device):
    x, y = mgrt.asarray(X, device=device), mgrt.zeros(4, dtype=mgrt.float32, device=device)
    BoundRun(doubled(), [x], [y])()
    np.testing.assert_array_equal(y.numpy(), X * 2)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ([X], [X], "output 0, which shares memory with input 0"),
        ([X], [], "0 outputs for 1 results"),
        ([X], [np.zeros(5, np.float32)], r"float32 of shape \(4,\)"),
        ([X], [np.zeros(4)], "not float64"),
        ([X], [np.frombuffer(bytes(16), np.float32)], "read-only"),
        ([X[::-1]], [X.copy()], "input 0 must be contiguous"),
        ([X.astype(">f4")], [X.copy()], "byte order"),
        ([1.0], [X.copy()], "input 0 must be an array"),
        (X, [X.copy()], "list or tuple"),
    ],
)
def test_bad_buffers_are_refused(inputs, outputs, message):
    with pytest.raises((mgrt.GraphError, TypeError, ValueError), match=message):
        BoundRun(doubled(), inputs, outputs)


def test_a_native_run_refuses_arrays_of_another_node():
    graph = mgrt.Graph()
    executable = graph.compile([graph.input("x", (4,), mgrt.float32, device="cpu") + 1])
    queued = mgrt.asarray(X, device="cpu0", copy=True)
    with pytest.raises(mgrt.DeviceError, match="input 0 is on cpu0"):
        BoundRun(executable, [queued], [X.copy()])
    with pytest.raises(mgrt.DeviceError, match="output 0 is on cpu0"):
        BoundRun(executable, [X], [queued])


PROBE = """
import ctypes, json, sys, numpy as np, mgrt
from mgrt.api import BoundRun
probe, x = ctypes.CDLL(sys.argv[1]), np.ones((256, 256), np.float32)
functions = {
    "line": lambda x: mgrt.tanh(x @ x) @ x,
    "loop": lambda x: mgrt.scan(lambda total, row: (total * 0.5 + row, total), x[0], x)[1],
    "dynamic": lambda x: mgrt.reshape(x[x > 0], (256, 256)),
}
seen = {"control": probe.makes_system_calls(probe.ask_for_the_parent, None)}
for name, function in functions.items():
    bound = BoundRun(mgrt.compile(function), [x], [np.empty_like(x)])
    call = ctypes.c_void_p(bound.function), ctypes.c_void_p(bound.context)
    seen[name] = [bound.native and probe.makes_system_calls(*call), probe.count_calls(*call)]
print(json.dumps(seen))
"""


@needs_cc
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it interposes glibc's allocator")
@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer has the allocator already")
def test_a_run_makes_no_allocation_lock_or_system_call(tmp_path):
    library = tmp_path / "interposer.so"
    run("cc", "-shared", "-fPIC", HERE / "interposer.c", "-o", library, "-ldl", cwd=tmp_path)
    command, preloaded = [sys.executable, "-c", PROBE, library], {"LD_PRELOAD": str(library)}
    seen = json.loads(subprocess.check_output(command, env=os.environ | preloaded, cwd=HERE.parent))
    assert seen["line"][1] == seen["loop"][1] == 0 and seen["dynamic"][1] > 0
    if seen["control"] < 0:
        pytest.skip("there is no seccomp here; allocations and locks were checked")
    assert (seen["control"], seen["line"][0], seen["loop"][0]) == (1, 0, 0)


def build_consumer(folder, include):
    source, library = folder / "consumer.c", folder / "consumer.so"
    shutil.copy(HERE / "consumer.pyx", folder)
    run(sys.executable, "-m", "cython", "-I", include, "consumer.pyx", "-o", source, cwd=folder)
    headers = sysconfig.get_path("include")
    run("cc", "-shared", "-fPIC", "-I", headers, source, "-o", library, cwd=folder)
    spec = importlib.util.spec_from_file_location("consumer", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def consumer(tmp_path_factory):
    return build_consumer(tmp_path_factory.mktemp("consumer"), mgrt.get_include())


@needs_cc
def test_a_consumer_moves_buffers_and_reads_messages(consumer):
    y, other = np.zeros(1, np.float32), np.array([2, 7])
    bound = BoundRun(mgrt.compile(lambda x, i: x[i]), [X, np.array([0])], [y])
    assert consumer.run_moved(bound, 1, other.ctypes.data) is None and y[0] == 2
    assert consumer.run_moved(bound, 1, other[1:].ctypes.data).startswith("IndexError")
    assert "no array" in consumer.run_moved(bound, 3, other.ctypes.data)
    assert "aligned" in consumer.run_moved(bound, 1, other.ctypes.data + 1)


@needs_cc
@pytest.mark.gpu_sample
def test_a_consumer_wraps_and_allocates(consumer, device):
    view = mgrt.asarray(X, device=device)[::-2]
    assert consumer.rewrapped(view).numpy().tolist() == [3, 1]
    made = consumer.vector(device, 5)
    assert (made.shape, made.dtype, made.device) == ((5,), np.float64, view.device)
    with pytest.raises(ValueError, match="negative size"):
        consumer.vector(device, -1)
    with pytest.raises(TypeError, match="expected a Tensor"):
        consumer.rewrapped(X)
    if device == "cpu":
        with pytest.raises(TypeError, match="no CUDA stream"):
            consumer.stream_of(device)
    else:
        assert consumer.stream_of(device) == view.device.__cuda_stream__()[1]


@needs_cc
@pytest.mark.full
def test_a_consumer_of_another_version_fails_to_import(tmp_path):
    interface = Path(mgrt.get_include(), "mgrt/api.pxd").read_text()
    (tmp_path / "mgrt").mkdir()
    (tmp_path / "mgrt/__init__.pxd").touch()
    (tmp_path / "mgrt/api.pxd").write_text(interface.replace("mgrt_api_1", "mgrt_api_0"))
    with pytest.raises(TypeError, match="mgrt_api_0"):
        build_consumer(tmp_path, tmp_path)


USE_EXAMPLE = """
import threading, numpy as np, mgrt
from cartpole import learner, simulator
weights, record, calls = learner.learn(threads=2)
assert record > 400 and calls > 1_000_000, (record, calls)

# This policy pushes right only if it sees a mixture of two sets of weights.
torn = mgrt.compile(lambda weights, state: state[:1] * 0 + (mgrt.max(weights) - mgrt.min(weights)))
sets = [np.full(1 << 16, value, np.float32) for value in (1, 2)]
mailbox, done = simulator.Mailbox(sets[0]), threading.Event()
def publish():
    while not done.wait(1e-4):
        sets.reverse()
        mailbox.publish(sets[0])
threading.Thread(target=publish, daemon=True).start()
starts = learner.random_starts(np.random.default_rng(0), 2000)
lengths = simulator.Simulator(torn, mailbox, 2).run(starts)
done.set()
assert (lengths == simulator.run_through_python(lambda state: 0, starts)).all()
"""


@needs_cc
@pytest.mark.full
def test_the_example_builds_against_the_installed_wheel(checkout, tmp_path):  # noqa: F811
    run(sys.executable, "-m", "build", "--wheel", cwd=checkout)
    (wheel,) = (checkout / "dist").iterdir()
    shutil.move(checkout / "examples/embedding", tmp_path / "example")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", wheel, "cython", "setuptools>=77", cwd=tmp_path)
    shutil.rmtree(checkout)
    run(python, "-m", "pip", "install", "--no-build-isolation", "./example", cwd=tmp_path)
    assert run(python, "-c", USE_EXAMPLE + "print('passed')", cwd=tmp_path) == "passed\n"
