"""unsigned_bits(x): the bits of each element, as an unsigned integer of the same width."""

from __future__ import annotations

import numpy as np

from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt.kernel import scalar
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import BOOL, Scalar
from mgrt.ops.primitives.rules import Inferred


def _infer(sizes: SizeContext, x: Value) -> Inferred:
    return x.dims, np.dtype(f"uint{8 * x.dtype.itemsize}")


def _body(site: Site, x: Operand) -> Scalar:
    return (scalar.cast if x.dtype == BOOL else scalar.bitcast)(x.at(site.index), site.dtype)


# Not elementwise, as those see half types widened.
unsigned_bits = Primitive("unsigned_bits", Kind.MOVEMENT, _infer, _body)
