"""The processor that kernels are written for."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from llvmlite import binding as llvm

from mgrt._core.env import env
from mgrt._core.errors import DeviceError


class Target(NamedTuple):
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    # The bytes of each operand that one 32-bit lane can multiply and add at once, by instruction.
    byte_dots: tuple[int, ...] = ()

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    def can_mask(self, itemsize: int) -> bool:
        """Whether instructions load and store some lanes only: AVX-512's any, and AVX2's words."""
        return self.vector_bytes == 64 or (self.vector_bytes == 32 and itemsize >= 4)


def current_target() -> Target:
    return _target(env.cpu_features)


@cache
def _target(setting: str) -> Target:
    features = llvm.get_host_cpu_features()
    if setting == "avx2":
        if not features.get("avx2"):
            raise DeviceError("cpu_features is 'avx2', but this processor has no AVX2")
        return Target("haswell", "", 32, 16, (2,))
    if features.get("avx512vl"):
        width = 64, 32
    elif features.get("avx2"):
        width = 32, 16
    else:
        width = 16, 32 if features.get("neon") else 16
    has_vnni = features.get("avx512vnni" if width[0] == 64 else "avxvnni")
    dots = () if width[0] == 16 else (4, 2) if has_vnni else (2,)
    return Target(llvm.get_host_cpu_name(), features.flatten(), *width, dots)
