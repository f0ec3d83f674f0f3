"""The ways in which NumPy can hold the same values."""

import numpy as np


def _unaligned(values):
    array = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), offset=1)
    array[...] = values
    return array


def _field(values):
    records = np.zeros(values.shape, [("tag", np.uint8), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def _read_only(values):
    array = values.copy()
    array.flags.writeable = False
    return array


WRITABLE_LAYOUTS = {
    "contiguous": np.copy,
    "fortran": lambda values: values.copy(order="F"),
    "strided": lambda values: np.stack([values, values], axis=-1)[..., 0],
    "reversed": lambda values: np.flip(np.flip(values).copy()),
    "swapped": lambda values: values.astype(values.dtype.newbyteorder()),
    "unaligned": _unaligned,
    "field": _field,
}
LAYOUTS = WRITABLE_LAYOUTS | {"read-only": _read_only}
