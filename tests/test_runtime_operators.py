"""`add_update`, `relayout` and `checksum`, and the handle that holds their instances."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from queues import GPUS, open_node

import mgrt


@pytest.fixture(params=["cpu", "cpu0", *GPUS])
def node(request):
    return open_node(request.param)


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def test_a_node_has_one_handle_and_one_instance_of_an_operator(node):
    def make(owner):
        return [owner]

    with ThreadPoolExecutor(4) as threads:
        instances = list(threads.map(lambda _: node.handle.operator(make), range(8)))
    assert all(instance is instances[0] for instance in instances) and instances[0] == [node]
    has_blas = not node.addressable and mgrt.env.blas_version is not None
    assert (node.handle.blas is not None) == has_blas and node.handle.blas == node.handle.blas


@pytest.mark.parametrize("wrap", [lambda f: f, mgrt.compile], ids=["eager", "compiled"])
def test_add_update_writes_a_strided_view(node, wrap):
    expected, delta = counting(4, 6), counting(3)
    dst = mgrt.asarray(expected, device=node, copy=True)
    update = wrap(lambda dst, *rest: mgrt.add_update(dst[::-1, ::2], *rest))
    update(dst, delta, 0.5, 2.0, 1.0)
    compiled = mgrt.counters()["compilations"]
    update(dst, delta, 2.0, -1.0, 0.25)
    assert mgrt.counters()["compilations"] == compiled
    expected[:, ::2] = 2 * (expected[:, ::2] / 2 + 2 * delta + 1) - delta + 0.25
    assert_array_equal(dst.numpy(), expected)


def test_alpha_zero_overwrites_nans(node):
    for alpha in (0, mgrt.asarray(np.float32(0), device=node)):
        dst = mgrt.asarray(np.array([np.nan, np.inf], np.float32), device=node)
        assert mgrt.add_update(dst, 3.0, alpha) is dst
        assert dst.numpy().tolist() == [3, 3]


def test_add_update_reads_an_overlapping_delta_first():
    values = counting(100, dtype=np.int32)
    mgrt.add_update(values, values[::-1], bias=1)
    assert (values == 100).all()


def test_add_update_is_one_kernel_and_takes_numbers_everywhere():
    dst, delta = mgrt.asarray(np.array([250, 1], np.uint8)), np.array([0, 1], np.uint8)
    step = mgrt.compile(lambda dst: (mgrt.add_update(dst, delta, 2, 3, 1), None)[1])
    step(dst)
    assert mgrt.add_update(dst, 2, 1, 5).numpy().tolist() == [255, 16]
    assert len(step.executable(dst).ops) == 1


def test_add_update_rounds_half_types_once():
    dst = mgrt.asarray(np.array([60000], np.float16))
    mgrt.add_update(dst, np.array([60000], np.float16), 2, -1.5)
    assert dst.numpy().tolist() == [30000]


@pytest.mark.parametrize(
    ("dst", "delta", "error", "message"),
    [
        (as_strided(counting(4), (3, 2), (4, 4)), 1, mgrt.GraphError, "overlaps itself"),
        (counting(3), counting(2, 3), mgrt.GraphError, "broadcast"),
        (counting(3, dtype=np.int32), 0.5, TypeError, "cannot hold"),
        (np.frombuffer(bytes(8)), 1, mgrt.GraphError, "read-only"),
        ([1.0], 1, TypeError, "writes to an array"),
    ],
)
def test_add_update_refuses(dst, delta, error, message):
    with pytest.raises(error, match=message):
        mgrt.add_update(dst, delta)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_relayout_transposes(node, dtype):
    for shape, order in [((67, 130), (1, 0)), ((3, 33, 70), (0, 2, 1)), ((17, 2, 40), (2, 1, 0))]:
        values = counting(*shape, dtype=np.uint8).astype(dtype)
        dst = mgrt.empty(values.size, dtype=dtype, device=node)
        mgrt.relayout(dst, mgrt.permute_dims(mgrt.asarray(values, device=node), order))
        assert_array_equal(dst.numpy(), values.transpose(order).ravel())


@pytest.mark.parametrize("wrap", [lambda f: f, mgrt.compile], ids=["eager", "compiled"])
def test_relayout_copies_between_unrelated_layouts(node, wrap):
    expected, values = counting(4, 6), counting(4, 3) + 100
    dst = mgrt.asarray(expected, device=node, copy=True)
    wrap(lambda dst, src: mgrt.relayout(dst[::-2].T, src.T))(dst, mgrt.asarray(values, device=node))
    expected[::-2].T.flat = values.T.ravel()
    assert_array_equal(dst.numpy(), expected)


@pytest.mark.parametrize("shape", [(1 << 20,), (700, 900), (5, 300, 400)])
def test_threads_share_a_large_relayout_even_in_place(shape):
    values = counting(*shape)
    expected = values.T[::-1].ravel().reshape(shape).copy()
    with mgrt.env.override(max_threads=3):
        mgrt.relayout(values, values.T[::-1])
    assert_array_equal(values, expected)


def test_relayout_refuses_other_counts_and_dtypes():
    with pytest.raises(mgrt.GraphError, match=r"\(3,\) and \(2, 2\)"):
        mgrt.relayout(counting(3), counting(2, 2))
    with pytest.raises(TypeError, match="float32, but src is float64"):
        mgrt.relayout(counting(3), np.ones(3))


def reference_checksum(array):
    data = array.tobytes()
    words = np.frombuffer(data[: len(data) // 4 * 4], np.uint32).tolist()
    total = sum((i + 1) * word for i, word in enumerate(words))
    return total % 2**32, int.from_bytes(data[-4:], "little")


def test_checksum_is_the_same_at_every_alignment(node):
    data = np.random.default_rng(0).integers(0, 256, 5010, np.uint8)
    tensor = mgrt.asarray(data, device=node)
    for start, count in [(0, 0), (1, 3), (0, 5000), (1, 5000), (2, 4999), (4, 5001), (3, 4002)]:
        part = slice(start, start + count)
        assert mgrt.checksum(tensor[part]) == reference_checksum(data[part])


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.float64])
def test_checksum_reads_bytes_in_row_major_order_also_in_a_graph(dtype):
    values = np.random.default_rng(0).integers(-2, 2, (3, 5)).astype(dtype)
    expected = reference_checksum(values.T)
    assert mgrt.checksum(values.T) == expected
    assert tuple(map(int, mgrt.compile(lambda x: mgrt.checksum(x.T))(values))) == expected
