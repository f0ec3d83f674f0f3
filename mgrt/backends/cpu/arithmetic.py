"""The scalar language's arithmetic, as LLVM instructions on scalars or vectors."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from mgrt.backends.cpu.ir import Function, Value, integer, mangled
from mgrt.kernel import scalar
from mgrt.kernel.scalar import BOOL, FLOAT16, FLOAT32, FLOAT64, Scalar

# For floats, signed integers and unsigned ones.
BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
INTRINSICS = {"abs": "fabs", "rint": "roundeven"}


def element_of(dtype: np.dtype) -> str:
    """The type of a value in a register. Half types are their bits."""
    if dtype == BOOL:
        return "i1"
    return {FLOAT32: "float", FLOAT64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def literal(node: Scalar) -> Value:
    element = element_of(node.dtype)
    if element.startswith("i"):
        return integer(int.from_bytes(node.attribute, "little", signed=True), element)
    return Value("0x" + struct.pack(">d", node.number).hex(), element, 1, True)


def operate(function: Function, node: Scalar, args: Sequence[Value]) -> Value:
    """Any node that depends on nothing but its operands."""
    if node.op == "const":
        return literal(node)
    source, element = node.args[0].dtype, element_of(node.dtype)
    family = 0 if source.kind == "f" else 1 if source.kind == "i" else 2
    match node.op:
        case "div" | "rem" if family and _has_one_divisor(node, *args):
            return evaluate(function, _divided(node.op, source), args)
        case "div" if family == 0 and max(arg.width for arg in args) > 1:
            # LLVM 22 takes 0 / 0 for 0 in lanes that it knows, and drops the select that follows.
            dividend, divisor = function.alike(*args)
            hidden = function.intrinsic("arithmetic.fence", dividend)
            return function.binary("fdiv", hidden, divisor)
        case op if op in BINARY:
            return function.binary(BINARY[op][family], *args)
        case "neg" if family == 0:
            return function.pure(element, args[0].width, f"fneg {args[0]}")
        case "neg":
            return function.binary("sub", integer(0, element), args[0])
        case "select":
            return function.select(*args)
        case "bitcast":
            return function.convert("bitcast", args[0], element)
        case "convert":
            return _convert(function, args[0], source, node.dtype)
        case "lookup":
            return _lookup(function, node.attribute, args[0])
        case "rarely":
            return rarely(function, node, [args])[0]
    return function.intrinsic(INTRINSICS.get(node.op, node.op), *args)


def _has_one_divisor(node: Scalar, dividend: Value, divisor: Value) -> bool:
    """Whether a vector is divided by a number that LLVM does not know, and so lane by lane."""
    return dividend.width > divisor.width == 1 and node.args[1].op != "const" and not node.attribute


def _divided(op: str, dtype: np.dtype) -> Scalar:
    """Integer division as a product of doubles, with a reciprocal that a loop computes once.

    Half a unit more keeps the quotient further from a whole number than rounding can move it.
    """
    a, b = (scalar.node("parameter", dtype, (), place) for place in range(2))
    x, y = scalar.cast(a, FLOAT64), scalar.cast(b, FLOAT64)
    result = scalar.node("convert", dtype, (scalar.select(x < 0, x - 0.5, x + 0.5) * (1 / y),))
    if dtype.itemsize == 8:
        result = scalar.rarely(abs(x) > 2.0**49, _divide_by_lanes, (a, b), result)
    return result if op == "div" else a - result * b


def _divide_by_lanes(a: Scalar, b: Scalar) -> Scalar:
    return scalar.node("div", a.dtype, (a, b), "by lanes")


def evaluate(function: Function, root: Scalar, parameters: Sequence[Value]) -> Value:
    """An expression over `parameter` nodes."""
    values: dict[Scalar, Value] = {}
    for node in scalar.walk([root]):
        if node.op == "parameter":
            values[node] = parameters[node.attribute]
        else:
            values[node] = operate(function, node, [values[arg] for arg in node.args])
    return values[root]


def dot(function: Function, total: Value, a: Value, b: Value, dtypes: Sequence[np.dtype]) -> Value:
    """Add to each int32 lane the products of its two or four bytes. Of four, `a`'s are unsigned."""
    a, b = function.alike(a, b)
    bits = 32 * total.width
    if a.width == 4 * total.width:
        words = [function.pure("i32", total.width, f"bitcast {x} to {total.type}") for x in (a, b)]
        return function.call(f"llvm.x86.avx512.vpdpbusd.{bits}", "i32", total.width, total, *words)
    halves = [_convert(function, x, t, np.dtype("i2")) for x, t in zip((a, b), dtypes, strict=True)]
    name = "llvm.x86.avx512.pmaddw.d.512" if bits == 512 else "llvm.x86.avx2.pmadd.wd"
    return function.binary("add", total, function.call(name, "i32", total.width, *halves))


def _lookup(function: Function, table: tuple[float, ...], positions: Value) -> Value:
    """The table fills one register, and one instruction picks a register's worth from it."""
    lanes, width = len(table), positions.width
    entries = ", ".join(str(literal(scalar.const(entry, FLOAT32))) for entry in table)
    register = Value(f"<{entries}>", "float", lanes, True)
    name = "llvm.x86.avx512.permvar.sf.512" if lanes == 16 else "llvm.x86.avx2.permps"
    parts = []
    for first in range(0, width, lanes):
        picks = [lane % width for lane in range(first, first + lanes)]
        parts.append(
            function.call(name, "float", lanes, register, function.shuffle(picks, positions))
        )
    return function.shuffle(range(width), function.join(parts))


def _convert(function: Function, value: Value, source: np.dtype, target: np.dtype) -> Value:
    element = element_of(target)
    if source == FLOAT16:
        return function.convert("fpext", function.convert("bitcast", value, "half"), element)
    if target == FLOAT16:
        return function.convert("bitcast", function.convert("fptrunc", value, "half"), element)
    grows = target.itemsize > source.itemsize or source == BOOL
    if source.kind == "f" and target.kind == "f":
        return function.convert("fpext" if grows else "fptrunc", value, element)
    if source.kind == "f":
        converted = function.convert("fptosi" if target.kind == "i" else "fptoui", value, element)
        return function.pure(element, value.width, f"freeze {converted}")
    if target.kind == "f":
        return function.convert("sitofp" if source.kind == "i" else "uitofp", value, element)
    extension = "sext" if source.kind == "i" else "zext"
    return function.convert(extension if grows else "trunc", value, element)


def rarely(function: Function, node: Scalar, points: Sequence[Sequence[Value]]) -> list[Value]:
    """At several points, with one branch: LLVM would sink each one's work below the last branch."""
    alike = [function.alike(*args) for args in points]

    def call() -> list[Value]:
        return [
            function.select(condition, _call_outlined(function, node, usual, operands), usual)
            for condition, usual, *operands in alike
        ]

    anywhere = reduce(partial(function.binary, "or"), (args[0] for args in alike))
    usual = [args[1] for args in alike]
    return function.when(function.across("or", anywhere), call, usual, seldom=True)


def _call_outlined(function: Function, node: Scalar, like: Value, operands: list[Value]) -> Value:
    slow, dtypes = node.attribute, tuple(arg.dtype for arg in node.args[2:])
    # By dtypes, as LLVM's types do not tell signed from unsigned.
    types = (mangled(dtype.name, x.width) for dtype, x in zip(dtypes, operands, strict=True))
    name = f'"{slow.__module__}.{slow.__qualname__}.{".".join(types)}"'
    if not any(f"@{name}(" in text for text in function.globals):
        callee = Function()
        parameters = [Value(f"%p{n}", x.element, x.width) for n, x in enumerate(operands)]
        body = scalar.outlined(slow, dtypes)
        callee.do(f"ret {callee.splat(evaluate(callee, body, parameters), like.width)}")
        signature = f"internal {like.type} @{name}({', '.join(map(str, parameters))}) noinline"
        function.globals[callee.text(signature)] = None
    return function.call(name, like.element, like.width, *operands)
