"""The runtime's own errors. Each also derives from the built-in that a caller would catch."""

from typing import Any


class Error(Exception):
    """The base of every error that is mgrt's own."""

    # Where in a graph it arose, if it did.
    operator: Any = None
    trackers: tuple[Any, ...] = ()
    forward_trackers: tuple[Any, ...] = ()


class GraphError(Error, ValueError):
    """A program, or an argument of one, is not valid."""


class AxisError(GraphError, IndexError):
    """An array has no such axis. The Array API asks for an IndexError, and NumPy's is both."""


class ModelError(Error, ValueError):
    """A model cannot be read, or uses something that mgrt lacks."""


class DeviceError(Error, RuntimeError):
    """A device is missing, or has failed."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation was refused. `limit` is None unless it was one of mgrt's that refused it."""

    def __init__(
        self,
        message: str,
        limit: int | None = None,
        in_use: int | None = None,
        requested: int | None = None,
    ) -> None:
        super().__init__(message)
        self.limit, self.in_use, self.requested = limit, in_use, requested
