"""What the body of a primitive is given.

A body says how to compute one element: `body(site, *operands, *attributes)` returns a `Scalar`.
It must be a pure function, as the compiler calls it first to see what it reads, and then to build.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from mgrt._core.sizes import Expr
from mgrt.kernel import Dim, Index
from mgrt.kernel.scalar import Scalar

# Makes the exception for a failed check, from the offending value and its limit.
ErrorMaker = Callable[[int, int], Exception]


class Site(Protocol):
    """The element being computed."""

    @property
    def index(self) -> Index: ...
    @property
    def dims(self) -> Index: ...
    @property
    def dtype(self) -> np.dtype: ...

    def axes(self, name: str, extents: Sequence[Dim]) -> tuple[Index, tuple[Expr, ...]]:
        """An index to reduce over, and the loop variables in it: an extent of 1 needs none."""

    def checked(self, value: Scalar, limit: Dim, error: ErrorMaker) -> Scalar:
        """The int64 `value`; outside `[0, limit)` it is 0, and the run raises."""


class Operand(Protocol):
    @property
    def dims(self) -> Index: ...
    @property
    def dtype(self) -> np.dtype: ...

    def at(self, index: Sequence[Dim], guards: Iterable[Dim] = ()) -> Scalar:
        """An element. Where a guard is negative the index may be wild, and so is the value."""

    def broadcast_at(self, index: Sequence[Dim], dims: Sequence[Dim]) -> Scalar:
        """An element of the operand as broadcast to `dims`."""

    def gather(self, before: Index, position: Scalar, after: Index) -> Scalar:
        """An element whose index on one axis is computed, and known to be in range."""
