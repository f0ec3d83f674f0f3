"""Collectives on real processes of this machine, and how a process finds its place."""

import json
import os
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import nccl_standin
import numpy as np
import pytest

import mgrt
from mgrt import dist
from mgrt.dist.places import configured_place, rendezvous_address

TESTS = Path(__file__).parent
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec: pip install mpich"
)


def launch(size, *arguments):
    hosts = ["-hosts", "127.0.0.1"] if Path(f"{MPIEXEC}.hydra").exists() else []
    command = [MPIEXEC, *hosts, "-n", str(size), sys.executable, *arguments]
    variables = {**os.environ, "MPIEXEC_TIMEOUT": "180"}
    variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_by_hand(scenario, places):
    """Runs a process for each set of variables, with no launcher. Gives their codes and output."""
    command = [sys.executable, TESTS / "ranks.py", scenario]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen(command, env=os.environ | place, **pipes) for place in places]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


def like_torchrun(size):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port() - 1)}
    return [
        {**shared, "RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": str(rank)}
        for rank in range(size)
    ]


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    """Whether NCCL is the stand-in, which is then built before the ranks start."""
    if sys.platform != "linux":
        pytest.skip("CUDA needs Linux")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return nccl_standin.activate() is not None


@pytest.fixture
def standin_nccl(nccl):
    if not nccl:
        pytest.skip("the real NCCL needs a GPU for each rank")


def check(size, scenario):
    result = launch(size, TESTS / "ranks.py", scenario)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("finished") == size


@needs_mpi
@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
def test_values(size):
    check(size, "values")


@needs_mpi
@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
def test_gradients_are_packed_and_overlap_the_backward_pass(size):
    check(size, "overlap")


@needs_mpi
def test_gradients_of_branches_and_scans_repeat_no_collective():
    check(2, "control_flow")


@needs_mpi
@pytest.mark.full
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("scenario", ["types_and_sizes", "gradients", "order", "disagreement"])
def test_collectives(scenario, size):
    check(size, scenario)


@needs_mpi
@pytest.mark.full
@pytest.mark.parametrize("scenario", ["budgets", "overlap_with_other_features", "saving"])
def test_with_other_features(scenario):
    check(2, scenario)


@needs_mpi
@pytest.mark.full
@pytest.mark.parametrize("size", [2, 4])
def test_gpu_nodes_under_mpiexec(standin_nccl, size):
    check(size, "on_a_gpu")


@pytest.mark.full
def test_gpu_nodes_like_torchrun(standin_nccl):
    codes, outputs = start_by_hand("without_mpi", like_torchrun(2))
    assert codes == [0, 0], "".join(outputs)


@pytest.mark.full
def test_gpu_nodes_with_a_rank_table(standin_nccl, tmp_path):
    table = tmp_path / "table.json"
    devices = [{"rank_id": str(rank), "device_id": "0"} for rank in range(3)]
    table.write_text(json.dumps({"server_list": [{"device": devices}]}))
    shared = {"RANK_SIZE": "3", "RANK_TABLE_FILE": str(table)}
    shared |= {"MGRT_RENDEZVOUS": f"127.0.0.1:{free_port()}", "MGRT_RENDEZVOUS_SECRET": "ours"}
    places = [{**shared, "RANK_ID": str(rank)} for rank in range(3)]
    codes, outputs = start_by_hand("message_after_rank_zero_has_left", places)
    assert codes == [0, 0, 0], "".join(outputs)


def test_one_rank_on_a_gpu(nccl):
    """With a real GPU, this runs the real NCCL."""
    codes, outputs = start_by_hand("alone_on_a_gpu", [{}])
    assert codes == [0], outputs[0]


@pytest.mark.full
@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("killed_on_a_gpu", "remote process exited"),
        ("late_on_a_gpu", "an earlier collective failed"),
        ("stuck_on_a_gpu", "did not end within the time-out"),
    ],
)
def test_losing_a_rank_without_a_launcher(standin_nccl, scenario, message):
    codes, outputs = start_by_hand(scenario, like_torchrun(2))
    assert 0 not in codes and message in outputs[0], outputs[0]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LOCAL_RANK": None}, "set LOCAL_RANK or DEVICE_ID"),
        ({"MASTER_PORT": None}, "set both MASTER_ADDR and MASTER_PORT"),
        ({"MGRT_RENDEZVOUS": "127.0.0.1"}, "must be rank 0's address:port"),
        ({"MASTER_ADDR": "0.0.0.0"}, "MGRT_RENDEZVOUS_SECRET"),
        ({}, r"the group timed out without ranks \[1\]"),
    ],
)
def test_a_group_that_the_server_cannot_form(monkeypatch, variables, message):
    pytest.importorskip("zmq")
    for name in ("_joined", "patience"):
        monkeypatch.setattr(f"mgrt.dist.group.{name}", None)
    if variables:
        monkeypatch.setattr("mgrt.dist.group.Server", None)  # so that nothing can listen
    for name, value in (like_torchrun(2)[0] | variables).items():
        if value is not None:
            monkeypatch.setenv(name, value)
    with pytest.raises((mgrt.Error, TimeoutError), match=message):
        dist.init(timeout=0.05)


def test_the_server_leaves_the_master_port_to_torchrun():
    variables = {"MASTER_ADDR": "first", "MASTER_PORT": "29500"}
    assert rendezvous_address(variables) == ("first", 29501)
    assert rendezvous_address(variables | {"MGRT_RENDEZVOUS": "second:7"}) == ("second", 7)


@needs_mpi
@pytest.mark.full
@pytest.mark.parametrize(
    ("scenario", "message"),
    [("killed", "Killed"), ("raising", "ZeroDivisionError"), ("late", "within the time-out")],
)
def test_losing_a_rank_ends_the_others(scenario, message):
    result = launch(2, TESTS / "ranks.py", scenario)
    assert result.returncode != 0 and "finished" not in result.stdout
    assert message in result.stdout + result.stderr


@needs_mpi
@pytest.mark.full
def test_data_parallel_training_gives_the_weights_of_one_process(tmp_path):
    weights = {}
    for size in (1, 2, 4):
        file = tmp_path / f"{size}.npz"
        result = launch(size, TESTS.parent / "examples/data_parallel.py", file)
        assert result.returncode == 0, result.stderr
        with np.load(file) as arrays:
            weights[size] = np.concatenate([array.ravel() for array in arrays.values()])
        np.testing.assert_allclose(weights[size], weights[1], atol=1e-5)


@needs_mpi
@pytest.mark.full
def test_variables_without_a_launcher_are_not_a_group_of_one():
    command = [sys.executable, "-c", "import mgrt; mgrt.dist.rank()"]
    variables = {**os.environ, "RANK": "0", "WORLD_SIZE": "2"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0 and "start the processes with the mpiexec" in result.stderr


def test_a_group_of_one_copies():
    x = mgrt.asarray([1.0, 2.0])
    assert (dist.rank(), dist.size(), dist.local_rank()) == (0, 1, 0)
    for function in (dist.all_reduce, dist.broadcast, dist.gather, dist.all_to_all):
        result = function(x)
        assert result.numpy().tolist() == [1, 2] and not np.shares_memory(result.numpy(), x.numpy())
    assert mgrt.grad(lambda x: mgrt.sum(dist.all_reduce(x, "max")))(x).numpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dist.all_reduce(x, "mean"), ValueError, "op must be one of"),
        (lambda x: dist.all_reduce(x > 0), TypeError, "not bool"),
        (lambda x: dist.broadcast(x, 1), ValueError, "no rank 1"),
        (lambda x: dist.send(x, 0), ValueError, "with itself"),
        (lambda x: dist.all_gather(x[0]), mgrt.GraphError, "first axis"),
        (lambda x: dist.init(timeout=0), ValueError, "positive"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones(2))


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, None),
        ({"SLURM_PROCID": "0"}, None),
        ({"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}, (2, 4, 0)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2, None)),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1"}, (3, 4, 1)),
    ],
)
def test_places(variables, place):
    assert configured_place(variables) == place


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "0"}, "WORLD_SIZE is not set"),
        ({"RANK_SIZE": "2"}, "RANK_ID is not set"),
        ({"LOCAL_RANK": "0"}, "without a rank"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "less than"),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, "whole number"),
    ],
)
def test_half_a_configuration(variables, message):
    with pytest.raises(mgrt.Error, match=message):
        configured_place(variables)


def test_a_rank_table(tmp_path):
    table = tmp_path / "table.json"
    variables = {"RANK_ID": "1", "RANK_SIZE": "2", "RANK_TABLE_FILE": str(table)}
    with pytest.raises(mgrt.Error, match="cannot read"):
        configured_place(variables)
    devices = [{"rank_id": "0", "device_id": "4"}, {"rank_id": "1", "device_id": "5"}]
    table.write_text(json.dumps({"server_list": [{"device": devices}]}))
    assert configured_place(variables) == (1, 2, 5)
    for change, message in [({"DEVICE_ID": "4"}, "device 5"), ({"RANK_SIZE": "3"}, "3 ranks")]:
        with pytest.raises(mgrt.Error, match=message):
            configured_place(variables | change)
