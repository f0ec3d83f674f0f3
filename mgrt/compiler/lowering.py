"""Lowering: a loop nest for each fused group, and a layout for what it stores."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from mgrt._core.constant import Constant
from mgrt._core.graph import Operator
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import CONSTANT, Kind
from mgrt._core.sizes import Expr, symbols_of
from mgrt.compiler.constants import single_number
from mgrt.compiler.elements import Access, Reader
from mgrt.compiler.flow import Flow, Node, raised_by
from mgrt.compiler.fusion import Group
from mgrt.compiler.placements import Placement, new_placement
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.bodies import ErrorMaker
from mgrt.kernel.estimates import stride
from mgrt.kernel.loops import Nest, Store, dense_strides, factors, row_major
from mgrt.kernel.procedures import Array, Result, routine
from mgrt.kernel.routines import IN_PLACE, out_of_range
from mgrt.kernel.scalar import Buffer, Scalar


class Lowering(Reader):
    """Lowers groups in the order in which they run, adding to `placements` as it goes."""

    def __init__(
        self, flow: Flow, size_context: SizeContext, placements: dict[Node, Placement]
    ) -> None:
        super().__init__(size_context, {node: place for place, node in enumerate(flow.nodes)})
        self.placements = placements
        self.consumers = flow.consumers()
        self.status = Buffer(scalar.INT64, 3)
        self.errors: list[ErrorMaker] = []
        self.checking: set[Operator] = set()  # the operators that have made checks so far
        self.repeated: set[int] = set()  # the codes of their gradients' checks, which are the same
        self.constants: dict[tuple[Constant, bool], Buffer] = {}
        self.values: dict[tuple[Node, Access], Scalar] = {}

    def lower(self, group: Group) -> Nest:
        first = group.stored[0]
        nest = self.lower_routine(first) if first.kind == Kind.ROUTINE else self.lower_fused(group)
        if first.predicate is None:
            return nest
        return replace(nest, predicate=self.placements[first.predicate].buffer)

    def lower_routine(self, node: Node) -> Nest:
        buffer, strides = self.placements.setdefault(node, new_placement(node))
        check = scalar.Check(self.status, self.error_code(node, out_of_range), 0, ())
        placed = ((x, self.placement(x)) for x in node.inputs)
        operands = [Array(place.buffer, x.dims, place.strides) for x, place in placed]
        result = Result(buffer, node.dims, strides, check)
        body = node.primitive.body
        return routine(body, result, operands, node.attributes, body in IN_PLACE)

    def lower_fused(self, group: Group) -> Nest:
        self.values = {}
        for node in sorted(group.computed, key=self.positions.__getitem__):
            for access in group.computed[node]:
                self.values[node, access] = self.element(node, access)
        values = [self.values[node, group.own] for node in group.stored]

        index = group.own.index
        fixed = [self.placements[node] for node in group.stored if node in self.placements]
        model = fixed[0].position(index) if fixed else self.model_position(group, values)
        order = _order_like(model, index)
        stores = []
        for node, value in zip(group.stored, values, strict=True):
            placement = self.placements.setdefault(node, new_placement(node, order))
            stores.append(Store(placement.buffer, placement.position(index), value))
        axes = tuple(at for axis in order if isinstance(at := index[axis], Expr))
        return Nest(axes, tuple(stores))

    def model_position(self, group: Group, values: list[Scalar]) -> Dim:
        """A position whose order of axes the group's results should share."""
        contraction, own = group.contraction, group.own
        nodes = scalar.walk(values)
        if contraction is not None and contraction.primitive.inner_axis is not None:
            (access,) = group.computed[contraction]
            inner = contraction.primitive.inner_axis
            pair = next(filter(None, map(factors, nodes)), None)
            # A depthwise convolution works in the layout of its input, whatever that is.
            if pair is None or not symbols_of(access.index[inner]) <= pair[0].axes:
                return _with_innermost(access.index, contraction.dims, inner)
        for node in group.stored:
            for reader in self.consumers[node]:
                if reader.primitive.inner_axis is not None and reader.inputs[0] is node:
                    return _with_innermost(own.index, node.dims, reader.primitive.inner_axis)
        for load in (node for node in nodes if node.op == "load" and not node.args):
            if symbols_of(load.attribute.position).issuperset(own.loops):
                position: Dim = load.attribute.position
                return position
        return row_major(own.index, group.stored[0].dims)

    def read(self, node: Node, access: Access) -> Scalar:
        if (node, access) in self.values:
            return self.values[node, access]
        number = 0 if 0 in node.dims else single_number(node)
        if number is not None:
            return scalar.const(number, node.dtype)
        placement = self.placement(node, is_weight=access.direct)
        guards = () if placement.buffer.immediate else access.guards
        return scalar.load(placement.buffer, placement.position(access.index), guards)

    def placement(self, node: Node, is_weight: bool = False) -> Placement:
        if node.primitive is not CONSTANT:
            return new_placement(node) if 0 in node.dims else self.placements[node]
        (constant,) = node.attributes
        if not constant.array.flags.c_contiguous:
            if "contiguous" not in constant.derived:
                constant.derived["contiguous"] = Constant(constant.array)
            constant = constant.derived["contiguous"]
        buffer = Buffer(
            node.dtype, constant.array.size, constant, aligned=False, is_weight=is_weight
        )
        buffer = self.constants.setdefault((constant, is_weight), buffer)
        return Placement(buffer, dense_strides(node.dims))

    def check(self, node: Node, value: Scalar, limit: Dim, error: ErrorMaker, at: Access) -> Scalar:
        code = self.error_code(node, error)
        return scalar.checked(value, scalar.Check(self.status, code, limit, at.guards))

    def error_code(self, node: Node, error: ErrorMaker) -> int:
        self.errors.append(partial(raised_by, node.origin, error))
        if node.origin is not None:
            self.checking.add(node.origin)
            if node.origin.forward in self.checking:
                self.repeated.add(len(self.errors))
        return len(self.errors)

    def new_checks(self, nest: Nest) -> list[Scalar]:
        """A nest's checks, other than those that only repeat earlier ones."""
        checks = (node for node in nest.nodes if node.op == "checked")
        return [check for check in checks if check.attribute.code not in self.repeated]


def _with_innermost(index: Index, dims: Index, inner: int) -> Dim:
    order = [axis for axis in range(len(dims)) if axis != inner % len(dims)] + [inner]
    return row_major([index[axis] for axis in order], [dims[axis] for axis in order])


def _order_like(position: Dim, index: Index) -> list[int]:
    """The axes of an index, starting with the one that moves a position most."""
    steps = [stride(position, at) if isinstance(at, Expr) else 0 for at in index]
    return sorted(range(len(index)), key=lambda axis: (isinstance(index[axis], Expr), -steps[axis]))
