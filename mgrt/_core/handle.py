"""What a node keeps for its operators: the vendor library's handle, and their instances."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from mgrt._core import forking, probing
from mgrt._core.errors import DeviceError

Instance = TypeVar("Instance")


class Handle:
    """Shared by its users: the library's handle is destroyed only after the last has let go."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self._instances: dict[object, Any] = {}
        self._blas: int | None = None
        self._lock = forking.new_lock(threading.RLock)

    @property
    def blas(self) -> int | None:
        """The address of a `cublasLtHandle_t`. None on a CPU, or if cuBLASLt is not installed."""
        if self.node.addressable or (library := probing.blas()) is None:
            return None
        with self._lock:
            if self._blas is None:
                made = ctypes.c_void_p()
                if status := self.node.gpu.call(library.cublasLtCreate, ctypes.byref(made)):
                    raise DeviceError(f"{self.node} could not start cuBLASLt: status {status}")
                weakref.finalize(self, self.node.gpu.call_to_free, library.cublasLtDestroy, made)
                self._blas = made.value
            return self._blas

    def operator(self, make: Callable[[Any], Instance]) -> Instance:
        """This node's one instance of an operator: `make(node)`, called on first use."""
        if make not in self._instances:
            with self._lock:
                if make not in self._instances:
                    self._instances[make] = make(self.node)
        return self._instances[make]

    def __repr__(self) -> str:
        return f"<handle of {self.node}>"
