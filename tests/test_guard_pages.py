"""MGRT_GUARD_PAGES stops a kernel that goes one element too far, in every kind of buffer."""

import signal

import pytest
from queues import run_script

# Each kind of buffer has a dtype of its own. For each, a child process generates kernels in which
# every access to that dtype is off by one element, and the script prints how the child ended.
SCRIPT = """
    import os, resource
    from mgrt.backends.cpu.addressing import Addressing

    def function(x):
        temporary = mgrt.sort(x.astype(mgrt.int16))
        dynamic = mgrt.sort(mgrt.nonzero(x)[0].astype(mgrt.uint16))
        product = temporary.astype(mgrt.float64) @ weights
        return (product + dynamic.max()).astype(mgrt.uint32)

    def shifted(self, buffer, position, offset=None):
        is_victim = buffer.dtype == dtype and (dtype != "float64" or buffer.padded)
        return pointer(self, buffer, position + is_victim * {shift}, offset)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pointer, Addressing.pointer = Addressing.pointer, shifted
    x, weights = np.ones(37, np.float32), np.ones((37, 256))
    for kind, dtype in {kinds}.items():
        if os.fork() == 0:
            mgrt.env.cache_dir /= kind
            mgrt.compile(function, device={device!r})(x)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
KINDS = {
    "nothing": "int8",
    "NumPy input": "float32",
    "temporary": "int16",
    "dynamic temporary": "uint16",
    "packed constant": "float64",
    "result": "uint32",
}


@pytest.mark.parametrize(
    ("side", "shift", "device"),
    [
        ("end", 1, "cpu"),
        pytest.param("start", -1, "cpu", marks=pytest.mark.full),
        pytest.param("end", 1, "cpu0", marks=pytest.mark.full),
    ],
)
def test_a_kernel_that_is_off_by_one_is_stopped(side, shift, device, tmp_path):
    done = run_script(
        SCRIPT.format(shift=shift, kinds=KINDS, device=device),
        MGRT_GUARD_PAGES=side,
        MGRT_CACHE_DIR=str(tmp_path),
        ASAN_OPTIONS="handle_segv=0:detect_leaks=0",
    )
    ends = dict(zip(KINDS, map(int, done.stdout.split()), strict=True))
    assert ends.pop("nothing") == 0, done.stderr
    assert ends == dict.fromkeys(ends, -signal.SIGSEGV)


def test_numpy_can_still_grow_and_clear_its_arrays():
    script = """
        grown = np.arange(5)
        grown.resize(5000, refcheck=False)
        assert grown.sum() == 10 and not np.zeros(5000).any()
        assert np.isnan(mgrt.empty(3).numpy()).all() and mgrt.env.guard_pages == "start"
    """
    run_script(script, MGRT_GUARD_PAGES="start")


def test_a_bad_side_is_named():
    with pytest.raises(AssertionError, match="MGRT_GUARD_PAGES cannot be 'both'"):
        run_script("", MGRT_GUARD_PAGES="both")
