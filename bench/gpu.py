"""Race mgrt on a GPU against torch.compile replayed in a hand-captured CUDA graph."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from rich.console import Console

import mgrt
from bench.models import BENCHMARKS, ModelBenchmark, UnavailableError, tokens
from bench.peers import onnxruntime_model
from mgrt.cli.comparison import OURS, Comparison, compare
from mgrt.cli.programs import PROGRAMS, ArrayProgram
from mgrt.cli.tables import comparison_table
from mgrt.cli.timing import Contestant, Schedule

DEVICE, PEER = "gpu0", "torch.compile + graph"
SCHEDULE = Schedule(turns=3, batches=5, batch_time=0.01, pause=0.0)
MODELS = ("silero-vad", "ocr-cls", "minilm-16", "minilm-128")
COMMON_TOKENS = 2000  # so that a MiniLM whose word table was cut to this length will do


def programs() -> Iterator[ArrayProgram]:
    named = {program.name: program for program in PROGRAMS}
    mlp, pendulums = named["mlp-64-256-256-8"], named["rk4-pendulums"]
    yield mlp
    yield mlp._replace(name=f"{mlp.name}, batch 256", input_shapes=[(256, 64)])
    yield named["lstm-cell"]
    yield pendulums._replace(name=f"{pendulums.name}, 4,096", input_shapes=[(4096,), (4096,)])
    yield from (named[name] for name in ("gated-gelu", "matmul-16x384x1536", "matmul-1024"))


class OnDevice:
    """A result of the peer's, which reaches the host only if its value is asked for."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.tensor.cpu().numpy()


def capture(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """A function that replays some work and waits, and what the work returned in the graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    with torch.cuda.graph(graph, stream=stream):
        results = work()
    # The driver's own calls cost less than PyTorch's `replay` and `synchronize`.
    executable = driver.CUgraphExec(graph.raw_cuda_graph_exec())
    queue = driver.CUstream(stream.cuda_stream)

    def replay(keep_alive: object = (graph, stream, work)) -> None:
        driver.cuGraphLaunch(executable, queue)
        driver.cuStreamSynchronize(queue)

    return replay, results


def torch_contestants(program: ArrayProgram) -> tuple[Contestant, Contestant]:
    """On fixed device buffers, and from NumPy to NumPy through pinned ones."""
    torch.compiler.reset()
    function = program.function(torch, lambda array: torch.from_numpy(array).cuda())
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    pinned_inputs = [torch.from_numpy(array).pin_memory() for array in program.inputs()]
    inputs = [tensor.cuda() for tensor in pinned_inputs]

    def run() -> tuple[torch.Tensor, ...]:
        results = compiled(*inputs)
        return results if isinstance(results, tuple) else (results,)

    replay, results = capture(run)
    lazy_results = [OnDevice(result) for result in results]
    pinned_results = [result.cpu().pin_memory() for result in results]

    def run_with_copies() -> None:
        for on_device, pinned in zip(inputs, pinned_inputs, strict=True):
            on_device.copy_(pinned, non_blocking=True)
        for pinned, on_device in zip(pinned_results, run(), strict=True):
            pinned.copy_(on_device, non_blocking=True)

    replay_with_copies, _ = capture(run_with_copies)
    staged_inputs = [tensor.numpy() for tensor in pinned_inputs]
    staged_results = [tensor.numpy() for tensor in pinned_results]

    def on_device() -> list[OnDevice]:
        replay()
        return lazy_results

    def round_trip(*arrays: np.ndarray) -> list[np.ndarray]:
        for staged, array in zip(staged_inputs, arrays, strict=True):
            staged[...] = array
        replay_with_copies()
        return [staged.copy() for staged in staged_results]

    return Contestant(on_device, ()), Contestant(round_trip, program.inputs())


def with_tensors(contestant: Contestant) -> Contestant:
    """The same call on device tensors, waited for each time."""
    function, wait = contestant.function, mgrt.CompNode(DEVICE).synchronize

    def call(*tensors: Any) -> Any:
        results = function(*tensors)
        wait()
        return results

    return Contestant(
        call, tuple(mgrt.asarray(each, device=DEVICE) for each in contestant.arguments)
    )


def race_program(program: ArrayProgram) -> tuple[Comparison, Comparison]:
    expected = program.function(np)(*program.inputs())
    ours, (on_device, round_trip) = program.in_mgrt(DEVICE), torch_contestants(program)
    return (
        compare(program.name, {OURS: with_tensors(ours), PEER: on_device}, expected, SCHEDULE),
        compare(program.name, {OURS: ours, PEER: round_trip}, expected, SCHEDULE),
    )


def time_model(benchmark: ModelBenchmark, minilm: Path | None) -> tuple[Comparison, Comparison]:
    """There is no peer, but the answer is checked against ONNX Runtime's."""
    inputs, is_minilm = benchmark.inputs(), benchmark.make_inputs is tokens
    if is_minilm:
        inputs = (inputs[0] % COMMON_TOKENS, *inputs[1:])
    path = minilm if is_minilm and minilm else benchmark.source.fetch()
    reference = onnxruntime_model(path, inputs, threads=1)
    expected = reference.function(*reference.arguments)
    ours = Contestant(mgrt.load(path, device=DEVICE), inputs)
    return (
        compare(benchmark.name, {OURS: with_tensors(ours)}, expected, SCHEDULE),
        compare(benchmark.name, {OURS: ours}, expected, SCHEDULE),
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--minilm", type=Path, metavar="FILE", help="use this copy of MiniLM")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and a build of PyTorch that can use it")
    torch.set_grad_enabled(False)

    rows, failed = [], False
    for benchmark in (*programs(), *(each for each in BENCHMARKS if each.name in MODELS)):
        try:
            if isinstance(benchmark, ModelBenchmark):
                rows.append(time_model(benchmark, options.minilm))
            else:
                rows.append(race_program(benchmark))
        except (mgrt.Error, UnavailableError) as error:
            failed = True
            print(f"{benchmark.name} failed: {error}", file=sys.stderr)
    console = Console(width=None if sys.stdout.isatty() else 120)
    for column, heading in enumerate(("device tensors", "NumPy in and out")):
        console.print(comparison_table(heading, [row[column] for row in rows]))
    card = mgrt.CompNode(DEVICE).gpu.name
    print(f"{card}, PyTorch {torch.__version__}. Every call is waited for.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
