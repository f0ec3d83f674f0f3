"""Programs with captured Tensors on several nodes, and the copies between queues."""

import functools
import threading

import numpy as np
import pytest
from queues import GPUS, open_node, stalled

import mgrt

PAIRS = [("cpu", "cpu1"), ("cpu0", "cpu1")]
PAIRS += [pair for gpu in GPUS for pair in ((gpu, "cpu1"), ("cpu0", gpu), (gpu, f"{gpu}:1"))]


@pytest.mark.parametrize(("home", "other"), PAIRS)
def test_a_captured_tensor_is_read_and_written_where_it_is(home, other):
    home, other = open_node(home), open_node(other)
    square = mgrt.asarray(np.float32([[1, 2], [3, 4]]), device=other)
    weights, total = square.T, mgrt.zeros((2, 2), device=other)

    def function(x):
        y = x.to_device(other) @ weights
        mgrt.cond(x[0] > 0, lambda: mgrt.add_update(total, y), lambda: total * 1)
        total[...] = total.T * 2
        return y, y.to_device(home) + x

    compiled = mgrt.compile(function)
    found = []
    for run in (function, compiled):
        total[...], square[0, 0] = 0, 1
        results = []
        for values in ([1, 2], [-1, 3], [2, 2]):
            results += run(mgrt.asarray(np.float32(values), device=home))
            square[0, 0] += 1
        found.append([(y.device, y.numpy().tolist()) for y in (*results, total)])
    assert found[0] == found[1]


@pytest.mark.parametrize("home", ["cpu0", *GPUS])
def test_strided_host_tensors_are_staged_like_dense_ones(home):
    home, memory = open_node(home), np.arange(24, dtype=np.float32).reshape(4, 6)
    expected, whole = memory.copy(), mgrt.asarray(memory)
    read, written, unread = whole[::-1, 0], whole[:, 3], mgrt.asarray(memory.copy())[::-1]

    @mgrt.compile
    def step(x):
        _ = unread + 1
        written[...] += x * read
        return mgrt.scan(lambda total, _: (total + read, None), x, None, length=2)[0], read

    for number in (1, 2):
        x, memory[0, 0], expected[0, 0] = np.full(4, number, np.float32), number, number
        total, same = step(mgrt.asarray(x, device=home))
        expected[:, 3] += x * expected[::-1, 0]
        np.testing.assert_array_equal(memory, expected)
        np.testing.assert_array_equal(total.numpy(), x + 2 * expected[::-1, 0])
        np.testing.assert_array_equal(same.numpy(), expected[::-1, 0])
        assert total.device is same.device is home


def test_a_failed_check_on_one_node_stops_the_writes_on_another():
    table, total = mgrt.ones(3, device="cpu0"), mgrt.zeros(1, device="cpu1")
    step = mgrt.compile(lambda at: mgrt.add_update(total, table[at].to_device("cpu1") + 1))
    step(mgrt.asarray([0], device="cpu0"))
    with pytest.raises(IndexError):
        step(mgrt.asarray([7], device="cpu0"))
    assert total.numpy().tolist() == [2]


def test_a_copy_between_queues_does_not_hold_up_the_caller():
    @mgrt.compile
    def function(x):
        there = x.to_device("cpu1").to_device("cpu2") * 2
        mgrt.debug.callback(announce)
        return there

    reached = threading.Event()
    announce = functools.partial(threading.Event.set, reached)
    x = mgrt.ones(2, device="cpu0")
    function(x)
    reached.clear()
    caller = threading.Thread(target=function, args=[x])
    with stalled(mgrt.CompNode("cpu2")):
        caller.start()
        assert reached.wait(5)
    caller.join()
