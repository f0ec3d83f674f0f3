"""Statistics, limits, the defragmenter and the leak detector."""

import gc
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import standin
from queues import GPUS, needs_cuda, open_node, room_for, run_script

import mgrt
from mgrt import env
from mgrt._core.intake import empty
from mgrt._core.memory import release_idle_memory

MIB = 1 << 20


@pytest.fixture(params=["cpu", "cpu0", *GPUS])
def node(request):
    node = open_node(request.param)
    node.synchronize()
    gc.collect()
    release_idle_memory()
    return node


def block(nbytes, node):
    return empty((nbytes,), np.uint8, node)


@pytest.mark.parametrize("nbytes", [MIB, 8 * MIB])
@pytest.mark.unguarded
def test_statistics_follow_a_block_back_to_the_system(node, nbytes):
    node.reset_peak_stats()
    before = node.memory_stats()

    def changes():
        return {
            name: n - before[name] for name, n in node.memory_stats().items() if n != before[name]
        }

    peaks = {"peak_bytes": nbytes, "peak_reserved_bytes": nbytes}
    tensor = block(nbytes, node)
    assert changes() == peaks | {"live_bytes": nbytes, "live_blocks": 1, "reserved_bytes": nbytes}
    del tensor
    cached = dict.fromkeys(["cached_bytes", "reserved_bytes", "largest_free_block"], nbytes)
    assert changes() == peaks | cached
    node.empty_cache()
    assert changes() == peaks
    node.reset_peak_stats()
    assert changes() == {}


@pytest.mark.parametrize("whole_group", [False, True])
def test_a_limit_is_exact_and_a_refusal_changes_nothing(node, whole_group):
    where = ("host" if node.addressable else "device") if whole_group else node
    with room_for(1000, where):
        kept, used = block(600, node), env.memory_used(where)
        stats = node.memory_stats()
        with pytest.raises(
            mgrt.OutOfMemoryError, match=f"401 bytes.*{used:,} are in use"
        ) as caught:
            block(401, node)
        error = caught.value
        assert (error.limit, error.in_use, error.requested) == (used + 400, used, 401)
        assert (env.memory_used(where), node.memory_stats()) == (used, stats)
        kept = [kept, block(400, node)]
        assert env.memory_used(where) == env.memory_limit(where)
    assert env.memory_limit(where) is None


@needs_cuda
def test_the_streams_of_a_device_share_its_limit():
    with room_for(1000, open_node("gpu0")), pytest.raises(mgrt.OutOfMemoryError, match="gpu0 is"):
        _ = block(600, "gpu0"), block(600, "gpu0:1")


def test_threads_cannot_go_over_a_limit_together(node):
    def attempt(_):
        try:
            return block(MIB, node)
        except mgrt.OutOfMemoryError:
            return None

    with room_for(10 * MIB, node), ThreadPoolExecutor(4) as threads:
        assert sum(tensor is not None for tensor in list(threads.map(attempt, range(40)))) == 10


def test_arenas_count_and_idle_ones_make_way(node):
    function = mgrt.compile(lambda x: mgrt.sum(x @ x @ x))
    x = mgrt.asarray(np.eye(64, dtype=np.float32), device=node)
    arena = function.executable(x).memory_plan().nbytes
    release_idle_memory()
    with room_for(arena - 1, node), pytest.raises(mgrt.OutOfMemoryError):
        function(x)
    with room_for(arena + 4, node):
        assert float(function(x)) == 64
        assert block(arena + 4, node).shape == (arena + 4,)


def test_bad_limits_are_refused():
    with pytest.raises(ValueError, match="host cannot be -1"):
        env.set_memory_limit("host", -1)
    with pytest.raises(TypeError):
        env.set_memory_limit("host", 1.5)
    with pytest.raises(mgrt.DeviceError, match="'disk'"):
        env.memory_used("disk")


@needs_cuda
@pytest.mark.unguarded
def test_pinned_memory_has_its_own_cache():
    node, values = open_node("gpu0"), np.ones(1 << 14)
    mgrt.asarray(values, device=node).numpy()
    stats, fetched = node.pinned_memory_stats(), mgrt.counters()["system_allocations"]
    assert stats["cached_bytes"] >= values.nbytes
    mgrt.asarray(values, device=node).numpy()
    assert mgrt.counters()["system_allocations"] == fetched
    release_idle_memory()
    assert node.pinned_memory_stats()["reserved_bytes"] <= stats["reserved_bytes"] - values.nbytes


@contextmanager
def capacity_for(nbytes, node):
    from cuda.bindings import driver

    if standin.activate():
        pytest.skip("filling a real GPU would starve the tests that run beside this one")
    _, free, total = node.gpu.call(driver.cuMemGetInfo)
    standin.set_capacity(0, total - free + nbytes)
    try:
        yield
    finally:
        standin.set_capacity(0, total)


@pytest.fixture(params=[room_for, capacity_for])
def device_with(request):
    """Gives `gpu0` with only so many bytes left, under a limit or on the device itself."""

    @contextmanager
    def capped(nbytes):
        node = open_node("gpu0")
        gc.collect()
        release_idle_memory()
        with request.param(nbytes, node):
            yield node
        release_idle_memory()

    return capped


@needs_cuda
def test_scattered_free_pages_make_one_block(device_with, caplog):
    with device_with(136 * MIB) as node, env.override(verbose=True):
        values = [np.full(8 * MIB, fill, np.uint8) for fill in range(16)]
        kept = [mgrt.asarray(array, device=node) for array in values][::2]
        addresses = [x.__cuda_array_interface__["data"] for x in kept]
        assert node.memory_stats()["largest_free_block"] == 8 * MIB
        large = mgrt.asarray(np.full(60 * MIB, 99, np.uint8), device=node)
        assert "remaps free pages" in caplog.text and (large.numpy() == 99).all()
        with pytest.raises(mgrt.OutOfMemoryError):
            block(60 * MIB, node)
        assert [x.__cuda_array_interface__["data"] for x in kept] == addresses
        assert all(np.array_equal(x.numpy(), v) for x, v in zip(kept, values[::2], strict=True))
        del kept, large


@needs_cuda
@pytest.mark.full
def test_growing_concatenations_fill_95_percent_of_a_device(device_with):
    piece = np.ones(12 * MIB // 8)
    join = mgrt.compile(lambda a, b: mgrt.concat([a, b]))
    for count in (2, 3, 4):  # so that no kernel is loaded once memory is short
        join(*(mgrt.asarray(part, device=open_node("gpu0")) for part in (np.ones(count), piece)))
    with device_with(252 * MIB) as node:
        node.reset_peak_stats()
        before, reserved = (node.memory_stats()[key] for key in ("live_bytes", "reserved_bytes"))
        part = chain = mgrt.asarray(piece, device=node)
        for _ in range(9):
            chain = join(chain, part)
        assert node.memory_stats()["peak_bytes"] - before >= 0.95 * 252 * MIB
        assert node.memory_stats()["peak_reserved_bytes"] - reserved <= 252 * MIB
        assert (chain.numpy() == 1).all()
        del chain, part


def test_the_leak_detector_lists_what_survives(node):
    unseen = block(5, node)
    with env.override(detect_leaks=True):
        block(6, node)
        kept, line = block(7, node), inspect.getsourcelines(block)[1] + 1
    assert env.leaks() == [(7, node.name, f"{__file__}:{line}")]
    del kept, unseen
    assert env.leaks() == []


def test_leaks_are_reported_at_exit():
    done = run_script("kept = mgrt.empty(100, dtype=mgrt.uint8)", MGRT_DETECT_LEAKS="1")
    assert done.stderr == "still allocated: 100 bytes on cpu, allocated at <string>:2\n"
