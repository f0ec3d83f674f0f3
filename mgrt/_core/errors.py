"""The runtime's own errors. Each also derives from the built-in that a caller would catch."""


class Error(Exception):
    """The base of every error that is mgrt's own."""


class GraphError(Error, ValueError):
    """A program, or an argument of one, is not valid."""


class ModelError(Error, ValueError):
    """A model cannot be read, or uses something that mgrt lacks."""


class DeviceError(Error, RuntimeError):
    """A device is missing, or has failed."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation was refused."""
