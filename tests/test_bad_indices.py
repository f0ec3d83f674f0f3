"""A queue runs on after a failed check, and still nothing is written through a bad index."""

import numpy as np
import pytest
from queues import QUEUES, open_node

import mgrt

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


def assign(x, good, bad):
    x[bad] = -1


def assign_pairs(x, good, bad):
    x[good, bad] = -1


def assign_to_a_view(x, good, bad):
    x.T[1:, bad] = -1


def add_in_place(x, good, bad):
    x[bad] += 100


@pytest.mark.parametrize("name", ["cpu", *QUEUES])
@pytest.mark.parametrize(
    ("write", "wrap"),
    [
        pytest.param(write, wrap, marks=[] if write is assign_pairs else pytest.mark.full)
        for write in (assign, assign_pairs, assign_to_a_view, add_in_place)
        for wrap in (lambda function: function, mgrt.compile)
    ],
)
def test_a_write_with_a_bad_index_changes_nothing(name, write, wrap):
    node, write = open_node(name), wrap(write)
    for count in (2, 100):
        x = mgrt.asarray(VALUES, device=node, copy=True)
        good, bad = (mgrt.asarray(np.array([1] * count + [last]), device=node) for last in (2, 9))
        with pytest.raises(IndexError, match="index 9 is out of range"):
            write(x, good, bad)
            node.synchronize()
        np.testing.assert_array_equal(x.numpy(), VALUES)


@pytest.mark.parametrize("name", ["cpu", "cpu0"])
def test_what_is_read_through_a_bad_index_does_not_reach_live_state(name):
    node = open_node(name)
    state = mgrt.asarray(VALUES, device=node, copy=True)

    @mgrt.compile
    def step(table, rows):
        state[:, :2] += table[rows, 2:]

    table = mgrt.asarray(VALUES, device=node)
    with pytest.raises(IndexError, match="index 9 is out of range"):
        step(table, mgrt.asarray([0, 9, 2], device=node))
        node.synchronize()
    np.testing.assert_array_equal(state.numpy(), VALUES)
    step(table, mgrt.asarray([0, 1, 2], device=node))
    np.testing.assert_array_equal(state.numpy()[:, :2], VALUES[:, :2] + VALUES[:, 2:])
