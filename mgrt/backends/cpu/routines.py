"""The routines that the CPU does its own way, with vectors."""

from __future__ import annotations

from functools import partial

from mgrt.backends.cpu.compacting import compact
from mgrt.backends.cpu.locating import locate
from mgrt.backends.cpu.scattering import scatter
from mgrt.backends.cpu.searching import search
from mgrt.backends.cpu.sorting import argsort, sort
from mgrt.backends.cpu.target import Target
from mgrt.kernel import routines
from mgrt.kernel.procedures import Body


def bodies_for(target: Target) -> dict[Body, Body]:
    own: dict[Body, Body] = {
        routines.sort: sort,
        routines.argsort: argsort,
        routines.locate: locate,
        routines.scatter: scatter,
        routines.compact: compact,
    }
    bodies: dict[Body, Body] = {portable: partial(body, target) for portable, body in own.items()}
    return bodies | {routines.search: search}
