"""Discrete Fourier transforms in O(n log n), as products with small matrices.

A batch of signals has the shape (signals, parts, length), where the parts are the real one and, if
there are two, the imaginary one. `sign` is that of the exponent: -1, or 1 for the inverse.
"""

from __future__ import annotations

import math

import numpy as np

from mgrt import ops
from mgrt.ops.arguments import Array, Length

SHORT = 64  # up to here, one product beats two and the moves between them
LONGEST_DIRECT = 256  # and up to here it beats a convolution
PREFERRED_FACTOR = 32


def transform(x: Array, length: Length, kept: Length, sign: int) -> Array:
    """The first `kept` terms of the unscaled transform, with zeros after `x` up to `length`."""
    if isinstance(length, int) and length > SHORT and (factor := _factor(length)):
        return _cooley_tukey(x, length, factor, sign)[..., :kept]
    return (_direct if length <= LONGEST_DIRECT else _by_convolution)(x, length, kept, sign)


def _factor(length: int) -> int | None:
    """The proper divisor that is nearest below the preferred one, or else nearest above."""
    preferred = min(math.isqrt(length), PREFERRED_FACTOR)
    candidates = (*range(preferred, 1, -1), *range(preferred, min(LONGEST_DIRECT + 1, length)))
    return next((factor for factor in candidates if length % factor == 0), None)


def _roots(turns: Array, length: Length, sign: int, dtype: np.dtype) -> Array:
    """exp(sign 2 pi i turns / length), with the parts before the last axis."""
    angles = (turns % length).astype(np.float64) * (sign * 2 * math.pi) / length
    return ops.stack([ops.cos(angles), ops.sin(angles)], axis=-2).astype(dtype)


def _times(x: Array, y: Array) -> Array:
    """The complex product of arrays whose parts are before the last axis."""
    real = x[..., :1, :] * y
    if x.shape[-2] == 1:
        return real
    return real + x[..., 1:, :] * _times_i(y)


def _times_i(x: Array) -> Array:
    return ops.stack([-x[..., 1, :], x[..., 0, :]], axis=-2)


def _matrix(x: Array, given: Length, kept: Length, length: Length, sign: int) -> Array:
    """From `given` terms of each part of `x` to `kept` terms of each part of the transform."""
    roots = _roots(ops.arange(given)[:, None] * ops.arange(kept), length, sign, x.dtype)
    parts = x.shape[1]
    return ops.stack([roots, _times_i(roots)][:parts]).reshape((parts * given, 2 * kept))


def _direct(x: Array, length: Length, kept: Length, sign: int) -> Array:
    signals, parts, given = x.shape
    flat = x.reshape((signals, parts * given)) @ _matrix(x, given, kept, length, sign)
    return flat.reshape((signals, 2, kept))


def _cooley_tukey(x: Array, length: int, rows: int, sign: int) -> Array:
    """Fold each signal into rows, transform the columns, turn them, and transform the rows."""
    signals, parts, given = x.shape
    columns = length // rows
    folded = ops.pad(x, ((0, 0), (0, 0), (0, length - given))).reshape(
        (signals, parts * rows, columns)
    )
    down = (_matrix(x, rows, rows, rows, sign).T @ folded).reshape((signals, 2, rows, columns))
    twiddles = _roots(ops.arange(rows)[:, None] * ops.arange(columns), length, sign, x.dtype)
    turned = _times(ops.moveaxis(down, 1, 2), twiddles).reshape((signals * rows, 2, columns))
    across = transform(turned, columns, columns, sign).reshape((signals, rows, 2, columns))
    return ops.moveaxis(across, 1, 3).reshape((signals, 2, length))


def _by_convolution(x: Array, length: Length, kept: Length, sign: int) -> Array:
    """Bluestein's algorithm, for a length that has no small factor or is not known yet.

    As 2jk = j² + k² - (k - j)², the transform is a convolution with a chirp, and that can be done
    by transforms of any length that leaves room.
    """
    size = LONGEST_DIRECT
    while size < 2 * length - 1:
        size *= 2

    def chirp(places: Array, sign: int) -> Array:
        return _roots(places * places, 2 * length, sign, x.dtype)

    steps = ops.arange(size)
    response = transform(chirp(ops.minimum(steps, size - steps), -sign)[None], size, size, -1)
    spectra = transform(_times(x, chirp(ops.arange(x.shape[2]), sign)), size, size, -1)
    convolved = transform(_times(spectra, response / size), size, kept, 1)
    return _times(convolved, chirp(ops.arange(kept), sign))
