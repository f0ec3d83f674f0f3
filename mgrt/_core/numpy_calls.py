"""NumPy's own functions, when given our arrays: they see each as `np.asarray` does.

`kind` is the class `Array`, whose module imports this one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mgrt._core.numpy_names import DESCRIBING

_NDARRAY = np.empty(0)

Options = dict[str, Any]


def call_ufunc(kind: type, method: Callable[..., Any], operands: Any, options: Options) -> Any:
    if method.__name__ == "at" and isinstance(operands[0], kind):
        np.asarray(operands[0], copy=False)  # raises for a copy, which `at` would write to
    return method(*_on_host(kind, operands), **_on_host(kind, options))


def call_function(
    kind: type, function: Callable[..., Any], types: Any, arguments: Any, options: Options
) -> Any:
    if function not in DESCRIBING:
        arguments, options = _on_host(kind, arguments), _on_host(kind, options)
    others = [each for each in types if not issubclass(each, kind)]
    return _NDARRAY.__array_function__(function, others, arguments, options)


def _on_host(kind: type, value: Any) -> Any:
    if type(value) is dict:
        return {name: _on_host(kind, item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_on_host(kind, item) for item in value)
    if not isinstance(value, kind):
        return value
    ours: Any = value
    array = np.asarray(ours)
    if not ours.device.addressable:  # a write to this copy would be lost
        array.flags.writeable = False
    return array
