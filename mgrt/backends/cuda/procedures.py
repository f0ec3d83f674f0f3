"""Sequential statements: a thread runs them for each point."""

from __future__ import annotations

from collections.abc import Sequence

from mgrt._core.sizes import ceil_div
from mgrt.backends.cuda.code import BLOCK, Code
from mgrt.backends.cuda.expressions import value_type
from mgrt.backends.cuda.geometry import span
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel.loops import Nest
from mgrt.kernel.scalar import Scalar

THREADS = 64  # the smallest block with which a multiprocessor can be full


def render(nest: Nest, statements: Sequence[Scalar]) -> Code:
    out, points = KernelWriter(nest), span(nest.axes)
    out.await_inputs()
    point = out.let("point", f"(Index){BLOCK} * {THREADS} + threadIdx.x")
    with out.when(out.below(point, points, THREADS)):
        out.bind(nest.axes, point)
        _write(out, statements)
    return out.finish(ceil_div(points, THREADS), THREADS)


def _write(out: KernelWriter, statements: Sequence[Scalar]) -> None:
    for statement in statements:
        first, *rest = statement.args
        if statement.op == "let" and first not in out.known:
            out.known[first] = out.let("variable", "0", value_type(first.dtype))
        # The values that a statement names are forgotten with its block.
        with out.block("while (true)" if statement.op == "while" else ""):
            if statement.op == "let":
                out.line(f"{out.known[first]} = {out.value(rest[0])};")
            elif statement.op == "write":
                out.store_at(statement.attribute.buffer, out.value(first), out.value(rest[0]))
            else:
                variables = dict(out.known)
                condition = out.value(first)
                out.known = variables
                if statement.op == "while":
                    out.line(f"if (!{condition}) break;")
                with out.when(condition if statement.op == "when" else "true"):
                    _write(out, rest)
