"""`mgrt.compile`: arguments, results, sizes and captures."""

import collections
import copy
import dataclasses
import functools
import gc
import operator
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mgrt

ONES = np.ones(2, np.float32)
SCALE = 2.0


def compilations_during(action):
    before = mgrt.counters()["compilations"]
    action()
    return mgrt.counters()["compilations"] - before


# Arguments and results


def test_nested_arguments_and_results(device):
    pair = collections.namedtuple("pair", "low high")

    @mgrt.compile(device=device)
    def f(parts, nothing, *, extra):
        return {"z": pair(parts["b"][0] - extra, [parts["a"] + parts["b"][1]]), "a": nothing}

    result = f({"b": (ONES, 5), "a": ONES * 2}, None, extra=ONES * 3)
    assert list(result) == ["z", "a"]
    assert result["a"] is None
    assert (result["z"].low.tolist(), result["z"].high[0].tolist()) == ([-2, -2], [7, 7])


def test_results_are_of_the_arguments_kind_and_alias_nothing():
    f = mgrt.compile(lambda x: (x, x))
    first, second = f(ONES)
    assert type(first) is np.ndarray
    assert not np.shares_memory(first, second)
    assert not np.shares_memory(first, ONES)
    assert isinstance(f(mgrt.asarray(ONES))[0], mgrt.Tensor)


def test_out():
    f = mgrt.compile(lambda x: {"b": x[::-1] * 2, "a": x + 1})
    x, other = np.float32([1, 2]), np.zeros(2, np.float32)
    result = f(x, out={"a": other, "b": x})
    assert result["b"] is x
    assert (x.tolist(), other.tolist()) == ([4, 2], [2, 3])


def test_numbers_are_run_time_values_in_full_precision():
    f = mgrt.compile(lambda x, a: x * ((a + 1e-12) - a))
    assert compilations_during(lambda: [f(ONES, a) for a in (1.0, 2.0, 3.0)]) == 1
    np.testing.assert_array_equal(f(ONES, 1.0), ONES * ((1.0 + 1e-12) - 1.0), strict=True)


def test_operators_keep_a_number_weak_and_functions_make_it_an_array():
    def f(x, a):
        return x * -(a**2), x * mgrt.exp(a)

    for run in (f, mgrt.compile(f)):
        assert [y.dtype for y in run(mgrt.asarray(ONES), 0.5)] == [np.float32, np.float64]


def test_an_int_that_does_not_fit_raises():
    f = mgrt.compile(lambda x, n: x + n)
    assert f(np.uint8([1]), 255).tolist() == [0]
    with pytest.raises(OverflowError, match="256"):
        f(np.uint8([1]), 256)


def test_static_arguments_are_keyed_by_type_and_value():
    @mgrt.compile(static_argnames="k")
    def f(x, k=3):
        return x * k if k else x - 1

    x = np.array([True])
    assert [f(x, k).dtype for k in (1, 1.0, True)] == [np.int64, np.float64, np.bool_]
    assert [f(ONES)[0], f(ONES, 0)[0], f(ONES, k=2)[0]] == [3, 0, 2]
    assert compilations_during(lambda: (f(x, 1.0), f(ONES, k=2))) == 0
    with pytest.raises(TypeError, match="hashable"):
        f(x, [1])


def test_bad_uses_are_explained():
    with pytest.raises(mgrt.GraphError, match="no parameter 'y'"):
        mgrt.compile(lambda x: x, static_argnames=["y"])
    with pytest.raises(TypeError, match="static_argnames"):
        mgrt.compile(lambda x, mode: x)(ONES, "fast")
    with pytest.raises(mgrt.GraphError, match=r"mgrt\.cond.*test_compile\.py"):
        mgrt.compile(lambda x, n: x if n > 0 else -x)(ONES, 1)
    kept = []
    mgrt.compile(kept.append)(ONES)
    with pytest.raises(mgrt.GraphError, match="trace that has ended"):
        kept[0] + 1
    with pytest.raises(mgrt.GraphError, match="trace that has ended, perhaps by a cache"):
        mgrt.compile(lambda x: x + kept[0])(ONES)


def test_a_setting_that_affects_values_traces_again():
    f = mgrt.compile(lambda x: mgrt.ones(1))
    assert f(ONES).dtype == np.float32
    with mgrt.env.override(default_float="float64"):
        assert f(ONES).dtype == np.float64
    assert f(ONES).dtype == np.float32


def test_compiled_functions_nest():
    same = mgrt.compile(lambda x: x)

    @mgrt.compile
    def outer(x):
        y = same(x)
        y += 1
        return x + y

    assert compilations_during(lambda: outer(ONES)) == 1
    assert outer(ONES).tolist() == [3, 3]


def test_executable():
    f = mgrt.compile(lambda pair: pair[0] - pair[1])
    exe = f.executable((ONES, ONES))
    assert exe is f.executable((ONES, ONES))
    assert exe(ONES * 3, ONES)[0].tolist() == [2, 2]
    assert exe.graph.operators[-1].primitive.name == "subtract"
    assert compilations_during(lambda: f((ONES, ONES))) == 0


def test_a_warm_call_enters_no_python_frame():
    w, frames = np.eye(2, dtype=np.float32), []
    f = mgrt.compile(lambda x: (mgrt.tanh(x @ w) * SCALE, x))
    f(ONES), f(ONES)
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    try:
        f(ONES)
    finally:
        sys.setprofile(None)
    assert frames == []


def test_threads_share_a_function_and_its_state():
    total = mgrt.zeros((), dtype=mgrt.int64)

    @mgrt.compile
    def f(x):
        mgrt.add_update(total, x.sum())
        return x * 2

    sizes = [n % 7 for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: f(np.ones(n, np.int64)).tolist(), sizes))
    assert results == [[2] * n for n in sizes]
    assert int(total) == sum(sizes)


# Sizes


def test_a_varying_axis_compiles_once():
    @mgrt.compile
    def f(x):
        n = x.shape[0]
        return (x.reshape(2 * n, 2)[1:] / n**0.5).sum(axis=0) + mgrt.arange(n).sum()

    def run(sizes):
        for n in sizes:
            expected = (2 * n - 1) / n**0.5 + n * (n - 1) / 2
            np.testing.assert_allclose(f(np.ones((n, 4))), [expected] * 2)

    run([3])
    assert compilations_during(lambda: run([4])) == 1
    assert compilations_during(lambda: run(range(2, 40))) == 0


def test_a_branch_on_a_size_is_guarded():
    f = mgrt.compile(lambda x: x + 1 if x.shape[0] > 4 else x - 1)
    sizes = [2, 3, 9, 4, 5, 2, 30]
    assert compilations_during(lambda: [f(np.zeros(n)) for n in sizes]) == 3
    assert [f(np.zeros(n))[0] for n in sizes] == [1 if n > 4 else -1 for n in sizes]


def test_a_derived_size_of_one_broadcasts():
    f = mgrt.compile(lambda x: x[2:] + x[:1] * np.ones(3))
    for n in (5, 3, 5):
        assert f(np.arange(1.0, n + 1)).tolist() == (np.arange(3.0, n + 1) + np.ones(3)).tolist()


def test_an_int_argument_is_a_run_time_size():
    f = mgrt.compile(lambda x, n: mgrt.zeros(2 * n) + x[0])
    assert compilations_during(lambda: [f(ONES, n) for n in (2, 3, 9)]) == 1
    assert [len(f(ONES, n)) for n in (0, 4)] == [0, 8]


# Captures


def test_a_captured_tensor_is_live(device):
    w = mgrt.ones(2, device=device)
    fixed = mgrt.constant(w)
    f = mgrt.compile(lambda x: x + w * 2 + fixed * 10)
    assert f(ONES).tolist() == [13, 13]
    w += 1
    assert f(ONES).tolist() == [15, 15]


def test_variants_share_constants():
    w, seen = np.ones((30, 2), np.float32), []

    @mgrt.compile
    def f(x):
        seen.append(weakref.ref(mgrt.asarray(w.T * 2).constant))
        assert seen[0]() is seen[-1]()
        return x @ (w.T * 2)

    assert [f(np.ones((n, 2), np.float32)).sum() for n in (2, 3, 1)] == [240, 360, 120]
    assert len(seen) == 3


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    log: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))

    def __call__(self, x):
        return x * (self.weight + 0)


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: np.ndarray


def through_closure(w):
    def rebind(new):
        nonlocal w
        w = new

    return lambda x: x * (w + 0), rebind


def through_default(w):
    def f(x, w=w):
        return x * (w + 0)

    return f, lambda new: setattr(f, "__defaults__", (new,))


def through_containers(w):
    parts = {"layers": [(w,)]}
    return lambda x: x * (parts["layers"][0][0] + 0), lambda new: parts.update(layers=[(new,)])


def through_object(w):
    layers = [Layer(w)]
    return lambda x: layers[0](x), lambda new: setattr(layers[0], "weight", new)


def through_slots(w):
    holder = Slotted(w)
    return lambda x: x * (holder.weight + 0), lambda new: setattr(holder, "weight", new)


def through_helpers(w):
    inner, rebind = through_closure(w)
    helper = functools.partial(mgrt.compile(inner))
    return lambda x: helper(x), rebind


@pytest.mark.parametrize(
    "route",
    [
        through_closure,
        through_default,
        through_containers,
        through_object,
        through_slots,
        through_helpers,
    ],
)
def test_a_captured_array_cannot_go_stale(route):
    old, new = ONES * 2, ONES * 3
    function, rebind = route(old)
    f = mgrt.compile(function)
    assert f(ONES).tolist() == [2, 2]
    with pytest.raises(ValueError, match="read-only"):
        old[0] = 0
    rebind(new)
    assert f(ONES).tolist() == [3, 3]
    assert (old.flags.writeable, new.flags.writeable) == (True, False)
    del f
    assert new.flags.writeable


def test_an_array_stays_read_only_while_any_function_has_it():
    owner = np.ones(4, np.float32)
    view = owner[:2]
    first, second = mgrt.compile(lambda x: x + view), mgrt.compile(lambda x: x + owner[2:])
    first(ONES), second(ONES)
    del first
    assert not owner.flags.writeable
    del second
    assert (owner.flags.writeable, view.flags.writeable) == (True, True)


def test_rebinding_a_global_traces_again(monkeypatch):
    f = mgrt.compile(lambda x: x * SCALE)
    assert f(ONES)[0] == 2
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert f(ONES)[0] == 5
    monkeypatch.setitem(globals(), "SCALE", float("5"))
    assert compilations_during(lambda: f(ONES)) == 0


def test_methods():
    class Model(Layer):
        @mgrt.compile(static_argnames="sign")
        def apply(self, x, sign=1):
            return self(x) if sign > 0 else -self(x)

    a, b = Model(ONES * 2), Model(ONES * 3)
    assert [a.apply(ONES)[0], b.apply(ONES)[0], a.apply(ONES, -1)[0]] == [2, 3, -2]
    a.weight = weight = ONES * 4
    assert a.apply(ONES)[0] == a.apply.executable(ONES)(ONES)[0][0] == 4
    assert a.log.flags.writeable
    alive = weakref.ref(a)
    del a
    gc.collect()
    assert alive() is None
    assert weight.flags.writeable


class Tally:
    def __init__(self):
        self.total = mgrt.zeros(2)
        self.wrapped = mgrt.compile(self.add, static_argnames="times", opt_level=1)
        self.kept = self.decorated

    def add(self, x, times):
        for _ in range(times):
            self.total += x

    @mgrt.compile(static_argnames="times")
    def decorated(self, x, times):
        self.add(x, times)


@pytest.mark.parametrize("name", ["wrapped", "kept", "decorated"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_object_runs_on_its_own_state(duplicate, name):
    original = Tally()
    getattr(original, name)(ONES, 1)
    twin = duplicate(original)
    getattr(twin, name)(ONES, 1)
    getattr(twin, name)(ONES, 2)
    assert (original.total[0], twin.total[0]) == (1, 4)


def test_a_method_can_be_called_through_its_class():
    tally = Tally()
    Tally.decorated(tally, ONES, 2)
    assert tally.total[0] == 2


def test_a_function_pickles_under_any_name():
    assert pickle.loads(pickle.dumps(Tally.decorated)) is Tally.decorated
    assert pickle.loads(pickle.dumps(mgrt.compile(operator.neg)))(ONES)[0] == -1
    assert pickle.loads(pickle.dumps(mgrt.compile(mgrt.negative)))(ONES)[0] == -1


def test_a_bad_index_can_be_reported_by_another_process():
    with pytest.raises(IndexError) as caught:
        mgrt.compile(lambda x, at: x[at])(ONES, np.array([9]))
    copied = pickle.loads(pickle.dumps(caught.value))
    assert (type(copied), str(copied)) == (IndexError, str(caught.value))
    assert caught.value.operator.primitive.name == "take"


@pytest.mark.parametrize(
    ("function", "most_compilations"),
    [
        (lambda x: x * (x.shape[0] < 2**64), 2),
        (lambda x: x[: 2**64], 2),
        (lambda x: x * (x.shape[0] == 2**64), 4),
        (lambda x: x[:: sys.maxsize], 4),
        (lambda x: x * (x.shape[0] ** 40 > 4**40), 4),
    ],
)
def test_a_size_can_meet_numbers_beyond_64_bits(function, most_compilations):
    compiled, before = mgrt.compile(function), mgrt.counters()["compilations"]
    for x in map(np.ones, (3, 5, 4, 6)):
        assert np.array_equal(compiled(x), function(x))
    assert mgrt.counters()["compilations"] - before <= most_compilations


def test_state_kept_by_rebinding_or_in_numpy_is_refused():
    holder, steps = Slotted(mgrt.zeros(2)), np.zeros(1)

    def rebinds(x):
        holder.weight = holder.weight + x

    def counts(x):
        steps[0] += 1

    with pytest.raises(mgrt.GraphError, match="rebinds 'weight'"):
        mgrt.compile(rebinds)(ONES)
    with pytest.raises(ValueError, match="read-only"):
        mgrt.compile(counts)(ONES)
    assert steps.flags.writeable


def test_drawing_while_tracing_raises():
    generator, legacy, own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    for draw in (generator.random, legacy.rand, own.random, random.random, np.random.rand):
        with pytest.raises(mgrt.GraphError, match="random generator"):
            mgrt.compile(lambda x, draw=draw: x + draw())(ONES)
    with pytest.raises(mgrt.GraphError, match="random generator"):
        mgrt.compile(lambda x: x + np.random.rand())(ONES)
    seeded = mgrt.compile(lambda x: x * np.random.default_rng(1).random())
    assert seeded(ONES)[0] == np.float32(np.random.default_rng(1).random())
