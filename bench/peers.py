"""Each peer at its best: float32, the same threads, constant weights and its own kind of array."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from bench.models import Inputs
from bench.onnx_namespace import export
from mgrt.cli.peers import onnxruntime_model
from mgrt.cli.programs import ArrayProgram
from mgrt.cli.timing import Contestant


class Peer(NamedTuple):
    """How a package runs a model and an array program, if it can, on a number of threads."""

    package: str
    model: Callable[[Path, Inputs, int], Contestant] | None = None
    program: Callable[[ArrayProgram, int], Contestant] | None = None
    eager: bool = False


def onnxruntime_program(program: ArrayProgram, threads: int) -> Contestant:
    return onnxruntime_model(export(program).SerializeToString(), program.inputs(), threads)


def openvino_model(path: Path, inputs: Inputs, threads: int) -> Contestant:
    import openvino

    core = openvino.Core()
    with path.open("rb") as file:  # it would take the format from a name, which a blob lacks
        model = core.read_model(file.read())
    model.reshape({i: openvino.PartialShape(list(array.shape)) for i, array in enumerate(inputs)})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than it is given
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def infer(*arrays: Any) -> Any:
        return request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()

    return Contestant(infer, inputs)


def torch_program(program: ArrayProgram, threads: int) -> Contestant:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    # Only a Parameter can be frozen, and so pre-packed, by the compiler.
    function = program.function(
        torch, lambda array: torch.nn.Parameter(torch.from_numpy(array), requires_grad=False)
    )
    return Contestant(function, tuple(map(torch.from_numpy, program.inputs())))


def torch_compiled_program(program: ArrayProgram, threads: int) -> Contestant:
    import torch

    torch.compiler.reset()  # programs that share code would be tried one guard after another
    eager = torch_program(program, threads)
    options = {"freezing": True, "cpp_wrapper": True}
    compiled = torch.compile(eager.function, fullgraph=True, dynamic=False, options=options)
    return Contestant(compiled, eager.arguments)


def jax_on_cpu() -> Any:
    """The module, set so that a call runs on the caller's thread, with no hand-over to pay for."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_platforms", "cpu")
    return jax


def jax_program(program: ArrayProgram, threads: int) -> Contestant:
    jax = jax_on_cpu()
    function = jax.jit(program.function(jax.numpy, jax.numpy.asarray))
    several = isinstance(function(*program.inputs()), tuple)

    def call(*arrays: Any) -> Any:
        results = function(*arrays)
        (results[0] if several else results).block_until_ready()
        return results

    return Contestant(call, tuple(map(jax.numpy.asarray, program.inputs())))


PEERS = {
    "numpy": Peer("numpy", program=lambda program, threads: program.in_numpy(), eager=True),
    "torch": Peer("torch", program=torch_program, eager=True),
    "torch.compile": Peer("torch", program=torch_compiled_program),
    "jax": Peer("jax", program=jax_program),
    "onnxruntime": Peer("onnxruntime", onnxruntime_model, onnxruntime_program),
    "openvino": Peer("openvino", openvino_model),
}
