"""How large a model or a saved file may be. docs/limits.md gives the reasons.

A few bytes can describe an endless amount of work. These are far above what real models need, and
are checked before that work is done.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mgrt._core.errors import ModelError
from mgrt._core.sizes import Expr

MAX_RANK = 64  # NumPy's limit, and so a Tensor's
MAX_NESTING = 32  # of branches, loops and functions
MAX_NODES = 250_000  # with functions expanded and loops unrolled
MAX_PARTS = 10_000  # that one node is built from, such as the items of a sequence
MAX_SIZE_TERMS = 1_000  # in the expression for one run-time size
MAX_BYTES = 1 << 56  # of one tensor, even a broadcast one, so that no index overflows

# What one compilation may fold: this many elements, and so many more for each that constants hold.
MAX_FOLDED_ELEMENTS = 1 << 24
MAX_FOLDED_RATIO = 16


class LimitError(ModelError):
    """A model is past a limit, so nothing more of it should be tried."""


def too_many(limit: int, what: str) -> LimitError:
    return LimitError(f"it has more than {limit:,} {what}, which is mgrt's limit")


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise too_many(limit, what)


def check_extent(nodes: int, depth: int) -> None:
    check_limit(depth, MAX_NESTING, "levels of branches, loops and functions")
    check_limit(nodes, MAX_NODES, "nodes once functions are expanded and loops unrolled")


def check_shape(dims: Sequence[int | Expr], itemsize: int) -> None:
    check_limit(len(dims), MAX_RANK, "axes in a tensor")
    known = [max(dim, 1) for dim in dims if isinstance(dim, int)]
    check_limit(math.prod(known) * itemsize, MAX_BYTES, "bytes in a tensor")
    for dim in dims:
        check_limit(count_terms(dim), MAX_SIZE_TERMS, "terms in a size")


def check_bools(array: np.ndarray) -> np.ndarray:
    """Elements from a file. Kernels take a bool to be 0 or 1."""
    if array.dtype == np.bool_ and array.view(np.uint8).max(initial=0) > 1:
        raise ModelError("it holds a bool that is neither 0 nor 1")
    return array


def count_terms(dim: object) -> int:
    """How long a size is when it is written out. Counting stops once that is past the limit."""
    count, pending = 0, [dim]
    while pending and count <= MAX_SIZE_TERMS:
        if isinstance(part := pending.pop(), Expr):
            for atoms, _ in part.terms:
                count += len(atoms)
                pending += (x for a in atoms if a.kind != "symbol" for x in (a.left, a.right))
    return count
