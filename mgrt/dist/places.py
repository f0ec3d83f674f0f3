"""What the environment says about this process's place, and about where to meet the others."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mgrt._core.errors import Error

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


def mpi_size(variables: Mapping[str, str]) -> int | None:
    """How many processes an MPI launcher has started: 1 if none has, None if it does not say."""
    size = variables.get("OMPI_COMM_WORLD_SIZE") or variables.get("PMI_SIZE")
    if size:
        return int(size)
    return None if "PMIX_RANK" in variables or "PMI_PORT" in variables else 1


def rendezvous_address(variables: Mapping[str, str]) -> tuple[str, int] | None:
    """Where rank 0 is to serve the others, if that is configured."""
    if "MGRT_RENDEZVOUS" in variables:
        address, _, port = variables["MGRT_RENDEZVOUS"].rpartition(":")
        if not (address and port.isdecimal() and 0 < int(port) < 65536):
            got = variables["MGRT_RENDEZVOUS"]
            raise Error(f"MGRT_RENDEZVOUS must be rank 0's address:port, got {got!r}")
        return address, int(port)
    if "MASTER_ADDR" not in variables and "MASTER_PORT" not in variables:
        return None
    address, port = variables.get("MASTER_ADDR", ""), variables.get("MASTER_PORT", "")
    if not (address and port.isdecimal() and 0 < int(port) < 65535):
        raise Error("set both MASTER_ADDR and MASTER_PORT, to rank 0's address and a port")
    return address, int(port) + 1  # torchrun itself listens on MASTER_PORT
