"""Converters, by family. Importing a family registers it, and all of an operator is in one."""

# The commonest first: a model loads families only until it has met all its operators.
FAMILIES = (
    "elementwise",
    "shapes",
    "slicing",
    "layers",
    "reductions",
    "windows",
    "control",
    "resize",
    "indexing",
    "quantized",
    "recurrent",
    "ordering",
    "random",
    "sequences",
    "sampling",
    "signals",
    "microsoft.fused",
    "microsoft.attention",
    "microsoft.quantized",
    "microsoft.blocks",
)
