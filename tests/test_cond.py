"""`mgrt.cond` and `mgrt.switch`, eagerly and compiled."""

import numpy as np
import pytest

import mgrt
from mgrt.compiler import speculation


@pytest.fixture(params=["eager", "branching", "selecting"])
def prepare(request, monkeypatch):
    if request.param == "branching":  # these arrays are so small that they would be selected
        monkeypatch.setattr(speculation, "MAX_VECTORS", -1)
    return mgrt.compile if request.param != "eager" else lambda function: function


def test_nested_branches_with_nested_results(prepare, device):
    @prepare
    def classify(x):
        def positive(x):
            return mgrt.cond(
                x.sum() > 10, lambda: {"y": x * 100, "z": -x}, lambda: {"z": x, "y": x}
            )

        return mgrt.cond(x[0] > 0, positive, lambda x: {"y": x * 0, "z": x + x}, x)

    for x, y, z in [(20, 2000, -20), (2, 2, 2), (-3, 0, -6)]:
        result = classify(mgrt.asarray([x], device=device))
        assert (int(result["y"][0]), int(result["z"][0])) == (y, z)


@pytest.mark.gpu_sample
def test_only_the_taken_branch_writes(prepare, device):
    counts = mgrt.zeros(3, device=device)

    @prepare
    def count(x):
        tail = counts[1:]

        def large():
            tail[0] += 1
            mgrt.cond(x > 10, lambda: mgrt.add_update(tail[1], x), lambda: x)

        def small():
            x[...] = -1
            counts[0] += 1

        mgrt.cond(x > 1, large, small)
        return tail + x

    results = [count(mgrt.asarray(x, device=device)).numpy().tolist() for x in (0.0, 5.0, 20.0)]
    assert results == [[-1, -1], [6, 5], [22, 40]]
    assert counts.numpy().tolist() == [1, 2, 20]


def test_results_alias_nothing(prepare):
    @prepare
    def pick(x):
        y = mgrt.cond(x[0] > 0, lambda: x, lambda: -x)
        y += 1
        return y - x

    assert pick(mgrt.ones(1)).numpy().tolist() == [1]


def test_a_branch_that_does_not_suit_the_shapes_raises_only_if_taken(prepare):
    @prepare
    def project(flag, x):
        return mgrt.cond(flag, lambda: (x @ np.ones((3, 2), np.float32))[0], lambda: x[0, :2])

    assert project(True, mgrt.ones((1, 3))).numpy().tolist() == [3, 3]
    assert project(False, mgrt.ones((1, 4))).numpy().tolist() == [1, 1]
    with pytest.raises(mgrt.GraphError, match="matmul"):
        project(True, mgrt.ones((1, 4)))


def test_an_unsuitable_branch_raises_even_if_its_result_would_be_empty():
    graph = mgrt.Graph()
    x, flag = graph.input("x", ("n",), mgrt.float32), graph.input("flag", (), mgrt.bool)
    executable = graph.compile([mgrt.cond(flag, lambda: x[:2], lambda: x[6] + x[:1])])
    assert executable(np.ones(5, np.float32), True)[0].tolist() == [1, 1]
    with pytest.raises(mgrt.GraphError, match="needs"):
        executable(np.ones(5, np.float32), False)


def test_a_number_takes_the_dtype_of_the_other_branch():
    clamp = mgrt.compile(lambda x: mgrt.cond(x > 1, lambda: 1, lambda: x))
    assert [(y.dtype, y) for y in map(clamp, np.float32([0.5, 3]))] == [("f4", 0.5), ("f4", 1)]


def test_a_constant_predicate_traces_one_branch():
    for pred in (True, np.array([2]), mgrt.constant(mgrt.ones(()))):
        first = mgrt.compile(lambda x, pred=pred: mgrt.cond(pred, mgrt.negative, pytest.fail, x))
        assert first(np.ones(1)).tolist() == [-1]


def scalings(*factors):
    return [lambda x, factor=factor: x * factor for factor in factors]


@pytest.mark.parametrize(
    ("branches", "options", "selectors", "expected"),
    [
        (scalings(1, 2, 3), {}, [-4, 0, 1, 2, 9], [1, 1, 2, 3, 3]),
        (scalings(1, 2), {"default": mgrt.negative}, [-1, 0, 1, 2], [-1, 1, 2, -1]),
        (
            dict(zip((7, -3), scalings(1, 2), strict=True)),
            {"default": mgrt.negative},
            [7, -3, 0],
            [1, 2, -1],
        ),
        (scalings(1, 2, 3), {"bounds": [0, 0.5]}, [-1e-9, 0.0, 0.5, np.nan], [1, 2, 3, 3]),
    ],
)
def test_switch(prepare, device, branches, options, selectors, expected):
    pick = prepare(lambda index, x: mgrt.switch(index, branches, x, **options))
    one = mgrt.ones((), device=device)
    assert [float(pick(index, one)) for index in selectors] == expected
    assert [float(pick(mgrt.asarray(index, device=device), one)) for index in selectors] == expected


@pytest.mark.gpu_sample
def test_branches_may_differ_in_size(prepare, device):
    @prepare
    def pick(index, x):
        y = mgrt.switch(index, [lambda: x[:1], lambda: x[x > 1], lambda: mgrt.concat([x, x])])
        return y * 2, y.sum()

    x = mgrt.asarray([1, 2, 3], device=device)
    for index, y in [(2, [1, 2, 3, 1, 2, 3]), (0, [1]), (1, [2, 3])]:
        doubled, total = pick(mgrt.asarray(index, device=device), x)
        assert (doubled.numpy().tolist(), int(total)) == ([2 * n for n in y], sum(y))


def test_branches_share_planned_memory():
    def branch(x):
        return (mgrt.tanh(x @ x) @ x).sum()

    def plan(count):
        function = mgrt.compile(lambda index, x: mgrt.switch(index, [branch] * count, x))
        return function.executable(0, np.ones((64, 64), np.float32)).memory_plan()

    assert plan(4).nbytes < plan(1).nbytes + 1024


def leak(x):
    inside = []
    mgrt.cond(x[0] > 0, lambda: inside.append(x * 3), lambda: None)
    return inside[0] + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: mgrt.cond(x > 0, lambda: x, lambda: x), "one element"),
        (lambda x: mgrt.cond(x[0] > 0, lambda: x, lambda: x[None]), "one branch gives"),
        (lambda x: mgrt.cond(x[0] > 0, lambda: x, lambda: x > 0), "one branch gives"),
        (lambda x: mgrt.cond(x[0] > 0, lambda: x, lambda: (x, x)), "one branch returns"),
        (lambda x: mgrt.cond(x[0] > 0, lambda: x, lambda: x if x[1] else -x), "cannot branch"),
        (leak, "inside a branch"),
        (lambda x: mgrt.switch(x[0], [abs, abs], x), "must be an integer"),
        (lambda x: mgrt.switch(x, [abs, abs], x), "one element"),
        (lambda x: mgrt.switch(x[0], [abs] * 3, x, bounds=[1, 1]), "2 ascending bounds"),
    ],
)
def test_misuse(function, message):
    with pytest.raises(mgrt.GraphError, match=message):
        mgrt.compile(function)(np.ones(2))


def is_predicated(function, *arguments, **options):
    program = mgrt.compile(function, **options).executable(*arguments).memory_plan().program
    return any(step.predicated for step in program.steps)


def test_only_tiny_harmless_branches_become_selects():
    def rectify(x):
        return mgrt.cond(x[0] > 0, mgrt.tanh, mgrt.log, x)

    small, at = np.ones(16, np.float32), np.int64([99])
    assert not is_predicated(rectify, small)
    assert is_predicated(rectify, small, opt_level=1)
    assert is_predicated(rectify, np.ones(1000, np.float32))
    assert is_predicated(
        lambda x, at: mgrt.cond(at[0] < 16, lambda: x[at], lambda: x[:1]), small, at
    )


def test_a_selected_branch_lets_no_nan_through_to_values_or_gradients(device):
    def root(x):
        return mgrt.cond(x > 0, mgrt.sqrt, lambda x: x * 3, x)

    function = mgrt.compile(mgrt.value_and_grad(root), device=device)
    assert [function(np.float32(x)) for x in (-1, 4)] == [(-3, 3), (2, 0.25)]
