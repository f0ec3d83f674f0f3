"""Fusion: which nodes are stored, and which kernel computes each of the others.

Each contraction first claims its epilogue. Then nodes are visited from last to first, so that every
access to a node is known, as an index expression, when the node is reached. It is computed where
it is read if that repeats little work; otherwise it is stored, by a kernel that it may share.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field
from math import inf

from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind
from mgrt._core.sizes import Expr, extent_of, is_axis, product
from mgrt.compiler.elements import Access, Reader
from mgrt.compiler.flow import Flow, Node
from mgrt.kernel import Dim, scalar
from mgrt.kernel.bodies import ErrorMaker
from mgrt.kernel.estimates import typical
from mgrt.kernel.loops import index_over
from mgrt.kernel.scalar import Scalar

MAX_FUSED = 384  # elements computed at one point of a kernel; bounds the time to compile it
MAX_EPILOGUE = 48
MAX_QUOTIENTS = 12  # in one index; each reshape of a transpose multiplies them
MAX_ROW = 1 << 15  # a longer row leaves the cache between two passes, and deserves many threads
MAX_ROW_PASSES = 3  # what a softmax or a norm makes over its row
FEW_ELEMENTS = 256  # repeating this little work is cheaper than another kernel
WHOLE_AXES = (Kind.REDUCTION, Kind.ROUTINE)  # other kernels do not join theirs


@dataclass(eq=False)
class Group:
    """One kernel. Its stored nodes have one shape, with a point for each element."""

    stored: list[Node]
    own: Access  # the element of each stored node at a point
    position: int  # when it runs: the place in the flow of its last stored node
    deadline: float = inf  # the position of the first group that loads what it stores
    contraction: Node | None = None
    row_axes: frozenset[Expr] | None = None  # the axes on which its reductions depend
    computed: dict[Node, list[Access]] = field(default_factory=dict)
    weight: int = 0
    merged_into: Group | None = None

    def current(self) -> Group:
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group

    @property
    def is_plain(self) -> bool:
        return self.contraction is None and self.row_axes is None


def fuse(flow: Flow, size_context: SizeContext, stored: set[Node], enabled: bool) -> list[Group]:
    """The kernels, in the order in which they run. The nodes in `stored` must reach memory."""
    return _Fuser(flow, size_context, stored, enabled).run()


def _quotients(dim: Dim) -> int:
    """How many quotients of loop variables an index has, when it is written out."""
    atoms = (atom for atoms, _ in getattr(dim, "terms", ()) for atom in atoms)
    return sum(
        1 + _quotients(atom.left)
        for atom in atoms
        if atom.kind == "floordiv" and any(map(is_axis, atom.expr.symbols))
    )


class _Fuser(Reader):
    def __init__(
        self, flow: Flow, size_context: SizeContext, stored: set[Node], enabled: bool
    ) -> None:
        super().__init__(size_context, {node: place for place, node in enumerate(flow.nodes)})
        self.flow, self.stored, self.enabled = flow, set(stored), enabled
        self.uses: dict[Node, list[tuple[Group, Access]]] = {node: [] for node in flow.nodes}
        self.groups: list[Group] = []
        self.reading: Group
        self.in_epilogue: set[Node] = set()
        self.epilogue_ends: dict[Node, Node] = {}

    def run(self) -> list[Group]:
        consumers = self.flow.consumers()
        for node in self.flow.nodes:
            if node.kind == Kind.ROUTINE:
                self.stored.update((node, *node.inputs))
        for node in reversed(self.flow.nodes):
            if node.kind == Kind.CONTRACTION:
                self.claim_epilogue(node, consumers)
        for node in reversed(self.flow.nodes):
            needed = self.uses[node] or node in self.stored
            if needed and node.kind not in (Kind.LEAF, Kind.CONTROL) and 0 not in node.dims:
                self.place(node)
        groups = (group for group in self.groups if group.merged_into is None)
        return sorted(groups, key=lambda group: group.position)

    def claim_epilogue(self, contraction: Node, consumers: dict[Node, list[Node]]) -> None:
        """Follow elementwise readers to the last node through which all their results pass."""
        chain, unread, pending = [contraction], {contraction}, list[tuple[int, Node]]()
        length = 1
        while self.enabled and len(chain) < MAX_EPILOGUE and chain[-1] not in self.stored:
            for reader in set(consumers[chain[-1]]).difference(node for _, node in pending):
                heapq.heappush(pending, (self.positions[reader], reader))
            if not pending:
                break
            _, node = heapq.heappop(pending)
            sources = unread.intersection(node.inputs)
            if node.kind == Kind.ELEMENTWISE:
                fits = all(source.dims == node.dims for source in sources)
            else:
                fits = node.primitive.keeps_elements and not pending
            claimed = node in self.in_epilogue or node in self.epilogue_ends
            if not fits or claimed or node.region != contraction.region:
                break
            chain.append(node)
            unread.add(node)
            if not pending:
                length = len(chain)
        *inside, end = chain[:length]
        self.in_epilogue.update(inside)
        self.epilogue_ends[end] = contraction

    def place(self, node: Node) -> None:
        uses = self.current_uses(node)
        must_store = node in self.stored or node in self.epilogue_ends
        if node not in self.in_epilogue:
            must_store |= any(sum(map(_quotients, at.index)) > MAX_QUOTIENTS for _, at in uses)
        if not must_store:
            is_free = node.kind == Kind.VIEW and len(uses) <= MAX_FUSED
            if is_free or node in self.in_epilogue or self.can_inline(node, uses):
                for group, access in self.current_uses(node):
                    self.compute(node, group, access)
                return

        if host := self.host_for(node, uses):
            group = host
        else:
            index, axes = index_over("i", node.dims)
            group = Group([], Access(index, axes), self.positions[node])
            group.contraction = self.epilogue_ends.get(node)
            group.row_axes = frozenset(axes) if node.kind in WHOLE_AXES else None
            self.groups.append(group)
            if node.predicate is not None:
                self.uses[node.predicate].append((group, Access((), (), direct=True)))
        group.stored.append(node)
        readers = (reader.position for reader, _ in uses if reader is not group)
        group.deadline = min(group.deadline, min(readers, default=inf))
        self.compute(node, group, group.own)

    def current_uses(self, node: Node) -> list[tuple[Group, Access]]:
        return list(dict.fromkeys((group.current(), access) for group, access in self.uses[node]))

    def can_inline(self, node: Node, uses: list[tuple[Group, Access]]) -> bool:
        """Whether to compute a node where it is read. Saying yes may merge the readers."""
        if not self.enabled or any(
            access.direct or group.stored[0].region != node.region for group, access in uses
        ):
            return False
        groups = list(dict.fromkeys(group for group, _ in uses))
        if node.kind == Kind.REDUCTION:
            return len(uses) == 1 and self.adopt_reduction(node, *uses[0])
        if sum(group.weight for group in groups) >= MAX_FUSED:
            return False
        if len(groups) > 1:
            return len({access for _, access in uses}) == 1 and self.merge(groups)
        size = typical(product(node.dims))
        counts = [typical(product(map(extent_of, access.loops))) for _, access in uses]
        if groups[0].row_axes is not None and len(uses) <= MAX_ROW_PASSES:
            return max(counts) <= size
        # Padding and joining evaluate a part at a few points beyond it.
        allowed = 2 * size if any(access.guards for _, access in uses) else size
        return sum(counts) <= (max(allowed, FEW_ELEMENTS) if len(uses) == 1 else allowed)

    def adopt_reduction(self, node: Node, group: Group, access: Access) -> bool:
        rows = access.axes
        if group.contraction or access.guards or group.row_axes not in (None, rows):
            return False
        if not rows.issubset(group.own.loops):
            return False
        count = typical(product(map(extent_of, rows)))
        if count > typical(product(node.dims)):
            return False
        if len(rows) < len(group.own.loops):
            # A row that is all there is would keep one thread busy, however long it turns out.
            length = product(node.inputs[0].dims) // product(node.dims)
            if typical(length) > MAX_ROW or not (rows or isinstance(length, int)):
                return False
        group.row_axes = rows
        return True

    def merge(self, groups: list[Group]) -> bool:
        """Make kernels of one shape into one, if none of them waits for another."""
        last = max(groups, key=lambda group: group.position)
        deadline = min(group.deadline for group in groups)
        if last.position >= deadline or not all(g.is_plain and g.own == last.own for g in groups):
            return False
        for group in groups:
            if group is not last:
                group.merged_into = last
                last.stored += group.stored
                last.weight += group.weight
                for node, accesses in group.computed.items():
                    last.computed[node] = [*dict.fromkeys(last.computed.get(node, []) + accesses)]
        last.deadline = deadline
        return True

    def host_for(self, node: Node, uses: list[tuple[Group, Access]]) -> Group | None:
        """The first reader's kernel, if that can store the node as it computes it."""
        if not (self.enabled and uses and node.kind == Kind.ELEMENTWISE):
            return None
        first = min((group for group, _ in uses), key=lambda group: group.position)
        fits = (
            first.is_plain
            and first.weight < MAX_FUSED
            and node not in self.epilogue_ends
            and first.stored[0].dims == node.dims
            and first.stored[0].region == node.region
            and all(access == first.own for group, access in uses if group is first)
        )
        return first if fits else None

    def compute(self, node: Node, group: Group, access: Access) -> None:
        """Have a group compute an element, and note what that reads."""
        group.computed.setdefault(node, []).append(access)
        group.weight += node.kind != Kind.VIEW
        self.reading = group
        if node.kind == Kind.ELEMENTWISE:
            for operand in node.inputs:
                self.read(operand, self.operand_access(operand, access, node.dims))
        elif node.kind == Kind.ROUTINE:
            for operand in node.inputs:
                self.read(operand, Access((), (), direct=True))
        else:
            self.element(node, access)

    def read(self, node: Node, access: Access) -> Scalar:
        self.uses[node].append((self.reading, access))
        return scalar.node("parameter", node.dtype, (), 0)

    def check(self, node: Node, value: Scalar, limit: Dim, error: ErrorMaker, at: Access) -> Scalar:
        return value
