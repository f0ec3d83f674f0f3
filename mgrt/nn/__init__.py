"""Neural-network functions. They hold no parameters, and work on Tensors and Vars alike."""

from mgrt.nn.activations import (
    celu,
    elu,
    gelu,
    glu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    mish,
    relu,
    selu,
    silu,
    softplus,
    softsign,
)
from mgrt.nn.convolution import conv, conv_transpose
from mgrt.nn.layers import attention, dropout, embedding, linear, one_hot
from mgrt.nn.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
)
from mgrt.nn.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    log_softmax,
    normalize,
    rms_norm,
    softmax,
)
from mgrt.nn.pooling import avg_pool, max_pool, upsample_nearest
from mgrt.nn.recurrent import gru, lstm
from mgrt.nn.resizing import resize
from mgrt.ops.primitives.elementwise import sigmoid

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "celu",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "glu",
    "group_norm",
    "gru",
    "hard_sigmoid",
    "hard_swish",
    "huber_loss",
    "instance_norm",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "lstm",
    "max_pool",
    "mish",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "relu",
    "resize",
    "rms_norm",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "upsample_nearest",
]
