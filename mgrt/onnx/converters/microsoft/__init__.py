"""The operators that ONNX Runtime's optimisers and quantisers write into models.

Each is a composition of standard ones, which the compiler fuses again in its own way. Where a
schema is vague, they follow ONNX Runtime's CPU kernels.
"""

from __future__ import annotations

from collections.abc import Callable

from mgrt.onnx.registry import Function, converter

DOMAIN = "com.microsoft"


def contributed(operator: str, *, outputs: int = 1) -> Callable[[Function], Function]:
    """`converter`, for this domain, which has one version."""
    return converter(f"{DOMAIN}::{operator}", since=1, until=1, outputs=outputs)
