"""Types, literals, arithmetic and indices as CUDA C. Nothing here touches memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isfinite, prod
from typing import Any

import numpy as np

from mgrt._core.sizes import Expr, nonnegative
from mgrt.kernel import Dim
from mgrt.kernel.scalar import BOOL, FLOAT16, FLOAT32, Scalar, const, is_float, is_half

ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
OPERATORS = {"div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^", "shr": ">>"}
OPERATORS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
FUNCTIONS = {"abs": "fabs"} | {n: n for n in ("fma", "sqrt", "floor", "ceil", "trunc", "rint")}


def value_type(dtype: np.dtype) -> str:
    """The type of a variable. A half type is its bits."""
    if is_half(dtype):
        return "u16"
    if dtype.kind == "f":
        return "float" if dtype == FLOAT32 else "double"
    return "bool" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"


def memory_type(dtype: np.dtype) -> str:
    """The type of an element of a buffer, where any byte but zero is true."""
    return "u8" if dtype == BOOL else value_type(dtype)


def from_bits(bits: str, dtype: np.dtype) -> str:
    """The value whose bits are the low ones of an integer."""
    narrowed = f"(u{8 * dtype.itemsize}){bits}"
    if is_float(dtype):
        return f"bitcast<{value_type(dtype)}>({narrowed})"
    return f"({value_type(dtype)}){narrowed}"


def literal(node: Scalar) -> str:
    if node.dtype.kind == "f" and node.dtype != FLOAT16 and isfinite(node.number):
        return f"({node.number!r}{'f' if node.dtype == FLOAT32 else ''})"
    if node.dtype.kind in "iu" and abs(node.number) < 1 << 31:
        return f"({value_type(node.dtype)}){node.number}"
    return from_bits(f"{int.from_bytes(node.attribute, 'little'):#x}", node.dtype)


def operation(node: Scalar, args: Sequence[str]) -> str:
    """An expression that C converts to the node's value when it initialises a variable."""
    op, dtype = node.op, node.dtype
    if op in FUNCTIONS:
        return f"{FUNCTIONS[op]}{'f' if dtype == FLOAT32 else ''}({', '.join(args)})"
    if op in OPERATORS:
        return f" {OPERATORS[op]} ".join(args)
    if op in ARITHMETIC or op == "neg":
        if not is_float(dtype):
            # Only unsigned arithmetic wraps, and C makes a signed int of anything narrower.
            args = [f"(u{max(8 * dtype.itemsize, 32)}){arg}" for arg in args]
        return f"-{args[0]}" if op == "neg" else f" {ARITHMETIC[op]} ".join(args)
    if op == "select":
        return "{} ? {} : {}".format(*args)
    if op == "bitcast":
        return f"bitcast<{memory_type(dtype)}>({args[0]})"
    assert op == "convert", node
    if FLOAT16 in (dtype, node.args[0].dtype):
        return f"{'float_to_half' if dtype == FLOAT16 else 'half_to_float'}({args[0]})"
    return args[0]


def on_float16(node: Scalar) -> tuple[str, list[Scalar]] | None:
    """A cheaper function with exactly the node's value, and its arguments, if those are float16.

    float32 has more than twice the digits, so rounding through it is the same as rounding once.
    """
    if node.op == "convert" and node.dtype == FLOAT16 and node.args[0].op in ("add", "sub", "mul"):
        node = node.args[0]
    elif node.op != "div":
        return None
    halves = [half for half in map(_as_float16, node.args) if half is not None]
    return (f"half_{node.op}", halves) if len(halves) == 2 and node.dtype == FLOAT32 else None


def _as_float16(node: Scalar) -> Scalar | None:
    if node.op == "const":
        narrow = const(node.number, FLOAT16)
        return narrow if narrow.number == node.number else None
    return node.args[0] if node.op == "convert" and node.args[0].dtype == FLOAT16 else None


def index(dim: Dim, names: Mapping[Expr, str]) -> str:
    """A Dim over variables of the kernel's `Index` type, safe to use as an operand."""
    if isinstance(dim, int):
        return str(dim) if dim >= 0 else f"({dim})"
    if dim.atom is not None:
        return _atom(dim.atom, names)
    terms = [
        " * ".join([*(_atom(atom, names) for atom in atoms), *[str(factor)] * (factor != 1)])
        for atoms, factor in dim.terms
    ]
    return f"({' + '.join(terms + [str(dim.constant)] * (dim.constant != 0))})"


def _atom(atom: Any, names: Mapping[Expr, str]) -> str:
    if atom.kind == "symbol":
        return names[atom.expr]
    if atom.kind == "max":
        function = "larger"
    else:
        function = (
            "divide" if nonnegative(atom.left) and nonnegative(atom.right) else "floor_divide"
        )
    return f"{function}<Index>({index(atom.left, names)}, {index(atom.right, names)})"


def magnitude(dim: Dim) -> int:
    """A bound on every value that arises in computing a Dim over axes of static extent."""
    if isinstance(dim, int):
        return abs(dim)
    terms = (abs(factor) * prod(map(_atom_magnitude, atoms)) for atoms, factor in dim.terms)
    return sum(terms) + abs(dim.constant)


def _atom_magnitude(atom: Any) -> int:
    return max(magnitude(atom.left), magnitude(atom.right), 1)


def all_of(conditions: Iterable[str]) -> str:
    return " && ".join(condition for condition in conditions if condition != "true") or "true"
