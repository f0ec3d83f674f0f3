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


def remedy(name: str) -> str:
    """What a traced function should call where it called NumPy's function of this name."""
    name = RENAMED.get(name, name)
    if hasattr(__import__(__name__.partition(".")[0]), name):
        return f"use mgrt.{name}"
    return "write it with mgrt's functions, or wrap it with mgrt.define_host_op"
