"""Scalar expressions: immutable, interned and strictly typed.

A back end renders these operations and no others. Operands have one dtype, except where noted.

| op | args | attribute | meaning |
|---|---|---|---|
| `const` | | bits | see `Scalar.number` |
| `index` | | Dim | its value, as int64 |
| `inside` | | guards | whether every guard is >= 0 |
| `load` | offset? | `Address` | `buffer[index + offset]`; zero, and no access, if a guard is < 0 |
| `reduce` | body | `Reduction` | the body combined over the axes |
| `checked` | value | `Check` | the int64 if in `[0, limit)`; else 0, and the failure is reported |
| `rarely` | if, usual, *args | function | `function(*args)` where `if`, out of line, else `usual` |
| `parameter` | | position | an argument of such a function |
| `add` `sub` `mul` `neg` | | | integers wrap; floats are never contracted or reordered |
| `div` `rem` | | | `div` alone for floats; integers truncate, and the caller excludes traps |
| `fma` `abs` `sqrt` `floor` `ceil` `trunc` `rint` | | | floats; correctly rounded |
| `and` `or` `xor` | | | integers and bools |
| `shl` `shr` | | | by less than the width; `shr` follows the dtype's sign |
| `lt` `le` `eq` `ne` | | | as in C |
| `lookup` | int32 | float32s | the entry that the lowest bits pick; see `Backend.table_length` |
| `select` | if, then, else | | both arms are evaluated |
| `convert` | value | | as in C, never to bool; a float that does not fit gives any value |
| `bitcast` | value | | to a dtype of the same size |

Half types only get loaded, selected, bit-cast and stored, and float16 is converted to and from
float32. A bool is one byte in memory, and any byte but zero is true.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from mgrt._core.dtypes import bfloat16, is_bfloat16
from mgrt._core.sizes import Expr, coefficient, extent_of, is_axis, nonnegative, symbols_of
from mgrt.kernel import Dim

BOOL, INT32, INT64 = np.dtype(bool), np.dtype("int32"), np.dtype("int64")
UINT16, UINT32, UINT64 = np.dtype("uint16"), np.dtype("uint32"), np.dtype("uint64")
FLOAT16 = np.dtype("float16")
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
ACCESSES = ("load", "checked", "write", "source", "target")  # their attribute starts with a buffer

Guards = tuple[Dim, ...]
ReductionKind = Literal["sum", "prod", "max", "min"]


@dataclass(eq=False)
class Buffer:
    """Memory that kernels address in elements. Aligned to its element size only."""

    dtype: np.dtype
    size: Dim
    # The host's `Constant`, if the contents are known now; a back end may then repack it.
    constant: Any = field(default=None, repr=False)
    # A Python number: the kernel's argument is the value's bits rather than an address.
    immediate: bool = False
    # Whether the compiler places it, on a 64-byte boundary; callers' arrays may lie anywhere.
    aligned: bool = True
    # Made by `packing`: its blocks are whole, so reading to the end of one needs no guard.
    padded: bool = False
    # A constant operand of a matmul or convolution, whose denormals may count as zero.
    is_weight: bool = False


class Address(NamedTuple):
    buffer: Buffer
    position: Dim
    guards: Guards


class Reduction(NamedTuple):
    """Over `axes`, outermost first. Iterations where a guard is negative are left out."""

    kind: ReductionKind
    axes: tuple[Expr, ...]
    guards: Guards


class Check(NamedTuple):
    """Where the guards hold, a failure writes `(code, value, limit)` to the int64 `status`.

    A negative value that was wrapped by adding `limit` is reported as it is after wrapping.
    """

    status: Buffer
    code: Dim
    limit: Dim
    guards: Guards


class Scalar:
    """One node. Equal nodes are the same object, so `==` is identity: compare with `equal`."""

    __slots__ = ("__weakref__", "args", "attribute", "axes", "dtype", "op")
    __array_ufunc__ = None  # so that a NumPy number on the left defers to us

    op: str
    dtype: np.dtype
    args: tuple[Scalar, ...]
    attribute: Any
    axes: frozenset[Expr]  # the loop variables on which the value depends

    @property
    def number(self) -> Any:
        """The Python value of a `const`."""
        return np.frombuffer(self.attribute, self.dtype)[0].item()

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The index expressions in this node itself."""
        match self.op:
            case "index" | "procedure":
                return (self.attribute,)
            case "inside":
                return tuple(self.attribute)
            case "load":
                return (self.attribute.position, *self.attribute.guards)
            case "checked":
                return (self.attribute.code, self.attribute.limit, *self.attribute.guards)
            case "reduce":
                return tuple(self.attribute.guards)
        return ()

    def __repr__(self) -> str:
        detail = self.number if self.op == "const" else self.attribute
        return f"<{self.op} {self.dtype}{'' if detail is None else f' {detail}'}>"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's scalar has no truth value; use select")

    def __add__(self, other: Operand) -> Scalar:
        return _apply("add", self, other)

    def __radd__(self, other: Operand) -> Scalar:
        return _apply("add", other, self)

    def __sub__(self, other: Operand) -> Scalar:
        return _apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return _apply("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return _apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Scalar:
        return _apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        return _apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return _apply("div", other, self)

    def __neg__(self) -> Scalar:
        return _apply("neg", self)

    def __abs__(self) -> Scalar:
        return _apply("abs", self) if is_float(self.dtype) else select(self < 0, -self, self)

    def __and__(self, other: Operand) -> Scalar:
        return _apply("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return _apply("or", self, other)

    def __xor__(self, other: Operand) -> Scalar:
        return _apply("xor", self, other)

    def __invert__(self) -> Scalar:
        return self ^ const(~np.zeros((), self.dtype), self.dtype)

    def __lshift__(self, other: Operand) -> Scalar:
        return _apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Scalar:
        return _apply("shr", self, other)

    def __lt__(self, other: Operand) -> Scalar:
        return _apply("lt", self, other, dtype=BOOL)

    def __le__(self, other: Operand) -> Scalar:
        return _apply("le", self, other, dtype=BOOL)

    def __gt__(self, other: Operand) -> Scalar:
        return _apply("lt", other, self, dtype=BOOL)

    def __ge__(self, other: Operand) -> Scalar:
        return _apply("le", other, self, dtype=BOOL)


Operand = Scalar | int | float

_interned: WeakValueDictionary[tuple[Any, ...], Scalar] = WeakValueDictionary()


def node(op: str, dtype: np.dtype, args: tuple[Scalar, ...] = (), attribute: Any = None) -> Scalar:
    """The node with exactly these fields."""
    key = (op, dtype, args, attribute)
    found = _interned.get(key)
    if found is None:
        found = Scalar()
        found.op, found.dtype, found.args, found.attribute = key
        axes = frozenset(s for dim in found.dims for s in symbols_of(dim) if is_axis(s))
        axes = axes.union(*(arg.axes for arg in args))
        found.axes = axes.difference(attribute.axes) if op == "reduce" else axes
        _interned[key] = found
    return found


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def _typed(*operands: Operand) -> tuple[Scalar, ...]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    if len(dtypes) != 1:
        raise TypeError(f"the operands of a scalar operation need one dtype, not {dtypes}")
    (dtype,) = dtypes
    return tuple(x if isinstance(x, Scalar) else const(x, dtype) for x in operands)


def _apply(op: str, *operands: Operand, dtype: np.dtype | None = None) -> Scalar:
    args = _typed(*operands)
    return node(op, args[0].dtype if dtype is None else dtype, args)


# Leaves


def const(value: Any, dtype: np.dtype) -> Scalar:
    with np.errstate(over="ignore"):
        return node("const", dtype, (), np.array(value, dtype).tobytes())


def index(dim: Dim) -> Scalar:
    return const(dim, INT64) if isinstance(dim, int) else node("index", INT64, (), dim)


def evaluate(dim: Dim, values: Mapping[Expr, Scalar]) -> Scalar:
    """`dim` as an int64, with computed, nonnegative values for some of its axes."""
    if isinstance(dim, int) or dim.symbols.isdisjoint(values):
        return index(dim)
    if dim in values:
        return values[dim]
    factors = {axis: coefficient(dim, axis) for axis in values if axis in dim.symbols}
    for axis, factor in factors.items():
        if factor is not None and symbols_of(factor).isdisjoint(values):
            return values[axis] * index(factor) + evaluate(dim - factor * axis, values)
    total = const(dim.constant, INT64)
    for atoms, factor in dim.terms:
        term = const(factor, INT64)
        for atom in atoms:
            if atom.kind == "symbol":
                term *= evaluate(atom.expr, values)
            else:
                left, right = evaluate(atom.left, values), evaluate(atom.right, values)
                if atom.kind == "max":
                    term *= maximum(left, right)
                elif nonnegative(atom.left):
                    term *= left / maximum(right, 1)
                else:  # For a negative a, a // b is ~(~a // b).
                    sign = left >> 63
                    term *= ((left ^ sign) / maximum(right, 1)) ^ sign
        total += term
    return total


def open_guards(guards: Iterable[Dim]) -> Guards | None:
    """The guards that may go either way, or None if one always fails."""
    kept = tuple(dict.fromkeys(guard for guard in guards if not nonnegative(guard)))
    return None if any(nonnegative(-1 - guard) for guard in kept) else kept


def inside(guards: Iterable[Dim]) -> Scalar:
    kept = open_guards(guards)
    return node("inside", BOOL, (), kept) if kept else const(kept is not None, BOOL)


def load(
    buffer: Buffer, position: Dim, guards: Iterable[Dim] = (), offset: Scalar | None = None
) -> Scalar:
    kept = open_guards(guards)
    if kept is None or buffer.size == 0:
        return const(0, buffer.dtype)
    args = () if offset is None else (offset,)
    return node("load", buffer.dtype, args, Address(buffer, position, kept))


def checked(value: Scalar, check: Check) -> Scalar:
    kept = open_guards(check.guards)
    if kept is None:
        return const(0, INT64)
    return node("checked", INT64, (value,), check._replace(guards=kept))


# Arithmetic


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    arms = _typed(if_true, if_false)
    if condition.op == "const" or arms[0] is arms[1]:
        return arms[condition.op == "const" and not condition.number]
    return node("select", arms[0].dtype, (condition, *arms))


def lookup(table: tuple[float, ...], position: Scalar) -> Scalar:
    return node("lookup", FLOAT32, (position,), table)


def equal(a: Operand, b: Operand) -> Scalar:
    return _apply("eq", a, b, dtype=BOOL)


def not_equal(a: Operand, b: Operand) -> Scalar:
    return _apply("ne", a, b, dtype=BOOL)


def fma(a: Operand, b: Operand, c: Operand) -> Scalar:
    return _apply("fma", a, b, c)


def rem(a: Operand, b: Operand) -> Scalar:
    return _apply("rem", a, b)


def sqrt(x: Scalar) -> Scalar:
    return _apply("sqrt", x)


def floor(x: Scalar) -> Scalar:
    return _apply("floor", x)


def ceil(x: Scalar) -> Scalar:
    return _apply("ceil", x)


def trunc(x: Scalar) -> Scalar:
    return _apply("trunc", x)


def rint(x: Scalar) -> Scalar:
    return _apply("rint", x)


def maximum(a: Operand, b: Operand) -> Scalar:
    """The larger, or NaN if either is. Against a constant it is one instruction."""
    return _extreme(a, b, Scalar.__gt__)


def minimum(a: Operand, b: Operand) -> Scalar:
    """The smaller, or NaN if either is. Against a constant it is one instruction."""
    return _extreme(a, b, Scalar.__lt__)


def _extreme(x: Operand, y: Operand, beats: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    a, b = _typed(x, y)
    if b.op == "const":
        a, b = b, a
    winner = select(beats(a, b), a, b)
    if not is_float(a.dtype) or (a.op == "const" and a.number == a.number):
        return winner
    return select(not_equal(a, a), a, winner)


def rarely(
    condition: Scalar, function: Callable[..., Scalar], args: Sequence[Scalar], usual: Scalar
) -> Scalar:
    """`function(*args)` where the condition holds, else `usual`; the call is seldom paid for."""
    return node("rarely", usual.dtype, (condition, usual, *args), function)


@cache
def outlined(function: Callable[..., Scalar], dtypes: tuple[np.dtype, ...]) -> Scalar:
    """The body of a `rarely` function, over `parameter` nodes."""
    return function(*(node("parameter", dtype, (), i) for i, dtype in enumerate(dtypes)))


# Conversions


def bitcast(x: Scalar, dtype: np.dtype) -> Scalar:
    if x.op == "bitcast":
        x = x.args[0]
    if x.op == "const":
        return node("const", dtype, (), x.attribute)
    return x if x.dtype == dtype else node("bitcast", dtype, (x,))


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    """The machine's conversion, for values that are known to fit."""
    if x.op == "const" and is_float(dtype):
        with np.errstate(over="ignore"):
            return const(np.frombuffer(x.attribute, x.dtype)[0].astype(dtype), dtype)
    return x if x.dtype == dtype else node("convert", dtype, (x,))


def cast(x: Scalar, dtype: np.dtype) -> Scalar:
    """NumPy's `astype`. A float that fits no int32 (int64 for wider types) becomes its minimum."""
    if x.dtype == dtype:
        return x
    if is_bfloat16(x.dtype):
        return cast(bitcast(convert(bitcast(x, UINT16), UINT32) << 16, FLOAT32), dtype)
    if x.dtype == FLOAT16:
        return cast(convert(x, FLOAT32), dtype)
    if dtype == BOOL:
        return not_equal(x, 0)
    if is_bfloat16(dtype):
        return _to_bfloat16(cast(x, FLOAT32))
    if dtype == FLOAT16:
        return convert(_round_to_odd(x) if x.dtype == FLOAT64 else cast(x, FLOAT32), FLOAT16)
    if is_float(x.dtype) and not is_float(dtype):
        return _to_integer(x, dtype)
    return convert(x, dtype)


def widen(x: Scalar) -> Scalar:
    """The value in a dtype that has arithmetic."""
    return cast(x, FLOAT32) if is_half(x.dtype) else x


def _to_bfloat16(x: Scalar) -> Scalar:
    bits = bitcast(x, UINT32)
    rounded = select(not_equal(x, x), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return bitcast(convert(rounded >> 16, UINT16), bfloat16())


def _round_to_odd(x: Scalar) -> Scalar:
    """A float32 that rounds to float16 as the float64 would, with no double rounding."""
    bits, dropped = bitcast(x, UINT64), (1 << 29) - 1
    sticky = ((bits & dropped) + dropped) & (dropped + 1)
    return convert(bitcast((bits ^ (bits & dropped)) | sticky, FLOAT64), FLOAT32)


def _to_integer(x: Scalar, dtype: np.dtype) -> Scalar:
    if dtype == UINT64:
        high = x >= 2.0**63
        low = bitcast(_to_integer(select(high, x - 2.0**63, x), INT64), UINT64)
        return select(high, low ^ (1 << 63), low)
    signed = INT64 if dtype in (INT64, UINT32) else INT32
    least = int(np.iinfo(signed).min)
    return convert(select(abs(x) < -float(least), convert(x, signed), least), dtype)


# Reductions


def identity(kind: ReductionKind, dtype: np.dtype) -> Scalar:
    """The value of a reduction over nothing."""
    if kind in ("sum", "prod"):
        return const(kind == "prod", dtype)
    if dtype == BOOL:
        return const(kind == "min", dtype)
    if is_float(dtype):
        return const(np.inf if kind == "min" else -np.inf, dtype)
    return const(np.iinfo(dtype).max if kind == "min" else np.iinfo(dtype).min, dtype)


def combine(kind: ReductionKind, total: Scalar, term: Scalar) -> Scalar:
    """One step of a reduction. A sum of float products uses a fused multiply-add."""
    if total.dtype == BOOL:
        return total | term if kind in ("sum", "max") else total & term
    if kind == "sum":
        fusable = term.op == "mul" and is_float(term.dtype)
        return fma(term.args[0], term.args[1], total) if fusable else total + term
    if kind == "prod":
        return total * term
    return maximum(total, term) if kind == "max" else minimum(total, term)


def reduce(
    kind: ReductionKind, axes: Sequence[Expr], body: Scalar, guards: Iterable[Dim] = ()
) -> Scalar:
    kept = open_guards(guards)
    if kept is None or any(extent_of(axis) == 0 for axis in axes):
        return identity(kind, body.dtype)
    if not axes:
        return select(inside(kept), body, identity(kind, body.dtype))
    return node("reduce", body.dtype, (body,), Reduction(kind, tuple(axes), kept))


# Traversal


def walk(
    roots: Iterable[Scalar], known: Container[Scalar] = (), *, into_reductions: bool = True
) -> list[Scalar]:
    """Every node under `roots`, operands first, stopping at `known` ones. It does not recurse."""
    order: list[Scalar] = []
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, finished = stack.pop()
        if finished:
            order.append(current)
        elif current not in seen and current not in known:
            seen.add(current)
            stack.append((current, True))
            if into_reductions or current.op != "reduce":
                stack.extend((arg, False) for arg in reversed(current.args))
    return order
