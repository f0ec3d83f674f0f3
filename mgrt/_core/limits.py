"""How large a model or a saved file may be. docs/limits.md gives the reasons.

A few bytes can describe an endless amount of work. These are far above what real models need, and
are checked before that work is done.
"""

from __future__ import annotations

from mgrt._core.errors import ModelError
from mgrt._core.sizes import Expr

MAX_RANK = 64  # NumPy's limit, and so a Tensor's
MAX_NESTING = 32  # of branches, loops and functions
MAX_NODES = 250_000  # with functions expanded and loops unrolled
MAX_PARTS = 10_000  # that one node is built from, such as the items of a sequence
MAX_SIZE_TERMS = 2_000  # in the expression for one run-time size
MAX_SIZE = 2**63 - 1  # of an axis, and of a tensor in bytes

# What one compilation may fold: this many elements, and so many more for each that constants hold.
MAX_FOLDED_ELEMENTS = 1 << 26
MAX_FOLDED_RATIO = 16


class LimitError(ModelError):
    """A model is past a limit, so nothing more of it should be tried."""


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"it has more than {limit:,} {what}, which is mgrt's limit")


def count_terms(dim: object) -> int:
    """How long a size is when it is written out. Counting stops once that is past the limit."""
    count, pending = 0, [dim]
    while pending and count <= MAX_SIZE_TERMS:
        if isinstance(part := pending.pop(), Expr):
            for atoms, _ in part.terms:
                count += len(atoms)
                pending += (x for a in atoms if a.kind != "symbol" for x in (a.left, a.right))
    return count
