"""Indexing and item assignment against NumPy's."""

import numpy as np
import pytest

import mgrt

X = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
s_ = np.s_
BASIC = [
    s_[1],
    s_[-1, 2, -5],
    s_[::-1, None, 1:3],
    s_[..., ::-2],
    s_[5:, ..., None],
    s_[-9:9, 3:0:-2, np.int64(1)],
    s_[2:1],
    s_[()],
]
ADVANCED = [
    s_[[2, -1, 0]],
    s_[:, np.array([[0, 1], [3, -4]]), 1:],
    s_[1, :, [0, 4]],
    s_[:, [0, 1], [-1, 2]],
    s_[[[0], [2]], None, ::2, [1, 3]],
    s_[np.array(1)],
    s_[[]],
]


@pytest.mark.parametrize("key", BASIC + ADVANCED, ids=str)
def test_reading(key):
    for result in (mgrt.asarray(X)[key].numpy(), mgrt.compile(lambda x: x[key])(X)):
        np.testing.assert_array_equal(result, X[key], strict=True)


@pytest.mark.parametrize("key", BASIC, ids=str)
def test_writing(key):
    def write(x):
        x[key] = x[key] * -2
        x[key] += 1

    expected, eager, compiled = X.copy(), X.copy(), X.copy()
    write(expected), write(mgrt.asarray(eager)), mgrt.compile(write)(compiled)
    np.testing.assert_array_equal(eager, expected)
    np.testing.assert_array_equal(compiled, expected)


@pytest.mark.parametrize("key", [s_[1:-1], s_[:4], s_[::-3], s_[-3:], s_[5:1:-2]], ids=str)
def test_slices_of_run_time_sizes(key):
    graph = mgrt.Graph()
    exe = graph.compile([graph.input("x", (None,), np.int64)[key]])
    compiled = mgrt.compile(lambda x: x[key])
    for n in (7, 8, 2, 0, 1, 4, 9):
        assert exe(np.arange(n))[0].tolist() == np.arange(n)[key].tolist()
        assert compiled(np.arange(n)).tolist() == np.arange(n)[key].tolist()


def test_a_prefix_of_a_table_has_the_size_that_was_asked_for():
    table, seen = np.arange(100, dtype=np.float32), []

    @mgrt.compile
    def add_positions(x):
        prefix = mgrt.asarray(table)[: x.shape[0]]
        seen.append((prefix.dims == x.dims, len(x.graph.sizes.guards)))
        return x + prefix

    for n in (5, 6, 100, 2):
        assert add_positions(np.zeros(n, np.float32)).tolist() == list(range(n))
    assert seen == [(True, 0), (True, 1)]


@pytest.mark.parametrize(
    "key", [3, s_[0, -5], s_[0, 0, 0, 0], [3], s_[[0], [4]], 1.5, X[0] > 0, s_[[0, 1], [0, 1, 2]]]
)
def test_bad_indices(key):
    with pytest.raises(IndexError):
        mgrt.asarray(X)[key]
    with pytest.raises(IndexError):
        mgrt.compile(lambda x: x[key])(X)


def test_an_int_argument_is_a_run_time_index():
    row = mgrt.compile(lambda x, i: x[i + 1])
    before = mgrt.counters()["compilations"]
    assert [row(X, i).tolist() for i in (-1, 0, 1)] == X.tolist()
    assert mgrt.counters()["compilations"] == before + 1
    with pytest.raises(IndexError, match="index 3 is out of range"):
        row(X, 2)


def test_assignment_converts_and_broadcasts():
    x = mgrt.zeros((2, 3), dtype=mgrt.int32)
    x[0], x[1] = 2.9, [[4, 5, 6]]
    assert x.numpy().tolist() == [[2, 2, 2], [4, 5, 6]]
    with pytest.raises(mgrt.GraphError):
        x[0] = np.zeros(2)
    with pytest.raises(TypeError, match="float64 result"):
        x += 0.5


def test_add_update(device):
    def update(dst):
        mgrt.add_update(dst[1:], np.float32([1, 2]), alpha=2, beta=-1, bias=0.5)

    for run in (update, mgrt.compile(update)):
        dst = mgrt.asarray([1.0, 2.0, 3.0], device=device)
        run(dst)
        assert dst.numpy().tolist() == [1, 3.5, 4.5]


@pytest.mark.parametrize("value", [0, np.arange(5, dtype=np.int32)], ids=["scalar", "row"])
def test_writing_through_a_mask_keeps_sizes_static(value):
    def write(x):
        x[x[..., 0] > 20] = value

    def traced(x):
        write(x)
        assert not x.graph.sizes.symbols

    expected, got = X.copy(), X.copy()
    write(expected), mgrt.compile(traced)(got)
    np.testing.assert_array_equal(got, expected)


def test_an_eager_assignment_with_a_bad_index_writes_nothing():
    x = mgrt.zeros(3)
    with pytest.raises(IndexError, match="index 3"):
        x[[1, 3]] = 1
    assert not x.numpy().any()


def test_assignment_reads_its_value_and_indices_before_it_writes(device):
    x = mgrt.asarray([2, 0, 1], device=device)
    x[x] = x[::-1]
    assert x.numpy().tolist() == [0, 2, 1]


@pytest.mark.parametrize("key", [0, [0], np.array([True, False])], ids=str)
def test_a_number_must_fit_and_the_target_be_writable(key):
    with pytest.raises(OverflowError):
        mgrt.zeros(2, dtype=mgrt.uint8)[key] = 256
    with pytest.raises(mgrt.GraphError, match="read-only"):
        mgrt.broadcast_to(mgrt.zeros(1), 2)[key] = 1


def test_slices_of_a_size_that_depends_on_data():
    compiled = mgrt.compile(lambda x: x[x > 2][1:-1])
    for x in map(np.arange, (9, 7, 4, 2)):
        assert compiled(x).tolist() == x[x > 2][1:-1].tolist()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x[i, i],
        lambda x, i: x.__setitem__(i, 1.0),
        lambda x, i: mgrt.take_along_axis(x, i[:, None], axis=0),
        lambda x, i: mgrt.zeros(1)[i],
    ],
)
def test_an_index_is_checked_where_there_is_nothing_to_read(use):
    for function in (use, mgrt.compile(use)):
        with pytest.raises(IndexError, match="out of range"):
            function(mgrt.zeros((0, 3)), mgrt.asarray([1, 0]))
