"""The matrices of Toom-Cook convolution along one axis."""

from __future__ import annotations

from fractions import Fraction
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

# With zero and infinity, by their number. Small ones that are nearly each other's reciprocals
# round least. More than eight would cost too much accuracy.
PAIRED_POINTS = {4: (1,), 6: (0.625, 1.5), 8: (1, 2, 0.5)}


class Tiling(NamedTuple):
    """`outputs` results from `points` products, for each of `groups` runs of `taps` taps."""

    outputs: int
    taps: int
    groups: int = 1

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


class Matrices(NamedTuple):
    """A tile of outputs is `interpolation @ ((weights @ taps) * (evaluation @ inputs))`."""

    evaluation: np.ndarray
    weights: np.ndarray
    interpolation: np.ndarray


def tilings(taps: int) -> list[Tiling]:
    if taps > 5:
        # With as many taps in a group as there are outputs, each meets the next tile of inputs.
        return [Tiling(4, 4, -(-taps // 4))]
    return [Tiling(outputs, taps) for outputs in (2, 3, 4) if taps > 1]


@cache
def matrices(tiling: Tiling) -> Matrices:
    paired = PAIRED_POINTS[max(tiling.points + tiling.points % 2, 4)]
    finite = [Fraction(x) for x in (0, *(sign * x for x in paired for sign in (1, -1)))]
    del finite[tiling.points - 1 :]

    def with_roots(roots: list[Fraction]) -> list[Fraction]:
        zero, factors = Fraction(0), [Fraction(1)]
        for root in roots:
            factors = [
                a - root * b for a, b in zip([zero, *factors], [*factors, zero], strict=True)
            ]
        return factors + [zero] * (tiling.points - len(factors))

    def powers(count: int) -> np.ndarray:
        at_infinity = [n == count - 1 for n in range(count)]
        return np.array([[x**n for n in range(count)] for x in finite] + [at_infinity], float)

    # Lagrange's basis, with its denominators moved to the weights, which are done in float64.
    inputs = [with_roots([y for y in finite if y != x]) for x in finite] + [with_roots(finite)]
    scales = np.array([prod(x - y for y in finite if y != x) for x in finite] + [1], float)
    weights = powers(tiling.taps) / scales[:, None]
    return Matrices(np.array(inputs, float), weights, powers(tiling.outputs).T)
