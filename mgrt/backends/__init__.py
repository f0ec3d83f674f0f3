"""Back ends: each turns loop nests into machine code for one kind of comp node.

`mgrt.backends.<node.backend>.create(node, hints)` gives the `Backend` for a node. `hints` has the
run-time sizes of the call that is being compiled, if there is one; the code must serve any sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from mgrt._core.node import Kernel
from mgrt.kernel.loops import Nest, Rendered


class Backend(Protocol):
    # Everything besides the source that shapes the machine code; part of the cache's key.
    fingerprint: str
    # Whether a dense convolution reads a padded copy of its input instead of testing its indices.
    copies_padding: bool
    # The entries of a table that its `lookup` takes; zero if it has no fast one.
    table_length: int

    def prepare(self, nest: Nest) -> list[Nest]:
        """Nests that together do the same, with operands laid out as the schedules want them.

        New buffers are temporaries, or constants made by `mgrt.kernel.packing`.
        """

    def render(self, nest: Nest) -> Rendered:
        """Schedule a prepared nest. Its arguments are `nest.buffers`, then `nest.sizes`.

        Called once for nests of one structure, so a buffer's `size` and `constant` say only
        whether it has them: `size` is meaningless here, and `constant` is None or True.
        """

    def build(self, kernels: Sequence[Rendered]) -> bytes:
        """One image of machine code for all the kernels. It holds no addresses."""

    def load(self, image: bytes, kernels: Sequence[Rendered]) -> list[Kernel]:
        """The kernels of an image. The code is freed with the last of them."""
