"""Shared libraries of operators. The structures here are those of mgrt/op.h."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mgrt._core.errors import Error
from mgrt._core.tensor import Tensor
from mgrt.ops.custom.operators import CustomOperator, KernelOperator, check_names, store
from mgrt.ops.custom.signatures import Signature

VERSION = 1
_ENTRY = "mgrt_op_library"


class _Array(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_int64),
        ("size", c_int64),
    )


class _Op(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("signature", c_char_p),
        ("cpu", c_void_p),
        ("cuda", c_void_p),
        ("onnx_name", c_char_p),
    )


class _Table(ctypes.Structure):
    _fields_ = (("version", c_int64), ("count", c_int64), ("ops", POINTER(_Op)))


_CpuKernel = CFUNCTYPE(c_char_p, POINTER(_Array), POINTER(_Array))
_CudaKernel = CFUNCTYPE(c_char_p, POINTER(_Array), POINTER(_Array), c_int, c_void_p)


@dataclass
class LibraryKernel:
    """The addresses of an operator's kernels. Programs on a CPU node call theirs directly."""

    name: str
    cpu: int
    cuda: int | None

    def __call__(self, output: Tensor, *inputs: Tensor) -> None:
        node: Any = output.device
        if self.cuda:
            arrays = [_describe(each, device_address(each)) for each in (output, *inputs)]
            self._call(_CudaKernel(self.cuda), arrays, node.device_index, node.__cuda_stream__()[1])
            return
        result = np.empty(output.shape, output.dtype)
        hosted = [result, *(each.numpy() for each in inputs)]
        self._call(_CpuKernel(self.cpu), [_describe(each, each.ctypes.data) for each in hosted])
        store(output, result)

    def _call(self, kernel: Any, arrays: Sequence[_Array], *rest: int) -> None:
        output, *inputs = arrays
        if (message := kernel(output, (_Array * len(inputs))(*inputs), *rest)) is not None:
            raise self._error(message)

    def error_at(self, message: int, _limit: int) -> Exception:
        """The exception for the address that a kernel returned."""
        return self._error(ctypes.string_at(message))

    def _error(self, message: bytes) -> Exception:
        return Error(f"{self.name}: {message.decode(errors='replace')}")


def device_address(tensor: Tensor) -> int:
    interface: Any = tensor.__cuda_array_interface__
    return int(interface["data"][0])


def _describe(array: Any, address: int) -> _Array:
    return _Array(address, (c_int64 * array.ndim)(*array.shape), array.ndim, array.size)


def load_op_library(
    path: str | os.PathLike[str], *, vjps: Mapping[str, Callable[..., Any]] | None = None
) -> dict[str, CustomOperator]:
    """Loads a shared library, and returns its operators by name. It defines all of them or none.

    `vjps` gives some of them a gradient, `vjp(grad, *inputs, output)`. Loading runs the library's
    code, and it stays loaded.
    """
    file, vjps = Path(path).absolute(), vjps or {}
    if not file.is_file():
        raise FileNotFoundError(errno.ENOENT, "No such operator library", os.fspath(path))
    try:
        declared = _declarations(file)
        names = [op.name.decode() for op in declared]
        onnx_names = [op.onnx_name and op.onnx_name.decode() for op in declared]
        signatures = [Signature(op.signature.decode()) for op in declared]
        check_names(names, onnx_names)
        for name, vjp in vjps.items():
            if name not in names or not callable(vjp):
                raise ValueError(f"vjps[{name!r}] must be a function, for one of {names}")
    except (OSError, ValueError) as error:
        raise Error(f"cannot load the operator library {path}: {error}") from None
    return {
        name: KernelOperator(
            name, signature, LibraryKernel(name, op.cpu, op.cuda), vjps.get(name), onnx_name
        )
        for op, name, signature, onnx_name in zip(
            declared, names, signatures, onnx_names, strict=True
        )
    }


def _declarations(file: Path) -> list[_Op]:
    entry = getattr(ctypes.CDLL(str(file)), _ENTRY, None)
    if entry is None:
        raise ValueError(f"it has no function {_ENTRY}; MGRT_OP_LIBRARY defines that")
    entry.restype = POINTER(_Table)
    if not (table := entry()):
        raise ValueError(f"{_ENTRY} returned NULL")
    if table[0].version != VERSION:
        raise ValueError(
            f"it was built for version {table[0].version} of mgrt/op.h, and this is {VERSION}"
        )
    ops: list[_Op] = table[0].ops[: table[0].count]
    for position, op in enumerate(ops):
        if not (op.name and op.signature and op.cpu):
            raise ValueError(f"its operator {position} lacks a name, a signature or a CPU kernel")
    return ops
