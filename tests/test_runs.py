"""Runs, and what an executable tells of itself."""

import threading

import numpy as np
import pytest

import mgrt
from mgrt._core.program import Program


def lookup(device, **options):
    graph = mgrt.Graph(**options)
    x = graph.input("x", ("n", 16), mgrt.float32, device=device)
    at = graph.input("at", (), mgrt.int64)
    with graph.tracker("hidden"):
        hidden = mgrt.tanh(x @ np.eye(16, dtype=np.float32))
    y = mgrt.exp(mgrt.take(hidden @ hidden.T, at, axis=0))
    return graph.compile([y])


def inputs(device, at):
    return mgrt.ones((4, 16), device=device), mgrt.asarray(at, device=device)


@pytest.mark.gpu_sample
def test_each_run_has_its_own_error(device):
    for node in (device, "cpu0"):
        executable = lookup(node)
        good, bad, later = (executable.execute(*inputs(node, at)) for at in (0, 4, 1))
        assert later.wait().outputs[0].shape == (4,)
        assert good.error is None and good.done()
        with pytest.raises(IndexError, match=r"index 4 .*test_runs"):
            bad.wait()
        assert executable.wait().run_id == 3
        executable.execute(*inputs(node, 9))
        with pytest.raises(IndexError, match="index 9"):
            executable.wait()
        executable.wait()


def test_execute_returns_while_the_queue_is_busy():
    executable, arguments, gate = lookup("cpu0"), inputs("cpu0", 0), threading.Event()
    executable(*arguments)
    mgrt.CompNode("cpu0").add_callback(gate.wait)
    try:
        run = executable.execute(*arguments)
        assert not run.done()
    finally:
        gate.set()
    assert run.wait().done()


def test_times_sources_vars_and_state(device):
    executable = lookup(device)
    assert (executable.prev_exec_time, executable.run_id) == (None, 0)
    for start in (executable, executable.execute):
        start(*inputs(device, 0))
        assert executable.prev_exec_time >= 0
    assert executable.static_sources == ("x",)
    assert [var.op.primitive.name for var in executable.output_vars] == ["exp"]
    assert executable.id != lookup(device).id

    bias = mgrt.ones(2)
    function = mgrt.compile(lambda x, scale, n: (x * scale + bias)[:n])
    executable = function.executable(np.ones(2, np.float32), 3, 1)
    assert executable.static_sources == (0, 2)
    assert [var.graph for var in executable.output_vars] == [executable.graph]
    assert [tensor is bias for tensor in executable.state.values()] == [True]


def test_a_plan_names_its_buffers_and_allocates_nothing():
    executable, node = lookup("cpu"), mgrt.CompNode("cpu")
    executable.memory_plan((8, 16), ())
    live = node.memory_stats()["live_bytes"]
    plan = executable.memory_plan((1000, 16), ())
    (arena,) = plan.arenas
    hidden = next(buffer for buffer in arena.buffers if buffer.operator.trackers == ("hidden",))
    assert (hidden.nbytes, plan.steps[hidden.first].name) == (64_000, "matmul+tanh")
    assert max(buffer.offset + buffer.nbytes for buffer in arena.buffers) <= plan.nbytes
    assert node.memory_stats()["live_bytes"] < live + 10_000
    executable.allocate((1000, 16), ())
    assert node.memory_stats()["live_bytes"] >= plan.nbytes


def test_a_plan_that_cannot_be_had_names_its_largest_operator():
    with pytest.raises(mgrt.OutOfMemoryError) as caught:
        lookup("cpu").memory_plan((2**28, 16), ())
    assert caught.value.operator.primitive.name == "matmul"


def test_without_memory_reuse_no_buffers_share_bytes():
    def deep(x):
        for _ in range(6):
            x = x @ x
        return x

    x = np.ones((16, 16), np.float32)
    sizes = [
        mgrt.compile(deep, memory_reuse=reuse).executable(x).memory_plan().nbytes
        for reuse in (True, False)
    ]
    assert sizes[0] < 5 * x.nbytes <= sizes[1]


@pytest.mark.gpu_sample
def test_the_sanity_check_catches_a_write_outside_the_outputs(device, monkeypatch):
    def function(x):
        return mgrt.scan(lambda c, _: (mgrt.tanh(c @ x) @ x, None), x, length=2)[0]

    x = np.eye(8, dtype=np.float32)
    checked = mgrt.compile(function, device=device, sanity_check=True)
    np.testing.assert_allclose(checked(x), np.tanh(np.tanh(x)), rtol=1e-6)

    def understating(*arguments):
        """Says that each kernel writes nothing, which makes every store a stray one."""
        *head, steps, errors, structure, reuse = arguments
        if len(steps) > 3:  # not the checksum's own
            steps = [step._replace(written=0) for step in steps]
        return Program(*head, steps, errors, structure, reuse)

    monkeypatch.setattr("mgrt.compiler.program.Program", understating)
    with pytest.raises(mgrt.DeviceError, match="wrote outside its outputs"):
        mgrt.compile(function, device=device, sanity_check=True)(x * 3)
