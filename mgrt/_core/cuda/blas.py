"""Matrix products as cuBLASLt describes them, and the choice of its algorithm."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mgrt._core import probing
from mgrt._core.errors import DeviceError
from mgrt._core.handle import Handle
from mgrt._core.sizes import Expr, minimum, substitute

Dim = Any  # an int, or an Expr until a run's sizes are known

# Below these, a generated kernel is faster, as it overlaps its neighbours.
LEAST_SIDE, LEAST_DEPTH, LEAST_TERMS = 256, 64, 1 << 27
MOST_DEPTH = 1 << 14  # in float32, as the library may keep one running total
MOST_EXTENT = (1 << 31) - 1
TILE_WORKSPACE, MOST_WORKSPACE = 4 << 20, 32 << 20
WORKSPACE_ALIGNMENT = 256
# No kernel needs more, and with more the algorithm, and so the rounding, would vary by address.
MOST_ALIGNMENT = 16
MOST_REMEMBERED = 256

# From cublasLt.h and the headers that it includes.
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
STATUS_NOT_SUPPORTED = 15
DESC_TRANSA, DESC_TRANSB, DESC_EPILOGUE, DESC_BIAS_POINTER = 3, 4, 7, 8
EPILOGUE_BIAS = 4
LAYOUT_BATCH_COUNT, LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
PREF_MAX_WORKSPACE_BYTES, PREF_REDUCTION_SCHEME_MASK, PREF_MIN_ALIGNMENT_A_BYTES = 1, 3, 5
REDUCTION_SCHEME_COMPUTE_TYPE = 2


class _HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int32),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int32 * 4),
    )


class Matrix(NamedTuple):
    """A strided batch of matrices in one of a step's arguments. All is counted in elements."""

    argument: int
    start: Dim
    batch_step: Dim
    row_step: Dim
    column_step: Dim

    def transposed(self) -> Matrix:
        return self._replace(row_step=self.column_step, column_step=self.row_step)

    def at(self, sizes: dict[Expr, int]) -> Matrix:
        return Matrix(self.argument, *(substitute(dim, sizes) for dim in self[1:]))


class Matmul(NamedTuple):
    """`result = left @ right + sum(addends)`. The step's first argument is its workspace."""

    operand_dtype: np.dtype
    result_dtype: np.dtype  # also that of the addends
    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    left: Matrix
    right: Matrix
    result: Matrix
    addends: tuple[Matrix, ...]

    @property
    def workspace_bytes(self) -> Dim:
        """Room for the parts of a split sum. None is needed where the library is not used."""
        tiles = (self.rows // LEAST_SIDE) * (self.columns // LEAST_SIDE)
        return minimum(tiles * TILE_WORKSPACE, MOST_WORKSPACE)

    def at(self, sizes: dict[Expr, int]) -> Matmul:
        """With numbers for the run-time sizes."""
        extents = (substitute(dim, sizes) for dim in self[2:6])
        matrices = (matrix.at(sizes) for matrix in self[6:9])
        addends = tuple(addend.at(sizes) for addend in self.addends)
        return Matmul._make((*self[:2], *extents, *matrices, addends))

    def transposed(self) -> Matmul:
        matrices = (matrix.transposed() for matrix in (self.right, self.left, self.result))
        addends = tuple(addend.transposed() for addend in self.addends)
        return Matmul._make((*self[:3], self.columns, self.rows, self.depth, *matrices, addends))


def may_pay(dtype: np.dtype, batch: Dim, rows: Dim, columns: Dim, depth: Dim) -> bool:
    """False if the sizes that are known leave a product to the generated kernel."""
    least = [(rows, LEAST_SIDE), (columns, LEAST_SIDE), (depth, LEAST_DEPTH)]
    least.append((batch * rows * columns * depth, LEAST_TERMS))
    if dtype == np.float32:
        least.append((MOST_DEPTH - depth, 0))
    return all(size >= bound for size, bound in least if isinstance(size, int))


class _Layout(NamedTuple):
    """A column-major matrix, as it lies in memory."""

    rows: int
    columns: int
    pitch: int
    batch_step: int
    is_transposed: bool


def _layout(matrix: Matrix, rows: int, columns: int) -> _Layout | None:
    if matrix.row_step == 1:
        found = _Layout(rows, columns, matrix.column_step, matrix.batch_step, False)
    elif matrix.column_step == 1:
        found = _Layout(columns, rows, matrix.row_step, matrix.batch_step, True)
    else:
        return None
    is_valid = found.rows <= found.pitch <= MOST_EXTENT and found.columns <= MOST_EXTENT
    return found if is_valid and found.batch_step >= 0 else None


class Gemm(NamedTuple):
    """`D = op(A) op(B) + C + bias`, column-major. Without an addend, C is D and is not read."""

    matmul: Matmul
    matrices: tuple[Matrix, ...]  # A, B, C, D and then any bias
    layouts: tuple[_Layout, ...]  # of the first four
    reads_c: bool

    def addresses(self, arguments: Sequence[int]) -> list[int]:
        dtypes = [self.matmul.operand_dtype] * 2 + [self.matmul.result_dtype] * 3
        return [
            arguments[matrix.argument] + matrix.start * dtype.itemsize
            for matrix, dtype in zip(self.matrices, dtypes, strict=False)
        ]


def as_gemm(given: Matmul) -> Gemm | None:
    """A product with known sizes as the library takes it, if it can and if that pays."""
    if not may_pay(given.operand_dtype, *given[2:6]):
        return None
    matmul = given if given.result.row_step == 1 else given.transposed()
    biases = [addend for addend in matmul.addends if addend[2:] == (0, 1, 0)][:1]
    others = list(matmul.addends)
    for bias in biases:
        others.remove(bias)
    matrices = (matmul.left, matmul.right, (others or [matmul.result])[0], matmul.result)
    m, n, k = matmul.rows, matmul.columns, matmul.depth
    found = map(_layout, matrices, (m, k, m, m), (k, n, n, n))
    layouts = tuple(layout for layout in found if layout is not None)
    if len(others) > 1 or len(layouts) < 4 or any(each.is_transposed for each in layouts[2:]):
        return None
    return Gemm(matmul, (*matrices, *biases), layouts, bool(others))


def check(status: int, action: str) -> None:
    if status:
        raise DeviceError(
            f"cuBLASLt could not {action}: status {status}; "
            "mgrt.env.helpers = False does without it"
        )


def _library() -> Any:
    return probing.blas()


class _Descriptor:
    """One of the library's objects on the host. Values have the C types that it documents."""

    def __init__(self, kind: str, arguments: Sequence[Any], attributes: Mapping[int, Any]) -> None:
        create, set_attribute, self._destroy = (
            getattr(_library(), f"cublasLt{kind}{verb}")
            for verb in ("Create", "SetAttribute", "Destroy")
        )
        self._as_parameter_ = c_void_p()
        check(create(byref(self._as_parameter_), *arguments), "describe a product")
        for attribute, value in attributes.items():
            status = set_attribute(self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
            check(status, "describe a product")

    def __int__(self) -> int:
        return self._as_parameter_.value or 0

    def __del__(self) -> None:
        if self._as_parameter_:
            self._destroy(self)


class Call(NamedTuple):
    """A call of `cublasLtMatmul`. It is valid while this object lives."""

    function: int
    arguments: tuple[int, ...]  # all but the stream
    algorithm: bytes
    owners: object


class _Choice(NamedTuple):
    layouts: list[_Descriptor]
    result: _HeuristicResult


class Caller:
    """Makes the library's calls for one product. `symbols` name a step's last arguments."""

    def __init__(self, handle: Handle, matmul: Matmul, symbols: Sequence[Expr], tf32: bool) -> None:
        self.size_count = len(symbols)
        self._handle, self._choices = handle, dict[object, _Choice | None]()
        is_double = matmul.operand_dtype == np.float64
        uses_tf32 = tf32 and matmul.operand_dtype == np.float32
        compute = COMPUTE_64F if is_double else COMPUTE_32F_FAST_TF32 if uses_tf32 else COMPUTE_32F
        self._types = compute, DATA_TYPES["float64" if is_double else "float32"]
        self._zero, self._one = map(ctypes.c_double if is_double else ctypes.c_float, (0, 1))
        self.gemm_at = lru_cache(MOST_REMEMBERED)(
            lambda sizes: as_gemm(matmul.at(dict(zip(symbols, sizes, strict=True))))
        )

    def call(self, gemm: Gemm, arguments: Sequence[int]) -> Call | None:
        """None if the library has no algorithm. The device's context must be current."""
        addresses = gemm.addresses(arguments)
        key = gemm, tuple(min(address & -address, MOST_ALIGNMENT) for address in addresses)
        try:
            choice = self._choices[key]
        except KeyError:
            if len(self._choices) >= MOST_REMEMBERED:
                self._choices.clear()
            choice = self._choices[key] = self._choose(*key)
        if choice is None:
            return None
        operation = self._operation(gemm, addresses[4:])
        a, b, c, d = zip(addresses, map(int, choice.layouts), strict=False)
        alpha, beta = map(ctypes.addressof, (self._one, self._one if gemm.reads_c else self._zero))
        workspace = arguments[0] + -arguments[0] % WORKSPACE_ALIGNMENT, _usable_bytes(gemm)
        words = (self._handle.blas or 0, int(operation), alpha, *a, *b, beta, *c, *d)
        return Call(
            ctypes.cast(_library().cublasLtMatmul, c_void_p).value or 0,
            (*words, ctypes.addressof(choice.result.algo), *workspace),
            bytes(choice.result.algo),
            (self, operation, choice),
        )

    def _operation(self, gemm: Gemm, biases: Sequence[int]) -> _Descriptor:
        a, b = (c_int32(layout.is_transposed) for layout in gemm.layouts[:2])
        attributes: dict[int, Any] = {DESC_TRANSA: a, DESC_TRANSB: b}
        for bias in biases:
            attributes[DESC_EPILOGUE] = c_uint32(EPILOGUE_BIAS)
            attributes[DESC_BIAS_POINTER] = c_void_p(bias)
        return _Descriptor("MatmulDesc", self._types, attributes)

    def _choose(self, gemm: Gemm, alignments: tuple[int, ...]) -> _Choice | None:
        dtypes = [gemm.matmul.operand_dtype] * 2 + [gemm.matmul.result_dtype] * 2
        layouts = [
            _describe_layout(layout, dtype, gemm.matmul.batch)
            for layout, dtype in zip(gemm.layouts, dtypes, strict=True)
        ]
        wishes: dict[int, Any] = {
            PREF_MAX_WORKSPACE_BYTES: c_uint64(_usable_bytes(gemm)),
            # The other schemes round the parts of a split sum to the result's dtype.
            PREF_REDUCTION_SCHEME_MASK: c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE),
        }
        wishes.update(enumerate(map(c_uint32, alignments[:4]), PREF_MIN_ALIGNMENT_A_BYTES))
        # Of a bias, the search looks only at how its address is aligned.
        operation = self._operation(gemm, alignments[4:])
        preference = _Descriptor("MatmulPreference", (), wishes)
        result, count = _HeuristicResult(), c_int32()
        status = _library().cublasLtMatmulAlgoGetHeuristic(
            c_void_p(self._handle.blas),
            *(operation, *layouts, preference),
            *(1, byref(result), byref(count)),
        )
        if status != STATUS_NOT_SUPPORTED:
            check(status, "choose an algorithm")
        return None if status or not count.value or result.state else _Choice(layouts, result)


def _usable_bytes(gemm: Gemm) -> int:
    return int(gemm.matmul.workspace_bytes) - WORKSPACE_ALIGNMENT


def _describe_layout(layout: _Layout, dtype: np.dtype, batch: int) -> _Descriptor:
    shape = c_uint64(layout.rows), c_uint64(layout.columns), c_int64(layout.pitch)
    attributes = {
        LAYOUT_BATCH_COUNT: c_int32(batch),
        LAYOUT_STRIDED_BATCH_OFFSET: c_int64(layout.batch_step),
    }
    return _Descriptor("MatrixLayout", (DATA_TYPES[dtype.name], *shape), attributes)
