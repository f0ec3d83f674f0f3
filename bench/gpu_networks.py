"""Whole networks for the GPU benchmark, each for mgrt and, arranged by hand, for PyTorch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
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


def torch_compile(function: Function, tuned: bool) -> Function:
    """Tuning adds max-autotune, and folds the `frozen` weights into the code."""
    # Dynamo reads this setting too, so it cannot be among the compiler's options.
    import_module("torch._inductor.config").freezing = tuned
    mode = "max-autotune-no-cudagraphs" if tuned else None
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode)


def frozen(tensor: torch.Tensor) -> torch.Tensor:
    """Only a Parameter can be frozen; a plain tensor stays an input of the compiled code."""
    return torch.nn.Parameter(tensor, requires_grad=False)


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
        tensor.name: frozen(torch.tensor(numpy_helper.to_array(tensor), device=device).to(dtype))
        for tensor in graph.initializer
    }
    products = (node.input[1] for node in graph.node if node.op_type == "MatMul")
    matrices = [frozen(named[name].T.contiguous()) for name in products if name in named]

    def norm(prefix: str) -> list[torch.Tensor]:
        return [named[f"{prefix}.LayerNorm.{part}"] for part in ("weight", "bias")]

    def layer(number: int) -> Function:
        prefix, own = f"encoder.layer.{number}", matrices[6 * number : 6 * number + 6]
        biases = [named[f"{prefix}.attention.self.{n}.bias"] for n in ("query", "key", "value")]
        project = frozen(torch.cat(own[:3])), frozen(torch.cat(biases))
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

    operators = functional.conv2d, functional.max_pool2d, functional.relu
    classify = resnet18(*operators, lambda array: frozen(convert(array)))
    return lambda images: classify(convert(images))


class Decoder:
    """A small GPT-2 with random weights and a key-value cache, over an array namespace."""

    LAYERS, HEADS, WIDTH, WORDS, CONTEXT = 6, 6, 384, 8192, 128

    def __init__(self, xp: Any, nn: Any, weight: Function, state: Function) -> None:
        rng, width = np.random.default_rng(0), self.WIDTH

        def parameter(*shape: int) -> Any:
            return weight(rng.standard_normal(shape, np.float32) / math.sqrt(shape[0]))

        def cache() -> Any:
            return state(np.zeros((self.HEADS, self.CONTEXT, width // self.HEADS), np.float32))

        self.xp, self.nn = xp, nn
        self.words, self.places = parameter(self.WORDS, width), parameter(self.CONTEXT, width)
        shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        self.layers = [
            [(parameter(*shape), parameter(shape[1])) for shape in shapes]
            for _ in range(self.LAYERS)
        ]
        self.caches = [(cache(), cache()) for _ in range(self.LAYERS)]

    def next_word(self, x: Any, attend: Function) -> Any:
        """`attend(query, key, value, caches)` stores the key and the value, and gives the mix."""
        for (project, mix, up, down), caches in zip(self.layers, self.caches, strict=True):
            heads = (self.norm(x) @ project[0] + project[1]).reshape((3, self.HEADS, 1, -1))
            x = x + attend(heads[0], heads[1], heads[2], caches).reshape((1, -1)) @ mix[0] + mix[1]
            hidden = self.nn.gelu(self.norm(x) @ up[0] + up[1])
            x = x + hidden @ down[0] + down[1]
        return self.xp.argmax(self.norm(x) @ self.words.T, axis=-1)

    def norm(self, x: Any) -> Any:
        return self.nn.layer_norm(x) if self.xp is mgrt else self.nn.layer_norm(x, x.shape[-1:])


def mgrt_decoder(device: str) -> Function:
    """A step from a word and its position, an int: attention covers only the words so far."""
    model = Decoder(mgrt, mgrt.nn, np.asarray, partial(mgrt.asarray, device=device))

    def step(word: Any, position: int) -> Any:
        def attend(query: Any, key: Any, value: Any, caches: tuple[Any, Any]) -> Any:
            for cache, new in zip(caches, (key, value), strict=True):
                cache[:, position : position + 1] = new
            return mgrt.nn.attention(query, *(cache[:, : position + 1] for cache in caches))

        x = mgrt.take(model.words, word, axis=0) + mgrt.asarray(model.places)[position]
        return model.next_word(x, attend)

    return mgrt.compile(step, device=device)


def torch_decoder(device: str) -> Function:
    """The same with the position in an array and a mask, as a captured graph has fixed shapes."""
    convert = partial(torch.tensor, device=device)
    model = Decoder(torch, functional, lambda array: frozen(convert(array)), convert)

    def step(word: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        mask = torch.arange(model.CONTEXT, device=position.device)[None] <= position

        def attend(query: Any, key: Any, value: Any, caches: tuple[Any, Any]) -> Any:
            for cache, new in zip(caches, (key, value), strict=True):
                cache.index_copy_(1, position, new)
            arrays = (each[None] for each in (query, *caches))
            return functional.scaled_dot_product_attention(*arrays, attn_mask=mask)

        return model.next_word(model.words[word] + model.places[position], attend)

    return step


def decode(step: Function, positions: Sequence[Any]) -> np.ndarray:
    """The words that greedy decoding gives, each of which comes back to the host."""
    words = [np.zeros(1, np.int64)]
    for position in positions:
        words.append(step(words[-1], position))
    return np.concatenate(words)
