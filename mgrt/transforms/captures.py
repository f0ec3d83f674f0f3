"""Arrays that a graph uses without being given them: Tensors as state, NumPy's as constants."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.aliasing import may_overlap, span
from mgrt._core.constant import Constant
from mgrt._core.graph import Graph, Value
from mgrt._core.guards import SizeContext, TraceError
from mgrt._core.intake import as_tensor
from mgrt._core.ndarrays import check_unmasked, is_writable
from mgrt._core.provenance import located
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import current_graph, untraced
from mgrt._core.var import Var
from mgrt.ops.primitives.strided import strided_view

# Keyed by content, so that variants share the packed weights even of a `w.T` or `w * 2` that each
# trace computes anew.
_constants: weakref.WeakValueDictionary[tuple[Any, ...], Constant] = weakref.WeakValueDictionary()
# By the id of each Tensor that `constant` has returned and that is still alive.
_snapshots: dict[int, Constant] = {}


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _type(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape


def digest(array: np.ndarray) -> tuple[Any, ...]:
    """Equal for arrays with the same elements, and seldom for others."""
    return *_type(array), zlib.crc32(_bytes_of(array).data)


def _constant_for(array: np.ndarray) -> Constant:
    if array.dtype.hasobject:
        raise TypeError("a NumPy array of objects cannot be used in a graph")
    dense = np.asarray(array, order="C")
    key = digest(dense)
    known = _constants.get(key)
    if known is None or not np.array_equal(_bytes_of(known.array), _bytes_of(dense)):
        known = _constants[key] = Constant(array)
    return known


def constant(x: Any) -> Tensor | Var:
    """A read-only snapshot of `x`, which compiled functions may fold and pre-pack."""
    if isinstance(x, Var):
        if x.constant is None:
            raise TraceError(located("a Var has no elements to take a snapshot of"))
        return x
    with untraced():
        source = as_tensor(x)
        fixed = _constant_for(source.numpy())
        snapshot = fixed.tensor.to_device(source.device)._broadcast(source.dims)
    _snapshots[id(snapshot)] = fixed
    weakref.finalize(snapshot, _snapshots.pop, id(snapshot))
    graph = current_graph()
    return snapshot if graph is None else graph.capture(snapshot)


def owner_of(array: np.ndarray) -> np.ndarray:
    """The NumPy array that `array` is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class State(NamedTuple):
    """A captured Tensor, the input that stands for it, and the Var that follows its writes."""

    tensor: Tensor
    initial: Value
    var: Var

    @property
    def written(self) -> bool:
        return self.var.value is not self.initial


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for Tensors that are the same view of one storage."""
    return tensor._storage, tensor._offset, tensor.dims, tensor.strides


def _extent(tensor: Tensor) -> range:
    """The elements of its storage among which a tensor lies."""
    reaches = [step * (dim - 1) for step, dim in zip(tensor.strides, tensor.dims, strict=True)]
    first = tensor._offset + sum(min(reach, 0) for reach in reaches)
    return range(first, first + sum(map(abs, reaches)) + 1 if tensor.size else first)


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two Tensors may have elements in common."""
    if a._storage is not b._storage:
        return False
    one, other = _extent(a), _extent(b)
    return max(one.start, other.start) < min(one.stop, other.stop)


def shares_elements(tensor: Tensor, other: Tensor | np.ndarray) -> bool:
    """Whether they do by their addresses. On a GPU, it is enough that their ranges meet."""
    if isinstance(other, Tensor) and not may_overlap(tensor, other):
        return False
    if not tensor.device.addressable:
        return isinstance(other, Tensor)
    with untraced():
        return bool(np.shares_memory(np.asarray(tensor), np.asarray(other)))


class CapturingGraph(Graph):
    """A graph in which Tensors and NumPy arrays can be operands.

    A Tensor that lies in one of the flat `spans` becomes a view of that span, so that it sees the
    writes to the others that do.
    """

    # Whether it stands for code that may also run on Tensors, which share the memory of arrays.
    follows_eager = True

    def __init__(self, sizes: SizeContext, spans: Iterable[Tensor] = ()) -> None:
        super().__init__(sizes)
        self.state: list[State] = []
        self.output_vars: tuple[Var, ...] = ()  # what a traced function returned
        self._spans = list(spans)
        self._may_leave_host = False
        self._tensors: dict[tuple[Any, ...], Var] = {}
        self._fixed_arrays: dict[int, tuple[weakref.ref[np.ndarray], Constant]] = {}
        self._arrays: list[weakref.ref[np.ndarray]] = []

    def capture(self, array: Any) -> Var:
        """The Var for a Tensor, which is read at each run, or a NumPy array, which is copied."""
        if isinstance(array, np.ndarray):
            return self._capture_numpy(array)
        if not hasattr(array, "__dlpack__"):
            raise TypeError(located(f"expected an array or a number, got {type(array).__name__}"))
        tensor = as_tensor(array)
        if self.device is None or self._may_leave_host:
            # Any node can use a host Tensor, such as a generator's counter.
            self.device, self._may_leave_host = tensor.device, tensor.device.host_memory
        if id(tensor) in _snapshots:
            var = self.constant(_snapshots[id(tensor)])
            var._read_only = "a constant"
            return var
        key = (*place_of(tensor), tensor.writable)
        if key not in self._tensors:
            self._tensors[key] = self._capture_tensor(tensor)
        return self._tensors[key]

    def _capture_tensor(self, tensor: Tensor) -> Var:
        whole = next((each for each in self._spans if overlap(each, tensor)), None)
        if whole is None:
            var = self._add_state(tensor)
        else:
            root = next((each.var for each in self.state if each.tensor is whole), None)
            place = (tensor._offset - whole._offset, tensor.strides, tensor.dims)
            var = (self._add_state(whole) if root is None else root)._view(strided_view, place)
        var._strides = tensor.strides
        var._read_only = None if tensor.writable else "a read-only Tensor"
        return var

    def _add_state(self, tensor: Tensor) -> Var:
        value = self.add_input(tensor.dims, tensor.dtype)
        self.state.append(State(tensor, value, Var(value)))
        return self.state[-1].var

    def _capture_numpy(self, array: np.ndarray) -> Var:
        check_unmasked(array)
        owner = owner_of(array)
        seen, fixed = self._fixed_arrays.get(id(array), (None, None))
        if not (seen and fixed) or seen() is not array or _type(fixed.array) != _type(array):
            fixed = _constant_for(array)
            if not is_writable(owner):
                self._fixed_arrays[id(array)] = weakref.ref(array), fixed
        var = self.constant(fixed)
        var._read_only = "a captured NumPy array, which is a constant; make it a Tensor, or copy it"
        if self.follows_eager and is_writable(owner) and fixed.array.dtype == array.dtype:
            var._borrow(array)
            self._arrays += [weakref.ref(owner), weakref.ref(array)]
        else:
            # Once the array is gone, nobody can miss a write.
            released = weakref.ref(owner, lambda _: setattr(var, "_read_only", None))
            self._arrays += [released, weakref.ref(array)]
        return var

    def surviving_arrays(self) -> list[np.ndarray]:
        """The captured NumPy arrays that were not temporaries."""
        return [array for alive in self._arrays if (array := alive()) is not None]

    def _refuse_other_wrappers(self, written: Tensor) -> None:
        """Two Tensors made from one foreign array have a storage each, and no span in common."""
        others = (each.tensor for each in self.state)
        if any(x._storage is not written._storage and shares_elements(written, x) for x in others):
            raise TraceError(
                "the function writes to a Tensor, and also uses another that was made separately "
                "from the same memory; make one Tensor, and take any views from that"
            )

    def entangled_spans(self) -> list[Tensor]:
        """A span over each storage in which a written Tensor overlaps another captured one."""
        spans = {}
        for written in (each for each in self.state if each.written):
            self._refuse_other_wrappers(written.tensor)
            storage = written.tensor._storage
            sharers = [each.tensor for each in self.state if each.tensor._storage is storage]
            if sum(overlap(written.tensor, other) for other in sharers) > 1:
                extents = [_extent(other) for other in sharers if other.size]
                first, end = min(e.start for e in extents), max(e.stop for e in extents)
                spans[storage] = span(written.tensor, first, end - first)
        return list(spans.values())
