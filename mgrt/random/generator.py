"""NumPy's interface: the arguments of each method, brought into the forms that its draw takes."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

import numpy as np

from mgrt._core.dtypes import as_dtype
from mgrt._core.errors import GraphError
from mgrt._core.guards import TraceError, as_size
from mgrt._core.provenance import located
from mgrt._core.tracing import current_graph
from mgrt.kernel.scalar import is_float
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Device,
    DTypeLike,
    Length,
    ShapeLike,
    as_array,
    as_axis,
    destination,
    device_of,
    is_sequence,
)
from mgrt.ops.dtypes import int64
from mgrt.ops.manipulation import take
from mgrt.random import draws, sampling
from mgrt.random.streams import child_keys, new_state, seeded_key


def default_rng(seed: Any = None, *, device: Device = None) -> Generator:
    """A generator from a non-negative int or a sequence of them; None takes the system's entropy.

    Its draws are on `device`. A Generator is returned as it is.
    """
    if isinstance(seed, Generator):
        return seed
    if seed is None and current_graph() is not None:
        raise TraceError(
            located("every call would share this entropy; make the generator outside the function")
        )
    words = seed if isinstance(seed, list | tuple) else [seed]
    if seed is None:
        words = [np.random.SeedSequence().entropy]
    return Generator(seeded_key(words, device or device_of(*words)))


class Generator:
    """NumPy's methods, though not NumPy's numbers. Make one with `default_rng`.

    `size=None` gives the shape to which the parameters broadcast. Floats are `env.default_float`
    unless `dtype` says otherwise.
    """

    def __init__(self, key: Array) -> None:
        self._state = new_state(key)

    def __getattr__(self, name: str) -> NoReturn:
        hint = "; use normal(size=...)" if name == "standard_normal" else ""
        raise AttributeError(f"mgrt's Generator has no attribute {name!r}{hint}")

    def random(self, size: ShapeLike | None = None, dtype: DTypeLike = None) -> Array:
        """Floats that are uniform in [0, 1)."""
        return draws.random(self._state, size, dtype)

    def uniform(
        self,
        low: ArrayLike = 0.0,
        high: ArrayLike = 1.0,
        size: ShapeLike | None = None,
        *,
        dtype: DTypeLike = None,
    ) -> Array:
        """Floats that are uniform in [low, high). Rounding can give `high`, as in NumPy."""
        low, high = self._parameter(low), self._parameter(high)
        return draws.uniform(self._state, size, low, high, dtype)

    def normal(
        self,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        size: ShapeLike | None = None,
        *,
        dtype: DTypeLike = None,
    ) -> Array:
        """Floats that are normal, with the mean `loc` and the standard deviation `scale`."""
        loc, scale = self._parameter(loc), self._parameter(scale)
        return draws.normal(self._state, size, loc, scale, dtype)

    def integers(
        self,
        low: ArrayLike,
        high: ArrayLike = None,
        size: ShapeLike | None = None,
        dtype: DTypeLike = int64,
        endpoint: bool = False,
    ) -> Array:
        """Integers that are uniform in [low, high), or [0, low); with `high` too if `endpoint`."""
        if high is None:
            low, high = 0, low
        if not endpoint and isinstance(high, int | np.integer):
            high, endpoint = int(high) - 1, True  # it may be one more than the dtype holds
        low, high = self._bound(low, dtype), self._bound(high, dtype)
        return draws.integers(self._state, size, low, high, dtype, bool(endpoint))

    def exponential(
        self, scale: ArrayLike = 1.0, size: ShapeLike | None = None, *, dtype: DTypeLike = None
    ) -> Array:
        """Floats that are exponential, with the mean `scale`."""
        return draws.exponential(self._state, size, self._parameter(scale), dtype)

    def choice(
        self,
        a: ArrayLike,
        size: ShapeLike | None = None,
        replace: bool = True,
        p: ArrayLike = None,
        axis: int = 0,
    ) -> Array:
        """Slices of `a` along an axis, or integers below `a`, with the probabilities `p`."""
        count, pool = self._population(a, axis)
        chances = None if p is None else self._array(p)
        chosen = sampling.indices(self._state, count, size, chances, bool(replace))
        return chosen if pool is None else take(pool, chosen, axis)

    def permutation(self, x: ArrayLike, axis: int = 0) -> Array:
        """The slices of `x` along an axis, or the integers below `x`, in a random order."""
        count, pool = self._population(x, axis)
        order = sampling.permutation(self._state, count)
        return order if pool is None else take(pool, order, axis)

    def shuffle(self, x: ArrayLike, axis: int = 0) -> None:
        """Writes a `permutation` of `x` to it."""
        target = destination("shuffle", x, self._state)
        length = target.shape[as_axis(axis, target.ndim)]
        target[...] = take(target, self.permutation(length), axis)

    def spawn(self, n_children: int) -> list[Generator]:
        """New generators, independent of each other, of this one and of its earlier children."""
        if (count := operator.index(n_children)) < 0:
            raise GraphError(f"cannot spawn {count} generators")
        keys = child_keys(self._state, count)
        return [Generator(keys[child]) for child in range(count)]

    def _population(self, given: ArrayLike, axis: int) -> tuple[Length, Array | None]:
        """How many there are to choose from, and the array of them unless they are integers."""
        if not is_sequence(given):
            return as_size(given), None
        pool = self._array(given)
        return pool.shape[as_axis(axis, pool.ndim)], pool

    def _parameter(self, value: ArrayLike) -> ArrayLike:
        return float(value) if type(value) in (int, float) else self._array(value)

    def _bound(self, value: ArrayLike, dtype: DTypeLike) -> ArrayLike:
        if type(value) is int:
            if -(2**63) <= value < 2**63:
                return value
            if not 0 <= value < 2**64:
                raise GraphError(draws.BAD_BOUNDS.format(as_dtype(dtype)))
            value = np.uint64(value)
        bound = self._array(value)
        if is_float(bound.dtype):
            raise TypeError(f"the bounds of integers must be integers, got {bound.dtype}")
        return bound

    def _array(self, value: ArrayLike) -> Array:
        return as_array(value, device_of(self._state, value))
