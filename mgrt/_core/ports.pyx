"""The declared inputs and outputs of an executable, and which arguments suit them."""

from mgrt._core.dtypes cimport dtype_code

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.ndarrays import check_unmasked


class Port(NamedTuple):
    """A declared input or output. In `shape`, a str or None is a run-time size."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None  # None: any rank


def check_port(port: object, dtype: object, dims: tuple) -> None:
    """Raise GraphError if an array cannot be a declared input. Symbolic dims are let through."""
    if dtype_code(port.dtype) != dtype_code(dtype):
        raise GraphError(f"input {port.name!r} must have dtype {port.dtype}, not {dtype}")
    if port.shape is None:
        return
    fits = len(port.shape) == len(dims)
    for declared, dim in zip(port.shape, dims):
        fits = fits and not (isinstance(declared, int) and type(dim) is int and declared != dim)
    if not fits:
        raise GraphError(f"input {port.name!r} must have shape {tuple(port.shape)}, not {dims}")


def convert(given: object, port: object) -> np.ndarray:
    """A Python number or list as an array for a declared input, unless that would lose values."""
    dtype = np.dtype(port.dtype)
    check_unmasked(given)
    with suppress(OverflowError, TypeError, ValueError):
        plain, array = np.asarray(given), np.asarray(given, dtype)
        exact = dtype.kind not in "biu" or np.array_equal(array, plain)
        if exact and plain.dtype.kind in "biuf":
            return array
    raise GraphError(f"input {port.name!r} has dtype {dtype}, which cannot hold {given!r:.60}")


def declared_shape(port: Port, open_size: int | None) -> tuple[int, ...]:
    """Its shape, with `open_size` for each run-time size."""
    shape = [dim if isinstance(dim, int) else open_size for dim in port.shape or ()]
    if port.shape is None or None in shape:
        raise GraphError(f"input {port.name!r} has run-time sizes, so its shape must be given")
    return tuple(shape)


def placeholder(shape: object, described: object) -> object:
    """An argument of this shape that takes no memory."""
    if isinstance(shape, (int, float)):
        return shape
    return np.broadcast_to(np.zeros((), described.dtype), shape)
