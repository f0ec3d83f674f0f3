"""The table through which the core reaches the layers above it. `mgrt/__init__.py` fills it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

# (function, specs, sizes, node or None, options) -> Program
compile: Callable[..., Any]
# (executable, graph, operator or value) -> str; (graph) -> str, for the other two
to_json: Callable[..., Any]
to_dot: Callable[..., Any]
to_text: Callable[..., Any]
# (executable, path); (executable) -> what `__reduce__` returns
save: Callable[..., Any]
reduce: Callable[..., Any]
# (the Array API name of an operator or method) -> its function
operator: Callable[..., Any]


def install(**targets: str) -> None:
    """Set hooks to functions named as "module:function", each imported when first called."""
    for hook, target in targets.items():
        globals()[hook] = _lazy(*target.split(":"))


def _lazy(module: str, name: str) -> Callable[..., Any]:
    return lambda *arguments: getattr(import_module(module), name)(*arguments)
