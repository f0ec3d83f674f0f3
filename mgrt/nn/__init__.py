"""Neural-network functions. They hold no parameters, and work on Tensors and Vars alike."""

from mgrt.nn.activations import gelu, hard_sigmoid, leaky_relu, relu, silu
from mgrt.nn.convolution import conv, conv_transpose
from mgrt.nn.normalization import batch_norm, layer_norm, log_softmax, softmax
from mgrt.nn.pooling import avg_pool, max_pool, upsample_nearest
from mgrt.ops.primitives.elementwise import sigmoid

__all__ = [
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "gelu",
    "hard_sigmoid",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "max_pool",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "upsample_nearest",
]
