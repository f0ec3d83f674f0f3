"""Tensors: views, copies, and sharing memory with other libraries."""

import gc
import math
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from layouts import LAYOUTS

import mgrt
from mgrt._core.dtypes import NAMES, as_dtype
from mgrt._core.intake import empty, from_dlpack, from_numpy


def counting(*shape, dtype=np.float32):
    return np.arange(math.prod(shape)).reshape(shape).astype(dtype)


@st.composite
def views(draw):
    array = counting(*draw(npst.array_shapes(min_dims=0, max_dims=6, min_side=0, max_side=4)))
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    return array[
        (*(slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in array.shape), ...)
    ]


@pytest.mark.gpu_sample
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_numpy_array_makes_a_tensor(layout, device):
    values = counting(3, 1, 5)
    tensor = from_numpy(LAYOUTS[layout](values), device)
    assert (tensor.shape, tensor.dtype, str(tensor.device)) == ((3, 1, 5), np.float32, device)
    assert np.array_equal(tensor.numpy(), values)


def test_host_memory_is_shared_unless_a_copy_is_asked_for():
    array = counting(4, 6)[::-1, ::2]
    assert np.shares_memory(from_numpy(array).numpy(), array)
    assert np.shares_memory(np.asarray(from_numpy(array)), array)
    assert np.shares_memory(np.asarray(memoryview(from_numpy(array))), array)
    assert not np.shares_memory(from_numpy(array, copy=True).numpy(), array)
    with pytest.raises(ValueError, match="byte-swapped"):
        from_numpy(LAYOUTS["swapped"](array), copy=False)
    with pytest.raises(TypeError, match="no dtype complex64"):
        from_numpy(array.astype(np.complex64))


@given(views(), st.data())
def test_basic_indexing_gives_numpys_view(array, data):
    key = data.draw(npst.basic_indices(array.shape, allow_newaxis=True))
    view = from_numpy(array)[key].numpy()
    assert np.array_equal(view, array[key])
    assert view.size == 0 or np.shares_memory(view, array)


@given(views(), st.data())
def test_a_reshape_is_a_view_whenever_numpys_is(array, data):
    dims = [*data.draw(st.permutations(array.shape)), 1]
    merged = data.draw(st.integers(0, len(dims)))
    dims = (*dims[:merged], math.prod(dims[merged:]))
    reshaped = from_numpy(array)._reshaped(dims).numpy()
    assert np.array_equal(reshaped, array.reshape(dims))
    assert np.shares_memory(reshaped, array) == np.shares_memory(array.reshape(dims), array)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("order", [(2, 1, 0), (1, 2, 0), (0, 2, 1)])
def test_large_transposes_are_copied(order, dtype):
    array = (counting(37, 9, 70) % 251).astype(dtype).transpose(order)
    assert np.array_equal(from_numpy(array, copy=True).numpy(), array)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x.reshape(3, -1).T, lambda x: x[::-1, 1:]]
)
def test_large_views_with_short_rows_are_copied(view):
    array = view((counting(150_001, 3) % 251).astype(np.uint8))
    assert np.array_equal(from_numpy(array, copy=False).reshape(-1).numpy(), array.reshape(-1))


def test_no_view_reaches_outside_its_tensor():
    tensor = from_numpy(counting(2, 3))
    for key in [2, (0, -4), 2**70, (0, 0, 0)]:
        with pytest.raises(IndexError):
            tensor[key]
    with pytest.raises(IndexError):
        tensor._sliced((0, 1), (1, 2), (2, 2))
    for method, argument in [("_reshaped", (7,)), ("_transposed", (0, 0)), ("_broadcast", (4, 3))]:
        with pytest.raises(mgrt.GraphError):
            getattr(tensor, method)(argument)


@pytest.mark.gpu_sample
def test_assignment_broadcasts_and_survives_overlap(device):
    expected = counting(4, 5)
    tensor = from_numpy(expected, device, copy=True)
    for target, source in [np.s_[1:, :-1], np.s_[::-1, ...], (np.s_[:, ::2], np.s_[0, :3])]:
        tensor[target]._assign(tensor[source])
        expected[target] = expected[source]
        assert np.array_equal(tensor.numpy(), expected)


def test_read_only_memory_stays_so():
    for tensor in [
        from_numpy(LAYOUTS["read-only"](counting(3))),
        empty((1,), "f4")._broadcast((3,)),
    ]:
        assert not tensor.numpy().flags.writeable
        assert not np.from_dlpack(tensor).flags.writeable
        with pytest.raises(mgrt.GraphError, match="read-only"):
            tensor[:2]._assign(from_numpy(counting(2)))


@pytest.mark.parametrize("dtype", list(map(as_dtype, NAMES)), ids=str)
def test_dlpack_shares_every_dtype(dtype):
    class Foreign:
        def __dlpack__(self):  # as before DLPack 1.0
            return tensor.__dlpack__()

        def __dlpack_device__(self):
            return tensor.__dlpack_device__()

    tensor = from_numpy(counting(2, 3, dtype=dtype).T)
    shared = from_dlpack(Foreign())
    assert (shared.dtype, shared.strides) == (dtype, (1, 3))
    assert np.shares_memory(shared.numpy(), tensor.numpy())


def test_dlpack_keeps_memory_exactly_as_long_as_it_is_used():
    array = counting(2, 3)
    alive = weakref.ref(array)
    from_numpy(array).__dlpack__()  # never consumed
    shared = np.from_dlpack(from_dlpack(array)[:, ::-1])
    del array
    assert shared.tolist() == [[2, 1, 0], [5, 4, 3]]
    assert alive() is not None
    del shared
    gc.collect()
    assert alive() is None


@pytest.mark.gpu_sample
def test_single_elements_become_python_numbers(device):
    tensor = from_numpy(counting(4, dtype=np.int32), device)
    assert (tensor[3].item(), float(tensor[2]), bool(tensor[0]), "abc"[tensor[1]]) == (3, 2, 0, "b")
    with pytest.raises(ValueError, match="one element"):
        bool(tensor)


def test_a_trace_cannot_read_a_tensors_value():
    scale = from_numpy(np.float32(2))
    for read in [float, np.asarray, mgrt.Tensor.numpy]:
        with pytest.raises(mgrt.GraphError, match="cannot read"):
            mgrt.compile(lambda x, read=read: x * read(scale))(counting(3))


def test_pickles_are_copies():
    tensor = from_numpy(counting(2, 3).T)
    copy = pickle.loads(pickle.dumps(tensor))
    assert repr(copy) == repr(tensor)
    assert copy.writable


def test_iterating_makes_one_view_at_a_time():
    rows = iter(mgrt.broadcast_to(mgrt.asarray([1, 2]), (1 << 40, 2)))
    assert next(rows).tolist() == [1, 2]
