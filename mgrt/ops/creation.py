"""Functions that make arrays: Tensors at once, or Vars while a function is being traced."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mgrt._core import intake
from mgrt._core.dtypes import as_dtype
from mgrt._core.env import env
from mgrt._core.graph import Graph
from mgrt._core.guards import Size
from mgrt._core.intake import from_numpy
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.node import as_node
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import current_graph
from mgrt._core.var import Var, graph_of
from mgrt.kernel.scalar import is_float
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Device,
    DTypeLike,
    ShapeLike,
    as_array,
    as_shape,
    converted,
    converter,
    copied,
    device_of,
    from_values,
    fused,
    holds_arrays,
    leaves_of,
    type_of,
)
from mgrt.ops.dtypes import astype, bool_
from mgrt.ops.manipulation import broadcast_to, stack
from mgrt.ops.primitives.promotion import is_weak, promote


def creation_dtype(dtype: DTypeLike, *values: ArrayLike) -> np.dtype:
    """The dtype asked for, else that of the values, in which Python floats take the default."""
    if dtype is not None:
        return as_dtype(dtype)
    types = [type_of(value) for value in values]
    common = promote(*types)
    return env.default_float if is_float(common) and all(map(is_weak, types)) else common


@converter
def asarray(
    obj: ArrayLike, /, dtype: DTypeLike = None, *, device: Device = None, copy: bool | None = None
) -> Array:
    """An array from an array, a number or nested sequences.

    It shares memory with `obj` where it can, unless `copy=True`. `copy=False` raises if it cannot.
    """
    if current_graph() is None and (device is None or not isinstance(device, Graph)):
        if type(obj) is np.ndarray and dtype is None:
            return from_numpy(obj, device, copy)
        if device is None and copy is None:
            if type(obj) is np.ndarray or type(obj) is Tensor:
                x: Array = intake.as_tensor(obj)
                return x if dtype is None or as_dtype(dtype) is x.dtype else astype(x, dtype)
            if (made := intake.from_numbers(obj, dtype)) is not None:
                return made
    if isinstance(obj, bool | int | float | Size | list | tuple):
        if copy is False:
            raise ValueError(f"an array cannot share memory with a {type(obj).__name__}")
        return _from_python(obj, dtype, device)
    if not isinstance(obj, Tensor | Var) and not hasattr(obj, "__dlpack__"):
        obj = np.asarray(obj)
    if isinstance(obj, np.ndarray) and current_graph() is None and not isinstance(device, Graph):
        if copy is None and dtype is not None and as_dtype(dtype) != obj.dtype:
            obj = from_numpy(obj)  # not on `device`: a queue would convert it too late
        else:
            obj, copy = from_numpy(obj, device, copy), False if copy is False else None
    x = as_array(obj, device)
    dtype = creation_dtype(dtype, x)
    moves = isinstance(x, Tensor) and device is not None and as_node(device) is not x.device
    if copy is False and (moves or dtype != x.dtype):
        raise ValueError("copy=False, but a change of dtype or device needs a copy")
    if isinstance(x, Tensor) and not (copy or moves) and dtype == x.dtype:
        return x
    return astype(x, dtype, copy=bool(copy), device=device)


def _from_python(obj: ArrayLike, dtype: DTypeLike, device: Device) -> Array:
    if dtype is device is None and isinstance(obj, Sequence) and set(map(type, obj)) == {Tensor}:
        return stack(obj)
    leaves = leaves_of(obj) or [0.0]
    dtype = creation_dtype(dtype, *leaves)
    if not holds_arrays(leaves):
        check_unmasked(leaves)
        return from_values(np.array(obj, dtype), device)
    if isinstance(obj, Sequence):
        device = device or device_of(*leaves)
        return stack([asarray(item, dtype=dtype, device=device) for item in obj])
    return astype(obj, dtype)


def from_dlpack(x: ArrayLike, /, *, device: Device = None, copy: bool | None = None) -> Array:
    """An array that shares the memory of another library's, as `asarray` does."""
    source = x if isinstance(x, Var | np.ndarray) else intake.from_dlpack(x)
    return asarray(source, device=device, copy=copy)


@fused
def full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Device = None
) -> Array:
    """An array with `fill_value` everywhere."""
    fill = as_array(fill_value, device) if isinstance(fill_value, Sequence) else fill_value
    return copied(broadcast_to(asarray(fill, dtype=dtype, device=device), shape))


@fused
def zeros(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """An array of zeros."""
    return full(shape, 0.0, dtype=dtype, device=device)


@fused
def ones(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """An array of ones."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """An array whose elements are undefined."""
    made = intake.try_empty(shape, dtype, device)
    return zeros(shape, dtype=dtype, device=device) if made is None else made


@fused
def full_like(
    x: ArrayLike, /, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Device = None
) -> Array:
    """`full` with the shape of `x`, and by default its dtype and device."""
    x = as_array(x)
    dtype = x.dtype if dtype is None else dtype
    return full(x.shape, fill_value, dtype=dtype, device=device or device_of(x))


@fused
def zeros_like(x: ArrayLike, /, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """`zeros` with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


@fused
def ones_like(x: ArrayLike, /, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """`ones` with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: ArrayLike, /, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """`empty` with the shape of `x`, and by default its dtype and device."""
    if type(x) is Tensor:
        made = intake.try_empty(x.shape, x.dtype if dtype is None else dtype, device or x.device)
        if made is not None:
            return made
    x = as_array(x)
    return empty(x.shape, dtype=x.dtype if dtype is None else dtype, device=device or device_of(x))


def outline(shape: ShapeLike, device: Device) -> Array:
    """An array that only has a shape and a node, which is how a cached program is given sizes."""
    shape = as_shape(shape)
    if graph_of(shape) is None and not isinstance(device, Graph):
        return intake.empty((), bool_, device)._broadcast(tuple(map(int, shape)))
    return broadcast_to(converted(False, bool_, device), shape)
