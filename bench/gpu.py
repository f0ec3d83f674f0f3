"""Race mgrt on a GPU against torch.compile replayed in a hand-captured CUDA graph.

The networks' peers are tuned: max-autotune, frozen weights and channels-last.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from cuda.bindings import driver
from rich.console import Console

import mgrt
from bench import gpu_networks
from bench.gpu_processes import run_apart
from bench.models import BENCHMARKS
from bench.networks import normal
from bench.training import mlp_loss
from mgrt.cli.comparison import OURS, TOLERANCE, Comparison, relative_error
from mgrt.cli.peers import onnxruntime_model
from mgrt.cli.programs import PROGRAMS, ArrayProgram
from mgrt.cli.tables import comparison_table
from mgrt.cli.timing import Contestant, Schedule, race

DEVICE, PEER = "gpu0", "torch.compile + graph"
ON_DEVICE, ROUND_TRIP, HOST_COST = "device tensors", "NumPy in and out", "host cost, not waited for"
SCHEDULE = Schedule(turns=3, batches=5, batch_time=0.01, pause=0.0)
HALF_TOLERANCE = 1e-2
COMMON_TOKENS = 2000  # so that a MiniLM whose word table was cut to this length will do
LARGEST_ROUND_TRIP = 8 << 20  # bytes of arguments; beyond it, only the copies would be timed
MODELS = {benchmark.name: benchmark for benchmark in BENCHMARKS}


class Race(NamedTuple):
    table: str
    contestants: dict[str, Contestant]
    expected: Any
    tolerance: float = TOLERANCE


def programs() -> Iterator[ArrayProgram]:
    named = {program.name: program for program in PROGRAMS}
    mlp, pendulums = named["mlp-64-256-256-8"], named["rk4-pendulums"]
    yield mlp
    yield mlp._replace(name=f"{mlp.name}, batch 256", input_shapes=[(256, 64)])
    yield named["lstm-cell"]
    yield pendulums._replace(name=f"{pendulums.name}, 4,096", input_shapes=[(4096,), (4096,)])
    yield from (named[name] for name in ("gated-gelu", "matmul-16x384x1536", "matmul-1024"))
    yield ArrayProgram("add, 64 Mi", lambda xp: lambda x, y: x + y, [], [(1 << 26,)] * 2)
    yield ArrayProgram("row sums, 64 Mi", lambda xp: lambda x: x.sum(axis=1), [], [(8192, 8192)])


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


def torch_contestants(
    function: Callable[..., Any], arrays: Sequence[np.ndarray], tuned: bool
) -> tuple[Contestant, Contestant]:
    """On fixed device buffers, and from NumPy to NumPy through pinned ones."""
    torch.backends.cudnn.benchmark = True
    compiled = gpu_networks.torch_compile(function, tuned)
    pinned_inputs = [torch.from_numpy(array).pin_memory() for array in arrays]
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

    return Contestant(on_device, ()), Contestant(round_trip, tuple(arrays))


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


def both_ways(
    ours: Contestant,
    peer: Callable[..., Any] | None,
    expected: Any,
    tolerance: float = TOLERANCE,
    tuned: bool = False,
) -> list[Race]:
    on_device, round_trip = {OURS: with_tensors(ours)}, {OURS: ours}
    if peer is not None:
        on_device[PEER], round_trip[PEER] = torch_contestants(peer, ours.arguments, tuned)
    races = [Race(ON_DEVICE, on_device, expected, tolerance)]
    if sum(array.nbytes for array in ours.arguments) <= LARGEST_ROUND_TRIP:
        races.append(Race(ROUND_TRIP, round_trip, expected, tolerance))
    return races


def array_program(program: ArrayProgram, options: argparse.Namespace) -> list[Race]:
    peer = program.function(torch, lambda array: torch.from_numpy(array).cuda())
    return both_ways(program.in_mgrt(DEVICE), peer, program.function(np)(*program.inputs()))


def half_product(options: argparse.Namespace) -> list[Race]:
    rng = np.random.default_rng(0)
    a, b = (normal(rng, (4096, 4096), 1 / 8).astype(np.float16) for _ in range(2))
    ours = Contestant(mgrt.compile(mgrt.matmul, device=DEVICE), (a, b))
    expected = a.astype(np.float32) @ b.astype(np.float32)
    return both_ways(ours, lambda x, y: x @ y, expected, HALF_TOLERANCE)


def long_row(ours: Any, peer: Any, reference: Any, options: argparse.Namespace) -> list[Race]:
    x = np.random.default_rng(0).random(1 << 22, np.float32)
    contestant = Contestant(mgrt.compile(ours, device=DEVICE), (x,))
    return both_ways(contestant, peer, reference(x.astype(np.float64)))


def onnx_answer(path: Path, inputs: tuple[np.ndarray, ...]) -> Any:
    reference = onnxruntime_model(path, inputs, threads=1)
    return reference.function(*reference.arguments)


def model_without_peer(name: str, options: argparse.Namespace) -> list[Race]:
    path, inputs = MODELS[name].source.fetch(), MODELS[name].inputs()
    ours = Contestant(mgrt.load(path, device=DEVICE), inputs)
    return both_ways(ours, None, onnx_answer(path, inputs))


def minilm(name: str, dtype: torch.dtype, options: argparse.Namespace) -> list[Race]:
    path, (ids, *rest) = options.minilm or MODELS[name].source.fetch(), MODELS[name].inputs()
    inputs, is_half = (ids % COMMON_TOKENS, *rest), dtype == torch.float16
    model = mgrt.load(gpu_networks.in_float16(path) if is_half else path, device=DEVICE)
    peer = gpu_networks.torch_minilm(path, dtype, "cuda")
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    expected = onnx_answer(path, inputs)
    return both_ways(Contestant(model, inputs), peer, expected, tolerance, options.tuned)


def resnet(batch: int, options: argparse.Namespace) -> list[Race]:
    images = np.random.default_rng(1).standard_normal((batch, 3, 224, 224)).astype(np.float16)
    expected = gpu_networks.torch_resnet18(torch.float32, "cpu")(images).numpy()
    ours = Contestant(mgrt.compile(gpu_networks.mgrt_resnet18(), device=DEVICE), (images,))
    peer = gpu_networks.torch_resnet18(torch.float16, "cuda")
    return both_ways(ours, peer, expected, HALF_TOLERANCE, options.tuned)


def decoding(options: argparse.Namespace) -> list[Race]:
    positions = range(gpu_networks.Decoder.CONTEXT)
    arrays = [np.array([position]) for position in positions]
    on_cpu = gpu_networks.torch_decoder("cpu")
    expected = gpu_networks.decode(lambda *xs: on_cpu(*map(torch.tensor, xs)).numpy(), arrays)
    first = np.zeros(1, np.int64), arrays[0]
    _, peer = torch_contestants(gpu_networks.torch_decoder("cuda"), first, options.tuned)
    contestants = {
        OURS: Contestant(gpu_networks.decode, (gpu_networks.mgrt_decoder(DEVICE), positions)),
        PEER: Contestant(gpu_networks.decode, (lambda *xs: peer.function(*xs)[0], arrays)),
    }
    return [Race(ROUND_TRIP, contestants, expected)]


def training_step(options: argparse.Namespace) -> list[Race]:
    """The rate is so low that the loss stays comparable, however often each side has been run."""
    rng, rate, width = np.random.default_rng(0), 1e-7, 256
    shapes = [(width, width), (width,), (width, width), (width,), (width, 10), (10,)]
    initial = [normal(rng, shape, width**-0.5) for shape in shapes]
    batch = normal(rng, (64, width)), normal(rng, (64, 10))
    ours = [mgrt.asarray(each, device=DEVICE) for each in initial]
    theirs = [torch.tensor(each, device="cuda") for each in initial]

    def our_step(*data: Any) -> Any:
        loss, grads = mgrt.value_and_grad(partial(mlp_loss, mgrt.nn.relu))(ours, *data)
        for weight, grad in zip(ours, grads, strict=True):
            mgrt.add_update(weight, grad, beta=-rate)
        return loss

    def their_step(*data: Any) -> Any:
        grads, loss = torch.func.grad_and_value(partial(mlp_loss, torch.relu))(theirs, *data)
        for weight, grad in zip(theirs, grads, strict=True):
            weight.sub_(grad, alpha=rate)
        return loss

    expected = mlp_loss(partial(np.maximum, 0), initial, *batch)
    return both_ways(Contestant(mgrt.compile(our_step, device=DEVICE), batch), their_step, expected)


def eager_add(options: argparse.Namespace) -> list[Race]:
    x, wait = np.arange(16, dtype=np.float32), mgrt.CompNode(DEVICE).synchronize
    contestants = {
        OURS: Contestant(mgrt.add, (mgrt.asarray(x, device=DEVICE),) * 2, wait),
        "PyTorch": Contestant(torch.add, (torch.tensor(x).cuda(),) * 2, torch.cuda.synchronize),
    }
    if find_spec("cupy"):
        cupy = import_module("cupy")
        contestants["CuPy"] = Contestant(cupy.add, (cupy.asarray(x),) * 2, torch.cuda.synchronize)
    return [Race(HOST_COST, contestants, x + x)]


WORK: dict[str, Callable[[argparse.Namespace], list[Race]]] = {
    **{program.name: partial(array_program, program) for program in programs()},
    "matmul-4096, float16": half_product,
    "sort, 4 Mi": partial(long_row, mgrt.sort, lambda x: x.sort(stable=True)[0], np.sort),
    "cumsum, 4 Mi": partial(long_row, mgrt.cumulative_sum, lambda x: x.cumsum(0), np.cumsum),
    **{name: partial(model_without_peer, name) for name in MODELS if "minilm" not in name},
    "minilm-16": partial(minilm, "minilm-16", torch.float32),
    "minilm-128": partial(minilm, "minilm-128", torch.float32),
    "minilm-128, float16": partial(minilm, "minilm-128", torch.float16),
    "resnet-18, float16": partial(resnet, 1),
    "resnet-18, float16, batch 32": partial(resnet, 32),
    "gpt-2, 128 words": decoding,
    "training step, batch 64": training_step,
    "eager-add": eager_add,
}


def checked_error(each: Race) -> float:
    """The error in our answer, after checking everyone's."""
    errors = {}
    for label, (function, arguments, _) in each.contestants.items():
        answer = function(*arguments)
        if label != OURS and each.table == HOST_COST:
            answer = np.array(answer.tolist())
        errors[label] = relative_error(answer, each.expected)
        if not errors[label] < each.tolerance:
            raise mgrt.Error(f"the answer of {label} has a relative error of {errors[label]:.2g}")
    return errors[OURS]


def prepare(name: str, options: argparse.Namespace) -> Callable[[], dict[str, Comparison]]:
    """Compiles and checks. The function that it gives times a row for each table."""
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    races = WORK[name](options)
    errors = [checked_error(each) for each in races]
    return lambda: {
        each.table: Comparison(name, race(each.contestants, SCHEDULE), error)
        for each, error in zip(races, errors, strict=True)
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the work whose name has one of these")
    parser.add_argument("--minilm", type=Path, metavar="FILE", help="use this copy of MiniLM")
    parser.add_argument(
        "--untuned", dest="tuned", action="store_false", help="do not tune the networks' peers"
    )
    parser.add_argument(
        "--patience", type=float, metavar="SECONDS", help="leave out what compiles for longer"
    )
    options = parser.parse_args()
    names = [name for name in WORK if any(part in name for part in options.only or [""])]
    if not names:
        parser.error(f"nothing has such a name; choose from: {'; '.join(WORK)}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and a build of PyTorch that can use it")

    rows, work = [], {name: partial(prepare, name, options) for name in names}
    for name, result in run_apart(work, options.patience):
        if isinstance(result, Exception):
            print(f"{name} failed: {result}", file=sys.stderr)
        else:
            rows.append(result)
    console = Console(width=None if sys.stdout.isatty() else 120)
    for table in (ON_DEVICE, ROUND_TRIP, HOST_COST):
        if found := [row[table] for row in rows if table in row]:
            console.print(comparison_table(table, found))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.")
    return int(len(rows) < len(names))


if __name__ == "__main__":
    sys.exit(main())
