"""Time the device runtime beside NumPy and PyTorch: allocation, events, copies, its operators."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from rich.console import Console

import mgrt
from bench.options import add_thorough, add_threads
from mgrt.cli.comparison import OURS, Comparison, compare
from mgrt.cli.tables import comparison_table
from mgrt.cli.timing import QUICK, THOROUGH, Contestant, Schedule, race

NUMPY, TORCH = "NumPy", "PyTorch"


class Races:
    """The races on one node. NumPy takes part on a CPU, and PyTorch wherever it can."""

    def __init__(self, node: mgrt.CompNode, torch: ModuleType | None, schedule: Schedule) -> None:
        self.node, self.torch, self.schedule = node, torch, schedule
        self.place = "cpu" if node.addressable else f"cuda:{node.device_index}"

    def ours(self, function: Any, *arguments: Any) -> dict[str, Contestant]:
        return {OURS: Contestant(function, arguments, self.node.synchronize)}

    def numpy(self, function: Any, *arguments: Any) -> dict[str, Contestant]:
        return {NUMPY: Contestant(function, arguments)} if self.node.addressable else {}

    def pytorch(self, function: Any, *arrays: np.ndarray) -> dict[str, Contestant]:
        if self.torch is None:
            return {}
        tensors = tuple(self.torch.tensor(array, device=self.place) for array in arrays)
        finish = None if self.node.addressable else self.torch.cuda.synchronize
        return {TORCH: Contestant(function, tensors, finish)}

    def tensor(self, array: np.ndarray) -> mgrt.Tensor:
        return mgrt.asarray(array, device=self.node, copy=True)

    def timed(self, name: str, contestants: dict[str, Contestant]) -> Comparison:
        """For work whose answer is undefined, or changes with each call."""
        return Comparison(name, race(contestants, self.schedule), 0.0)

    def allocation(self) -> Iterator[Comparison]:
        for count in (256, 1 << 22):
            shape, torch, node = (count,), self.torch, self.node
            contestants = self.ours(partial(mgrt.empty, device=node), shape)
            if torch is not None:
                empty = partial(torch.empty, device=torch.device(self.place))
                contestants[TORCH] = Contestant(empty, (shape,))
            yield self.timed(f"cached allocation, {4 * count:,} bytes", contestants)

    def events(self) -> Iterator[Comparison]:
        node, other = self.node, self.neighbour()
        races = {
            "record an event": self.ours(node.record_event),
            "record and wait": self.ours(lambda: node.record_event().synchronize()),
            f"make {other} wait": self.ours(lambda: other.wait_event(node.record_event())),
        }
        if self.torch is not None and not node.addressable:
            first, second = self.torch.cuda.Stream(), self.torch.cuda.Stream()
            record = first.record_event
            peers = (record, lambda: record().synchronize(), lambda: second.wait_event(record()))
            for contestants, peer in zip(races.values(), peers, strict=True):
                contestants[TORCH] = Contestant(peer, (), self.torch.cuda.synchronize)
        for name, contestants in races.items():
            yield self.timed(name, contestants)

    def neighbour(self) -> mgrt.CompNode:
        return mgrt.CompNode("cpu1" if self.node.addressable else f"gpu{self.node.device_index}:1")

    def copies(self) -> Iterator[Comparison]:
        other = self.neighbour()
        for count in (256, 1 << 22):
            array, size = np.ones(count, np.float32), f"{4 * count:,} bytes"
            upload = self.ours(partial(mgrt.asarray, device=self.node, copy=True), array)
            if self.torch is not None:
                send = partial(self.torch.from_numpy(array).to, self.place, copy=True)
                upload |= self.pytorch(send)
            yield self.timed(f"copy from NumPy, {size}", upload)
            download = self.ours(partial(np.array, copy=True), self.tensor(array))
            if not self.node.addressable:
                download = self.ours(mgrt.Tensor.numpy, self.tensor(array))
            download |= self.pytorch(lambda x: x.to("cpu", copy=True).numpy(), array)
            yield self.timed(f"copy to NumPy, {size}", download)
            across = Contestant(self.tensor(array).to_device, (other,), other.synchronize)
            yield self.timed(f"copy to {other}, {size}", {OURS: across})

    def operators(self) -> Iterator[Comparison]:
        def in_numpy(dst: np.ndarray, delta: np.ndarray) -> None:
            dst *= 0.5
            dst += 0.25 * delta

        for count in (256, 1 << 22):
            ones = np.ones(count, np.float32)
            contestants = self.ours(mgrt.add_update, *map(self.tensor, (ones, ones)), 0.5, 0.25)
            contestants |= self.numpy(in_numpy, ones.copy(), ones)
            contestants |= self.pytorch(lambda x, y: x.mul_(0.5).add_(y, alpha=0.25), ones, ones)
            yield self.timed(f"add_update, {count:,}", contestants)

        for side in (2000, 4096):
            square = np.arange(side * side, dtype=np.float32).reshape(side, side)
            contestants = self.ours(mgrt.relayout, self.tensor(square), self.tensor(square).T)
            assert np.array_equal(mgrt.relayout(*contestants[OURS].arguments).numpy(), square.T)
            contestants |= self.numpy(np.copyto, square.copy(), square.T)
            contestants |= self.pytorch(lambda dst, src: dst.copy_(src.T), square, square)
            yield self.timed(f"relayout, transpose of {side} x {side}", contestants)

        words = np.arange(1 << 22, dtype=np.uint32)
        contestants = self.ours(lambda x: mgrt.checksum(x).sum, self.tensor(words))
        contestants |= self.numpy(np.dot, words, words + 1)
        yield compare("checksum, 16 MiB", contestants, np.dot(words, words + 1), self.schedule)


def _torch_for(node: mgrt.CompNode, threads: int) -> ModuleType | None:
    try:
        import torch
    except ImportError:
        return None
    torch.set_num_threads(threads)
    return torch if node.addressable or torch.cuda.is_available() else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.runtime", description=__doc__)
    parser.add_argument("--device", default="cpu", help="a comp node (default: cpu)")
    add_threads(parser)
    add_thorough(parser)
    options = parser.parse_args()
    mgrt.env.max_threads = options.threads
    node = mgrt.CompNode(options.device)
    races = Races(node, _torch_for(node, options.threads), THOROUGH if options.thorough else QUICK)
    results = [*races.allocation(), *races.events(), *races.copies(), *races.operators()]
    Console().print(comparison_table(str(node), results))


if __name__ == "__main__":
    main()
