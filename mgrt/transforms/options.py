"""The options of a graph."""

from __future__ import annotations

from typing import Any

from mgrt._core.errors import GraphError


class GraphOptions:
    """Settings that are read when a graph is compiled.

    `opt_level` 0 gives each operator its own kernel; 1 and 2 fuse them.
    """

    __slots__ = ("opt_level",)
    opt_level: int

    def __init__(self, **options: Any) -> None:
        for name, value in {"opt_level": 2, **options}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__slots__:
            known = ", ".join(self.__slots__)
            raise GraphError(f"there is no graph option {name!r}; the options are: {known}")
        if type(value) is not int or not 0 <= value <= 2:
            raise GraphError(f"opt_level must be 0, 1 or 2, got {value!r}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"GraphOptions(opt_level={self.opt_level})"
