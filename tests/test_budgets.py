"""memory_budget is a promise, and no strategy changes a result."""

import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgrt
from mgrt import nn
from mgrt._core.planner import plan_memory
from mgrt.compiler.memory.budget import fit
from mgrt.compiler.memory.hoisting import hoist_writes
from mgrt.compiler.memory.schedule import Schedule, Task

STRATEGIES = ["sublinear", "dtr", "auto"]
WIDTH = 16


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def training_step(loss, depth, device="cpu", **options):
    """A step of gradient descent, and the weights that it updates."""
    weights = [mgrt.asarray(normal(i, WIDTH, WIDTH) / 20, device=device) for i in range(depth)]

    def step(x):
        value, grads = mgrt.value_and_grad(loss)(weights, x)
        for weight, grad in zip(weights, grads, strict=True):
            mgrt.add_update(weight, grad, beta=-0.01)
        return value

    return mgrt.compile(step, **options), weights


def residual(weights, x):
    for weight in weights:
        x = x + mgrt.tanh(x @ weight)
    return mgrt.mean(x * x)


def preactivated(weights, x):
    """The backward pass never reads the running sum, from which all else is rebuilt."""
    for weight in weights:
        x = x + mgrt.tanh(x) @ weight
    return mgrt.mean(x * x)


def plan_of(step, x):
    return step.executable(x).memory_plan(x.shape)


def smallest_budget(loss, depth, x, strategy, device="cpu"):
    step, _ = training_step(loss, depth, device, memory_budget=1, memory_strategy=strategy)
    with pytest.raises(mgrt.OutOfMemoryError, match="smallest budget") as caught:
        step(x)
    return int(re.search(r"is (\d+) bytes$", str(caught.value))[1])


def forward_runs(plan):
    """How many of its steps compute a tanh."""
    return sum(any(op.primitive is mgrt.tanh for op in step.operators) for step in plan.steps)


def random_loss(seed, rng=None):
    """A network with skips, branches, loops and dropout, in an order that the seed decides."""

    def loss(weights, x):
        choices, values = np.random.default_rng(seed), [x]
        for weight in weights:
            x, skip = values[-1] @ weight, values[choices.integers(len(values))]
            match choices.integers(8):
                case 0:
                    x = mgrt.cond(mgrt.sum(x) > 0, mgrt.multiply, mgrt.subtract, x, skip)
                case 1:
                    x = mgrt.scan(lambda c, row: (mgrt.sin(c + row),) * 2, x[0], x)[1]
                case 2:
                    x = nn.layer_norm(x + skip)
                case 3:
                    x = mgrt.where(rng.random(x.shape, mgrt.float32) < 0.2, 0, x) + skip
                case 4:
                    x = nn.softmax(x @ skip.T) @ skip
                case _:
                    x = mgrt.tanh(x) + skip
            values.append(x)
        return mgrt.mean(values[-1] * values[len(values) // 2])

    return loss


def trained(seed, x, device, **options):
    """The planned bytes, and two losses with the weights after them."""
    loss = random_loss(seed, mgrt.random.default_rng(0, device=device))
    step, weights = training_step(loss, 12, device, **options)
    return plan_of(step, x).nbytes, [step(x), step(x), *(weight.numpy() for weight in weights)]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 20))]
)
def test_random_networks_train_alike_under_every_strategy(seed, device):
    x = normal(seed, 24, WIDTH)
    plain, expected = trained(seed, x, device)
    for strategy in STRATEGIES + ["swap"] * (device != "cpu"):
        loss = random_loss(seed, mgrt.random.default_rng(0, device=device))
        least = smallest_budget(loss, 12, x, strategy, device)
        assert least < plain
        for budget in (least, (least + plain) // 2):
            nbytes, got = trained(seed, x, device, memory_budget=budget, memory_strategy=strategy)
            assert nbytes <= budget
            for each, reference in zip(got, expected, strict=True):
                np.testing.assert_array_equal(each, reference)


@st.composite
def task_lists(draw):
    """Tasks over intermediates from 0 up, and three buffers of live state below 0."""
    tasks, sizes = [], {}
    count = draw(st.integers(1, 40))
    for number in range(count):
        known = st.sampled_from([-1, -2, -3, *sizes])
        reads = draw(st.lists(known, max_size=3, unique=True))
        writes = [len(sizes) + i for i in range(draw(st.integers(0, 2)))]
        sizes |= {buffer: 64 * draw(st.integers(0, 9)) for buffer in writes}
        if not writes or draw(st.integers(0, 7)) == 0:
            writes.append(draw(known))
        is_pure = draw(st.integers(0, 9)) > 0
        tasks.append(Task(tuple(reads), tuple(writes), 1, is_pure, number > count // 2))
    return tasks, sizes


def live_bytes(schedule, order):
    lives = {}
    for place, instances in enumerate(schedule.instances(order)):
        for buffer, instance in instances.items():
            lives.setdefault(instance, [schedule.sizes[buffer], place, place])[2] = place
    return plan_memory(lives.values())[1]


def interpret(schedule, order, names):
    """What each task reads, as hashes of their histories, and the state in the end."""
    memory, seen = {}, {}
    for number, instances in zip(order, schedule.instances(order), strict=True):
        task = schedule.tasks[number]
        inputs = tuple(
            memory.get(instances.get(b, b), b)
            for b in task.reads + task.writes
            if b < 0 or instances[b] in memory
        )
        assert all(b < 0 or instances[b] in memory for b in task.reads)
        assert seen.setdefault(names[number], inputs) == inputs
        memory |= {instances.get(b, b): hash((names[number], b, inputs)) for b in task.writes}
    return seen, {buffer: value for buffer, value in memory.items() if buffer < 0}


@settings(max_examples=60)
@given(task_lists(), st.sampled_from(STRATEGIES), st.floats(0, 1))
def test_any_schedule_keeps_its_meaning_and_its_budget(drawn, strategy, fraction):
    tasks, sizes = drawn
    plain = list(range(len(tasks)))
    hoisted = hoist_writes(tasks, sizes)
    schedule = Schedule([tasks[number] for number in hoisted], sizes)
    budget = int(fraction * schedule.peak)
    measure = partial(live_bytes, schedule)
    try:
        order = fit(schedule, measure, budget, strategy)
    except mgrt.OutOfMemoryError as error:
        budget = error.smallest_budget
        order = fit(schedule, measure, budget, strategy)
    assert measure(order) <= budget
    assert interpret(schedule, order, hoisted) == interpret(Schedule(tasks, sizes), plain, plain)
    for number, task in enumerate(schedule.tasks):
        once = not task.is_pure or min(task.writes) < 0
        assert order.count(number) <= (1 if once else 2 if strategy == "sublinear" else len(order))


@pytest.mark.parametrize("loss", [preactivated, pytest.param(residual, marks=pytest.mark.full)])
def test_sublinear_alone_gives_a_square_root_for_one_more_forward_pass(loss):
    x = normal(0, 64, WIDTH)
    plain = plan_of(training_step(loss, 100)[0], x)
    plan = plan_of(training_step(loss, 100, memory_strategy="sublinear")[0], x)
    assert plain.nbytes >= 100 * x.nbytes and plan.nbytes <= 32 * x.nbytes
    assert forward_runs(plan) <= 2 * forward_runs(plain)


@pytest.mark.parametrize("loss", [preactivated, pytest.param(residual, marks=pytest.mark.full)])
def test_dtr_reaches_budgets_that_sublinear_cannot(loss):
    x = normal(0, 64, WIDTH)
    dtr, sublinear = (smallest_budget(loss, 60, x, name) for name in ("dtr", "sublinear"))
    assert dtr < 0.75 * sublinear


@pytest.mark.parametrize("strategy", ["sublinear", "dtr"])
def test_a_looser_budget_repeats_less(strategy):
    x = normal(0, 64, WIDTH)
    plain = plan_of(training_step(residual, 40)[0], x)
    options = [{"memory_budget": plain.nbytes * n // 10} for n in (10, 9, 5)]
    steps = [training_step(residual, 40, memory_strategy=strategy, **each)[0] for each in options]
    none, little, half = (len(plan_of(step, x).steps) - len(plain.steps) for step in steps)
    assert none == 0 < little <= 15 < half <= 55


def test_a_fast_convolution_is_computed_again_with_its_repair():
    weights, x = normal(0, 64, 64, 3, 3) / 24, normal(1, 1, 64, 16, 16)
    x[0, 0, 0, 0] = np.inf

    def loss(x):
        for _ in range(16):
            x = mgrt.tanh(nn.conv(x, weights, padding=1))
        return x.sum()

    plain, limited = (mgrt.compile(mgrt.grad(loss), memory_budget=n) for n in (None, 14 * x.nbytes))
    assert plan_of(plain, x).nbytes > 16 * x.nbytes
    assert np.isfinite(plain(x)).all() and np.array_equal(limited(x), plain(x))


def test_marks_are_the_only_cuts():
    def marked(weights, x):
        for depth, weight in enumerate(weights, 1):
            x = x + mgrt.tanh(x @ weight)
            if depth == 10:
                mgrt.checkpoint(x)
        return mgrt.mean(x * x)

    x = normal(0, 64, WIDTH)
    plan = plan_of(training_step(marked, 30, memory_strategy="sublinear")[0], x)
    assert 30 < forward_runs(plan) <= 30 + 10 and plan.nbytes > 2 * 20 * x.nbytes
    assert mgrt.checkpoint(x) is x


def test_each_new_size_is_checked():
    budget = 20 * 64 * WIDTH * 4
    step, _ = training_step(residual, 20, memory_budget=budget)
    for rows in (2, 3, 64, 70, 4, 60):
        x = normal(0, rows, WIDTH)
        assert np.isfinite(step(x)) and plan_of(step, x).nbytes <= budget
    with pytest.raises(mgrt.OutOfMemoryError, match="smallest budget"):
        step(normal(0, 1000, WIDTH))


def test_an_explicit_graph_takes_a_budget():
    graph = mgrt.Graph(memory_budget="80KiB")
    weights = [normal(i, WIDTH, WIDTH) / 20 for i in range(30)]
    declared, x = graph.input("x", ("rows", WIDTH), mgrt.float32), normal(0, 64, WIDTH)
    executable = graph.compile(mgrt.grad(residual, 1)(weights, declared))
    assert executable.memory_plan(x.shape).nbytes <= 80 << 10
    np.testing.assert_allclose(executable(x)[0], mgrt.grad(residual, 1)(weights, x), atol=1e-6)


@pytest.mark.gpu_sample
def test_swap_repeats_nothing_and_overlaps_its_copies(device):
    if device == "cpu":
        pytest.skip("there is nowhere to swap to")
    x, options = normal(0, 64, WIDTH), {"memory_budget": 12 << 12, "memory_strategy": "swap"}
    step, weights = training_step(residual, 12, device, **options)
    plain, expected = training_step(residual, 12, device)
    assert [step(x), step(x)] == [plain(x), plain(x)]
    np.testing.assert_array_equal(weights[0].numpy(), expected[0].numpy())
    plan = plan_of(step, x)
    assert plan.nbytes <= 12 << 12 < plan_of(plain, x).nbytes and forward_runs(plan) == 12
    names = [each.name for each in plan.steps]
    for start, end in [("send", "sent"), ("fetch", "fetched")]:
        assert any("matmul" in name for name in names[names.index(start) : names.index(end)])


def test_swap_is_refused_on_a_cpu():
    step, _ = training_step(residual, 2, memory_budget="1GiB", memory_strategy="swap")
    with pytest.raises(mgrt.GraphError, match=r"swap.*GPU"):
        step(normal(0, 4, WIDTH))


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["sublinear", "dtr"])
def test_a_thousand_layers_in_a_fourteenth(strategy):
    x = normal(0, 64, WIDTH)
    plain = plan_of(training_step(residual, 1000)[0], x)
    options = {"memory_budget": plain.nbytes // 15, "memory_strategy": strategy}
    plan = plan_of(training_step(residual, 1000, **options)[0], x)
    assert plan.nbytes <= plain.nbytes // 15
    assert forward_runs(plan) <= 2 * forward_runs(plain)
