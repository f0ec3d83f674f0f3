"""Derives mgrt/kernel/functions/coefficients.py. Needs mpmath and SciPy.

    python tools/fit_coefficients.py > mgrt/kernel/functions/coefficients.py

Each approximation minimises the largest error of the function that it serves. The error of each
fit is printed to stderr, in units of the dtype's rounding error.
"""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy.optimize import linprog

mp.mp.prec = 200
PRECISIONS = (24, 53)
SAMPLES = 240
LN2, PI = mp.log(2), +mp.pi
MARGIN = 1.001  # a reduced argument may overshoot its range through rounding

Function = Callable[[mp.mpf], mp.mpf]


def rounded(value: mp.mpf, bits: int, direction: str = "n") -> mp.mpf:
    return mp.fadd(value, 0, prec=bits, rounding=direction)


def nodes(low: float, high: float) -> list[mp.mpf]:
    """Chebyshev's points, which leave out the ends and zero."""
    angles = (PI * (i + 0.5) / SAMPLES for i in range(SAMPLES))
    return [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]


def minimax(rows: list[list[mp.mpf]], target: list[mp.mpf], bits: int) -> tuple[list, mp.mpf]:
    """The `c`, of `bits` bits each, for which max|rows @ c - target| is least; and that error.

    In an orthonormal basis, and after least squares, what is left is a linear program that double
    precision can solve. Coefficients are rounded from the last, and the others make up for each.
    """
    count = len(rows[0])
    basis, triangle = mp.qr(mp.matrix(rows), mode="skinny")
    projected = basis.T * mp.matrix(target)
    residual = mp.matrix(target) - basis * projected
    scale = mp.norm(residual, mp.inf)
    q, r = np.array(basis.tolist(), float), np.array((residual / scale).tolist(), float).ravel()
    slack = -np.ones((len(rows), 1))
    limits = np.block([[q, slack], [-q, slack]]), np.concatenate([r, -r])
    step = linprog([0] * count + [1], *limits, bounds=(None, None)).x[:count]
    projected += mp.matrix(step.tolist()) * scale
    found = [mp.mpf(0)] * count
    for i in reversed(range(count)):
        known = mp.fdot((triangle[i, j], found[j]) for j in range(i + 1, count))
        found[i] = rounded((projected[i] - known) / triangle[i, i], bits)
    return found, max(abs(mp.fdot(row, found) - t) for row, t in zip(rows, target, strict=True))


class Polynomial(NamedTuple):
    """`function(x) = head(x) + x**first * P(x**step)` on an interval, in relative terms."""

    function: Function
    head: Function
    first: int
    step: int
    interval: tuple[float, float]
    terms: tuple[int, int]  # for float32 and for float64

    def fit(self, terms: int, bits: int) -> tuple[list, mp.mpf]:
        powers = [self.first + self.step * i for i in reversed(range(terms))]
        points = [(x, self.function(x)) for x in nodes(*self.interval)]
        rows = [[x**power / y for power in powers] for x, y in points]
        return minimax(rows, [1 - self.head(x) / y for x, y in points], bits)


def around_zero(radius: float) -> tuple[float, float]:
    return -radius * MARGIN, radius * MARGIN


def odd(function: Function, radius: float, terms: tuple[int, int]) -> Polynomial:
    return Polynomial(function, lambda x: x, 3, 2, (0, radius * MARGIN), terms)


POLYNOMIALS = {
    "EXP": Polynomial(mp.exp, lambda x: 1, 1, 1, around_zero(LN2), (7, 13)),
    "SIGMOID": Polynomial(mp.exp, lambda x: 1, 1, 1, around_zero(LN2 / 2), (5, 11)),
    "EXPM1": Polynomial(mp.expm1, lambda x: x, 2, 1, around_zero(LN2 / 2), (5, 10)),
    "EXP2M1": Polynomial(lambda x: 1 - 2**x, lambda x: 0, 1, 1, around_zero(0.5), (6, 12)),
    "TANH": odd(mp.tanh, LN2 / 4, (2, 6)),
    "SINH": odd(mp.sinh, 2, (4, 9)),
    "LOG": Polynomial(mp.log1p, lambda x: x, 2, 1, (0.5**0.5 - 1, 2**0.5 - 1), (8, 20)),
    "LOG_PAIR": Polynomial(
        lambda s: 2 * mp.atanh(s), lambda s: 2 * s + 2 * s**3 / 3, 5, 2, (0, 0.1716), (3, 7)
    ),
    "SIN": odd(mp.sin, PI / 2 + 0.01, (4, 8)),
    "TAN": odd(mp.tan, PI / 4 + 0.01, (6, 14)),
    "ASIN": odd(mp.asin, 0.5, (5, 12)),
    "ATAN": odd(mp.atan, 1, (8, 20)),
}

# How many terms, and a place where erf has rounded to 1.
ERF_FORMS = ((8, 4.0), (24, 6.0))


def fit_erf(terms: int, limit: float, bits: int) -> tuple[list, mp.mpf]:
    """erf(x) = 1 - 2 ** (x * P(x)), weighted by what an error in P does to the result."""
    rows, target = [], []
    for x in nodes(0, limit):
        # The floor keeps P close even where the result hardly depends on it.
        weight = LN2 * (mp.erfc(x) + 2.0 ** (2 - bits)) / mp.erf(x)
        rows.append([weight * x**power for power in range(terms, 0, -1)])
        target.append(weight * mp.log(mp.erfc(x), 2))
    return minimax(rows, target, bits)


# For each number of pieces, how many terms each has; and where float32's 1 - erfc rounds to 1.
ERFC_TERMS, ERFC_LIMIT = {8: 7, 16: 6}, 3.92


def fit_erfc(count: int, terms: int) -> tuple[list[list], mp.mpf]:
    """erfc((n + r) * step) as polynomials in r, by n. The first starts at 1; the last is 0."""
    step = ERFC_LIMIT / (count - 1.5)
    found, errors = [], []
    for n in range(count - 1):
        places = nodes(-0.5 * MARGIN if n else 0, 0.5 * MARGIN)
        rows = [[r**power for power in reversed(range(n == 0, terms))] for r in places]
        fit, error = minimax(rows, [mp.erfc((n + r) * step) - (n == 0) for r in places], 24)
        found.append(fit + [1] * (n == 0))
        errors.append(error)
    return [*found, [0] * terms], max(errors)


def emit_erfc() -> None:
    print(f"\nERFC_LIMIT = {ERFC_LIMIT}")
    print("\n# By the number of pieces: for each power, its coefficient in every piece.")
    print("ERFC_PIECES = {")
    for count, terms in ERFC_TERMS.items():
        polynomials, error = fit_erfc(count, terms)
        print(f"    {count}: (")
        for column in zip(*polynomials, strict=True):
            text = f"({', '.join(str(np.float32(float(value))) for value in column)}),"
            print(textwrap.fill(text, 100, initial_indent=" " * 8, subsequent_indent=" " * 9))
        print("    ),")
        print("ERFC", count, f"{float(error) * 2**24:.2g}", file=sys.stderr)
    print("}")


def pieces(value: mp.mpf, widths: Sequence[int]) -> list[mp.mpf]:
    """Floats of so many bits that add up to `value`. All are positive, which preserves -0.0."""
    found: list[mp.mpf] = []
    for position, width in enumerate(widths, 1):
        found.append(rounded(value - sum(found), width, "n" if position == len(widths) else "d"))
    return found


def emit(name: str, tables: Sequence[Sequence[mp.mpf]]) -> None:
    print(f"\n{name}: Table = {{")
    for dtype, values in zip((np.float32, np.float64), tables, strict=True):
        text = " ".join(f"{dtype(float(value))!s}," for value in values)
        print(f"    {dtype.__name__.upper()}: (")
        print(textwrap.fill(text, 100, initial_indent=" " * 8, subsequent_indent=" " * 8))
        print("    ),")
    print("}")


def report(name: str, errors: Sequence[mp.mpf]) -> None:
    units = (
        f"{float(error) * 2**bits:.2g}" for error, bits in zip(errors, PRECISIONS, strict=True)
    )
    print(name, *units, file=sys.stderr)


def main() -> None:
    print('"""Written by tools/fit_coefficients.py, which says what each table approximates.\n')
    print("Polynomials run from the highest power down. Constants are split into a sum of floats.")
    print('"""\n\nfrom mgrt.kernel.functions.floats import Table')
    print("from mgrt.kernel.scalar import FLOAT32, FLOAT64\n\n# fmt: off")
    for name, form in POLYNOMIALS.items():
        tables, errors = zip(*map(form.fit, form.terms, PRECISIONS), strict=True)
        emit(name, tables)
        report(name, errors)

    fits = (fit_erf(*form, bits) for form, bits in zip(ERF_FORMS, PRECISIONS, strict=True))
    tables, errors = zip(*fits, strict=True)
    emit("ERF", tables)
    report("ERF", errors)
    print(f"\nERF_LIMIT = {{FLOAT32: {ERF_FORMS[0][1]}, FLOAT64: {ERF_FORMS[1][1]}}}")
    emit_erfc()

    emit("PI", [pieces(PI, [bits] * 3) for bits in PRECISIONS])
    # The first piece is short enough that its product with any exponent is exact.
    emit("LN2", [pieces(LN2, widths) for widths in ((15, 24), (42, 53))])
    emit("LOG10_E", [pieces(1 / mp.log(10), [bits] * 2) for bits in PRECISIONS])
    emit("TWO_THIRDS", [pieces(mp.mpf(2) / 3, [bits] * 2) for bits in PRECISIONS])

    with mp.workprec(1400):
        digits = f"{int(mp.floor(2**1280 / mp.pi)):0320x}"
    print("\n# The binary places of 1 / pi, 64 to a word.\nINVERSE_PI = (")
    for line in textwrap.wrap(digits, 64):
        print("   ", *(f"0x{word.upper()}," for word in textwrap.wrap(line, 16)))
    print(")")


if __name__ == "__main__":
    main()
