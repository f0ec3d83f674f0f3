"""What NumPy's habits meet in mgrt: the right result, or an error that says what to write."""

import numpy as np
import pytest

import mgrt
from mgrt._core.numpy_names import RENAMED

X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(("theirs", "ours"), RENAMED.items())
def test_a_name_of_numpys_points_to_the_one_in_mgrt(theirs, ours):
    assert hasattr(np, theirs) and hasattr(mgrt, ours)
    with pytest.raises(AttributeError, match=rf"use mgrt\.{ours}$"):
        getattr(mgrt, theirs)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda x: np.sin(x), r"NumPy's sin .* use mgrt\.sin"),
        (lambda x: np.mean(x, 0), r"use mgrt\.mean"),
        (lambda x: np.roll(x, 1, 0), r"use mgrt\.roll"),
        (lambda x: np.concatenate([X, x]), r"use mgrt\.concat "),
        (lambda x: np.linalg.norm(x), "define_host_op"),
        (lambda x: np.add.reduce(x), r"add\.reduce"),
        (lambda x: x * np.array_equal(x, X), "array_equal"),
        (lambda x: np.zeros(3).__iadd__(x[0]), "make the target with mgrt"),
    ],
)
def test_numpy_refuses_a_var_at_the_users_line(function, remedy):
    with pytest.raises(mgrt.GraphError, match=remedy) as caught:
        mgrt.compile(function)(X)
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(caught.value)


def test_numpy_describes_a_var_and_hands_over_its_operators():
    def function(x):
        assert (np.shape(x), np.ndim(x), np.size(x), np.result_type(x)) == ((2, 3), 2, 6, X.dtype)
        return X * x

    np.testing.assert_array_equal(mgrt.compile(function)(X), X * X)


def test_an_error_gives_the_values_of_its_run_time_sizes():
    table = np.zeros(8)
    add_positions = mgrt.compile(lambda x: x + mgrt.asarray(table)[: x.shape[0]])
    add_positions(np.zeros(3))
    with pytest.raises(mgrt.GraphError, match=r"(?s)\((\w+),\).*In this call, \1 = 9\."):
        add_positions(np.zeros(9))


def test_a_write_to_a_captured_array_says_how_to_keep_state():
    visits = np.zeros(3)

    def function(x):
        visits[:] += 1
        return x + visits

    with pytest.raises(ValueError, match="make it a Tensor"):
        mgrt.compile(function)(X)
