"""Asynchronous nodes: names, events, callbacks, errors, copies and finalize."""

import gc
import itertools
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from queues import GPUS, QUEUES, needs_cuda, open_node, run_script, stalled

import mgrt

TABLE = np.arange(10, 18, dtype=np.float32)
look_up = mgrt.compile(lambda indices: mgrt.take(TABLE, indices, axis=0))


@pytest.fixture(params=QUEUES)
def node(request):
    node = open_node(request.param)
    yield node
    node.synchronize()


def on(node, values):
    return mgrt.asarray(np.array(values), device=node)


@pytest.mark.parametrize(
    "names",
    [["cpu0", "cpu0:0", "cpux", "cpux:0"], ["cpu1:2"], ["multithread2", "multithread2:0"]],
)
def test_a_cpu_queue_is_one_object_under_all_its_names(names):
    nodes = {mgrt.CompNode(name) for name in names}
    assert [str(node) for node in nodes] == names[:1]
    assert nodes.isdisjoint(map(mgrt.CompNode, ["cpu", "cpu1", "multithread2:1"]))


@pytest.mark.parametrize("name", ["multithread0", "multithread", "cpu-1", "gpu0:", "cuda:0:1"])
def test_a_malformed_name_is_refused(name):
    with pytest.raises(mgrt.DeviceError, match=name):
        mgrt.CompNode(name)


@needs_cuda
def test_the_default_device_can_be_chosen():
    with mgrt.env.override(default_device=1):
        assert str(mgrt.CompNode("cpux")) == "cpu1"
        assert {open_node("gpu1")} == set(map(mgrt.CompNode, ["gpu", "gpux", "cuda", "xpu"]))
    assert str(mgrt.CompNode("cpux")) == "cpu0"


def test_work_is_queued_and_events_follow_it(node):
    x = on(node, [1, 2])
    (x + x).numpy()
    with stalled(node):
        doubled = x + x
        event = node.record_event()
        assert not event.query()
    event.synchronize()
    assert event.query() and doubled.numpy().tolist() == [2, 4]


@pytest.mark.parametrize("name", ["cpu", *QUEUES])
def test_events_time_what_lies_between_them(name):
    node = open_node(name)
    start = node.record_event(timing=True)
    node.add_callback(lambda: time.sleep(0.02))
    end = node.record_event(timing=True)
    assert start.elapsed_time(end) >= 0.019
    with pytest.raises(ValueError, match="timing=True"):
        start.elapsed_time(node.record_event())


def test_callbacks_run_in_order_and_their_errors_come_at_the_next_wait(node):
    seen = []
    for number in range(20):
        node.add_callback(lambda number=number: seen.append(10 // (number - 5)))
    with pytest.raises(ZeroDivisionError):
        node.synchronize()
    assert seen == [10 // (number - 5) for number in range(20) if number != 5]


def test_a_callback_cannot_wait_for_its_own_node(node):
    node.add_callback(node.synchronize)
    with pytest.raises(mgrt.DeviceError, match="a callback on"):
        node.synchronize()


@pytest.mark.parametrize("other", ["cpu1", *(f"{gpu}:1" for gpu in GPUS)])
def test_a_node_waits_for_the_event_of_another(node, other):
    follower, order = open_node(other), []
    with stalled(node):
        node.add_callback(lambda: order.append("first"))
        follower.wait_event(node.record_event())
        follower.add_callback(lambda: order.append("second"))
        assert not order
    follower.synchronize()
    assert order == ["first", "second"]


def test_an_error_is_raised_once_and_the_node_goes_on(node):
    look_up(on(node, [1, 8]))
    result = look_up(on(node, [1, 2]))
    with pytest.raises(IndexError, match="index 8"):
        result.numpy()
    assert result.numpy().tolist() == [11, 12]


def test_each_run_gets_its_own_error(node):
    arguments = [on(node, [index, 0]) for index in (9, 1, 20)]
    first, good, last = map(look_up.executable(arguments[0]).execute, arguments)
    assert good.outputs[0].numpy().tolist() == [11, 10] and good.done() and good.error is None
    assert "index 20" in str(last.error) and "index 9" in str(first.error)


def test_an_error_follows_its_data_to_another_node(node):
    moved = look_up(on(node, [1, 8])).to_device(open_node(f"{node}:1"))
    with pytest.raises(IndexError, match="index 8"):
        moved.numpy()


def test_numpy_arguments_have_been_read_when_the_call_returns(node):
    values = np.ones(4)
    x = on(node, values)
    total, copied = x + values, mgrt.asarray(values, device=node, copy=True)
    values[:] = 7
    assert total.numpy().tolist() == [2] * 4 and copied.numpy().tolist() == [1] * 4


def test_threads_share_a_queue(node):
    def work(fill):
        x = on(node, [fill, fill])
        for _ in range(100):
            x = x + x - x
        return x.numpy().tolist()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, range(3))) == [[fill, fill] for fill in range(3)]


def test_a_shared_array_outlives_the_work_that_reads_it():
    node, array = mgrt.CompNode("cpu0"), np.arange(4.0)
    alive = weakref.ref(array)
    with stalled(node):
        x = mgrt.asarray(array, device=node)
        doubled = x + x
        del array, x
        gc.collect()
        assert alive() is not None
    assert doubled.numpy().tolist() == [0, 2, 4, 6] and alive() is None


PLACES = ["cpu", "cpu0", "cpu1", *(name for gpu in GPUS for name in (gpu, f"{gpu}:1", "gpu1"))]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(PLACES, 2)))
def test_strided_copies_between_any_two_nodes_are_ordered(first, second):
    values = np.arange(24).reshape(4, 6)
    source, target = on(open_node(first), values), on(open_node(second), np.zeros((6, 4), int))
    source = source + source
    target[::2] = source.T[1::2]
    source[...] = on(first, values * 0)  # must wait for the copy
    expected = np.zeros((6, 4), int)
    expected[::2] = 2 * values.T[1::2]
    np.testing.assert_array_equal(target.numpy(), expected)


@pytest.mark.parametrize("name", ["cpu0", *GPUS])
def test_a_block_is_not_reused_before_another_stream_has_read_it(name):
    node, other = open_node(name), open_node(f"{name}:1")
    x = on(node, [1, 2, 3])
    (x + x).to_device(other).numpy()
    with stalled(other):
        moved = (x + x).to_device(other)
        reused = x + x + x
    assert (reused.numpy().tolist(), moved.numpy().tolist()) == ([3, 6, 9], [2, 4, 6])


@pytest.mark.parametrize("name", ["cpu", "cpu0", *GPUS])
def test_finalize_tells_dependents_and_nodes_open_again(name):
    script = f"""
        import pytest
        node, told = mgrt.CompNode({name!r}), []
        x = mgrt.asarray(np.ones(2), device=node)
        double = mgrt.compile(lambda x: x + x, device=node)
        weights = np.eye(20)
        old = mgrt.compile(lambda x: x @ weights)
        old(np.ones(20))
        kept, handle = double(np.ones(2)), node.handle
        for number in range(3):
            node.on_finalize(lambda number=number: told.append((number, float(x[0]))))
        mgrt.finalize()
        assert told == [(2, 1), (1, 1), (0, 1)] and not mgrt.session.device.is_open
        for use in (x.numpy, lambda: x + x, lambda: double(np.ones(2)), node.record_event):
            with pytest.raises(mgrt.DeviceError, match="finalize"):
                use()
        del x, double, handle
        fresh = mgrt.CompNode({name!r})
        assert fresh is not node and kept.tolist() == [2, 2]
        y = mgrt.asarray(np.ones(2), device=fresh)
        print((y + y).numpy(), mgrt.compile(lambda x: x + x)(np.ones(2)))
        assert mgrt.compile(lambda x: x @ weights)(np.ones(20)).tolist() == [1] * 20
        fresh.on_finalize(lambda: print("at exit"))
    """
    done = run_script(script, cuda=name in GPUS)
    assert (done.stdout, done.stderr) == ("[2. 2.] [2. 2.]\nat exit\n", "")


def test_an_error_that_a_memoryview_has_raised_is_not_raised_again():
    result = look_up(on(mgrt.CompNode("cpu0"), [99]))
    with pytest.raises(IndexError):
        memoryview(result)
    assert mgrt.ones(2).__array__().tolist() == [1, 1]


def test_numpy_does_not_swallow_the_error_of_what_it_converts(node):
    result = look_up(on(node, [99]))
    with pytest.raises(IndexError):
        np.asarray(result)
    assert np.asarray(look_up(on(node, [1]))).tolist() == [11]
