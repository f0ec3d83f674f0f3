"""The grammar of comp node names."""

import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from mgrt._core.env import MOST_THREADS, env
from mgrt._core.errors import DeviceError


class Place(NamedTuple):
    """What a name stands for."""

    name: str  # the node's own spelling
    open: Callable[[], Any]
    is_default: bool = False  # whether it changes with `env.default_device`


def parse(name: str) -> Place:
    if name in ("cpu", "cpu:default"):
        return Place("cpu", lambda: import_module("mgrt._core.cpu").CpuNode())
    if match := re.fullmatch(r"([cgx]pu):(\d+)", name):
        kind, number = match.groups()
        raise DeviceError(
            f"{name!r} is ambiguous: device {number} is spelled '{kind}{number}', "
            f"and stream {number} of the first device '{kind}0:{number}'"
        )
    if match := re.fullmatch(r"multithread(\d{1,9})(?::(\d{1,9}))?", name):
        threads = int(match[1])
        if not 1 <= threads <= MOST_THREADS:
            raise DeviceError(f"{name!r}: a pool has from 1 to {MOST_THREADS} threads")
        own = _spelled(f"multithread{threads}", int(match[2] or 0))
        return Place(own, partial(_open_queue, own, own, threads))
    match = re.fullmatch(r"([cgx]pu)(?:(?:x|(\d{1,9}))(?::(\d{1,9}))?)?", name)
    if match := match or re.fullmatch(r"(cuda)(?::(\d{1,9}))?()", name):
        index, stream = int(match[2] or env.default_device), int(match[3] or 0)
        if match[1] == "cpu":
            own = _spelled(f"cpu{index}", stream)
            return Place(own, partial(_open_queue, own, f"cpu{index}", 0), not match[2])
        own = _spelled(f"gpu{index}", stream)
        return Place(own, lambda: cuda_module("node").open_node(own, index), not match[2])
    raise DeviceError(
        f"there is no comp node {name!r}; the names are cpu, cpuN, cpuN:S, multithreadT, "
        "multithreadT:ID, gpuN, gpuN:S, cuda:N and xpu"
    )


def cuda_module(name: str) -> Any:
    """A module of the CUDA node, which is not imported until it is needed."""
    try:
        return import_module(f"mgrt._core.cuda.{name}")
    except ImportError as error:
        raise DeviceError(
            f"CUDA needs Linux and the package cuda-bindings 13, and did not load: {error}"
        ) from error


def _spelled(device: str, stream: int) -> str:
    return f"{device}:{stream}" if stream else device


def _open_queue(name: str, device: str, threads: int) -> Any:
    return import_module("mgrt._core.queues").QueueNode(name, device, threads)
