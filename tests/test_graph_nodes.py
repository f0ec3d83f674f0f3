"""What graphs and executables promise, the same on `cpu`, on a CPU queue and on a GPU."""

import json
import pickle

import numpy as np
import pytest
from queues import GPUS, open_node, run_script

import mgrt

F32 = mgrt.float32
ROWS = np.float32([[1, -2, 3], [-4, 5, 6]])


@pytest.fixture(params=["cpu", "cpu0", *(pytest.param(g, marks=pytest.mark.full) for g in GPUS)])
def node(request):
    node = open_node(request.param)
    yield node
    node.synchronize()


def started(node, **options):
    graph = mgrt.Graph(**options)
    return graph, graph.input("x", ("n", 3), F32, node)


def listed(results):
    return [result.numpy().tolist() for result in results]


@pytest.mark.parametrize(
    "options",
    [
        {"opt_level": 0},
        {"fusion": False, "memory_reuse": False},
        {"sanity_check": True, "allocate_at_compile": True},
    ],
)
def test_options_change_no_result(node, options):
    graph, x = started(node, **options)
    chosen = mgrt.cond(x[0, 0] > 0, lambda: x * 2, lambda: -x)
    total = mgrt.scan(lambda carry, row: (carry + row, None), x[0], chosen)[0]
    executable = graph.compile([total, x[x > 0] + x[:1, 0]])
    assert listed(executable(mgrt.asarray(ROWS, device=node))) == [[-5, 4, 21], [2, 4, 6, 7]]


def test_priorities_order_the_steps_and_dependencies_run(node):
    graph, x = started(node)
    at = graph.input("at", (1,), mgrt.int64)
    with graph.priority(1):
        late = x * 2
    early, middle = x - 1, x + 1
    with graph.tracker("lookup"):
        graph.add_dependency(middle, x[at])
    graph.add_dependency(early, middle)
    executable = graph.compile([late, early])
    assert executable(ROWS, [1])[0].tolist() == (ROWS * 2).tolist()
    assert "+".join(executable.ops).endswith("take+multiply")  # a GPU chains them, in order
    with pytest.raises(IndexError) as caught:
        executable(ROWS, [2])
    assert caught.value.trackers == ("lookup",)


def test_a_deferred_error_in_a_gradient_has_both_tags_and_the_next_run_works(node):
    graph, x = started(node)
    at = graph.input("at", (1,), mgrt.int64)

    def loss(x):
        with graph.tracker("forward"):
            return x[at].sum()

    with graph.tracker("backward"):
        executable = graph.compile([mgrt.grad(loss)(x)])
    rows, bad, good = (mgrt.asarray(each, device=node) for each in (ROWS, [5], [1]))
    failing, sound = executable.execute(rows, bad), executable.execute(rows, good)
    assert listed(sound.outputs) == [[[0, 0, 0], [1, 1, 1]]]
    with pytest.raises(IndexError) as caught:
        failing.wait()
    assert "backward" in caught.value.trackers
    assert "forward" in caught.value.forward_trackers
    assert (executable.run_id, executable.prev_exec_time > 0) == (2, True)


def test_callbacks_plans_and_descriptions(node):
    graph, x = started(node)
    seen, y = [], (x @ x.T) @ x
    executable = graph.compile([y], callbacks={0: seen.append})
    executable.execute(mgrt.asarray(ROWS, device=node)).wait()
    assert seen[0].tolist() == (ROWS @ ROWS.T @ ROWS).tolist()
    executable.memory_plan((7, 3))  # compiles for any size
    live = node.memory_stats()["live_bytes"]
    (arena,) = executable.memory_plan((1000, 3)).arenas
    assert (arena.node, node.memory_stats()["live_bytes"]) == (node, live)
    assert arena.nbytes >= 4 * 1000 * 1000
    executable.clear_device_memory()
    assert node.memory_stats()["live_bytes"] < live
    assert json.loads(executable.to_json())["id"] == executable.id
    assert (executable.static_sources, executable.graph) == (("x",), graph)


def test_parts_keep_their_order_and_their_effects(node):
    graph, x = started(node)
    total = mgrt.zeros(3, device=node)
    shared = x * 2
    graph.capture(total)[...] += shared.sum(axis=0)
    first, second = graph.compile_parts([[shared[0]], [shared[shared > 0]]])
    rows = mgrt.asarray(ROWS, device=node)
    for _ in range(2):
        assert listed([*first(rows), total]) == [[2, -4, 6], [0, 0, 0]]
    assert listed([*second(), total]) == [[2, 6, 10, 12], [-6, 6, 18]]
    with pytest.raises(mgrt.GraphError):
        second()


def test_an_untaken_branch_neither_writes_nor_calls_nor_fails(node):
    graph, x = started(node)
    key, count, seen = graph.input("key", (), mgrt.int64), mgrt.zeros((), device=node), []

    def noisy(x):
        mgrt.debug.callback(seen.append, x[0, 0])
        count[...] += 1
        return x[0]

    branches = {3: noisy, 7: lambda x: x[key], 9: lambda x: x[:, 0]}
    executable = graph.compile([mgrt.switch(key, branches, x, default=lambda x: x[1, :1])])
    assert [executable(ROWS, key)[0].tolist() for key in (9, 3, 0)] == [[1, -4], [1, -2, 3], [-4]]
    with pytest.raises(IndexError):
        executable(ROWS, 7)
    assert (seen, float(count)) == ([1], 1)


def test_an_eager_graph_saves_and_pickles(node, tmp_path):
    graph = mgrt.Graph(eager=True)
    x = graph.input("x", ("n", 3), F32, node, value=ROWS)
    y = mgrt.while_loop(lambda v: v.sum() < 20, lambda v: v * 2, x[x > 2] + x[:1, 0])
    assert y.numpy().tolist() == [8, 12, 14]
    executable = graph.compile([y])
    executable.save(tmp_path / "saved.safetensors")
    loaded = mgrt.load(tmp_path / "saved.safetensors", device=node)
    for copy in (loaded, pickle.loads(pickle.dumps(executable))):
        assert listed(copy(mgrt.asarray(ROWS, device=node))) == [[8, 12, 14]]


@pytest.mark.parametrize(
    "loop",
    [
        "mgrt.while_loop(lambda x: x[0] < n, lambda x: x * 1, x)",
        "mgrt.scan(lambda x, _: (x * x, None), x, length=n * n)[0]",
    ],
)
def test_ctrl_c_ends_a_loop_and_the_next_run_works(node, loop):
    script = f"""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        spin = mgrt.compile(lambda x, n: {loop})
        x = mgrt.ones(2, device="{node}")
        spin(x, 1)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            spin(x, 1 << 30).numpy()
            os._exit(1)
        except KeyboardInterrupt:
            assert spin(x, 1).numpy().tolist() == [1, 1]
    """
    run_script(script, cuda=node.backend == "cuda")
