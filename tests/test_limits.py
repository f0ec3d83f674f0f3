"""What is past a limit is refused quickly; what is within it works, however large."""

import re
import subprocess
import sys

import numpy as np
import oversized
import pytest
from queues import child_environment

import mgrt
from mgrt._core import limits

X = np.float32([1, 2])
LENGTH = 2**31 + 2**13  # even, and a multiple of ROWS
ROWS = 2**13


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_what_is_past_a_limit_is_refused_under_caps_on_memory_and_time():
    command = [sys.executable, oversized.__file__, *oversized.CASES]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    refusals = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    for name, (_, message) in oversized.CASES.items():
        assert message in refusals[name]


def test_the_docs_give_each_limit(request):
    page = (request.config.rootpath / "docs" / "limits.md").read_text()
    for name in (name for name in vars(limits) if name.startswith("MAX_")):
        value = getattr(limits, name)
        assert f"| {value:,} " in page or f"| 2^{np.log2(value):.17g} " in page, name


@pytest.mark.parametrize("build", [oversized.branches, lambda depth: oversized.calls(depth, 1)])
def test_the_deepest_nesting_runs_and_saves(build, tmp_path):
    executable = mgrt.load(build(limits.MAX_NESTING))
    executable.save(tmp_path / "file")
    for each in (executable, mgrt.load(tmp_path / "file")):
        np.testing.assert_array_equal(each(X)[0], -X)


def test_the_highest_rank_is_that_of_a_tensor():
    shape = (1,) * (limits.MAX_RANK - 1) + (2,)
    (y,) = mgrt.load(oversized.graph("r = Reshape(x, s) y = Neg(r)", s=shape))(X)
    np.testing.assert_array_equal(y, -X.reshape(shape), strict=True)
    with pytest.raises(mgrt.GraphError, match=f"at most {limits.MAX_RANK} axes"):
        mgrt.zeros((1, *shape))


def test_a_long_size_is_computed_and_not_expanded():
    step = "{new}_ = Mul({old}, {old}) {new} = Add({new}_, k)"
    executable = mgrt.load(oversized.chain("v0 = Shape(x)", step, 40, "y = Neg({old})", k=[1]))
    for size in (2, 3, 4):
        expected = np.array([size])
        for _ in range(40):
            expected = expected * expected + 1
        assert executable(np.ones(size, np.float32))[0] == -expected


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    def nested(x, depth):
        return mgrt.cond(x[0] > 0, lambda: nested(x, depth - 1), lambda: x) if depth else -x

    executable = mgrt.compile(lambda x: nested(x, limits.MAX_NESTING + 1)).executable(X)
    with pytest.raises(mgrt.GraphError, match=r"cannot save.*32 levels"):
        executable.save(tmp_path / "file")


def marked():
    """Zeros, which take no memory until they are written, with marks on both sides of 2^31."""
    x = np.zeros(LENGTH, np.uint8)
    x[[5, 2**31 - 1, 2**31, -1]] = 1, 2, 3, 9
    return x


LARGE = {
    "elementwise": lambda xp, x: x + x,
    "sum": lambda xp, x: xp.sum(x),
    "columns": lambda xp, x: xp.max(x.reshape(-1, ROWS), axis=0),
    "argmax": lambda xp, x: xp.argmax(x),
    "transpose": lambda xp, x: xp.asarray(x.reshape(-1, ROWS).T, copy=True).reshape(-1),
    "slice": lambda xp, x: x[2**31 - 1 :] + 1,
    "take": lambda xp, x: x[xp.asarray([2**31, -1, 5])],
    "reversed copy": lambda xp, x: xp.asarray(x[::-1], copy=True),
}


def assert_large_result(name, result, x):
    if name == "transpose":  # NumPy would take minutes
        marks, columns = np.flatnonzero(x), LENGTH // ROWS
        assert np.count_nonzero(result) == len(marks)
        np.testing.assert_array_equal(result[marks % ROWS * columns + marks // ROWS], x[marks])
    elif name in ("elementwise", "reversed copy"):
        marks = np.flatnonzero(x)
        assert (result.shape, np.count_nonzero(result)) == (x.shape, len(marks))
        found = result[marks] // 2 if name == "elementwise" else result[-1 - marks]
        np.testing.assert_array_equal(found, x[marks])
    else:
        np.testing.assert_array_equal(result, LARGE[name](np, x))


@pytest.mark.full
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", LARGE)
def test_a_tensor_may_have_more_than_2_to_the_31_elements(name, compiled):
    def function(x):
        return LARGE[name](mgrt, x)

    x = marked()
    result = (mgrt.compile(function) if compiled else function)(mgrt.asarray(x))
    assert_large_result(name, np.asarray(result), x)


@pytest.mark.full
def test_writes_reach_past_2_to_the_31():
    x = np.zeros(LENGTH, np.uint8)
    tensor = mgrt.asarray(x)
    tensor[2**31 + 1] = 4
    tensor[-2:] += 1
    assert x[2**31 + 1] == 4 and x[-3:].tolist() == [0, 1, 1] and np.count_nonzero(x) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux")
@pytest.mark.parametrize("device", ["gpu0"], indirect=True)
@pytest.mark.parametrize("name", LARGE)
def test_cuda_indexes_such_a_tensor_with_64_bits(tmp_path, device, name):
    graph = mgrt.Graph()
    x = graph.input("x", (LENGTH,), np.uint8, device=device)
    with graph.tracing():
        y = LARGE[name](mgrt, x)
    with mgrt.env.override(dump_dir=tmp_path):
        graph.compile([y]).memory_plan()
    (source,) = tmp_path.glob("*.cu")
    # Later kernels may read only the few partial results of the first.
    assert re.findall(r"using Index = (\w+)", source.read_text())[0] == "i64"
