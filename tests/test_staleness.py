"""Functions whose Python state changes: each call gives what it would eagerly, or raises."""

import collections
import contextvars
import dataclasses
import operator
import threading
import types
import weakref

import numpy as np
import pytest

import mgrt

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
    for function in (lambda x: x * next(numbers), lambda x: x * np.random.default_rng().random()):
        with pytest.raises(mgrt.GraphError, match="an iterator, a clock or entropy"):
            mgrt.compile(function)(X)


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
