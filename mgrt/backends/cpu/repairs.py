"""Computes again, by the direct method, the results of a fast convolution that are not finite.

A transform overflows sooner than the sum that it stands for, and it spreads a NaN or an infinity
over a whole tile. Either leaves a total that is not finite, so a finite one is right.
"""

from __future__ import annotations

from dataclasses import replace

from mgrt._core.sizes import extent_of
from mgrt.backends.cpu.products import Product
from mgrt.kernel import scalar
from mgrt.kernel.loops import Nest, Store, rewritten
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.procedures import Array, Procedure
from mgrt.kernel.scalar import BOOL, FLOAT32, FLOAT64, Buffer, Scalar


def can_be_corrected(nest: Nest) -> bool:
    """Whether a nest may first run on wrong values: it neither works in place nor makes checks."""
    return not any(
        node.op == "checked" or (node.op == "load" and node.attribute.buffer in nest.written)
        for node in nest.nodes
    )


def repaired(nest: Nest, found: Product, total: Scalar) -> list[Nest]:
    """`nest` with the reduction `total` for its product, and a repair that runs only if needed."""
    is_needed = Buffer(BOOL, 1)
    clear = Nest((), (Store(is_needed, 0, scalar.const(False, BOOL)),))
    fast = nest.replacing(found.node, total)
    alarm = Store(is_needed, 0, scalar.node("ever", BOOL, (_is_not_finite(total),)))
    return [
        clear,
        normalize(replace(fast, stores=(*fast.stores, alarm))),
        replace(_repair(nest, found, total), predicate=is_needed),
    ]


def _repair(nest: Nest, found: Product, total: Scalar) -> Nest:
    """It takes one element at a time, so that it adds little code and no copy of the weights."""
    _, terms, guards = found.node.attribute
    # This overflows if the total did, in whatever order that was added up.
    bound = scalar.reduce("sum", total.attribute.axes, abs(total.args[0]) * 2)
    # The NaNs from an earlier layer come in crowds. If one input is NaN, so is the total, rightly.
    middle = rewritten(found.inputs, {term: extent_of(term) // 2 for term in terms})
    inputs, weights = (scalar.convert(x, FLOAT64) for x in (found.inputs, found.weights))

    code = Procedure()
    with code.when(scalar.equal(middle, middle)), code.when(_is_not_finite(bound)):
        exact = scalar.convert(scalar.reduce("sum", terms, inputs * weights, guards), FLOAT32)
        for buffer, position, value in nest.replacing(found.node, code.variable(exact)).stores:
            result = Array(buffer, (buffer.size,), (1,))
            code.write(result, [position], value)
    return code.nest(nest.axes, result, 4 * extent_of(total.attribute.axes[0]))


def _is_not_finite(x: Scalar) -> Scalar:
    return ~(abs(x) < float("inf"))
