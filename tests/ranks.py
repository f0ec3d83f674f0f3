"""What each process of test_dist.py runs: python tests/ranks.py SCENARIO."""

import os
import signal
import sys
import tempfile
import time

import numpy as np
import pytest

import mgrt
from mgrt import dist

REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "prod": np.prod}


def cases():
    """Each collective, and what rank r gets from the stacked arrays of all."""
    n = dist.size()
    for op, f in REDUCTIONS.items():
        yield lambda x, op=op: dist.all_reduce(x, op), lambda a, r, f=f: f(a, 0)
        yield lambda x, op=op: dist.reduce(x, op, 1), lambda a, r, f=f: f(a, 0) * (r == 1)
        yield (
            lambda x, op=op: dist.reduce_scatter(x, op),
            lambda a, r, f=f: np.split(f(a, 0), n)[r],
        )
    yield lambda x: dist.broadcast(x, 1), lambda a, r: a[1]
    yield dist.all_gather, lambda a, r: np.concatenate(a)
    yield lambda x: dist.gather(x, 1), lambda a, r: np.concatenate(a) * (r == 1)
    yield lambda x: dist.scatter(x, 1), lambda a, r: np.split(a[1], n)[r]
    yield dist.all_to_all, lambda a, r: np.concatenate(np.split(a, n, 1)[r])


def values():
    rank, size = dist.rank(), dist.size()
    assert (mgrt.session.options()["rank"], mgrt.session.options()["size"]) == (rank, size)
    arrays = np.random.default_rng(0).standard_normal((size, 2 * size, 3))
    functions, references = zip(*cases(), strict=True)
    results = mgrt.compile(lambda x: [function(x) for function in functions])(arrays[rank])
    for result, reference in zip(results, references, strict=True):
        np.testing.assert_allclose(result, reference(arrays, rank))
    np.testing.assert_allclose(dist.all_reduce(arrays[rank].T), arrays.sum(0).T)
    dist.barrier()


def types_and_sizes():
    rank, size = dist.rank(), dist.size()
    for dtype in ("int8", "uint16", "int64", "float16", mgrt.bfloat16, "float32"):
        for shape in [(), (0,), (3,), (5,), (100_000,)]:
            result = dist.all_reduce(np.full(shape, rank, dtype)).numpy()
            assert (result.dtype, result.shape) == (dtype, shape)
            assert (result == sum(range(size))).all()
    assert dist.all_gather(np.array([rank == 1])).numpy().nonzero() == ([1],)
    for rows in (1, 2, 3):
        assert dist.scatter(np.arange(rows * size)).numpy()[0] == rows * rank
    tree = dist.all_reduce({"a": np.ones((2, 2)), "b": (np.ones(3), np.arange(2))})
    assert tree["a"].shape == (2, 2) and tree["b"][1].numpy().tolist() == [0, size]


def gradients():
    rank, size = dist.rank(), dist.size()
    arrays, direction = np.random.default_rng(0).standard_normal((2, size, size, 2))
    for function, reference in cases():

        def total(a, reference=reference):
            return sum(np.sin(reference(a, r) + r).sum() for r in range(size))

        grad = mgrt.grad(lambda x, f=function: mgrt.sum(mgrt.sin(f(x) + rank)))(arrays[rank])
        slope = (total(arrays + 1e-6 * direction) - total(arrays - 1e-6 * direction)) / 2e-6
        ours = dist.all_reduce(np.sum(grad * direction[rank]))
        np.testing.assert_allclose(ours, slope, rtol=1e-5, atol=1e-7)

    def pipeline(x):
        if rank % 2 == 0:
            return dist.send(3 * x, rank + 1)
        return mgrt.sum(dist.recv(x, rank - 1) ** 2)

    expected = np.zeros_like(arrays[0]) if rank % 2 else 18 * arrays[rank]
    np.testing.assert_allclose(mgrt.grad(pipeline)(arrays[rank]), expected)


def order():
    """Equal and unused collectives all run, as eager ones on the other ranks show."""

    def program(x):
        for _ in range(3):
            dist.all_reduce(x)
        dist.barrier()
        return dist.all_reduce(x, "max")

    x = np.full(4, dist.rank(), np.float32)
    function = mgrt.compile(program) if dist.rank() == 0 else program
    for _ in range(3):
        assert function(x)[0] == dist.size() - 1
    looped = mgrt.compile(lambda x: mgrt.scan(lambda c, _: (dist.all_reduce(c), None), x, length=2))
    assert looped(x)[0][0] == sum(range(dist.size())) * dist.size()

    compiled, calls = mgrt.compile(program), []
    for _ in range(3):
        compiled(x)
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    compiled(x)
    sys.setprofile(None)
    assert not calls


def budgets():
    """Only one rank recomputes, so a repeated collective would have no partner."""

    def loss(x):
        for _ in range(6):
            x = dist.all_reduce(x) / dist.size()
            for _ in range(4):
                x = mgrt.tanh(x @ weight)
        return mgrt.sum(x)

    weight, x = mgrt.eye(64), np.full((256, 64), 0.1, np.float32)
    plain = mgrt.compile(mgrt.grad(loss))
    expected = plain(x)
    frugal = mgrt.compile(
        mgrt.grad(loss), memory_budget=plain.executable(x).memory_plan().nbytes * 3 // 4
    )
    np.testing.assert_allclose((frugal if dist.rank() == 0 else plain)(x), expected, rtol=1e-5)


def saving():
    executable = mgrt.compile(dist.all_reduce).executable(np.ones(2))
    with tempfile.TemporaryDirectory() as folder, pytest.raises(mgrt.Error, match="cannot save"):
        executable.save(f"{folder}/model.safetensors")


def disagreement():
    odd = dist.rank() == 1
    for call in (
        lambda: dist.all_reduce(np.ones((2, 3) if odd else (3, 2))),
        lambda: dist.all_reduce(np.ones(2, "int32" if odd else "float32")),
        lambda: dist.all_reduce(np.ones(2), "max" if odd else "sum"),
        lambda: dist.broadcast(np.ones(2), int(odd)),
        lambda: (dist.all_gather if odd else dist.all_reduce)(np.ones(2)),
        lambda: dist.send(np.ones(2), dist.rank() ^ 1),
    ):
        with pytest.raises(mgrt.Error, match="disagree"):
            call()
    with pytest.raises(mgrt.GraphError, match="cannot share 3 rows"):
        dist.scatter(np.ones(3))
    assert float(dist.all_reduce(1.0)) == dist.size()


def on_a_gpu():
    import nccl_standin
    import standin

    standin.activate()
    nccl_standin.activate()
    rank, size = dist.rank(), dist.size()
    arrays = np.random.default_rng(0).standard_normal((size, 2 * size, 3))
    x = mgrt.asarray(arrays[rank], device="gpu0")
    functions, references = zip(*cases(), strict=True)
    results = mgrt.compile(lambda x: [function(x) for function in functions])(x)
    for result, reference in zip(results, references, strict=True):
        np.testing.assert_allclose(result.numpy(), reference(arrays, rank))
    if rank % 2:
        assert float(dist.send(x, rank - 1)) == 0
    else:
        np.testing.assert_array_equal(dist.recv(x, rank + 1).numpy(), arrays[rank + 1])
    grad = mgrt.grad(lambda x: mgrt.sum(dist.all_gather(x)))(x)
    assert (grad.numpy() == size).all()
    mgrt.compile(lambda x: (dist.barrier(), x))(x)
    with pytest.raises(mgrt.Error, match="disagree"):
        dist.all_reduce(x if rank else arrays[rank])
    with pytest.raises(mgrt.DeviceError, match="cannot reduce int16"):
        dist.all_reduce(x.astype("int16"))


def _without_rank_one(instead):
    if dist.rank() == 1:
        instead()
    dist.barrier()


def killed():
    _without_rank_one(lambda: os.kill(os.getpid(), signal.SIGKILL))


def raising():
    _without_rank_one(lambda: 1 / 0)


def late():
    _without_rank_one(lambda: time.sleep(60))


if __name__ == "__main__":
    dist.init(timeout=1 if sys.argv[1] == "late" else 60)
    globals()[sys.argv[1]]()
    print("finished")
