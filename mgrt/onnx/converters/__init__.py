"""Converters, by family. Importing a family registers it."""

from mgrt.onnx.converters import (
    control,
    elementwise,
    layers,
    reductions,
    resize,
    shapes,
    slicing,
    windows,
)

__all__ = [
    "control",
    "elementwise",
    "layers",
    "reductions",
    "resize",
    "shapes",
    "slicing",
    "windows",
]
