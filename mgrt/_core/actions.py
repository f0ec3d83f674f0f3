"""What a step may do in place of calling a kernel. A program with any of these is sequenced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

    from mgrt._core.sizes import Expr


@dataclass(frozen=True)
class Loop:
    """Repeats the steps up to its `Next`.

    With an `index`, the step's one size is the number of rounds, and that symbol counts them. With
    none, they go on while the bool in its first slot is true.
    """

    index: Expr | None = None
    reverse: bool = False
    name = "loop"


@dataclass(frozen=True)
class Next:
    """Ends the body of the innermost `Loop`."""

    name = "next"


@dataclass(frozen=True)
class DefineSize:
    """From now on, `symbol` is the int64 in the step's first slot."""

    symbol: Expr
    name = "define_size"


@dataclass(frozen=True)
class Require:
    """Raises unless the step's first size is at least 0. The others are the values of `symbols`."""

    condition: Expr
    symbols: tuple[Expr, ...]
    name = "require"


@dataclass(frozen=True)
class HostCall:
    """Calls `function(*tensors)`, with a Tensor for each slot that is of use only during the call.

    `types` has the dtype and rank of each; the step's sizes are all their extents. If the function
    returns another one, the run pauses, and that gets a function that resumes it.
    """

    function: Callable[..., Any]
    types: tuple[tuple[np.dtype, int], ...]
    name: str


Action = Loop | Next | DefineSize | Require | HostCall
