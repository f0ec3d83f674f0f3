"""The geometry that convolutions and pools share."""

from __future__ import annotations

from typing import NamedTuple

from mgrt._core.errors import GraphError
from mgrt._core.guards import SizeContext
from mgrt._core.sizes import maximum
from mgrt.kernel import Dim, Index


class Window(NamedTuple):
    """How a window slides over the spatial axes of a (batch, channel, *spatial) tensor."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Index
    after: Index

    def slide(self, sizes: SizeContext, spatial: Index, extents: Index) -> Index:
        """How many places the window takes on each axis."""
        if any(len(field) != len(spatial) for field in (*self, extents)):
            raise GraphError(f"a window of {extents} does not suit the spatial shape {spatial}")
        if min(self.strides + self.dilations, default=1) < 1:
            raise GraphError(f"strides and dilations must be positive, got {self}")
        counts = []
        for size, extent, stride, dilation, before, after in zip(
            spatial, extents, *self, strict=True
        ):
            slack = before + size + after - dilation * (extent - 1) - 1
            if not sizes.require(slack):
                raise GraphError(
                    f"a window of {extents} does not fit in {spatial} with its padding"
                )
            counts.append(maximum(slack // stride + 1, 1))
        return tuple(counts)

    def locate(self, places: Index, taps: Index, spatial: Index) -> tuple[list[Dim], list[Dim]]:
        """Where a tap falls, and the guards that fail if that is in the padding."""
        index: list[Dim] = []
        guards: list[Dim] = []
        for place, tap, size, stride, dilation, before, after in zip(
            places, taps, spatial, *self, strict=True
        ):
            index.append(place * stride + tap * dilation - before)
            guards += [index[-1]] * (before != 0) + [size - 1 - index[-1]] * (after != 0)
        return index, guards
