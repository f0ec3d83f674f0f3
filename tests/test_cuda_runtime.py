"""The CUDA comp node: graphs, staging, errors and contexts."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import standin
from queues import run_script

import mgrt

driver = pytest.importorskip("cuda.bindings.driver")

WEIGHTS = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def node():
    standin.activate()
    return mgrt.CompNode("gpu0")


@pytest.fixture
def calls(node):
    """How often the driver's functions have been called since the last time of asking."""
    if standin.activate():
        pytest.skip("only the stand-in driver counts calls")
    names = ["cuGraphLaunch", "cuGraphInstantiateWithFlags", "cuGraphExecKernelNodeSetParams"]
    names += ["cuLaunchKernel", "cuMemAlloc", "cuMemHostAlloc", "cuStreamSynchronize"]
    names += ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync", "programmatic edge"]
    last = {}

    def since():
        before = dict(last)
        last.update({name: standin.count(name) for name in names})
        return {name: last[name] - n for name, n in before.items() if last[name] != n}

    since()
    return since


def layers(x):
    return abs(abs(x @ WEIGHTS) @ WEIGHTS) @ WEIGHTS


def rows(count):
    return np.random.default_rng(count).standard_normal((count, 8)).astype(np.float32)


def assert_layers(result, x):
    np.testing.assert_allclose(result, layers(x), rtol=1e-4, atol=1e-4)


def on_gpu(array):
    return mgrt.asarray(array, device="gpu0")


def in_new_process(script, activate=True):
    """What a script prints. It must end cleanly, with nothing to say on its way out."""
    done = run_script(script, cuda=activate)
    assert done.stderr == ""
    return done.stdout


def test_a_warm_call_on_host_arrays_is_one_launch_and_one_wait(calls):
    function = mgrt.compile(layers, device="gpu0")
    function(rows(3))
    calls()
    x = rows(3) + 1
    assert_layers(function(x), x)
    assert calls() == {"cuGraphLaunch": 1, "cuStreamSynchronize": 1}


def test_only_the_nodes_whose_pointers_changed_are_updated(calls):
    function = mgrt.compile(layers)
    first, second, out = on_gpu(rows(3)), on_gpu(rows(3) + 1), on_gpu(rows(3))
    function(first, out=out)
    calls()
    function(first, out=out)
    assert calls() == {"cuGraphLaunch": 1}
    function(second, out=out)
    assert calls() == {"cuGraphLaunch": 1, "cuGraphExecKernelNodeSetParams": 1}
    assert_layers(out.numpy(), rows(3) + 1)


@pytest.mark.usefixtures("calls")
def test_a_warm_call_minds_captures_only_once_the_stream_has_been_shown():
    x, out = (mgrt.asarray(rows(3), device="gpu0:47") for _ in range(2))  # no other test's node
    function = mgrt.compile(layers)

    def extra_calls():
        function(x, out=out)
        before = standin.count("capture query")
        function(x, out=out)
        return standin.count("capture query") - before

    assert extra_calls() == 0
    x.device.__cuda_stream__()
    assert extra_calls() == 1


def test_another_librarys_array_goes_in_without_a_copy(calls):
    @mgrt.compile
    def double(x):
        x *= 2

    owner = on_gpu(rows(3))
    foreign = SimpleNamespace(
        __dlpack__=owner.__dlpack__, __dlpack_device__=owner.__dlpack_device__
    )
    double(foreign)
    calls()
    double(foreign)
    assert calls() == {"cuGraphLaunch": 1}
    np.testing.assert_array_equal(owner.numpy(), 4 * rows(3))


def test_a_new_size_updates_the_graph(calls):
    function = mgrt.compile(layers, device="gpu0")
    for count in (2, 3):
        function(rows(count))
    calls()
    for count in (9, 70, 4, 9):
        assert_layers(function(rows(count)), rows(count))
    assert "cuGraphInstantiateWithFlags" not in calls()


def test_a_step_may_have_no_work_at_some_sizes():
    function = mgrt.compile(lambda x: mgrt.sum(x[4:] @ WEIGHTS, axis=0) + x[0], device="gpu0")
    for x in map(rows, (6, 7, 4, 9, 3, 8)):
        np.testing.assert_allclose(function(x), (x[4:] @ WEIGHTS).sum(0) + x[0], atol=1e-4)


@pytest.mark.parametrize(("name", "edges"), [("gpu0", 2), ("gpu1", 0)])
def test_kernels_overlap_only_where_the_device_can(calls, name, edges):
    result = mgrt.compile(layers)(mgrt.asarray(rows(3), device=name))
    assert calls().get("programmatic edge", 0) == edges
    assert_layers(result.numpy(), rows(3))


def test_queued_runs_keep_their_own_arguments():
    function = mgrt.compile(layers)
    arguments = [on_gpu(rows(5) * scale) for scale in range(20)]
    for scale, result in enumerate([function(x) for x in arguments]):
        np.testing.assert_allclose(result.numpy(), layers(rows(5) * scale), rtol=1e-3, atol=1e-3)


def test_one_function_takes_host_arrays_and_tensors_in_turn():
    function = mgrt.compile(layers, device="gpu0")
    for count in (2, 3, 300, 5, 40_000, 300, 2):
        assert_layers(function(rows(count)), rows(count))
        assert_layers(function(on_gpu(rows(count))).numpy(), rows(count))


@pytest.mark.parametrize("size", [1, 1025, 2**18, 2**18 + 1])
def test_host_arrays_of_every_size_are_read_and_written(size):
    def step(state, delta, flags):
        state += delta
        return state * 2, ~flags

    state, delta = np.arange(size, dtype=np.float32), np.ones(size, np.float32)
    doubled, flipped = mgrt.compile(step, device="gpu0")(
        state, delta, np.array([True, False, True])
    )
    np.testing.assert_array_equal(state, np.arange(size) + 1)
    np.testing.assert_array_equal(doubled, 2 * state)
    assert flipped.tolist() == [False, True, False]


@pytest.fixture
def look_up():
    return mgrt.compile(lambda indices: mgrt.take(WEIGHTS, indices, axis=0), device="gpu0")


def test_a_failed_check_on_host_arrays_is_raised_at_once(look_up, node):
    with pytest.raises(IndexError, match="index 11 is out of range"):
        look_up(np.array([1, 11]))
    node.synchronize()
    np.testing.assert_array_equal(look_up(np.array([1, 2])), WEIGHTS[1:3])


def test_a_queued_failure_is_raised_once_at_the_next_wait(look_up, node):
    bad, good = on_gpu(np.array([8, 1])), on_gpu(np.array([0, 1]))
    look_up(bad)
    result = look_up(good)
    with pytest.raises(IndexError, match="index 8 is out of range"):
        result.numpy()
    node.synchronize()
    np.testing.assert_array_equal(result.numpy(), WEIGHTS[:2])


def test_a_queued_failure_outlives_its_function(node):
    mgrt.compile(lambda indices: mgrt.take(WEIGHTS, indices, axis=1))(on_gpu(np.array([-9, 0])))
    gc.collect()
    with pytest.raises(IndexError, match="index -9 is out of range"):
        node.synchronize()


def test_a_dropped_function_frees_its_graph_and_then_its_code(calls, capfd):
    def freed():
        gc.collect()
        return np.array([standin.count("cuGraphExecDestroy"), standin.count("cuModuleUnload")])

    function = mgrt.compile(layers, device="gpu0")
    function(rows(2))
    before = freed()
    del function
    assert (freed() - before).tolist() == [1, 1]
    assert capfd.readouterr().err == ""


def test_each_thread_gets_its_own_answers_and_errors(look_up):
    def work(index):
        for _ in range(50):
            if index < 8:
                np.testing.assert_array_equal(look_up(np.array([index, 0]))[0], WEIGHTS[index])
            else:
                with pytest.raises(IndexError, match=f"index {index} "):
                    look_up(np.array([index, 0]))

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, [2, 20, 5, 50]))) == 4


def test_running_out_of_memory_leaves_the_node_usable():
    with pytest.raises(mgrt.OutOfMemoryError, match="gpu0"):
        mgrt.empty((2**40,), device="gpu0")
    assert (on_gpu(np.array([1, 2])) + 1).numpy().tolist() == [2, 3]


def test_the_callers_context_is_put_back(calls):
    _, other = driver.cuDevicePrimaryCtxRetain(1)
    driver.cuCtxSetCurrent(other)
    try:
        assert_layers(mgrt.compile(layers, device="gpu0")(rows(2)), rows(2))
        gc.collect()
        assert int(driver.cuCtxGetCurrent()[1]) == int(other)
    finally:
        driver.cuCtxSetCurrent(0)


def test_each_stream_is_a_node(node):
    other = mgrt.CompNode("gpu0:1")
    assert (str(node), str(other)) == ("gpu0", "gpu0:1")
    (version, first), (_, second) = node.__cuda_stream__(), other.__cuda_stream__()
    assert version == 0 and len({0, first, second}) == 3
    assert_layers(mgrt.compile(layers, device=other)(rows(2)), rows(2))


def test_a_missing_device_is_named():
    with pytest.raises(mgrt.DeviceError, match="there is no gpu99"):
        mgrt.CompNode("gpu99")


def test_without_a_driver_the_error_says_what_to_install(calls):
    script = """
        try:
            mgrt.CompNode("gpu0")
        except mgrt.DeviceError as error:
            print(error, mgrt.CompNode("xpu"))
    """
    message = in_new_process(script, activate=False)
    assert "install NVIDIA's driver" in message or "nvidia-smi" in message
    assert message.endswith(" cpu\n")


def test_without_nvrtc_the_error_says_what_to_install():
    script = """
        from cuda.bindings import nvrtc

        def missing():
            raise RuntimeError("Failure finding libnvrtc.so")

        nvrtc.nvrtcVersion = missing
        try:
            mgrt.CompNode("gpu0")
        except mgrt.DeviceError as error:
            print(error)
    """
    assert "pip install 'mgrt[cuda]'" in in_new_process(script)


def test_a_lost_device_keeps_failing_and_the_other_works(calls):
    script = """
        x = mgrt.asarray(np.ones(3), device="gpu0") + 1
        standin.driver.standin_fail(0, 700)
        for action in (x.numpy, x.device.synchronize, lambda: x + 1):
            try:
                action()
            except mgrt.DeviceError as error:
                print(error)
        del x
        print(mgrt.asarray(np.ones(2), device="gpu1").numpy())
    """
    *errors, last = in_new_process(script).splitlines()
    assert len(errors) == 3 and all("only a new process" in error for error in errors)
    assert last == "[1. 1.]"


def test_a_forked_child_is_refused_and_the_parent_goes_on():
    script = """
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        mgrt.env.cuda_fork_policy = "silent"
        x = mgrt.asarray(np.ones(2), device="gpu0") + 1
        if os.fork() == 0:
            try:
                x.numpy()
            except mgrt.DeviceError as error:
                print(error)
            del x
            sys.exit()
        print(os.wait()[1], x.numpy())
        queued_at_exit = x * 2
    """
    child, parent = in_new_process(script).splitlines()
    assert "'spawn'" in child and parent == "0 [2. 2.]"


def test_nvrtc_compiles_with_our_options_and_never_from_the_drivers_cache(calls):
    """That cache ignores `--ftz`. NVRTC reaches it through a table that only a real driver has."""
    script = """
        from mgrt._core.cuda import nvrtc

        source = 'extern "C" __global__ void twice(float* x) { *x += *x; }'
        plain = nvrtc.compile_cubin(source, 90, {})
        with mgrt.env.override(flush_denormals=True):
            print(nvrtc.compile_cubin(source, 90, {}) != plain, standin.count("export table"))
    """
    assert in_new_process(script) == "True 0\n"


def test_the_cache_of_device_memory_is_bounded(calls):
    standin.set_capacity(0, 256 << 20)
    try:
        node = mgrt.CompNode("gpu0:41")
    finally:
        standin.set_capacity(0, 4 << 30)
    for nbytes, count in [(3 << 20, 25), (10 << 20, 8)]:
        tensors = [mgrt.empty(nbytes, dtype=np.uint8, device=node) for _ in range(count)]
        del tensors
        assert 0 < node.memory_stats()["reserved_bytes"] <= 64 << 20
        node.empty_cache()
