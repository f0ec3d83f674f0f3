"""Linking: on a CPU node, the host call of a library's operator becomes a kernel like any other.

So it needs no GIL, can be queued, and leaves the program a straight line.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, partial

from mgrt._core.actions import HostCall
from mgrt._core.node import CompNode, Kernel
from mgrt._core.program import StepSpec
from mgrt.compiler.flow import raised_by
from mgrt.kernel.bodies import ErrorMaker
from mgrt.kernel.loops import ENTRY
from mgrt.ops.custom.libraries import LibraryKernel
from mgrt.ops.custom.operators import KernelCall

UNKNOWN_WORK = 1 << 40  # so that a run lets go of the GIL; one task is never shared out


def link_libraries(
    steps: Iterable[StepSpec], status: int, errors: list[ErrorMaker], home: CompNode
) -> Iterator[StepSpec]:
    """The steps, with such calls replaced. Their failures are added to `errors`."""
    for step in steps:
        call = step.kernel
        if (
            isinstance(call, HostCall)
            and isinstance(call.function, KernelCall)
            and isinstance(kernel := call.function.kernel, LibraryKernel)
            and (step.node or home).backend == "cpu"
        ):
            errors.append(partial(raised_by, step.operators[0], kernel.error_at))
            count = len(call.types)
            step = step._replace(
                name=kernel.name,
                kernel=_adapter(tuple(rank for _, rank in call.types), step.predicated),
                slots=(*step.slots[:count], status, *step.slots[count:]),
                sizes=(kernel.cpu, len(errors), *step.sizes),
                tasks=1,
                work=UNKNOWN_WORK,
            )
        yield step


@cache
def _adapter(ranks: tuple[int, ...], predicated: bool) -> Kernel:
    """A kernel that describes its arrays as mgrt/op.h does, and calls a library's.

    Its arguments are the arrays, the status, any predicate, the function, the error's code, and
    then the extents of all the arrays.
    """
    from mgrt.backends.cpu import jit  # a program for a GPU does without LLVM
    from mgrt.backends.cpu.target import current_target

    lines: list[str] = []

    def value(instruction: str) -> str:
        lines.append(f"%v{len(lines)} = {instruction}")
        return f"%v{len(lines) - 1}"

    def word(base: str, position: int) -> str:
        return value(f"getelementptr i64, ptr {base}, i64 {position}")

    def argument(position: int, kind: str = "i64") -> str:
        return value(f"load {kind}, ptr {word('%arguments', position)}")

    def store(base: str, first: int, *words: str) -> None:
        for position, stored in enumerate(words, first):
            lines.append(f"store {stored}, ptr {word(base, position)}")

    function_at = len(ranks) + 1 + predicated
    arrays, shape_at = value(f"alloca i64, i64 {4 * len(ranks)}"), function_at + 2
    for number, rank in enumerate(ranks):
        size, shape = "1", word("%arguments", shape_at)
        for axis in range(rank):
            size = value(f"mul i64 {size}, {argument(shape_at + axis)}")
        fields = f"i64 {argument(number)}", f"ptr {shape}", f"i64 {rank}", f"i64 {size}"
        store(arrays, 4 * number, *fields)
        shape_at += rank
    message = value(f"call ptr {argument(function_at, 'ptr')}(ptr {arrays}, ptr {word(arrays, 4)})")
    succeeded = value(f"icmp eq ptr {message}, null")
    lines += [f"br i1 {succeeded}, label %done, label %failed", "failed:"]
    store(argument(len(ranks), "ptr"), 0, f"i64 {argument(function_at + 1)}", f"ptr {message}")
    lines += ["br label %done", "done:", "ret void"]
    head = f"define void @{ENTRY}(ptr %arguments, i64 %first, i64 %last) nounwind {{"
    (kernel,) = jit.load(jit.build(["\n".join([head, *lines, "}"])], current_target()), 1)
    return kernel
