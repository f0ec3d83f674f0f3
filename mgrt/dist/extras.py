"""The packages of the `dist` extra, which are imported only when they are needed."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from mgrt._core.errors import Error


def require(module: str) -> Any:
    """The module, or an error that says how to get it."""
    try:
        return import_module(module)
    except (ImportError, RuntimeError) as error:  # the second: mpi4py found no MPI library
        remedy = "pip install 'mgrt[dist]', and pip install mpich if the machine has no MPI"
        raise Error(f"cannot import {module} ({error}); {remedy}") from error
