"""Filters that read the same backwards, up to their sign: linear-phase banks, STFTs and DCTs.

Inputs that meet the same weight are added or subtracted first, which halves the multiplications
and the weights. A filter or two that do not fit, as the sine at an STFT's highest frequency, which
is nothing but rounding errors, are computed directly afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mgrt._core import sizes
from mgrt._core.sizes import extent_of, product, substitute
from mgrt.backends.cpu.products import Product, find_product
from mgrt.backends.cpu.repairs import can_be_corrected
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import length_of
from mgrt.kernel.loops import Nest, Store, row_major, variables_in
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.packing import is_packable_now, strided_view
from mgrt.kernel.scalar import FLOAT32, Buffer

LEAST_TAPS = LEAST_FILTERS = 32  # with fewer, folding the inputs costs what it saves
MOST_MISFITS = 2
# A zero that was computed in float64, as sin(pi) is, relative to a filter's largest weight.
NOISE = 2.0**-36


class Mirror(NamedTuple):
    """Tap `t` pairs with tap `span - t`. The filters form one group for each sign."""

    span: int
    signs: tuple[int, ...]
    alternate: bool = False  # the groups' filters take turns; otherwise one follows the other


def transform(nest: Nest) -> list[Nest]:
    """Nests that do the work of a product with such weights; any other nest as it is."""
    found = find_product(nest)
    if found is None or found.node.attribute.guards or found.inputs.attribute.guards:
        return [nest]
    weights, axes = found.weights, (found.terms[0], found.column)
    if weights.axes != set(axes) or not is_packable_now(weights):
        return [nest]
    if length_of(axes[0]) < LEAST_TAPS or length_of(axes[1]) < LEAST_FILTERS:
        return [nest]
    if {found.inputs.dtype, weights.dtype, found.node.dtype} != {FLOAT32}:
        return [nest]
    taps = strided_view(weights, axes)[1]
    misfits = {mirror: _misfits(mirror, taps) for mirror in _candidates(*taps.shape)}
    mirror = min(misfits, key=lambda each: len(misfits[each]))
    if len(misfits[mirror]) > (MOST_MISFITS if can_be_corrected(nest) else 0):
        return [nest]
    direct = [nest.rewrite({found.column: n}, {found.column: ()}) for n in misfits[mirror]]
    return [normalize(part) for part in (*_nests(nest, found, mirror), *direct)]


def _candidates(taps: int, filters: int) -> Iterator[Mirror]:
    # Under a periodic window, the first tap has no partner.
    for span in (taps - 1, taps):
        yield from (Mirror(span, (1,)), Mirror(span, (-1,)))
        if filters % 2 == 0:
            yield from (Mirror(span, (1, -1)), Mirror(span, (1, -1), alternate=True))


def _misfits(mirror: Mirror, taps: np.ndarray) -> Sequence[int]:
    """The filters that are not mirrored in this way; all of them, if it is clearly not the way."""
    span, signs, alternate = mirror
    count = taps.shape[1] // len(signs)
    sign = np.array(signs, FLOAT32)
    sign = np.tile(sign, count) if alternate else np.repeat(sign, count)
    paired = np.arange(span - len(taps) + 1, (span + 1) // 2)

    def halves(first: np.ndarray) -> np.ndarray:
        return np.array([taps[first], taps[span - first] * sign], np.float64)

    # Most weights fail this quick test.
    innermost = halves(paired[-1:])
    if len(_differing(innermost, np.abs(innermost).max())) > MOST_MISFITS:
        return range(taps.shape[1])
    both = halves(paired)
    return _differing(both, np.abs(both).max((0, 1)))  # each filter is judged by its own size


def _differing(halves: np.ndarray, peaks: np.ndarray) -> list[int]:
    early, late = halves
    with np.errstate(invalid="ignore"):
        agree = np.abs(early - late) <= np.abs(early) * np.finfo(FLOAT32).eps + peaks * NOISE
    return np.flatnonzero(~(agree & np.isfinite(peaks)).all(0)).tolist()


def _nests(nest: Nest, found: Product, mirror: Mirror) -> list[Nest]:
    (tap,), column, groups = found.terms, found.column, len(mirror.signs)
    half = sizes.axis("half", mirror.span // 2 + 1)
    group: Dim = sizes.axis("group", groups) if groups > 1 else 0

    buffer, position, _ = found.inputs.attribute
    partner = mirror.span - half
    early = scalar.load(buffer, substitute(position, {tap: half}))
    guards = [extent_of(tap) - 1 - partner, partner - half - 1]
    late = scalar.load(buffer, substitute(position, {tap: partner}), guards)
    layout = [groups, *map(extent_of, found.rows), extent_of(half)]
    folded = Buffer(FLOAT32, product(layout))
    # Halved here and doubled in the end, so that two large inputs do not overflow.
    pairs = (scalar.fma(late, sign / 2, early * 0.5) for sign in mirror.signs)
    stores = tuple(
        Store(folded, row_major([n, *found.rows, half], layout), pair)
        for n, pair in enumerate(pairs)
    )
    first = Nest((*found.rows, half), stores, nest.predicate)

    member = sizes.axis("member", extent_of(column) // groups)
    place = member * groups + group if mirror.alternate else group * extent_of(member) + member
    source, position, _ = found.weights.attribute
    weight = scalar.load(source, substitute(position, {tap: half, column: place}))
    sample = scalar.load(folded, row_major([group, *found.rows, half], layout))
    total = scalar.reduce("sum", [half], sample * weight)
    second = nest.replacing(found.node, total * 2)
    return [first, second.rewrite({column: place}, {column: variables_in((group, member))})]
