"""Which of mgrt's functions answers to each of NumPy's."""

import numpy as np

# The ufuncs behind NumPy's operators, which hand over to mgrt's functions of these names.
OPERATORS = {
    getattr(np, name): name
    for name in (
        *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "matmul"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
        *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
    )
}

# NumPy's functions that read no elements.
DESCRIBING = {
    *(np.can_cast, np.iscomplexobj, np.isrealobj, np.ndim, np.result_type, np.shape, np.size)
}

# Where NumPy's customary name is not the Array API's. These are hints in errors, not aliases.
RENAMED = {
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "arccos": "acos",
    "arccosh": "acosh",
    "arcsin": "asin",
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctan2": "atan2",
    "arctanh": "atanh",
    "around": "round",
    "array": "asarray",
    "bool_": "bool",
    "concatenate": "concat",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "dot": "matmul",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "mod": "remainder",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
    "transpose": "permute_dims",
    "true_divide": "divide",
    "unique": "unique_values",
}


# What to write for those that are a short expression in mgrt, by their names within `numpy`.
SPELLED = {
    "add.at": "mgrt.add_at",
    "allclose": "mgrt.isclose(a, b).all()",
    "append": "mgrt.concat",
    "argpartition": "mgrt.top_k",
    "argwhere": "mgrt.stack(mgrt.nonzero(x), 1)",
    "array_equal": "(a == b).all()",
    "ascontiguousarray": "x.copy()",
    "average": "(x * weights).sum() / weights.sum()",
    "column_stack": "mgrt.stack(vectors, 1)",
    "copy": "x.copy()",
    "correlate": "mgrt.convolve(a, v[::-1], mode)",
    "deg2rad": "x * (mgrt.pi / 180)",
    "digitize": "mgrt.searchsorted(bins, x, 'right')",
    "fill_diagonal": "i = mgrt.arange(n); x[i, i] = value",
    "flatnonzero": "mgrt.nonzero(x.ravel())[0]",
    "hstack": "mgrt.concat",
    "identity": "mgrt.eye",
    "inner": "mgrt.vecdot",
    "linalg.norm": "mgrt.vector_norm",
    "nanmean": "mgrt.where(x == x, x, 0).sum() / (x == x).sum()",
    "nansum": "mgrt.where(x == x, x, 0).sum()",
    "partition": "mgrt.top_k",
    "percentile": "mgrt.quantile(x, q / 100)",
    "rad2deg": "x * (180 / mgrt.pi)",
    "ravel": "x.ravel()",
    "vstack": "mgrt.concat, or mgrt.stack for vectors",
}
_PACKAGES = {
    "linalg": "it has vector_norm, cross, outer and trace, and NumPy's linalg takes Tensors",
    "fft": "NumPy's fft takes Tensors, and mgrt.define_host_op brings it into a compiled function",
}


def _counterpart(name: str) -> str | None:
    return f"mgrt.{RENAMED[name]}" if name in RENAMED else SPELLED.get(name)


def hint(name: str) -> str:
    """The end of the error for a name of NumPy's that mgrt lacks."""
    if name in _PACKAGES:
        return f"; {_PACKAGES[name]}"
    return f"; use {ours}" if (ours := _counterpart(name)) else ""


def remedy(name: str) -> str:
    """What a traced function should call where it called NumPy's function of this name."""
    if ours := _counterpart(name) or _counterpart(f"linalg.{name}"):
        return f"use {ours}"
    if hasattr(__import__(__name__.partition(".")[0]), name):
        return f"use mgrt.{name}"
    return "write it with mgrt's functions, or wrap it with mgrt.define_host_op"
