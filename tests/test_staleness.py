"""Functions whose Python state changes: each call gives what it would eagerly, or raises."""

import argparse
import array
import collections
import contextvars
import dataclasses
import functools
import itertools
import operator
import os
import queue
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

import mgrt
from mgrt.transforms.exposure import WATCHED_BYTES, samples

X = np.float32([1, 2, 3])


@dataclasses.dataclass
class Holder:
    value: object


@pytest.mark.parametrize(
    ("first", "advance"),
    [
        (0, lambda old, x: old + 1),
        (1.0, lambda old, x: old * 0.5),
        (True, lambda old, x: not old),
        (np.zeros(3), lambda old, x: old + 1),
        (0, lambda old, x: old + x),
        (None, lambda old, x: x if old is None else old + x),
    ],
)
def test_state_that_the_next_call_would_compute_with_is_refused(first, advance):
    state = Holder(first)

    def step(x):
        state.value = advance(state.value, x)
        return x * state.value

    with pytest.raises(mgrt.GraphError, match="changes 'value'"):
        mgrt.compile(step)(X)


def test_iterators_and_fresh_entropy_are_refused():
    numbers = iter(range(9))
    for function in (
        lambda x: x * next(numbers),
        lambda x: x * sum(itertools.islice(numbers, 1)),
        lambda x: x * (time.monotonic_ns() % 999_983),
        lambda x: x * time.time(),  # two of these round to one float32
        lambda x: x * np.random.default_rng().random(),
    ):
        with pytest.raises(mgrt.GraphError, match="an iterator, a clock or entropy"):
            mgrt.compile(function)(X)


def take_if_any(items):
    try:
        return items.get(False)
    except Exception:
        return 1


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
@pytest.mark.parametrize("take", [lambda q: q.get(), lambda q: q.get_nowait(), take_if_any])
def test_taking_from_a_queue_is_refused_before_it_loses_an_item(kind, take):
    items = kind()
    items.put(2)
    with pytest.raises(mgrt.GraphError, match="from a queue"):
        mgrt.compile(lambda x: x * take(items))(X)
    assert items.qsize() == 1 and sys.getprofile() is None


def test_a_queue_may_be_in_reach_and_used_by_callbacks():
    settings, sources, results = {"gain": 2}, queue.Queue(), queue.SimpleQueue()

    @mgrt.compile
    def work(x):
        mgrt.debug.callback(lambda y: results.put(y * sources.get()), x * settings.get("gain"))

    for factor in (3, 4):
        sources.put(factor)
        work(X)
        assert results.get_nowait()[0] == 2 * factor


def test_logs_and_caches_are_harmless_and_written_once():
    count, shapes, cache, total = 0, [], {}, mgrt.zeros(3)

    @mgrt.compile
    def step(x):
        nonlocal count
        count += 1
        shapes.append(x.shape)
        total[...] += mgrt.cond(x[0] > 0, lambda: x * cache.setdefault("w", X * 2), lambda: x)
        return total * 1

    assert [step(X).tolist() for _ in range(2)] == [[2, 8, 18], [4, 16, 36]]
    assert (count, shapes) == (1, [(3,)])


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (weakref.ref, lambda ref: ref().value),
        (lambda holder: types.MappingProxyType(vars(holder)), lambda view: view["value"]),
        (lambda holder: collections.ChainMap(vars(holder)), lambda maps: maps["value"]),
        (lambda holder: (operator.attrgetter("value"), holder), lambda pair: pair[0](pair[1])),
        (lambda holder: holder, lambda holder: dataclasses.astuple(holder)[0]),
        (lambda holder: vars(holder).values(), sum),
        (lambda holder: np.array([holder]), lambda holders: holders[0].value),
        (lambda holder: weakref.WeakValueDictionary(key=holder), lambda held: held["key"].value),
        (lambda holder: slice(holder, None), lambda part: part.start.value),
        (lambda holder: holder, lambda holder: int("{.value:02}".format(holder))),  # noqa: UP032
        (lambda holder: ("{h.value}", holder), lambda pair: int(pair[0].format(h=pair[1]))),
    ],
)
def test_a_change_is_seen_through_the_standard_library(wrap, read):
    holder = Holder(1)
    wrapped = wrap(holder)
    function = mgrt.compile(lambda x: x * read(wrapped))
    function(X)
    holder.value = 2
    assert function(X).tolist() == [2, 4, 6]


def test_a_context_variable_is_watched():
    scale = contextvars.ContextVar("scale", default=1)
    function = mgrt.compile(lambda x: x * scale.get())
    function(X)
    scale.set(2)
    assert function(X).tolist() == [2, 4, 6]


def test_a_change_by_another_thread_during_a_trace_is_seen_by_the_next_call():
    holder = Holder(1)
    threads = iter([threading.Thread(target=setattr, args=(holder, "value", 2))])

    @mgrt.compile
    def function(x):
        y = x * holder.value
        for thread in threads:
            thread.start()
            thread.join()
        return y

    assert [function(X)[0], function(X)[0]] == [1, 2]


def test_an_executable_never_mixes_old_and_new_captures():
    weights = Holder(np.float32([1]))
    function = mgrt.compile(lambda x: x * weights.value)
    executable = function.executable(X)
    weights.value = np.float32([2])
    with pytest.raises(mgrt.GraphError, match="'value' has changed since"):
        executable(X[:2])
    assert function(X).tolist() == [2, 4, 6]


def test_an_item_put_in_an_argument_must_be_returned():
    def step(parameters):
        parameters["w"] = parameters["w"] - 1
        return parameters

    assert mgrt.compile(step)({"w": X})["w"].tolist() == [0, 1, 2]
    with pytest.raises(mgrt.GraphError, match="caller would not see"):
        mgrt.compile(lambda parameters: step(parameters)["w"].sum())({"w": X})


def test_a_constant_cannot_share_memory_with_written_state():
    array = np.zeros(3, np.float32)
    tensor = mgrt.asarray(array)
    with pytest.raises(mgrt.GraphError, match="same memory"):
        mgrt.compile(lambda x: mgrt.add_update(tensor, x) * array)(X)


@pytest.mark.parametrize("twin", [mgrt.asarray, lambda array: mgrt.asarray(array[::-1])])
def test_written_state_cannot_have_a_twin_over_the_same_array(twin):
    array = np.zeros((2, 3), np.float32).T
    written, other = mgrt.asarray(array[:, 0]), twin(array[:, 0])
    function = mgrt.compile(lambda x: (other * x, mgrt.add_update(written, x))[0])
    with pytest.raises(mgrt.GraphError, match="made separately"):
        function(X)
    array = np.ones((3, 2), np.float32)
    written, other = mgrt.asarray(array[:, 0]), twin(array[:, 1])
    assert function(X).tolist() == [1, 2, 3]


def over_a_bytearray(count):
    memory = bytearray(4 * count)
    return np.frombuffer(memory, np.float32), np.frombuffer(memory, np.float32).fill


def over_a_tensor(count):
    tensor = mgrt.zeros(count)
    return tensor.numpy(), functools.partial(tensor.__setitem__, ...)


@pytest.mark.parametrize("count", [3, 30_000])
@pytest.mark.parametrize("make", [over_a_bytearray, over_a_tensor])
def test_a_write_to_memory_that_numpy_cannot_lock_is_seen(make, count):
    weights, fill = make(count)
    function = mgrt.compile(lambda x: x + weights[:3])
    for value in (0, 1, 1, 2):
        fill(value)
        assert function(X)[0] == 1 + value
    before = mgrt.counters()["compilations"]
    function(X)
    assert mgrt.counters()["compilations"] == before


@pytest.mark.parametrize("view", [np.transpose, np.flip, lambda array: array[:, 1]])
def test_small_exposed_arrays_are_watched_whole_among_many_large_ones(view):
    weights = [over_a_bytearray(5000) for _ in range(100)]
    memory = bytearray(48)
    writer, small = (np.frombuffer(memory, np.float32).reshape(4, 3) for _ in range(2))
    small, arrays = view(small), [array for array, _ in weights]
    function = mgrt.compile(lambda x: x * small.sum() + sum(array[0] for array in arrays))
    assert function(X)[0] == 0
    writer[3, 1] = 2
    assert function(X)[0] == 2
    weights[-1][1](3)
    assert function(X)[0] == 5


def test_many_exposed_weights_share_one_allowance():
    watched = samples([over_a_bytearray(5000)[0] for _ in range(100)]).holder
    assert len(watched) == 100 and sum(run.nbytes for run in watched) <= 2 * WATCHED_BYTES


def test_a_record_is_watched():
    table = np.ones(2, [("scale", "f4"), ("offset", "f4")])
    record = table[1]
    function = mgrt.compile(lambda x: x * record["scale"])
    for table["scale"][1] in (1, 2):
        assert function(X)[0] == record["scale"]


def test_the_base_of_a_captured_view_is_locked_too():
    base = np.ones(6, np.float32)
    view = base[::2]
    function = mgrt.compile(lambda x: x * view)
    function(X)
    with pytest.raises(ValueError, match="read-only"):
        base[0] = 2


def test_static_arguments_are_told_apart_by_the_types_within():
    setting = dataclasses.make_dataclass("Setting", ["scale"], frozen=True)
    function = mgrt.compile(lambda x, given: x * given.scale, static_argnames="given")
    dtypes = [function(np.int32([1]), setting(scale)).dtype for scale in (1, 1.0)]
    assert dtypes == [np.int32, np.float64]


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        (lambda a: a + a, [True]),
        (lambda a: (a > 0) + (a > 1), [5]),
        (lambda a: a * a, [3, 2**40]),
        (lambda a: 2**a, [3, 70, -1]),
        (lambda a: a**-1, [2]),
        (lambda a: 1 << a, [3, 64]),
    ],
)
def test_arithmetic_on_number_arguments_is_pythons(formula, values):
    function = mgrt.compile(lambda x, a: x * formula(a))
    for value in values:
        np.testing.assert_array_equal(function(X, value), X * formula(value))


def test_dict_keys_are_told_apart_by_their_types():
    function = mgrt.compile(lambda items: [value * key for key, value in items.items()])
    dtypes = [function({key: np.array([True])})[0].dtype for key in (1, 1.0, True)]
    assert dtypes == [np.int64, np.float64, np.bool_]


def unlock_and_write(weights):
    weights.flags.writeable = True
    weights[0] = 7


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda weights: setattr(weights, "shape", (3, 1)),
        lambda weights: setattr(weights, "dtype", np.int32),
        unlock_and_write,
    ],
)
def test_a_change_to_the_form_of_a_captured_array_is_seen(change):
    weights = X.copy()
    function = mgrt.compile(lambda x: x + weights)
    function(X)
    change(weights)
    np.testing.assert_array_equal(function(X), X + weights, strict=True)
    assert not weights.flags.writeable


def test_a_function_cannot_unlock_a_captured_array():
    weights = X.copy()
    with pytest.raises(mgrt.GraphError, match="flags of a captured"):
        mgrt.compile(lambda x: (unlock_and_write(weights), x + weights))(X)


@pytest.mark.parametrize("share", [mgrt.asarray, lambda a: mgrt.asarray(a[::-1])[None]])
def test_a_write_to_a_local_array_that_a_var_shares_is_refused(share):
    def made():
        local = np.zeros(3, np.float32)
        shared = share(local)
        local[0] = 1
        return shared

    with pytest.raises(mgrt.GraphError, match="has been written to since"):
        mgrt.compile(lambda x: x + made())(X)


def test_a_local_array_may_be_reused_between_its_uses():
    def function(x):
        local = np.zeros(3, np.float32)
        kept = mgrt.asarray(local, copy=True)
        for position in range(3):
            local[position] = 2
            shared = mgrt.asarray(local)
            x = (x + shared) * local
        own = mgrt.asarray(np.zeros(4, np.float32)[1:])
        own[0] = 5
        return x + own + kept

    assert mgrt.compile(function)(X).tolist() == function(mgrt.asarray(X)).numpy().tolist()


@pytest.mark.parametrize("kind", [types.SimpleNamespace, argparse.Namespace, type("Own", (), {})])
def test_optional_attributes_are_watched_and_unrelated_ones_are_not(kind):
    settings = kind()
    function = mgrt.compile(lambda x: x * getattr(settings, "scale", 1))
    function(X)
    before = mgrt.counters()["compilations"]
    settings.unrelated = 0
    assert function(X)[0] == 1
    assert mgrt.counters()["compilations"] == before
    for settings.scale in (2, 3):
        assert function(X)[0] == settings.scale


def test_an_attribute_that_the_function_creates_and_advances_is_refused():
    state = types.SimpleNamespace()

    def step(x):
        state.count = getattr(state, "count", 0) + 1
        return x * state.count

    with pytest.raises(mgrt.GraphError, match="changes 'count'"):
        mgrt.compile(step)(X)


@pytest.mark.parametrize(
    "change",
    [
        lambda item: setattr(item, "scale", 2),
        lambda item: setattr(type(item), "scale", 2),
        lambda item: setattr(item, "__dict__", {"scale": 2}),
        lambda item: setattr(item, "__class__", type("Other", (), {"scale": 2})),
    ],
)
def test_every_way_to_shadow_an_inherited_attribute_is_seen(change):
    item = type("Derived", (type("Base", (), {"scale": 1}),), {})()
    function = mgrt.compile(lambda x: x * item.scale)
    function(X)
    change(item)
    assert function(X)[0] == 2


def test_reloaded_code_is_seen():
    def helper(x):
        return x

    function = mgrt.compile(lambda x: helper(x) + 1)
    function(X)
    helper.__code__ = (lambda x: -x).__code__
    assert function(X)[0] == 0


def test_attributes_read_by_match_or_by_a_registered_function_are_watched():
    matched, dispatched = Holder(1), Holder(1)
    scale = functools.singledispatch(lambda _: 0)
    scale.register(int)(lambda _: vars(dispatched)["value"])

    def by_match(x):
        match matched:
            case Holder(value):
                return x * value

    for holder, function in ((matched, by_match), (dispatched, lambda x: x * scale(0))):
        compiled = mgrt.compile(function)
        compiled(X)
        holder.value = 2
        assert compiled(X)[0] == 2


@pytest.mark.parametrize("make", [bytearray, functools.partial(array.array, "f")])
def test_the_items_of_a_buffer_are_watched(make):
    items = make([1])
    function = mgrt.compile(lambda x: x * items[0])
    function(X)
    items[0] = 2
    assert function(X)[0] == 2


def test_environment_variables_and_events_are_watched(monkeypatch):
    event = threading.Event()
    function = mgrt.compile(lambda x: x * int(os.getenv("SCALE_OF_X", "1")) + event.is_set())
    function(X)
    monkeypatch.setenv("SCALE_OF_X", "2")
    assert function(X)[0] == 2
    event.set()
    assert function(X)[0] == 3


def test_a_write_by_specialised_bytecode_is_seen():
    class Holder:
        pass

    holder, space = Holder(), {"mgrt": mgrt, "bias": 0}
    holder.scale = 0
    exec("def set_bias(value):\n global bias; bias = value\ndef add(x): return x + bias", space)
    scaled, biased = mgrt.compile(lambda x: x * holder.scale), mgrt.compile(space["add"])
    for turn in range(300):  # the interpreter specialises a store once it is hot
        holder.scale = turn // 100
        space["set_bias"](turn // 100)
        for _ in range(2):
            assert scaled(np.ones(1)) == biased(np.zeros(1)) == turn // 100
