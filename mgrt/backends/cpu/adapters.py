"""The kernels through which a program calls the operators of libraries."""

from __future__ import annotations

from functools import cache

from mgrt._core.node import Kernel
from mgrt.backends.cpu import jit
from mgrt.backends.cpu.ir import Function, Value, integer
from mgrt.backends.cpu.kernels import ARGUMENTS, SIGNATURE, argument
from mgrt.backends.cpu.target import current_target

ARRAY_WORDS = 4  # its data, shape, rank and size


@cache
def adapter(ranks: tuple[int, ...], predicated: bool) -> Kernel:
    """A kernel that describes its arrays as mgrt/op.h does, and calls a library's.

    Its arguments are the arrays, the status, any predicate, the function, the error's code, and
    then the extents of all the arrays.
    """
    function = Function()

    def store(base: Value, first: int, *words: Value) -> None:
        for position, word in enumerate(words, first):
            function.do(f"store {word}, {function.offset(base, 'i64', integer(position))}")

    callee_at = len(ranks) + 1 + predicated
    arrays = function.compute("ptr", 1, f"alloca i64, i64 {ARRAY_WORDS * len(ranks)}")
    shape_at = callee_at + 2
    for number, rank in enumerate(ranks):
        size = integer(1)
        for axis in range(rank):
            size = function.binary("mul", size, argument(function, shape_at + axis))
        shape = function.offset(ARGUMENTS, "i64", integer(shape_at))
        store(arrays, ARRAY_WORDS * number, argument(function, number), shape, integer(rank), size)
        shape_at += rank
    inputs = function.offset(arrays, "i64", integer(ARRAY_WORDS))
    callee = argument(function, callee_at, "ptr")
    message = function.compute("ptr", 1, f"call {callee}({arrays}, {inputs})")

    def report() -> None:
        store(argument(function, len(ranks), "ptr"), 0, argument(function, callee_at + 1), message)

    function.when(function.binary("icmp ne", message, Value("null", "ptr")), report)
    function.do("ret void")
    (kernel,) = jit.load(jit.build([function.text(SIGNATURE)], current_target()), 1)
    return kernel
