"""Finding this process's place among the others, and joining them."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from mgrt._core import session
from mgrt._core.errors import Error
from mgrt.dist import transport

DEFAULT_TIMEOUT = 600.0

# The variables for rank, size and local rank. Of the sets that are present, the first counts.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("RANK_ID", "RANK_SIZE", "DEVICE_ID"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)
# A batch script has SLURM_PROCID too, but only the tasks of srun have the second.
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int | None


_joined: Place | None = None
_lock = threading.Lock()


def init(*, timeout: float | None = None) -> None:
    """Joins the group that the launcher started. First use does so too, and later calls nothing.

    `timeout` is how many seconds a collective waits for the other ranks to reach it.
    """
    global _joined
    if timeout is not None and not timeout > 0:
        raise ValueError(f"the time-out must be positive, got {timeout}")
    with _lock:
        if _joined is None:
            _joined = _join(configured_place(os.environ), timeout or DEFAULT_TIMEOUT)
            session.rank_settings.update(rank=_joined.rank, size=_joined.size)
        elif timeout is not None:
            raise Error("the group has been joined already; give the time-out before first use")


def rank() -> int:
    """This process's number, from 0."""
    return _place().rank


def size() -> int:
    """How many processes the group has."""
    return _place().size


def local_rank() -> int:
    """This process's number on its machine, or the device that the launcher gave it."""
    return _place().local_rank or 0


def _place() -> Place:
    if _joined is None:
        init()
    assert _joined is not None
    return _joined


def require(module: str) -> Any:
    """A module of the `dist` extra."""
    try:
        return import_module(module)
    except (ImportError, RuntimeError) as error:  # the second: mpi4py found no MPI library
        remedy = "pip install 'mgrt[dist]', and pip install mpich if the machine has no MPI"
        raise Error(f"cannot import {module} ({error}); {remedy}") from error


def configured_place(variables: Mapping[str, str]) -> Place | None:
    """What the environment says, if anything."""
    for names in (*_VARIABLES, *([_SLURM] if _SLURM[1] in variables else [])):
        if any(name in variables for name in names[:2]):
            return _read_place(variables, names)
    for name in ("LOCAL_RANK", "RANK_TABLE_FILE"):
        if name in variables:
            raise Error(f"{name} is set without a rank and a size; set those too, or unset it")
    return None


def _read_place(variables: Mapping[str, str], names: tuple[str, str, str]) -> Place:
    for name in names[:2]:
        if name not in variables:
            raise Error(f"{name} is not set; set both {names[0]} and {names[1]}, or neither")
    for name in names:
        if not variables.get(name, "0").isdecimal():
            raise Error(f"{name} must be a whole number, got {variables[name]!r}")
    own, count = int(variables[names[0]]), int(variables[names[1]])
    if own >= count:
        raise Error(f"{names[0]} is {own}, but must be less than {names[1]}, which is {count}")
    local = int(variables[names[2]]) if names[2] in variables else None
    if names[0] == "RANK_ID" and "RANK_TABLE_FILE" in variables:
        local = _device_in_table(variables["RANK_TABLE_FILE"], Place(own, count, local))
    return Place(own, count, local)


def _device_in_table(path: str, place: Place) -> int:
    try:
        servers = json.loads(Path(path).read_bytes())["server_list"]
        rows = [device for server in servers for device in server["device"]]
        devices = sorted((int(row["rank_id"]), int(row["device_id"])) for row in rows)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Error(f"cannot read RANK_TABLE_FILE {path}: {error!r}") from None
    if [number for number, _ in devices] != list(range(place.size)):
        raise Error(f"{path} must list each of the {place.size} ranks of RANK_SIZE once")
    device = devices[place.rank][1]
    if place.local_rank not in (None, device):
        raise Error(f"DEVICE_ID is {place.local_rank}, but {path} gives this rank device {device}")
    return device


def _join(wanted: Place | None, timeout: float) -> Place:
    launched = "PMIX_RANK" in os.environ or "PMI_PORT" in os.environ  # these give no size
    if (wanted is None or wanted.size == 1) and not launched and _launcher_size() == "1":
        return wanted or Place(0, 1, 0)
    mpi = require("mpi4py.MPI")
    world = mpi.COMM_WORLD
    if wanted is not None and wanted[:2] != (world.rank, world.size):
        raise Error(
            f"the environment makes this rank {wanted.rank} of {wanted.size}, but MPI makes it "
            f"rank {world.rank} of {world.size}; start the processes with the mpiexec of the MPI "
            "that mpi4py loads, or with srun --mpi=..."
        )
    machine = world.Split_type(mpi.COMM_TYPE_SHARED)
    local = machine.rank if wanted is None or wanted.local_rank is None else wanted.local_rank
    machine.Free()
    transport.connect(mpi, world.Dup(), timeout)  # so that no message of the user's matches ours
    atexit.register(_abort_after_failure)
    return Place(world.rank, world.size, local)


def _launcher_size() -> str:
    """What mpiexec says, which other variables must not hide."""
    return os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE", "1")


def _abort_after_failure() -> None:
    """MPI_Finalize would wait for ranks that are waiting for this one."""
    uncaught = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if uncaught or transport.is_broken():
        require("mpi4py.run").set_abort_status(1)
