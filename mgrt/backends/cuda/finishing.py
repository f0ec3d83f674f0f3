"""The points that a thread stores once its reductions are done.

Biases and residuals do not depend on those, so they are loaded first, and their latency passes
with that of the reductions' own operands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from mgrt._core.sizes import Expr
from mgrt.backends.cuda.geometry import MOST_UNROLLED, cost
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import typical
from mgrt.kernel.loops import Store
from mgrt.kernel.scalar import Scalar

MOST_EARLY = 96  # elements that a thread holds
MOST_OPERATIONS = 3 * MOST_UNROLLED


class Finish:
    """Some turns, each of `width` steps along the last of `axes`. Making it loads constants.

    `move(turn)` binds all the axes to a point that exists, and says whether to store it.
    """

    def __init__(
        self,
        out: KernelWriter,
        stores: Sequence[Store],
        axes: Sequence[Expr],
        width: int,
        count: Dim,
        move: Callable[[str], str],
    ) -> None:
        self.out, self.stores, self.axes = out, stores, axes
        self.width, self.count, self.move = width, count, move
        nodes = scalar.walk((store.value for store in stores), into_reductions=False)
        body = [node for node in nodes if node.op != "reduce" or not node.axes.isdisjoint(axes)]
        operations = sum(len(scalar.walk(node.args)) for node in body if node.op == "reduce")
        is_short = typical(count) * width * (len(body) + operations) <= MOST_OPERATIONS
        self.is_unrolled = count == 1 or (isinstance(count, int) and is_short)
        self.unroll = 4 if 4 * width * cost(body) <= MOST_UNROLLED else 1
        self.loads = [node for node in nodes if node.op == "load" and not node.args]
        if not self.is_unrolled or typical(count) * width * len(self.loads) > MOST_EARLY:
            self.loads = []
        self.early: dict[Scalar, str] = {}
        self._load([node for node in self.loads if node.attribute.buffer.constant])

    def load_inputs(self) -> None:
        """Load the rest, after the wait."""
        self._load([node for node in self.loads if node not in self.early])

    def _load(self, loads: list[Scalar]) -> None:
        if not loads:
            return
        out, count = self.out, typical(self.count)
        for node in loads:
            self.early[node] = out.array("early", node.dtype, count, self.width)
        with out.unrolled(count) as turn:
            self.move(turn)
            with out.across_vector(self.axes, loads, self.width) as step:
                for node in loads:
                    out.line(f"{self.early[node]}[{turn}][{step}] = {out.value(node)};")

    @contextmanager
    def turns(self) -> Iterator[str]:
        """Each turn whose points are to be stored."""
        out = self.out
        if self.is_unrolled:
            loop = out.unrolled(typical(self.count))
        else:
            loop = out.loop("0", out.index(self.count), 1, self.unroll)
        with loop as turn, out.when(self.move(turn)):
            yield turn

    def store_sums(self, node: Scalar, sum_at: Callable[[str], str]) -> None:
        """Do all the turns. `sum_at(n)` is the register with a reduction's value at step `n`."""
        out, count = self.out, typical(self.count) * self.width
        self.load_inputs()
        # An array that a loop indexes lives in memory, so it must not be the one that accumulates.
        sums = out.array("finished", node.dtype, count)
        with out.unrolled(count) as step:
            out.line(f"{sums}[{step}] = {sum_at(step)};")
        with self.turns() as turn:
            self.store(turn, {node: f"({sums} + {turn} * {self.width})"})

    def store(self, turn: str, given: Mapping[Scalar, str]) -> None:
        """`given` has arrays with a value for each step."""
        early = {node: f"{array}[{turn}]" for node, array in self.early.items()}
        self.out.store_points(self.stores, self.axes, self.width, {**early, **given})
