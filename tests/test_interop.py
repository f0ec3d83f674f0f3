"""Other libraries' arrays, streams and kernels."""

import gc
import weakref

import numpy as np
import pytest
import standin
from numpy.testing import assert_array_equal
from queues import needs_cuda, open_node, run_script, stalled

import mgrt

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
AXPY = """
#include "intrinsics.cuh"
extern "C" __global__ void axpy(float* y, const float* x, long long a, long long count) {
    await_inputs();
    const long long i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] += a * x[i];
}
"""


@pytest.fixture
def gpu():
    return open_node("gpu0")


@pytest.fixture
def real_gpu(gpu):
    if not standin.activate():
        pytest.skip("other libraries do not run on the stand-in driver")
    return gpu


class Foreign:
    """A Tensor that mgrt does not recognise, and the streams that its consumers have named."""

    def __init__(self, tensor):
        self.tensor, self.streams = tensor, []
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **options):
        self.streams.append(options.get("stream"))
        return self.tensor.__dlpack__(**options)


def test_numpy_shares_with_a_cpu_queue_after_its_work():
    x = mgrt.asarray(VALUES, device="cpu0", copy=False)
    doubled = x + x
    shared = np.from_dlpack(doubled.T)
    assert_array_equal(shared, 2 * VALUES.T)
    assert np.shares_memory(shared, doubled.numpy()) and np.shares_memory(x.numpy(), VALUES)
    assert not np.from_dlpack(mgrt.broadcast_to(x, (2, 2, 3))).flags.writeable


@pytest.mark.full
@pytest.mark.parametrize("name", ["cpu", "cpu0"])
def test_pytorch_shares_host_memory_both_ways(name):
    torch = pytest.importorskip("torch")
    x = mgrt.asarray(VALUES, device=name, copy=True)
    theirs = torch.from_dlpack(x.T)
    theirs += 1
    mgrt.from_dlpack(theirs)[...] *= 2
    assert_array_equal(x.numpy(), 2 * (VALUES + 1))


@needs_cuda
def test_the_handshake_orders_the_consumer_after_the_producer(gpu):
    x = mgrt.asarray(VALUES, device=open_node("gpu0:1"))
    (x + x).numpy()
    with stalled(x.device):
        foreign = Foreign((x + x).T)
        imported = mgrt.from_dlpack(foreign)
    assert foreign.streams == [gpu.__cuda_stream__()[1]] and imported.device is gpu
    assert (
        imported.__cuda_array_interface__["data"] == foreign.tensor.__cuda_array_interface__["data"]
    )
    assert_array_equal(imported.numpy(), 2 * VALUES.T)


@needs_cuda
def test_an_import_is_kept_until_its_last_use_has_ended(gpu):
    x = mgrt.asarray(VALUES, device=open_node("gpu0:1"))
    imported = mgrt.from_dlpack(Foreign(x + x))
    (imported + imported).numpy()
    with stalled(gpu):
        result = imported + imported
        del imported
        gc.collect()
        reused = x + x + x
    assert_array_equal(reused.numpy(), 3 * VALUES)
    assert_array_equal(result.numpy(), 4 * VALUES)


@needs_cuda
def test_the_read_only_flag_and_host_copies_cross_from_a_gpu(gpu):
    x = mgrt.asarray(VALUES, device=gpu)
    assert not mgrt.from_dlpack(Foreign(mgrt.broadcast_to(x, (2, 2, 3)))).writable
    assert_array_equal(np.from_dlpack(x, device="cpu"), VALUES)
    with pytest.raises(BufferError):
        np.from_dlpack(x, device="cpu", copy=False)
    with pytest.raises(ValueError, match="not a DLPack stream"):
        x.__dlpack__(stream=0)


@needs_cuda
def test_the_cuda_array_interface_describes_a_view(gpu):
    x = mgrt.asarray(VALUES, device=gpu)
    address, read_only = x.__cuda_array_interface__["data"]
    assert not read_only and x.__cuda_array_interface__["strides"] is None
    assert x[:, 1:].__cuda_array_interface__ == {
        "version": 3,
        "shape": (2, 2),
        "typestr": "<f4",
        "data": (address + 4, False),
        "strides": (12, 4),
        "stream": gpu.__cuda_stream__()[1],
    }
    assert not hasattr(mgrt.asarray(VALUES), "__cuda_array_interface__")


@needs_cuda
def test_pytorch_shares_gpu_memory_both_ways(real_gpu):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.zeros(1 << 22, device="cuda")
        torch.cuda._sleep(50_000_000)
        theirs += 1
        ours = mgrt.from_dlpack(theirs)
    back = torch.from_dlpack(ours + ours)
    assert (back == 2).all() and torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()


@needs_cuda
def test_cupy_reads_the_cuda_array_interface(real_gpu):
    cupy = pytest.importorskip("cupy")
    x = mgrt.asarray(VALUES, device=real_gpu)
    assert_array_equal(cupy.asarray((x + x).T).get(), 2 * VALUES.T)


@needs_cuda
def test_a_node_wraps_a_callers_stream(gpu):
    from cuda.bindings import driver

    flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    handle = int(gpu.gpu.call(driver.cuStreamCreate, flags)[1])
    node, ran = mgrt.cuda.wrap_stream(handle), []
    assert node.__cuda_stream__() == (0, handle) and mgrt.CompNode(str(node)) is node
    assert mgrt.cuda.wrap_stream(handle) is node and mgrt.cuda.wrap_stream(gpu) is gpu
    x = mgrt.asarray(VALUES, device=node)
    doubled = x + x
    node.add_callback(lambda: ran.append(True))
    gpu.gpu.call(driver.cuStreamSynchronize, handle)
    assert ran
    assert_array_equal(doubled.numpy(), 2 * VALUES)


@needs_cuda
def test_a_users_kernel_runs_in_queue_order(gpu):
    axpy = mgrt.cuda.compile_kernel(AXPY, "axpy")
    x = mgrt.asarray(VALUES, device=gpu)
    y = x + x
    axpy.launch(2, 4, y, x, -5, np.int64(6))
    assert_array_equal((y + x).numpy(), -2 * VALUES)
    with pytest.raises(TypeError, match="takes 4 arguments, not 2"):
        axpy.launch(1, 1, y, x)
    with pytest.raises(TypeError, match="argument 3 of axpy has 8 bytes"):
        axpy.launch(1, 1, y, x, 1, np.int32(6))
    with pytest.raises(mgrt.DeviceError, match="cpu and gpu0"):
        axpy.launch(1, 1, y, mgrt.asarray(VALUES), 1, 6)
    with pytest.raises(mgrt.DeviceError, match="undefined"):
        mgrt.cuda.compile_kernel("__global__ void f() { g(); }", "f").launch(1, 1)


def test_trips_to_numpy_and_back_keep_only_the_first_array():
    first = np.arange(4.0)
    x = mgrt.asarray(first)
    for out in (mgrt.Tensor.numpy, np.asarray, lambda x: np.asarray(x)[::-1][::-1]):
        between = out(x)
        x, seen = mgrt.asarray(between), weakref.ref(between)
        del between
        assert seen() is None
    x += 1
    assert first.tolist() == [1, 2, 3, 4]
    seen = weakref.ref(first)
    del first
    assert seen() is not None


def test_a_long_chain_of_loans_is_freed_without_recursion():
    run_script("""
        x = mgrt.zeros(1000)
        used = mgrt.env.memory_used("host")
        for _ in range(100_000):
            x = mgrt.from_dlpack(np.from_dlpack(x))
        del x
        assert mgrt.env.memory_used("host") == used - 4000
    """)


def test_a_trace_cannot_read_a_tensor_through_dlpack():
    scale = mgrt.ones(1)
    with pytest.raises(mgrt.GraphError, match="cannot read a Tensor's elements"):
        mgrt.compile(lambda x: x * float(np.from_dlpack(scale)[0]))(np.ones(2))


@pytest.mark.parametrize("protocol", ["__array__", "__array_interface__"])
def test_what_numpy_can_convert_is_a_read_only_argument(protocol):
    array = np.arange(6.0).reshape(2, 3).T
    given = type("Frame", (), {protocol: getattr(array, protocol)})()
    result = mgrt.compile(lambda x: x * 2)(given)
    assert type(result) is np.ndarray
    assert_array_equal(result, array * 2)
    with pytest.raises(mgrt.GraphError, match="read-only"):
        mgrt.compile(lambda x: mgrt.add_update(x, x))(given)
    assert array.flags.writeable
