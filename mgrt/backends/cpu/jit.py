"""From LLVM IR to an object file, and from an object file to callable code."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import count

from llvmlite import binding as llvm

from mgrt._core.node import Kernel
from mgrt.backends.cpu.target import Target
from mgrt.kernel.loops import ENTRY

_OPTIONS = {"opt": 2, "reloc": "pic", "codemodel": "small"}
# All that shapes an object file, other than its sources and its target.
VERSION = f"LLVM {llvm.llvm_version_info} {llvm.get_process_triple()} {_OPTIONS}"

# A linker keeps about 9 KB of each library that has been freed. It goes with its last library.
LIBRARIES_PER_LINKER = 32

_library_numbers = count()


@cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        target.cpu, target.features, **_OPTIONS
    )


@lru_cache(maxsize=1)
def _linker(generation: int) -> llvm.LLJIT:
    _initialize()
    return llvm.create_lljit_compiler()


def build(sources: Sequence[str], target: Target) -> bytes:
    """One object file. Each source is paragraphs of IR; those that kernels share appear once."""
    named = (source.replace(ENTRY, f"kernel{number}") for number, source in enumerate(sources))
    paragraphs = dict.fromkeys(part for source in named for part in source.split("\n\n"))
    machine = _machine(target)
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"'
    # A context of its own, since a shared one would keep every constant and type for ever.
    text = "\n".join((header, *paragraphs))
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        image: bytes = machine.emit_object(module)
    return image


def load(image: bytes, kernel_count: int) -> list[Kernel]:
    names = [f"kernel{number}" for number in range(kernel_count)]
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for name in names:
        builder.export_symbol(name)
    number = next(_library_numbers)
    library = builder.link(_linker(number // LIBRARIES_PER_LINKER), f"mgrt{number}")
    return [Kernel(library[name], library) for name in names]
