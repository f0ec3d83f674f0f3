"""Several nests that run as one kernel."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, permutations
from typing import NamedTuple

from mgrt._core.sizes import Expr
from mgrt.kernel import Dim
from mgrt.kernel.loops import Nest, Renaming
from mgrt.kernel.scalar import Buffer, Scalar


class Link(NamedTuple):
    """How many of a chain's axes and stores are one stage's."""

    axes: int
    stores: int
    is_private: bool  # whether only later stages read what it stores


@dataclass(frozen=True)
class Chain(Nest):
    """Stages that run in order. Its axes and its stores are theirs, end to end.

    So it has their buffers and sizes, and is renamed like any nest; but it is no loop itself.
    """

    links: tuple[Link, ...] = ()

    @cached_property
    def stages(self) -> list[Nest]:
        axes, stores = iter(self.axes), iter(self.stores)
        return [
            Nest(tuple(islice(axes, link.axes)), tuple(islice(stores, link.stores)), self.predicate)
            for link in self.links
        ]

    @cached_property
    def work(self) -> Dim:
        return sum(stage.work for stage in self.stages)

    def rewrite(
        self,
        values: Mapping[Expr, Dim] | None = None,
        axes: Renaming | None = None,
        replace: Callable[[Scalar], Scalar] | None = None,
    ) -> Nest:
        stages = [stage.rewrite(values, axes, replace) for stage in self.stages]
        return _linked(stages, [link.is_private for link in self.links])


def chain(stages: Sequence[Nest], private: Container[Buffer] = ()) -> Chain:
    """`private` has the buffers that nothing but these stages uses."""
    return _linked(stages, [all(b in private for b in stage.written) for stage in stages])


def _linked(stages: Sequence[Nest], privacy: Sequence[bool]) -> Chain:
    pairs = zip(stages, privacy, strict=True)
    return Chain(
        tuple(axis for stage in stages for axis in stage.axes),
        tuple(store for stage in stages for store in stage.stores),
        stages[0].predicate,
        tuple(Link(len(stage.axes), len(stage.stores), private) for stage, private in pairs),
    )


def stages_of(nest: Nest) -> list[Nest]:
    return nest.stages if isinstance(nest, Chain) else [nest]


def is_pipeline(stages: Sequence[Nest]) -> bool:
    """Whether each stage feeds the next, and none writes what it or an earlier one reads."""
    seen: set[Buffer] = set()
    for number, stage in enumerate(stages):
        seen.update(node.attribute.buffer for node in stage.nodes if node.op == "load")
        if number and not seen.issuperset(stages[number - 1].written):
            return False
        if stage.predicate is not stages[0].predicate or not seen.isdisjoint(stage.written):
            return False
    return True


def are_independent(stages: Sequence[Nest]) -> bool:
    """Whether stages may run at the same time: none touches what another writes."""
    return all(_changed(one).isdisjoint(other.buffers) for one, other in permutations(stages, 2))


def _changed(nest: Nest) -> set[Buffer]:
    """With the status of its checks, which goes to the first that fails."""
    return {*nest.written, *(node.attribute.status for node in nest.nodes if node.op == "checked")}
