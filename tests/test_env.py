"""What each setting does, the facts about the machine, sessions and the print channel."""

import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from types import SimpleNamespace

import numpy as np
import pytest
from queues import GPUS, QUEUES, needs_cuda, open_node, run_script, stalled

import mgrt
from mgrt import env, session
from mgrt._core import probing
from mgrt._core.printing import channel
from mgrt._core.settings import SETTINGS
from mgrt.cli import main

TABLE = np.arange(8, dtype=np.float32)


@pytest.fixture(params=["cpu", "cpu0", *GPUS])
def node(request):
    return open_node(request.param)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_bad_value_is_an_error_that_names_the_setting(name):
    with pytest.raises(ValueError, match=f"env.{name} cannot be -1.5"):
        setattr(env, name, -1.5)


def test_unknown_and_read_only_names_are_refused():
    with pytest.raises(AttributeError, match="no setting 'max_thread'"):
        env.max_thread = 1
    with pytest.raises(AttributeError, match="read-only"):
        env.cpu_only = True


def test_threads_override_different_settings_at_once():
    def flip(name):
        before = getattr(env, name)
        for _ in range(500):
            with env.override(**{name: not before}):
                assert getattr(env, name) is not before
        return getattr(env, name) is before

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(flip, ["helpers", "tf32", "memory_reuse", "precision_boost"]))


def test_variables_set_flags_and_thread_counts():
    script = "print(mgrt.env.max_threads, mgrt.env.memory_reuse)"
    variables = {"OMP_NUM_THREADS": "5,2", "MGRT_MEMORY_REUSE": "off", "MGRT_MAX_THREADS": ""}
    assert run_script(script, **variables).stdout == "5 False\n"
    with pytest.raises(AssertionError, match="MGRT_DEBUG cannot be 'maybe'"):
        run_script("", MGRT_DEBUG="maybe")


def test_verbose_goes_through_logging(caplog):
    mgrt.CompNode("cpu7:1")
    with env.override(verbose=True):
        mgrt.CompNode("cpu7:2")
    assert caplog.messages == ["opened cpu7:2"]


def test_thread_settings_decide_how_many_workers_start():
    script = """
        from mgrt._core.pool import worker_count

        def workers_after(size, device="cpu", **settings):
            x = mgrt.asarray(np.ones(size, np.float32), device=device)
            with mgrt.env.override(**settings):
                assert ((x + x).numpy() == 2).all()
            return worker_count()

        print(
            workers_after(1 << 21, max_threads=4, elementwise_threshold=1 << 40),
            workers_after(1 << 21, max_threads=4, subarray_threshold=1 << 40),
            workers_after(1 << 14, max_threads=2),
            workers_after(1 << 14, max_threads=2, elementwise_threshold=100),
            workers_after(1 << 21, max_threads=4, max_op_threads=3),
            workers_after(1 << 21, max_threads=4),
            workers_after(1 << 21, "multithread3", max_threads=1),
        )
    """
    assert run_script(script).stdout == "0 0 0 1 2 3 5\n"


def test_debug_raises_at_the_failing_kernel(node):
    look_up = mgrt.compile(lambda indices: mgrt.take(TABLE, indices, axis=0))
    indices = mgrt.asarray(np.array([1, 9]), device=node)
    with env.override(debug=True), pytest.raises(IndexError, match=f"in step 0 .*take.* on {node}"):
        look_up(indices)
    node.synchronize()


def test_profiling_gives_a_table_and_a_trace(node, tmp_path, monkeypatch):
    ranges = []
    nvtx = SimpleNamespace(nvtxRangePushA=ranges.append, nvtxRangePop=lambda: ranges.append(None))
    monkeypatch.setattr(probing, "library", lambda _: nvtx)
    function = mgrt.compile(lambda x: abs(x) + 1, device=node)
    x = mgrt.asarray(TABLE, device=node)
    function(x)
    mgrt.profiler.clear()
    with env.override(profiling=True):
        results = function(x).numpy(), function(TABLE), (x + x).numpy()
    np.testing.assert_array_equal(results, [TABLE + 1, TABLE + 1, 2 * TABLE])
    (fused,) = function.executable(x).ops
    names = [fused, fused, "add"]
    rows = {tuple(line.split()[:3]) for line in mgrt.profiler.table().splitlines()[1:]}
    assert rows == {(fused, node.name, "2"), ("add", node.name, "1")}
    mgrt.profiler.save_trace(tmp_path / "trace.json")
    track, *spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert track["args"] == {"name": node.name} and [span["name"] for span in spans] == names
    assert spans[0]["ts"] < spans[1]["ts"] < spans[2]["ts"] and spans[0]["dur"] > 0
    expected = [] if node.addressable else [end for n in names for end in (n.encode(), None)]
    assert ranges == expected


def test_profiling_sees_each_round_of_a_loop(node):
    double_up = mgrt.compile(lambda x: mgrt.while_loop(lambda v: v < 100, lambda v: v + v, x))
    mgrt.profiler.clear()
    with env.override(profiling=True):
        assert int(double_up(mgrt.asarray(np.array(1), device=node))) == 128
    assert sum("add" in record.name for record in mgrt.profiler.records()) == 7


def test_denormals_are_flushed_only_in_kernels_and_only_on_request(node):
    tiny = np.full(1 << 20, 1e-40, np.float32)
    x = mgrt.asarray(tiny, device=node)
    assert (x + x).numpy().all()  # first, so that every cache has the same kernel unflushed
    with env.override(flush_denormals=True, max_threads=2):
        flushed = x + x
        assert (tiny + tiny).all()
    assert not flushed.numpy().any() and (x + x).numpy().all()


@pytest.mark.parametrize("dtype", [mgrt.float16, mgrt.bfloat16])
def test_precision_boost_gives_float32(dtype, node):
    x = mgrt.asarray(np.full((2, 2), 300, dtype), device=node)
    with env.override(precision_boost=True):
        results = [x * x, x @ x, mgrt.sum(x), -x[:0], mgrt.compile(lambda x: x * x)(x)]
    assert {result.dtype for result in results} == {mgrt.float32}
    assert float(results[0][0, 0]) == 90000 and (x * x).dtype == dtype


def test_default_float_reaches_every_node(node):
    with env.override(default_float="float64"):
        assert mgrt.ones(2, device=node).numpy().dtype == np.float64
    assert mgrt.ones(2, device=node).numpy().dtype == np.float32


def test_without_memory_reuse_the_arena_is_larger(node):
    def arena():
        function = mgrt.compile(lambda x: x @ x @ x @ x @ x, device=node)
        return function.executable(np.eye(16, dtype=np.float32)).memory_plan().nbytes

    with env.override(memory_reuse=False):
        wasteful = arena()
    assert wasteful > arena()


def test_the_dump_folder_gets_the_graph_and_the_source(node, tmp_path):
    with env.override(dump_dir=tmp_path / "dump"):
        mgrt.compile(lambda x: mgrt.tanh(x), device=node)(TABLE)
    texts = [path.read_text() for path in (tmp_path / "dump").iterdir()]
    kernel = "define " if node.addressable else "__global__"
    assert any("tanh" in text for text in texts) and any(kernel in text for text in texts)


# The machine


@needs_cuda
def test_asking_about_cuda_leaves_forking_safe():
    script = """
        import os
        count = mgrt.cuda.device_count()
        assert count == len(mgrt.env.capabilities) > 0 and not mgrt.env.cpu_only
        assert mgrt.cuda.is_built() and mgrt.cuda.version() >= (13, 0)
        assert "code=sm_%d%d" % mgrt.env.capabilities[0] in " ".join(mgrt.cuda.gencode())
        assert any((path / "cuda.h").exists() for path in mgrt.cuda.include_paths())
        assert any(list(path.glob("libnvrtc*")) for path in mgrt.cuda.library_paths())
        assert not mgrt.cuda.has_context()
        mgrt.env.cuda_fork_policy = "raise"
        if os.fork() == 0:
            values = mgrt.asarray(np.ones(2), device="gpu0").numpy()
            os._exit(0 if values.all() and mgrt.cuda.has_context() else 1)
        assert os.wait()[1] == 0
    """
    run_script(script, cuda=True)


@needs_cuda
def test_forking_after_cuda_started_follows_the_policy():
    script = """
        import os, warnings
        mgrt.CompNode("gpu0")
        for mgrt.env.cuda_fork_policy in ("silent", "warn", "raise"):
            with warnings.catch_warnings(record=True) as caught:
                try:
                    os.fork() or os._exit(0)
                    print(sum("CUDA" in str(each.message) for each in caught))
                except mgrt.DeviceError:
                    print("refused")
    """
    assert run_script(script, cuda=True).stdout.split() == ["0", "1", "refused"]


@needs_cuda
def test_the_blas_version_is_that_of_the_installed_library():
    open_node("gpu0")
    wheel = next(distributions(name="nvidia-cublas"), None) or pytest.skip("it is not installed")
    assert wheel.version.startswith("{}.{}.{}.".format(*env.blas_version))


@needs_cuda
def test_a_handle_outlives_its_node():
    script = """
        handle = mgrt.CompNode("gpu0").handle
        address = handle.blas
        mgrt.finalize()
        assert handle.blas == address and mgrt.CompNode("gpu0").handle is not handle
    """
    assert run_script(script, cuda=True).stderr == ""


def test_info_shows_every_setting(node, capsys):
    assert main(["info", "--device", node.name]) == 0
    shown = capsys.readouterr().out
    assert f"{node} live_bytes" in shown and (node.addressable or "compute capability" in shown)
    for name in (*SETTINGS, "blas_version", "debug_build", "host limit", "engine session"):
        assert name in shown


# Sessions


@pytest.fixture
def counted():
    """A session, and a list that grows each time that it closes."""
    each, closings = session.Session("test"), []
    each.closers.append(lambda: closings.append(None))
    return each, closings


def test_balanced_pairs_leave_other_holders_alone(counted):
    each, closings = counted
    each.use()
    with each:
        each.open()
        each.close()
    assert each.is_open and not closings
    each.close()
    each.close()
    assert not each.is_open and len(closings) == 1


def test_a_stale_holder_cannot_close_a_newer_session(counted):
    each, closings = counted
    with ThreadPoolExecutor(1) as other:
        with each:
            hold = each.open()
            other.submit(each.open).result()
            each.close(force=True)
            assert not each.is_open
            each.open()
        hold.close()
        other.submit(each.close).result()
    assert each.is_open and len(closings) == 1
    each.close()
    assert not each.is_open


@pytest.mark.unguarded
def test_closing_releases_memory_and_executables_keep_running(node):
    from mgrt.backends.cpu import addressing

    def compiler_entries():
        return sum(
            f.cache_info().currsize for f in vars(addressing).values() if hasattr(f, "cache_info")
        )

    mgrt.compile(lambda x: x * 3)(TABLE)
    function = mgrt.compile(lambda x: x + x, device=node)
    function(mgrt.asarray(TABLE, device=node))
    assert session.device.is_open and session.engine.is_open
    assert node.memory_stats()["cached_bytes"] and compiler_entries()
    session.engine.close(force=True)
    session.device.close(force=True)
    assert not node.memory_stats()["cached_bytes"] and not compiler_entries()
    np.testing.assert_array_equal(function(TABLE), 2 * TABLE)
    assert session.device.is_open and not session.engine.is_open


def test_options_show_what_is_in_effect(tmp_path):
    with env.override(profiling=True, dump_dir=tmp_path, tf32=True):
        options = session.options()
    expected = {"device": 0, "rank": 0, "size": 1, "profiling": True, "dump_dir": tmp_path}
    assert expected.items() <= options.items() and options["tf32"]


@pytest.mark.parametrize("name", QUEUES)
def test_printing_is_in_order_and_does_not_wait(name, tmp_path):
    node, writers = open_node(name), set()
    x = mgrt.asarray(np.ones(2, int), device=node)
    warm = [x + x for _ in range(8)]
    del warm

    def render(values):
        writers.add(threading.current_thread())
        return f"x = {values}"

    with stalled(node), env.override(print_file=tmp_path / "log"):
        for _ in range(3):
            channel.send(render, [x])
            x[...] = x + x
    session.device.close(force=True)
    assert (tmp_path / "log").read_text() == "x = [1 1]\nx = [2 2]\nx = [4 4]\n"
    assert threading.current_thread() not in writers


@pytest.mark.parametrize("name", QUEUES)
def test_a_graph_prints_without_stalling_its_node(name, capsys):
    @mgrt.compile
    def double(x):
        mgrt.debug.print("x = {}", x)
        return x + x

    node = open_node(name)
    x = double(double(mgrt.asarray(np.ones(2, int), device=node)))
    mgrt.debug.flush()
    with stalled(node):
        double(double(x))
        is_still_queued = not node.record_event().query()
    mgrt.debug.flush()
    assert is_still_queued
    assert capsys.readouterr().out == "".join(f"x = [{n} {n}]\n" for n in (1, 2, 4, 8))


def test_a_failed_print_is_raised_by_the_drain():
    stream = io.StringIO()
    channel.send(lambda: str(1 // 0), file=stream)
    channel.send(lambda: "still here", file=stream)
    with pytest.raises(ZeroDivisionError):
        channel.drain()
    assert stream.getvalue() == "still here\n"


def test_overrides_may_end_in_any_order():
    before = env.max_op_threads, env.tf32
    first, second = env.override(max_op_threads=1, tf32=True), env.override(max_op_threads=2)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert (env.max_op_threads, env.tf32) == (2, before[1])
    second.__exit__(None, None, None)
    assert (env.max_op_threads, env.tf32) == before
