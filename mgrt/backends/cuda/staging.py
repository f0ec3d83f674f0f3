"""Rows that a block makes for itself, and hands from stage to stage in shared memory.

A stage's result is read as an array `[row][length]`, of which each block holds a few whole rows.
"""

from __future__ import annotations

from mgrt._core.sizes import Expr, extent_of, is_axis, symbols_of
from mgrt.backends.cuda import rows
from mgrt.backends.cuda.expressions import all_of
from mgrt.backends.cuda.geometry import WARP, span
from mgrt.backends.cuda.products import Axes, Product
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel import Dim
from mgrt.kernel.chains import Chain
from mgrt.kernel.estimates import length_of, power_of_two, stride
from mgrt.kernel.loops import Nest, row_major
from mgrt.kernel.scalar import Buffer


def rows_in(position: Dim, length: int) -> Axes | None:
    """The axes that choose the row, if a position runs densely through rows of this length."""
    axes: list[Expr] = [symbol for symbol in symbols_of(position) if is_axis(symbol)]
    axes.sort(key=lambda axis: -stride(position, axis))
    if position != row_major(axes, [extent_of(axis) for axis in axes]):
        return None
    return next((tuple(axes[:n]) for n in range(len(axes)) if span(axes[n:]) == length), None)


def made_rows(nest: Nest, length: int) -> Axes | None:
    """The axes of the rows, if all that a nest stores is one array of such rows."""
    (store, *others) = nest.stores
    axes = rows_in(store.position, length)
    is_whole = symbols_of(store.position).issuperset(nest.axes)
    return axes if is_whole and not others and store.value.op != "procedure" else None


def reads_by_row(nest: Nest, buffer: Buffer, axes: Axes, length: int) -> bool:
    """Whether a nest reads a buffer, and for each point of `axes` only the row of that number."""
    loads = [n for n in nest.nodes if n.op == "load" and n.attribute.buffer is buffer]
    return bool(loads) and all(
        not load.args and rows_in(load.attribute.position, length) == axes for load in loads
    )


def lanes_for(height: int, threads: int) -> int:
    """How many of a block's threads share each of its rows."""
    return min(power_of_two(threads // height + 1) // 2, WARP)


class Stretch:
    """A block's rows: `height` from `row` on, within one of several batches of `count` rows."""

    def __init__(self, out: KernelWriter, batch: str, count: Dim, row: str, height: int) -> None:
        self.out, self.count, self.row, self.height = out, count, row, height
        self.before = out.let("before", f"{batch} * {out.index(count)}")

    def hold(self, buffer: Buffer, length: int) -> None:
        """From now on the buffer is its rows in shared memory."""
        out, array = self.out, self.out.shared("staged", buffer.dtype, self.height * length)
        out.staged[buffer] = array, out.let("start", f"({self.before} + {self.row}) * {length}")

    def keep(self, buffer: Buffer, length: int, threads: int) -> None:
        """Copy the rows to where the buffer really is."""
        out, (array, start) = self.out, self.out.staged.pop(buffer)
        width = next(n for n in (16 // buffer.dtype.itemsize, 1) if length % n == 0)
        with out.shared_loop(self.height * length, "threadIdx.x", threads, 4, width) as at:
            row = f"{self.row} + {at} / {length}"
            with out.when(out.below(row, self.count, self.height)):
                address = out.vector_address(buffer, f"{start} + {at}")
                out.line(f"store_vector(load_vector<{width}>(&{array}[{at}], true), {address});")
        out.staged[buffer] = array, start

    def share(self, nest: Nest, axes: Axes, threads: int) -> rows.Row:
        """Give each row of a nest a group of lanes."""
        out, lanes = self.out, lanes_for(self.height, threads)
        at_once, within = threads // lanes, out.let("within", f"(int)threadIdx.x / {lanes}")
        row = out.let("row", f"{self.row} + {out.clamped(within, self.height, at_once)}")
        tests = out.below(within, self.height, at_once), out.below(row, self.count, self.height)
        number = f"{self.before} + {out.clamped(row, self.count, self.height)}"
        return rows.Row(out, nest, rows.Plan(axes, lanes, 1), number, all_of(tests))


class Prologue:
    """The first stage of a chain, which makes the rows that a block's product multiplies.

    Each block across the product repeats it. Making it loads constants.
    """

    def __init__(
        self,
        out: KernelWriter,
        nest: Nest,
        product: Product,
        batch: str,
        row: str,
        height: int,
        threads: int,
    ) -> None:
        self.out, self.threads = out, threads
        self.buffer, self.length = nest.stores[0].buffer, length_of(*product.depth)
        axes = made_rows(nest, self.length)
        assert axes is not None
        self.stretch = Stretch(out, batch, span(product.rows), row, height)
        self.stretch.hold(self.buffer, self.length)
        self.row = self.stretch.share(nest, axes, threads)

    def run(self, is_keeper: str) -> None:
        """`is_keeper` holds in one of the blocks that have the same rows."""
        self.row.run()
        self.out.line("__syncthreads();")
        assert isinstance(self.out.nest, Chain)
        if not self.out.nest.links[0].is_private:
            with self.out.when(is_keeper):
                self.stretch.keep(self.buffer, self.length, self.threads)
