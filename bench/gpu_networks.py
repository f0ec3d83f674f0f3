"""Whole networks for the GPU benchmark, each for mgrt and, arranged by hand, for PyTorch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch.nn import functional

import mgrt

Function = Callable[..., Any]
MINILM_HEADS = 12


def in_float16(path: Path) -> bytes:
    """An ONNX model with float16 wherever it had float32."""
    model, largest = onnx.load(path), np.finfo(np.float16).max
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            narrow = numpy_helper.to_array(tensor).clip(-largest, largest).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
            attribute.i = onnx.TensorProto.FLOAT16
    for port in model.graph.output:
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    del model.graph.value_info[:]
    return bytes(model.SerializeToString())


def torch_minilm(path: Path, dtype: torch.dtype, device: str) -> Function:
    """The encoder with a file's weights, one product for Q, K and V, and fused attention."""
    graph = onnx.load(path).graph
    named = {
        tensor.name: torch.tensor(numpy_helper.to_array(tensor), device=device).to(dtype)
        for tensor in graph.initializer
    }
    products = (node.input[1] for node in graph.node if node.op_type == "MatMul")
    matrices = [named[name].T.contiguous() for name in products if name in named]

    def norm(prefix: str) -> list[torch.Tensor]:
        return [named[f"{prefix}.LayerNorm.{part}"] for part in ("weight", "bias")]

    def layer(number: int) -> Function:
        prefix, own = f"encoder.layer.{number}", matrices[6 * number : 6 * number + 6]
        biases = [named[f"{prefix}.attention.self.{n}.bias"] for n in ("query", "key", "value")]
        project = torch.cat(own[:3]), torch.cat(biases)
        names = ("attention.output", "intermediate", "output")
        mix, up, down = (
            (w, named[f"{prefix}.{n}.dense.bias"]) for w, n in zip(own[3:], names, strict=True)
        )
        first, second = norm(f"{prefix}.attention.output"), norm(f"{prefix}.output")

        def run(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            heads = functional.linear(x, *project).unflatten(-1, (3, MINILM_HEADS, -1))
            seen = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), mask)
            x = _normed(x + functional.linear(seen.transpose(1, 2).flatten(2), *mix), first)
            hidden = functional.gelu(functional.linear(x, *up))
            return _normed(x + functional.linear(hidden, *down), second)

        return run

    layers, start = [layer(number) for number in range(len(matrices) // 6)], norm("embeddings")
    words, places, kinds = (
        named[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )

    def encode(ids: torch.Tensor, visible: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        mask = (1 - visible[:, None, None].to(dtype)) * torch.finfo(dtype).min
        x = _normed(words[ids] + kinds[types] + places[: ids.shape[1]], start)
        for run in layers:
            x = run(x, mask)
        return x

    return encode


def _normed(x: torch.Tensor, parameters: list[torch.Tensor]) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:], parameters[0], parameters[1], 1e-12)


def resnet18(conv: Function, max_pool: Function, relu: Function, convert: Function) -> Function:
    """With random float16 weights, into which the batch norms count as folded."""
    rng = np.random.default_rng(0)

    def parameter(*shape: int, inputs: int) -> Any:
        return convert((rng.standard_normal(shape) / math.sqrt(inputs)).astype(np.float16))

    def layer(inputs: int, outputs: int, size: int, stride: int) -> Function:
        weights = parameter(outputs, inputs, size, size, inputs=inputs * size * size)
        bias = parameter(outputs, inputs=100)
        return lambda x: conv(x, weights, bias, stride=stride, padding=size // 2)

    def block(inputs: int, outputs: int) -> Function:
        stride = outputs // inputs
        skip = layer(inputs, outputs, 1, stride) if stride > 1 else lambda x: x
        first, second = layer(inputs, outputs, 3, stride), layer(outputs, outputs, 3, 1)
        return lambda x: relu(skip(x) + second(relu(first(x))))

    stem, widths = layer(3, 64, 7, 2), (64, 64, 64, 128, 128, 256, 256, 512, 512)
    blocks = [block(*pair) for pair in itertools.pairwise(widths)]
    weights, bias = parameter(512, 1000, inputs=512), parameter(1000, inputs=100)

    def classify(images: Any) -> Any:
        x = max_pool(relu(stem(images)), 3, stride=2, padding=1)
        for run in blocks:
            x = run(x)
        return x.mean(axis=(2, 3)) @ weights + bias

    return classify


def mgrt_resnet18() -> Function:
    return resnet18(mgrt.nn.conv, mgrt.nn.max_pool, mgrt.nn.relu, np.asarray)


def torch_resnet18(dtype: torch.dtype, device: str) -> Function:
    def convert(array: Any) -> torch.Tensor:
        tensor = torch.as_tensor(array, dtype=dtype, device=device)
        return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    classify = resnet18(functional.conv2d, functional.max_pool2d, functional.relu, convert)
    return lambda images: classify(convert(images))
