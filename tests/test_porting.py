"""What NumPy's habits meet in mgrt: the right result, or an error that says what to write."""

import operator
import re
from collections import deque

import numpy as np
import pytest

import mgrt
from mgrt._core.numpy_names import RENAMED, SPELLED

X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(("theirs", "ours"), RENAMED.items())
def test_a_name_of_numpys_points_to_the_one_in_mgrt(theirs, ours):
    assert hasattr(np, theirs) and hasattr(mgrt, ours)
    with pytest.raises(AttributeError, match=rf"use mgrt\.{ours}$"):
        getattr(mgrt, theirs)


@pytest.mark.parametrize(("theirs", "ours"), SPELLED.items())
def test_what_stands_for_a_function_of_numpys_exists(theirs, ours):
    assert operator.attrgetter(theirs)(np) and not hasattr(mgrt, theirs)
    assert all(hasattr(mgrt, name) for name in re.findall(r"mgrt\.(\w+)", ours))


@pytest.mark.parametrize("wrap", [lambda f: f, mgrt.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "habit",
    [
        lambda xp, x: xp.sum(x, 0) + xp.roll(x, 1, 1)[0] + xp.zeros(3, float),
        lambda xp, x: xp.concat([xp.triu(x, 1), xp.sort(-x, None)[:3][None]], 0),
        lambda xp, x: xp.mean([x[0], x[1] * 2], 0) + xp.max([x[0, 0], 4.0]),
        lambda xp, x: x[[x[1].argmin(), 1]] + x[0, : x[0].argmax()].sum(),
        lambda xp, x: xp.squeeze(x[:1, None]) + xp.repeat(x[:0, 0], []).sum(),
        lambda xp, x: x.ravel().cumsum().clip(1, 9).argsort().repeat(2),
        lambda xp, x: (x / 7).round(2).swapaxes(0, 1)[None].squeeze() + x.nonzero()[1][0],
        lambda xp, x: (x[0].fill(7), x.flatten())[1] + round(x.mean() / 7, 3),
        lambda xp, x: xp.stack([*divmod(x, 4), *divmod(9, x + 1)]),
    ],
)
def test_numpys_habits_give_its_results(habit, wrap):
    result = wrap(lambda x: habit(mgrt, x))(mgrt.asarray(X, copy=True))
    np.testing.assert_array_equal(result.numpy(), habit(np, X.copy()), strict=True)


def test_a_tensor_answers_pythons_questions():
    x = mgrt.asarray(X)
    assert (4 in x, 9 in x, round(x.mean() + 0.1), x.tolist()) == (True, False, 3, X.tolist())


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda x: np.sin(x), r"NumPy's sin .* use mgrt\.sin"),
        (lambda x: np.mean(x, 0), r"use mgrt\.mean"),
        (lambda x: np.roll(x, 1, 0), r"use mgrt\.roll"),
        (lambda x: np.concatenate([X, x]), r"use mgrt\.concat "),
        (lambda x: np.linalg.norm(x), r"use mgrt\.vector_norm"),
        (lambda x: np.add.at(x, [0], 1), r"use mgrt\.add_at"),
        (lambda x: np.linalg.inv(x), "define_host_op"),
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


@pytest.mark.gpu_sample
@pytest.mark.parametrize(
    "use",
    [
        *(np.all, np.any, np.argmax, np.cumsum, np.max, np.mean, np.median, np.prod, np.sum),
        *(np.ravel, np.round, np.shape, np.sort, np.squeeze, np.transpose, np.zeros_like),
        lambda x: np.std(x, 0, ddof=1, keepdims=True),
        lambda x: np.sum(a=x, where=x > 1, dtype=np.float32),
        lambda x: np.reshape(x, -1, order="F"),
        lambda x: np.clip(x, 1, x[0]),
        lambda x: np.block([[x, X], [X, x]]),
        lambda x: np.stack(deque([x, x])),
        lambda x: np.linalg.norm(x, axis=1),
        lambda x: np.asarray([1, 2], like=x),
    ],
)
def test_numpys_functions_see_a_tensor_as_an_ndarray(use, device):
    result = use(mgrt.asarray(X, device=device))
    assert type(result) is type(use(X))
    np.testing.assert_array_equal(result, use(X), strict=True)


@pytest.mark.gpu_sample
@pytest.mark.parametrize(
    "write",
    [
        lambda target: np.exp(X * 0, out=target),
        lambda target: np.add.at(target, [0, 1], 1),
        lambda target: np.copyto(target, 1),
        lambda target: np.mean(np.ones((2, 2, 3)), axis=0, out=target),
    ],
)
def test_numpy_writes_to_a_tensor_or_refuses(write, device):
    target = mgrt.zeros((2, 3), device=device)
    if device == "gpu0":
        with pytest.raises(ValueError, match=r"cannot share|read-only"):
            write(target)
    else:
        write(target)
        assert target.numpy().min() == 1


def test_a_tensor_of_one_number_takes_a_format():
    total = mgrt.asarray(X).sum()
    assert (f"{total:.2f}", f"{total}") == ("15.00", str(total))
