"""What a step may do in place of calling a kernel. A program with any of these is sequenced."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np

    from mgrt._core.node import CompNode, Kernel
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
    need: str  # the condition in words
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


class Exchange:
    """A call at which several processes meet, with one operand and one result.

    It is traced as the function of a host call. `compiler.exchanges` makes it a step of its own,
    and `compiler.linking` turns that into kernels.
    """

    name: str
    follows: bool  # it was given in one call with the exchange before it

    @property
    def packing_key(self) -> Hashable:
        """If not None, it works on each element, in place; those with one key can be one call."""
        raise NotImplementedError

    def kernel(self, phase: Phase, node: CompNode) -> tuple[Kernel, tuple[int, ...]]:
        """Native code, and the words that tell it what to do."""
        raise NotImplementedError

    def error(self, value: int, limit: int) -> Exception:
        """The exception for what that code has put in the status."""
        raise NotImplementedError

    def gradient(self, grad: Any, x: Any, y: Any) -> Any:
        """The gradient of its operand."""
        raise NotImplementedError


# A wait is for all exchanges that have been started. A poll moves them along, on a CPU node.
Phase = Literal["whole", "start", "poll", "wait"]
Action = Loop | Next | DefineSize | Require | HostCall | Exchange
