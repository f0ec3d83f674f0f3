"""What each process of test_dist.py runs: python tests/ranks.py SCENARIO."""

import os
import signal
import sys
import tempfile
import time

import nccl_standin
import numpy as np
import pytest

import mgrt
from mgrt import dist
from mgrt.dist import group, mpi, primitive

REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "prod": np.prod}


def cases():
    """Each collective, and what rank r gets from the stacked arrays of all."""
    n = dist.size()
    root = 1 % n
    for op, f in REDUCTIONS.items():
        yield lambda x, op=op: dist.all_reduce(x, op), lambda a, r, f=f: f(a, 0)
        yield lambda x, op=op: dist.reduce(x, op, root), lambda a, r, f=f: f(a, 0) * (r == root)
        yield (
            lambda x, op=op: dist.reduce_scatter(x, op),
            lambda a, r, f=f: np.split(f(a, 0), n)[r],
        )
    yield lambda x: dist.broadcast(x, root), lambda a, r: a[root]
    yield dist.all_gather, lambda a, r: np.concatenate(a)
    yield lambda x: dist.gather(x, root), lambda a, r: np.concatenate(a) * (r == root)
    yield lambda x: dist.scatter(x, root), lambda a, r: np.split(a[root], n)[r]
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
    repeated = mgrt.compile(lambda x: dist.all_reduce([x, np.ones(2), x, x.T]))(np.eye(2, 3))
    for result, given in zip(repeated, [np.eye(2, 3), 1, np.eye(2, 3), np.eye(3, 2)], strict=True):
        assert (result == size * given).all()
    for n in (2, 3, 0, 100_000):
        given = {"a": np.ones((n, 2)), "b": (np.ones(3), np.arange(2))}
        count, tree = transfers(dist.all_reduce, given)
        assert tree["a"].shape == (n, 2) and tree["b"][1].numpy().tolist() == [0, size]
        assert (tree["a"].numpy() == size).all() and count == 2 + (n == 100_000)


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

    assert not python_calls(mgrt.compile(program), x)


def python_calls(compiled, *arguments):
    """The Python frames that a warm call enters."""
    calls = []
    for _ in range(3):
        compiled(*arguments)
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    compiled(*arguments)
    sys.setprofile(None)
    return calls


def transfers(function, *arguments):
    """How many collectives a call gives to MPI, and its result."""
    before = mpi.transfers()
    result = function(*arguments)
    return mpi.transfers() - before, result


def network_loss(weights, x):
    for w, b in weights:
        x = mgrt.tanh(x @ w + b)
    return mgrt.mean(x * x)


def network(device="cpu"):
    """Six layers, whose matrices of 64 KiB fill a pack and a half, and then a larger one."""
    rng = np.random.default_rng(0)
    shapes = [((128, n), (n,)) for n in [128] * 6 + [256]]
    weights = [[0.1 * rng.standard_normal(shape, np.float32) for shape in pair] for pair in shapes]
    batches = rng.standard_normal((dist.size(), 8, 128), np.float32)
    expected = mgrt.grad(network_loss)(weights, np.concatenate(batches))
    weights = [[mgrt.asarray(array, device=device) for array in pair] for pair in weights]
    return weights, mgrt.asarray(batches[dist.rank()], device=device), expected


def averaged_one_by_one(weights, x):
    value, grads = mgrt.value_and_grad(network_loss)(weights, x)
    dist.all_reduce(value)
    return [[dist.all_reduce(grad / dist.size()) for grad in pair] for pair in grads]


def averaged_together(weights, x):
    _, grads = dist.all_reduce(mgrt.value_and_grad(network_loss)(weights, x))
    return [[grad / dist.size() for grad in pair] for pair in grads]


def check_gradients(grads, expected):
    for pair, expected_pair in zip(grads, expected, strict=True):
        for grad, wanted in zip(pair, expected_pair, strict=True):
            np.testing.assert_allclose(grad.numpy(), wanted, atol=1e-6)


def step_names(compiled, *arguments):
    return [step.name for step in compiled.executable(*arguments).memory_plan().steps]


def overlap():
    weights, x, expected = network()
    for function in (averaged_one_by_one, averaged_together):
        compiled = mgrt.compile(function)
        count, grads = transfers(compiled, weights, x)
        check_gradients(grads, expected)
        assert count == 3  # for 15 arrays
        names = step_names(compiled, weights, x)
        first, second, last = (at for at, name in enumerate(names) if name == "start_all_reduce")
        assert names.index("wait_all_reduce") == last + 1
        for during in (names[first:second], names[second:last]):
            assert any("matmul" in name for name in during) and "poll_all_reduce" in during
        assert not python_calls(compiled, weights, x)


def overlap_with_other_features():
    """Whatever one rank does about its own run, it sends the same packs."""
    weights, x, expected = network()
    plain = mgrt.compile(averaged_together)
    for options in [{"opt_level": 0}, {"sanity_check": True}, {"memory_strategy": "sublinear"}]:
        compiled = mgrt.compile(averaged_together, **options) if dist.rank() else plain
        check_gradients(compiled(weights, x), expected)
    if dist.rank():
        plain(weights, x)
    else:
        with mgrt.env.override(profiling=True):
            check_gradients(plain(weights, x), expected)
    queued = [[array.to_device("cpu0:1") for array in pair] for pair in weights]
    check_gradients(plain(queued, x.to_device("cpu0:1")), expected)

    def with_a_check(weights, table, rows):
        def loss(weights, table):
            return network_loss(weights, table[rows])

        grads = dist.all_reduce(mgrt.grad(loss, (0, 1))(weights, table))
        return grads[0], grads[1][rows + 1]

    checked = mgrt.compile(with_a_check)
    with pytest.raises(IndexError):
        checked(weights, x, np.arange(8))
    check_gradients(plain(weights, x), expected)

    # The first pack differs, and the ranks would go on to send different numbers of them.
    odd = [*weights[:-1], *([weights[0]] * 5 if dist.rank() == 1 else [weights[-1]])]
    with pytest.raises(mgrt.Error, match="disagree"):
        plain(odd, x)
    check_gradients(plain(weights, x), expected)


def control_flow():
    """A gradient runs each collective once, and its transpose once."""
    rank, size = dist.rank(), dist.size()
    x = np.random.default_rng(rank).standard_normal(3)

    def layer(x):
        return mgrt.sin(dist.all_reduce(x * (rank + 1)))

    def in_a_branch(x, function=layer):
        return mgrt.cond(mgrt.sum(x * x) >= 0, function, lambda x: 2 * dist.all_reduce(x), x)

    def in_a_scan(x, function=layer):
        return mgrt.scan(lambda carry, _: (function(carry), None), x, length=2, reverse=True)[0]

    def gradient(function):
        return mgrt.grad(lambda x: mgrt.sum(function(x) ** 2))

    for depth, function in [
        (1, in_a_branch),
        (2, in_a_scan),
        (2, lambda x: in_a_scan(x, in_a_branch)),
        (2, lambda x: in_a_branch(x, in_a_scan)),
        (4, lambda x: in_a_scan(x, in_a_scan)),
        (2, mgrt.compile(in_a_scan)),
    ]:

        def unrolled(x, depth=depth):
            return layer(x) if depth == 1 else unrolled(layer(x), depth - 1)

        count, grad = transfers(gradient(function), x)
        assert count == 2 * depth
        np.testing.assert_allclose(grad, gradient(unrolled)(x))
        second = gradient(gradient(function))(x)
        np.testing.assert_allclose(second, gradient(gradient(unrolled))(x))
        count, (y, pullback) = transfers(mgrt.vjp, function, x)
        assert count == depth
        count, (pulled,) = transfers(pullback, 2 * y)
        assert count == depth
        np.testing.assert_allclose(pulled, grad)

    def pipeline(x):
        if rank % 2 == 0:
            return dist.send(3 * x, rank + 1)
        return mgrt.sum(dist.recv(x, rank - 1) ** 2)

    def twice(x):
        return mgrt.scan(lambda total, _: (total + pipeline(x), None), 0 * x[0], length=2)[0]

    expected = np.zeros(3) if rank % 2 else 36 * x
    np.testing.assert_allclose(mgrt.grad(twice)(x), expected)
    np.testing.assert_allclose(mgrt.vjp(twice, x)[1](1.0)[0], expected)

    # With no gradient, nothing is kept.
    def long(x):
        return mgrt.scan(lambda carry, _: (layer(carry), None), x, length=10_000)[0]

    assert mgrt.compile(lambda x: in_a_branch(x, long)).executable(x).memory_plan().nbytes < 10_000

    def with_a_loop(x):
        return x * mgrt.while_loop(lambda n: n < size, dist.all_reduce, mgrt.ones(()))

    with pytest.raises(mgrt.GraphError, match="would run all_reduce again"):
        gradient(lambda x: in_a_branch(x, with_a_loop))(x)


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
    count, grad = transfers(frugal if dist.rank() == 0 else plain, x)
    np.testing.assert_allclose(grad, expected, rtol=1e-5)
    assert count == 12 and len(step_names(frugal, x)) > len(step_names(plain, x))


def saving():
    executable = mgrt.compile(dist.all_reduce).executable(np.ones(2))
    with tempfile.TemporaryDirectory() as folder, pytest.raises(mgrt.Error, match="cannot save"):
        executable.save(f"{folder}/model.safetensors")


def disagreement():
    odd = dist.rank() == 1
    for call in (
        lambda: dist.all_reduce(np.ones((2, 3) if odd else (3, 2))),
        lambda: dist.all_reduce(np.ones(2, "int32" if odd else "float32")),
        lambda: dist.all_reduce([np.ones(2 + odd), np.ones(3 - odd)]),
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


def check_on_a_gpu():
    """Every collective, on the node that the launcher gave this rank. Returns its operand."""
    rank, size = dist.rank(), dist.size()
    arrays = np.random.default_rng(0).standard_normal((size, 2 * size, 3))
    x = mgrt.asarray(arrays[rank], device=f"gpu{dist.local_rank() % 2}")
    functions, references = zip(*cases(), strict=True)
    compiled = mgrt.compile(lambda x: [function(x) for function in functions])
    for result, reference in zip(compiled(x), references, strict=True):
        np.testing.assert_allclose(result.numpy(), reference(arrays, rank))
    assert not python_calls(compiled, x)
    x.device.synchronize()
    return x


def on_a_gpu():
    nccl, rank, size = nccl_standin.activate(), dist.rank(), dist.size()
    x = check_on_a_gpu()
    if rank % 2:
        assert float(dist.send(x, rank - 1)) == 0
    else:
        received = dist.recv(x, rank + 1).numpy()
    everyone = dist.all_gather(x[None]).numpy()
    assert rank % 2 or (received == everyone[rank + 1]).all()
    assert int(dist.all_reduce(mgrt.ones((), dtype="int16", device=x.device))) == size
    with pytest.raises(mgrt.Error, match="disagree"):
        dist.all_reduce(x[: 1 + (rank == 1)])
    with pytest.raises(mgrt.DeviceError, match="collectives use gpu"):
        dist.all_reduce(x.to_device(f"gpu{1 - x.device.device_index}"))

    branch = mgrt.compile(lambda x, n: mgrt.cond(n > 0, dist.all_reduce, mgrt.negative, x))
    np.testing.assert_allclose(branch(x, np.int32(1)).numpy(), everyone.sum(0))
    np.testing.assert_allclose(branch(x, np.int32(0)).numpy(), -everyone[rank])

    def looped(x):
        return mgrt.sum(mgrt.scan(lambda y, _: (dist.all_reduce(y), None), x, length=2)[0])

    assert (mgrt.grad(looped)(x).numpy() == size**2).all()
    hosted = mgrt.compile(lambda x: (dist.barrier(), dist.all_reduce(x + 1))[1], device=x.device)
    np.testing.assert_allclose(hosted(everyone[rank]), everyone.sum(0) + size)
    dist.barrier()

    weights, batch, expected = network(x.device)
    compiled, before = mgrt.compile(averaged_together), nccl.standin_all_reduces()
    check_gradients(compiled(weights, batch), expected)
    assert nccl.standin_all_reduces() - before == 2 * 3  # a vote, and the data
    names = step_names(compiled, weights, batch)
    during = names[names.index("start_all_reduce") : names.index("wait_all_reduce")]
    assert any("matmul" in name for name in during)
    assert not python_calls(compiled, weights, batch)
    with mgrt.env.override(profiling=True):
        check_gradients(compiled(weights, batch), expected)


def without_mpi():
    on_a_gpu()
    with pytest.raises(mgrt.Error, match="start the processes with mpiexec"):
        dist.all_reduce(np.ones(2))
    assert "mpi4py" not in sys.modules


def alone_on_a_gpu():
    """Goes through NCCL, though a group of one has no need to."""
    nccl_standin.activate()
    primitive._insert = lambda call, *arrays: primitive.insert_exchanges(call, arrays)
    x = check_on_a_gpu()
    weights, batch, expected = network(x.device)
    check_gradients(mgrt.compile(averaged_together)(weights, batch), expected)


def _met_on_a_gpu():
    nccl_standin.activate()
    x = mgrt.ones(2, device="gpu0")
    dist.all_reduce(x).numpy()
    return x


def killed_on_a_gpu():
    x = _met_on_a_gpu()
    if dist.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(x)


def late_on_a_gpu():
    x, group.patience = _met_on_a_gpu(), 1e-9
    with pytest.raises(mgrt.Error, match="within the time-out"):
        dist.all_reduce(x)
    assert nccl_standin.activate().standin_aborts() == 1
    dist.all_reduce(x)


def stuck_on_a_gpu():
    """The stand-in's streams move only when they are waited for."""
    dist.all_reduce(_met_on_a_gpu())
    group.patience = 0.1
    time.sleep(30)


def message_after_rank_zero_has_left():
    nccl_standin.activate()
    x = mgrt.full(2, dist.rank(), device="gpu0")
    if dist.rank() == 1:
        float(dist.send(x, 2))
    elif dist.rank() == 2:
        assert dist.recv(x, 1).numpy().tolist() == [1, 1]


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
