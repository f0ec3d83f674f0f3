"""Pieces that several shape rules share."""

from __future__ import annotations

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt.kernel import Index

Inferred = tuple[Index, np.dtype]


def common_dtype(*values: Value) -> np.dtype:
    """The one dtype of the operands. Promotion is the caller's job."""
    if any(value.dtype != values[0].dtype for value in values):
        raise GraphError(f"expected one dtype, got {', '.join(str(v.dtype) for v in values)}")
    return values[0].dtype
