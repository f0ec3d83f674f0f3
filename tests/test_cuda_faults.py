"""CUDA under strain: callers' captures and streams, failing driver calls and callbacks."""

import gc
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest
import standin
from numpy.testing import assert_allclose, assert_array_equal
from queues import needs_cuda, open_node, stalled

import mgrt

driver = pytest.importorskip("cuda.bindings.driver")
pytestmark = needs_cuda

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
WEIGHTS = np.ones((3, 3), np.float32)
OUT_OF_MEMORY, UNKNOWN = 2, 999


@pytest.fixture
def gpu():
    return open_node("gpu0")


@pytest.fixture
def standin_gpu(gpu):
    if standin.activate():
        pytest.skip("only the stand-in driver counts its objects and fails on request")
    return gpu


def call(node, function, *arguments):
    """A call of the driver, as the user's own code would make it."""
    status, *results = node.gpu.call(function, *arguments)
    assert int(status) == 0
    return results[0] if results else None


def new_stream(node):
    return int(call(node, driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING))


def layers(x):
    return abs(x @ WEIGHTS) @ WEIGHTS


# A caller's capture


@contextmanager
def capturing(node, stream):
    """In the strictest mode. The capture must still be valid at the end."""
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    call(node, driver.cuStreamBeginCapture, stream, mode)
    try:
        yield
    finally:
        call(node, driver.cuGraphDestroy, call(node, driver.cuStreamEndCapture, stream))


def test_calls_on_a_capturing_stream_are_refused_and_leave_the_capture_valid(gpu):
    stream = new_stream(gpu)
    node = mgrt.cuda.wrap_stream(stream)
    x, warm = mgrt.asarray(VALUES, device=node), mgrt.compile(layers, device=node)
    warm(x), warm(VALUES), x + x
    actions = [lambda: warm(x), lambda: warm(VALUES), lambda: x + x, x.numpy, node.synchronize]
    actions += [lambda: mgrt.compile(layers)(x), lambda: mgrt.asarray(VALUES, device=node)]
    actions += [node.record_event, lambda: node.add_callback(int), lambda: x.to_device(gpu)]
    with capturing(gpu, stream):
        for action in actions:
            with pytest.raises(mgrt.DeviceError, match="a CUDA graph is being captured"):
                action()
        node.allocator.trim()
    assert_array_equal(warm(x).numpy(), layers(VALUES))


def test_work_on_another_stream_runs_at_once_and_spoils_no_capture(gpu):
    with capturing(gpu, new_stream(gpu)):
        assert_array_equal(mgrt.compile(layers, device=gpu)(VALUES), layers(VALUES))
        gc.collect()
        gpu.empty_cache()
    strict = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert driver.cuThreadExchangeStreamCaptureMode(strict)[1] == strict


def test_a_node_that_a_handshake_has_drawn_into_a_capture_refuses(gpu):
    stream, x = new_stream(gpu), mgrt.asarray(VALUES, device=gpu)
    event = call(gpu, driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    (x + x).numpy()
    with capturing(gpu, stream):
        with pytest.raises(mgrt.DeviceError, match="being captured"):
            x.__dlpack__(stream=stream)
        call(gpu, driver.cuEventRecord, event, stream)
        call(gpu, driver.cuStreamWaitEvent, gpu.__cuda_stream__()[1], event, 0)
        with pytest.raises(mgrt.DeviceError, match="being captured"):
            x + x
    assert_array_equal((x + x).numpy(), 2 * VALUES)


def test_an_export_may_be_dropped_during_a_capture(gpu):
    x, function = mgrt.asarray(VALUES, device=gpu), mgrt.compile(layers)
    held = [function(x).__dlpack__(stream=new_stream(gpu)), function]
    del function
    with capturing(gpu, new_stream(gpu)):
        held.clear()
        gc.collect()
    assert_array_equal((x + x).numpy(), 2 * VALUES)


# DLPack's streams


def test_a_dropped_export_is_not_reused_while_any_stream_may_read_it(gpu):
    x, side = mgrt.asarray(VALUES, device=gpu), mgrt.cuda.wrap_stream(new_stream(gpu))
    result, seen = x * 3.0, mgrt.empty(VALUES.shape, device=side)
    capsule, stream = result.__dlpack__(), side.__cuda_stream__()[1]
    target, source = (each.__cuda_array_interface__["data"][0] for each in (seen, result))
    gpu.synchronize()
    with stalled(side):
        call(gpu, driver.cuMemcpyDtoDAsync, target, source, VALUES.nbytes, stream)
        del result, capsule
        later = [x * 5.0 for _ in range(3)]
    assert_array_equal(later[-1].numpy(), 5 * VALUES)
    assert_array_equal(seen.numpy(), 3 * VALUES)


def test_a_dropped_export_makes_way_under_a_limit(gpu):
    gc.collect()
    gpu.empty_cache()
    before = mgrt.env.memory_used(gpu)
    mgrt.env.set_memory_limit(gpu, before + (3 << 19))
    try:
        for _ in range(3):
            mgrt.empty(1 << 20, dtype=np.uint8, device=gpu).__dlpack__()
    finally:
        mgrt.env.set_memory_limit(gpu, None)
    gpu.synchronize()
    assert mgrt.env.memory_used(gpu) <= before


@pytest.mark.parametrize("given", [None, -1, 1, 2, "handle"])
def test_an_export_gives_finished_data_on_the_consumers_stream(gpu, given):
    x = mgrt.asarray(VALUES, device=gpu)
    (x * 7.0).numpy()
    given = new_stream(gpu) if given == "handle" else given
    # With -1 the consumer sees to the order itself, as it does by using the producer's stream.
    stream = {None: 1, -1: gpu.__cuda_stream__()[1]}.get(given, given)
    with stalled(gpu):
        result = x * 3.0
        capsule = result.__dlpack__(stream=given)
    seen, (address, _) = np.empty_like(VALUES), result.__cuda_array_interface__["data"]
    call(gpu, driver.cuMemcpyDtoHAsync, seen.ctypes.data, address, seen.nbytes, stream)
    call(gpu, driver.cuStreamSynchronize, stream)
    assert_array_equal(seen, 3 * VALUES)
    del capsule


class Producer:
    """Another library's array, which mgrt can know only through the protocol."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize(
    "consume",
    [lambda x: mgrt.from_dlpack(x) + 1, lambda x: mgrt.add(x, 1), mgrt.compile(lambda x: x + 1)],
    ids=["from_dlpack", "eager", "compiled"],
)
def test_a_producer_that_is_still_writing_is_waited_for(gpu, consume):
    side = mgrt.cuda.wrap_stream(new_stream(gpu))
    x = mgrt.asarray(VALUES, device=side)
    consume(Producer(x * 7.0)).numpy()
    with stalled(side):
        result = consume(Producer(x * 3.0))
    assert_array_equal(result.numpy(), 3 * VALUES + 1)


# Leaks and failures


def settled(*nodes):
    """The driver's objects and mgrt's live bytes, once all that can be freed has been."""
    for _ in range(2):
        gc.collect()
        for node in nodes:
            node.synchronize()
        mgrt.session.device.use()
        mgrt.session.device.close(force=True)
    reserved = sum(node.memory_stats()["reserved_bytes"] for node in nodes)
    return standin.live(), mgrt.env.memory_used("device"), reserved


def test_what_a_callback_frees_is_given_back_afterwards(standin_gpu, capfd):
    def run_and_free_in_a_callback():
        held = [mgrt.compile(layers, device=standin_gpu)]
        held += [mgrt.empty((size,), device=standin_gpu) for size in (1 << 10, 1 << 21)]
        held[0](np.ones((5000, 3), np.float32))

        def free():
            held.clear()
            gc.collect()
            mgrt.session.device.close(force=True)

        standin_gpu.add_callback(free)
        standin_gpu.synchronize()

    run_and_free_in_a_callback()
    before = settled(standin_gpu)
    run_and_free_in_a_callback()
    standin_gpu.synchronize()
    assert standin_gpu.memory_stats()["reserved_bytes"] < before[2] + (1 << 12)
    assert settled(standin_gpu) == before and capfd.readouterr().err == ""


def compiled_runs(node):
    function = mgrt.compile(layers, device=node)
    assert_array_equal(function(VALUES), layers(VALUES))
    for scale in (1, 2):
        x = mgrt.asarray(VALUES * scale, device=node)
        assert_array_equal(function(x).numpy(), layers(VALUES * scale))


def streams_and_pages(node):
    large = np.arange(1_100_000, dtype=np.float32)
    moved = mgrt.asarray(large, device=node).to_device("gpu0:1").to_device("gpu1")
    ran = []
    moved.device.add_callback(lambda: ran.append(True))
    assert_array_equal(moved.numpy(), large)
    assert ran


def checked_runs(node):
    x = mgrt.asarray(VALUES, device=node)
    assert_array_equal(x[mgrt.asarray(np.array([1, 0]), device=node)].numpy(), VALUES[::-1])
    assert_array_equal(mgrt.from_dlpack(Producer(x + x)).numpy(), 2 * VALUES)


def library_product(node):
    a = np.ones((32, 32), np.float32)
    assert_allclose(mgrt.compile(lambda a: a @ a, device=node)(a), a @ a)


@pytest.mark.parametrize("error", [UNKNOWN, pytest.param(OUT_OF_MEMORY, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "scenario",
    [
        compiled_runs,
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in (streams_and_pages, checked_runs, library_product)
        ),
    ],
)
def test_each_driver_call_may_fail(standin_gpu, scenario, error, monkeypatch):
    for name, value in [("SIDE", 16), ("DEPTH", 8), ("TERMS", 1)]:
        monkeypatch.setattr(f"mgrt._core.cuda.blas.LEAST_{name}", value)
    nodes = [standin_gpu, open_node("gpu0:1"), open_node("gpu1")]
    scenario(standin_gpu)
    gc.collect()
    gc.freeze()  # which makes the many collections quick
    before, messages = settled(*nodes), []
    try:
        for number in count(1):
            standin.driver.standin_plan_failure(number, error)
            try:
                scenario(standin_gpu)
            except (mgrt.DeviceError, mgrt.OutOfMemoryError) as failure:
                messages.append(str(failure))
            if not standin.driver.standin_plan_failure(0, 0):
                break
            scenario(standin_gpu)
            assert settled(*nodes) == before, (number, messages[-1:])
    finally:
        standin.driver.standin_plan_failure(0, 0)
        gc.unfreeze()
    assert len(messages) > 10
    assert all("could not" in each or "cannot allocate" in each for each in messages), messages
