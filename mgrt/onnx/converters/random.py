"""Random numbers. Each node has a generator of its own, which gives fresh ones at every run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mgrt.onnx.registry import Ints, Operand, converter
from mgrt.ops.arguments import Array
from mgrt.ops.dtypes import float32

Source = Callable[[], Any]


@converter("RandomNormal", since=1)
def normal(
    *,
    generator: Source,
    shape: Ints,
    dtype: np.dtype = float32,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Array:
    return generator().normal(mean, scale, tuple(shape), dtype=dtype)


@converter("RandomUniform", since=1)
def uniform(
    *,
    generator: Source,
    shape: Ints,
    dtype: np.dtype = float32,
    low: float = 0.0,
    high: float = 1.0,
) -> Array:
    return generator().uniform(low, high, tuple(shape), dtype=dtype)


@converter("RandomNormalLike", since=1)
def normal_like(
    x: Operand,
    *,
    generator: Source,
    dtype: np.dtype | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Array:
    return generator().normal(mean, scale, x.shape, dtype=dtype or x.dtype)


@converter("RandomUniformLike", since=1)
def uniform_like(
    x: Operand,
    *,
    generator: Source,
    dtype: np.dtype | None = None,
    low: float = 0.0,
    high: float = 1.0,
) -> Array:
    return generator().uniform(low, high, x.shape, dtype=dtype or x.dtype)


@converter("Bernoulli", since=15)
def bernoulli(x: Array, *, generator: Source, dtype: np.dtype | None = None) -> Array:
    return (generator().random(x.shape, dtype=np.float64) < x).astype(dtype or x.dtype)
