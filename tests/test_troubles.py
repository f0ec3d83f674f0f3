"""Troubles that users of other runtimes have reported, eagerly and compiled, on each kind of node.

Those with many cases have files of their own: unusual arrays are in `test_numpy_inputs`, CUDA
captures and DLPack streams in `test_cuda_faults`, and ONNX's external data in `test_onnx_loading`.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import floats, parse
from queues import GPUS, heap_bytes, open_node, room_for, run_script, settle, stalled

import mgrt
from mgrt import nn
from mgrt._core.memory import release_idle_memory

INT_MIN = -(2**31)
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc or glibc")


@pytest.fixture(params=["cpu", "cpu0", *GPUS])
def device(request):
    return open_node(request.param).name


def eager(function, device, **_):
    return lambda *arrays: function(*(mgrt.asarray(array, device=device) for array in arrays))


def compiled(function, device, **options):
    return mgrt.compile(function, device=device, **options)


@pytest.fixture(params=[eager, compiled])
def prepare(request, device):
    """Makes a function of NumPy arrays, which gives Tensors or NumPy arrays."""
    return lambda function, **options: request.param(function, device, **options)


def read(result):
    return result.numpy() if isinstance(result, mgrt.Tensor) else result


# Values


@pytest.mark.gpu_sample
@pytest.mark.parametrize("way", ["eager", "eager, as an operand", "compiled"])
def test_each_call_reads_its_argument_and_leaves_earlier_results_alone(way, device):
    two = mgrt.full((), 2.0, device=device)
    double = {
        "eager": lambda x: 2 * mgrt.asarray(x).to_device(device),
        "eager, as an operand": lambda x: two * x,
        "compiled": compiled(lambda x: 2 * x, device),
    }[way]
    results = [double(np.array([1], np.float32))]
    array = np.array([5], np.float32)
    results.append(double(array))
    array[0] = 7
    results.append(double(array))
    assert [read(result).tolist() for result in results] == [[2], [10], [14]]


def assigned(zeros, array, key=...):
    target = zeros.copy()
    target[key] = array
    return target


add = mgrt.compile(lambda zeros, array: zeros + array)
INPUT_PATHS = {
    "asarray": lambda zeros, a: mgrt.asarray(a, device=zeros.device, copy=True) + 0,
    "a dtype": lambda zeros, a: mgrt.asarray(a, dtype=mgrt.float64, device=zeros.device),
    "a list": lambda zeros, a: mgrt.asarray([a], device=zeros.device)[0],
    "from_dlpack": lambda zeros, a: mgrt.from_dlpack(a, device=zeros.device, copy=True),
    "to_device": lambda zeros, a: mgrt.asarray(a).to_device(zeros.device),
    "astype": lambda zeros, a: mgrt.astype(a, mgrt.float64, device=zeros.device),
    "an operand": lambda zeros, a: zeros + a,
    "a part": lambda zeros, a: mgrt.concat([zeros, a])[len(a) :],
    "an index": lambda zeros, a: mgrt.arange(len(a), device=zeros.device)[a],
    "an assignment": assigned,
    "a scatter": lambda zeros, a: assigned(zeros, a, np.arange(len(a))),
    "add_update": lambda zeros, a: mgrt.add_update(zeros.copy(), a),
    "relayout": lambda zeros, a: mgrt.relayout(zeros.copy(), a),
    "an argument": add,
    "a host Tensor": lambda zeros, a: mgrt.compile(add, device=zeros.device)(
        zeros, mgrt.asarray(a)
    ),
    "execute": lambda zeros, a: add.executable(zeros, a).execute(zeros, a).outputs[0],
}


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("path", INPUT_PATHS)
def test_an_array_may_be_changed_as_soon_as_a_queue_has_been_given_it(path, step):
    node, take = open_node("cpu0"), INPUT_PATHS[path]
    zeros = mgrt.zeros(4, dtype=mgrt.int64, device=node)
    array = np.arange(4).repeat(step)[::step]
    take(zeros, array)
    node.synchronize()
    with stalled(node, seconds=0.05):  # some of them wait for the queue
        result = take(zeros, array)
        array[:] = 0
    assert result.numpy().tolist() == [0, 1, 2, 3]


def test_asarray_shares_an_array_with_a_queue():
    array = np.ones(2)
    shared = mgrt.asarray(array, device="cpu0")
    shared += 1
    shared.device.synchronize()
    assert array.tolist() == [2, 2]


def test_sums_of_nothing_are_zeros_in_dirty_memory(prepare, device):
    def dirtied(shape):
        """Leaves blocks of NaN in the caches, and gives an array of them."""
        array = np.full(shape, np.nan, np.float32)
        blocks = [mgrt.asarray(array, device=on, copy=True) for on in ("cpu", device) * 4]
        del blocks
        return array

    product, total = prepare(lambda a, b: a @ b), prepare(lambda x: mgrt.sum(x, axis=0))
    for terms in (0, 4, 5, 0):  # the second time, through kernels for any size
        a, b = np.ones((2, terms), np.float32), np.ones((terms, 3), np.float32)
        for function, arguments, shape in [(product, (a, b), (2, 3)), (total, (b,), (3,))]:
            out, expected = dirtied(shape), np.full(shape, terms, np.float32)
            assert_array_equal(read(function(*arguments)), expected, strict=True)
            if hasattr(function, "executable"):
                assert_array_equal(function(*arguments, out=out), expected)


@pytest.mark.parametrize("fusion", [True, False])
def test_relu_and_minimum_keep_nan(prepare, fusion):
    x, y, ten = np.float32([np.nan, -1, 2]), np.float32([np.nan, 20]), np.float32([10])
    alone = prepare(lambda x, y, z: (nn.relu(x), mgrt.minimum(y, z)), fusion=fusion)
    among_others = prepare(
        lambda x, y, z: (nn.relu(x / 2) * 2, mgrt.minimum(z / 2, y / 2) * 2), fusion=fusion
    )
    for function in (alone, among_others):
        rectified, least = function(x, y, ten)
        assert_array_equal(read(rectified), [np.nan, 0, 2])
        assert_array_equal(read(least), [np.nan, 10])


def test_integer_division_has_a_value_for_every_operand(prepare):
    x, y = np.int32([1, INT_MIN] * 20), np.int32([0, -1] * 20)
    divide = prepare(lambda x, y: (x // y, x % y))
    by_constants = prepare(lambda x: (x // 0, x % 0, x // -1, x % -1))
    for count in (40, 2):  # in vectors, and not
        found = [*divide(x[:count], y[:count]), *by_constants(x[:count])]
        expected = [[0, INT_MIN], [0, 0], [0, 0], [0, 0], [-1, INT_MIN], [0, 0]]
        assert [read(each).tolist() for each in found] == [e * (count // 2) for e in expected]


def test_onnx_divides_integers_towards_zero(device):
    text = "(int32[n] x, int32[n] y) => (int32[n] z, int32 c) {z = Div(x, y) c = Div(a, b)}"
    model = mgrt.load(parse(text, a=np.int32(-7), b=np.int32(2)), device=device)
    quotients, folded = model(np.int32([-7, 7, 1, INT_MIN]), np.int32([2, -2, 0, -1]))
    assert (quotients.tolist(), folded) == ([-3, -3, 0, INT_MIN], -3)


def test_an_input_takes_a_python_number_but_no_array_of_another_dtype(device):
    graph = mgrt.Graph()
    ids = graph.input("ids", ("n",), mgrt.int32, device=device)
    built = graph.compile([ids.astype(mgrt.float32) * graph.input("scale", (), mgrt.float32)])
    text = "(int32[n] ids, float scale) => (float[n] y) {x = Cast<to=1>(ids) y = Mul(x, scale)}"
    for model in (built, mgrt.load(parse(text), device=device)):
        for wrong in (np.ones(2, np.float32), mgrt.ones(2, device=device)):
            with pytest.raises(mgrt.GraphError, match="'ids' must have dtype int32, not float32"):
                model(wrong, 1.0)
        assert model(np.int32([3, 4]), 1.0)[0].tolist() == [3, 4]


# Memory


def bytes_of_a_run(function, x):
    """The most that one call has live, from cold."""
    read(function(x))
    settle()
    x.device.reset_peak_stats()
    before = x.device.memory_stats()["live_bytes"]
    function(x)
    return x.device.memory_stats()["peak_bytes"] - before


@pytest.mark.gpu_sample
def test_a_run_fits_in_exactly_its_bytes_and_is_refused_up_front_with_one_less(prepare, device):
    values = floats(1000).astype(np.float64)
    x, calls = mgrt.asarray(values, device=device), mgrt.zeros((), device=device)

    def count_and_sort(x):
        calls[...] += 1
        return mgrt.argsort(x)

    function = prepare(count_and_sort)
    needed = bytes_of_a_run(function, x)
    if is_compiled := hasattr(function, "executable"):
        assert needed == function.executable(x).memory_plan().nbytes + 8 * x.size
    assert needed > 8 * x.size
    settle()
    with room_for(needed, device):
        assert_array_equal(read(function(x)), np.argsort(values))
    settle()
    before, numbers = float(calls), f"allocate {needed:,} bytes.* leaves {needed - 1:,}"
    with (
        room_for(needed - 1, device),
        pytest.raises(mgrt.OutOfMemoryError, match=numbers) as caught,
    ):
        function(x)
    assert (caught.value.requested, caught.value.limit - caught.value.in_use) == (
        needed,
        needed - 1,
    )
    assert float(calls) == before or not is_compiled


def test_a_length_that_is_refused_leaves_the_short_ones_working(prepare, device):
    function = prepare(lambda x: mgrt.cumulative_sum(x) + 1)
    short, long = np.ones(10, np.float32), np.ones(10_000_000, np.float32)
    settle()
    with room_for(1_000_000, "host"), room_for(1_000_000, "device"):
        assert_array_equal(read(function(short)), np.arange(2, 12))
        with pytest.raises(mgrt.OutOfMemoryError):
            function(long)
        assert_array_equal(read(function(short)), np.arange(2, 12))


@needs_linux
@pytest.mark.parametrize("calls", [4_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_memory_is_flat_over_calls_on_fresh_arrays(prepare, calls):
    function = prepare(lambda x: 2 * x + 1)

    def level_after(count):
        for number in range(count):
            assert read(function(np.full(16, number, np.int32)))[15] == 2 * number + 1
        return sum(settle()) + heap_bytes()

    earlier = level_after(100)
    assert level_after(calls) < earlier + 30_000


@needs_linux
def test_memory_is_flat_over_thousands_of_shapes(prepare):
    function = prepare(lambda x: mgrt.sum(x - mgrt.max(x, axis=0), axis=1))
    shapes = np.random.default_rng(0).permutation(list(np.ndindex(80, 80))) + 2

    def most_held(shapes):
        """The caches are bounded, but fill and empty by turns."""
        levels = []
        for number, shape in enumerate(shapes):
            for _ in range(2):  # shapes that never recur take some 20,000 to fill the eager cache
                assert not read(function(np.ones(shape, np.float32))).any()
            if number % 16 == 0:
                release_idle_memory()
                levels.append(heap_bytes())
        return max(levels) + sum(settle())

    most_held(shapes[:1000])  # which compiles every variant
    earlier = most_held(shapes[1000:3700])
    assert most_held(shapes[3700:]) < earlier + 100_000


@needs_linux
def test_memory_is_flat_over_functions_that_are_compiled_and_dropped():
    x, kept = np.ones(3, np.float32), mgrt.compile(lambda x: x + 2)

    def level_after(count):
        for _ in range(count):
            assert mgrt.compile(lambda x: x + 1)(x)[0] == kept(x)[0] - 1
        return sum(settle()) + heap_bytes()

    earlier = level_after(64)
    assert level_after(256) < earlier + 200_000


# Threads and processes


def run_on(device, way, script, **options):
    """Runs a script in which `product` multiplies two Tensors, and `large` is worth threads."""
    start = f"""
        import os, pickle, threading, time
        from mgrt._core.pool import worker_count
        node = mgrt.CompNode({device!r})
        product = {"mgrt.compile" if way is compiled else ""}(mgrt.matmul)
        small, large = (mgrt.asarray(np.eye(n, dtype="f"), device=node) for n in (8, 256))
        def is_right(x):
            return (product(x, x).numpy() == x.numpy()).all()
    """
    return run_script(start.rstrip() + script, cuda=device in GPUS, **options)


ways = pytest.mark.parametrize("way", [pytest.param(eager, marks=pytest.mark.full), compiled])


@needs_linux
@ways
def test_no_thread_runs_between_calls(device, way):
    script = """
        def others():
            for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
                with open(f"/proc/self/task/{task}/status") as file:
                    yield task, dict(line.split(":", 1) for line in file)

        def asleep():
            "Waits until they are, and gives how often each has been woken."
            deadline = time.monotonic() + 60
            while not all("sleeping" in status["State"] for _, status in others()):
                assert time.monotonic() < deadline
            time.sleep(0.032)
            return {task: status["voluntary_ctxt_switches"] for task, status in others()}

        assert is_right(large) and is_right(small)
        assert worker_count() == 2 or node.backend == "cuda"
        for x in (small, large) * 3:
            assert is_right(x)
            asleep()
            before = asleep()
            np.ones((256, 256)) @ np.ones((256, 256))
            assert asleep() == before
        if node.backend == "cpu":  # a small call does not even wake the pool
            assert is_right(small)
            assert len(asleep().items() - before.items()) <= (node.name != "cpu")
    """
    run_on(device, way, script, MGRT_MAX_THREADS="3", OPENBLAS_NUM_THREADS="1")


ONE_CPU = """
    import os
    mask = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, mask)
"""
# Has mgrt read a folder of ours in place of the machine's cgroups, on what seems a large machine.
QUOTA = """
    import os, pathlib
    mask, os.sched_getaffinity = os.sched_getaffinity(0), lambda _: set(range(16))
    read = pathlib.Path.read_text
    def redirected(path, *arguments, **keywords):
        is_cgroup = str(path).startswith(("/sys/fs/cgroup", "/proc/self/cgroup"))
        path = pathlib.Path(f"{folder}{{path}}") if is_cgroup else path
        return read(path, *arguments, **keywords)
    pathlib.Path.read_text = redirected
"""


@needs_linux
@ways
@pytest.mark.parametrize("bound", ["affinity", "quota"])
def test_one_cpu_or_a_quota_of_one_and_a_half_gives_one_thread(device, way, bound, tmp_path):
    files = {"proc/self/cgroup": "0::/job\n", "sys/fs/cgroup/job/cpu.max": "150000 100000\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    first = ONE_CPU if bound == "affinity" else QUOTA.format(folder=tmp_path)
    script = """
        import posix
        assert is_right(large) and (mgrt.env.max_threads, worker_count()) == (1, 0)
        tasks = map(int, os.listdir("/proc/self/task"))
        assert all(posix.sched_getaffinity(task) == mask for task in tasks)
    """
    unset = {"OMP_NUM_THREADS": "", "MGRT_MAX_THREADS": "", "PYTHONWARNINGS": "always"}
    assert run_on(device, way, script, first=first, **unset).stderr == ""


@ways
@pytest.mark.parametrize("name", ["cpu", "cpu0", "multithread3"])  # CUDA cannot: test_cuda_runtime
def test_a_threaded_product_works_again_after_a_fork(name, way):
    script = """
        assert is_right(small) and worker_count() == 0
        assert is_right(large) and worker_count() == 2
        large = product(large, large)  # which a queue is still working on
        if os.fork() == 0:
            is_new = worker_count() == 0
            os._exit(0 if is_new and is_right(large) and worker_count() == 2 else 1)
        assert os.wait()[1] == 0 and is_right(large)
    """
    run_on(name, way, script, MGRT_MAX_THREADS="3")


def test_an_executable_and_a_tensor_can_be_sent_to_a_spawn_pool(device):
    script = """
        import multiprocessing, operator, standin
        start = standin.activate if node.backend == "cuda" else None
        with multiprocessing.get_context("spawn").Pool(1, start) as pool:
            x = np.arange(64, dtype="f").reshape(8, 8)
            (result,) = pool.apply(operator.call, (product.executable(small, small), x, x))
            total = pool.apply(operator.add, (small, small))
        assert (result == x @ x).all()
        assert total.device is node and (total.numpy() == 2 * np.eye(8)).all()
    """
    run_on(device, compiled, script)


@pytest.mark.parametrize("way", ["eager", "compiled", "in place", "onnx"])
def test_two_streams_through_one_model_are_independent(device, way):
    w, u = floats(32, 16) / 6, floats(16, 16) / 4
    text = """(float[1, 32] x, float[1, 16] h) => (float[1, 16] y)
        {a = MatMul(x, w) b = MatMul(h, u) c = Add(a, b) y = Tanh(c)}"""

    def step(x, h):
        return (mgrt.tanh(mgrt.matmul(x, w) + h @ u),)

    def step_in_place(x, h):
        h[...] = step(x, h)[0]

    model = {
        "eager": lambda: step,
        "compiled": lambda: compiled(step, device),
        "in place": lambda: compiled(step_in_place, device),
        "onnx": lambda: mgrt.load(parse(text, w=w, u=u), device=device),
    }[way]()
    together = threading.Barrier(2, timeout=100)

    def stream(seed):
        state, expected = mgrt.zeros((1, 16), device=device), np.zeros((1, 16))
        for chunks in floats(10, 10, 1, 32, seed=seed):
            together.wait()
            for chunk in chunks:
                (state,) = model(mgrt.asarray(chunk, device=device), state) or (state,)
                expected = np.tanh(chunk @ w + expected @ u)
        return state.numpy(), expected

    with ThreadPoolExecutor(2) as threads:
        for found, expected in threads.map(stream, (1, 2)):
            assert_allclose(found, expected, atol=1e-4)
