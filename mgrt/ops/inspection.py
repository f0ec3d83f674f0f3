"""The Array API's questions about a namespace."""

from __future__ import annotations

from itertools import count
from typing import Any

import numpy as np

from mgrt._core.dtypes import NAMES, as_dtype
from mgrt._core.env import env
from mgrt._core.errors import DeviceError
from mgrt._core.node import CompNode
from mgrt.ops.arguments import Device
from mgrt.ops.dtypes import int64, isdtype


class Inspection:
    """What `mgrt.__array_namespace_info__()` returns. Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        """Which of the standard's optional behaviours there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> CompNode:
        """The node of an array that is made without `device=`."""
        return CompNode("cpu")

    def devices(self) -> tuple[CompNode, ...]:
        """The default node and the first of each GPU. It loads the CUDA driver, if there is one."""
        nodes = [self.default_device()]
        for index in count():
            try:
                nodes.append(CompNode(f"gpu{index}"))
            except DeviceError:
                break
        return tuple(nodes)

    def default_dtypes(self, *, device: Device = None) -> dict[str, np.dtype]:
        """The dtypes of arrays that are made without `dtype=`."""
        return {"real floating": env.default_float, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: Device = None, kind: Any = None) -> dict[str, np.dtype]:
        """The standard's dtypes of a kind, by name. The standard has no half types."""
        standard = (as_dtype(name) for name in NAMES if not name.endswith("float16"))
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
