"""Plain NumPy versions of the functions that NumPy lacks."""

import math

import numpy as np

erf = np.vectorize(math.erf, otypes=[float])


def nextafter(x, towards):
    return np.where(x == towards, towards, np.nextafter(x, towards))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def layer_norm(x, weight=1, bias=0, axis=-1, eps=1e-5):
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt(x.var(axis, keepdims=True) + eps) * weight + bias


def batch_norm(x, mean, variance, weight=1, bias=0, eps=1e-5):
    return np.moveaxis(
        (np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + eps) * weight + bias, -1, 1
    )


def _each(value, rank):
    return [value] * rank if isinstance(value, int) else list(value)


def _pairs(padding, rank):
    return [_each(entry, 2) for entry in _each(padding, rank)]


def _tap(tap, stride, dilation, counts):
    """The elements that one tap of a window meets at all its places."""
    spans = zip(tap, stride, dilation, counts, strict=True)
    return (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, s, d, n in spans))


def _padded(x, pairs, value=0):
    return np.pad(x, [(0, 0), (0, 0), *pairs], constant_values=value)


def _windows(x, window, stride, dilation):
    """(*taps, batch, channel, *places)."""
    stride, dilation = _each(stride, len(window)), _each(dilation, len(window))
    spans = zip(x.shape[2:], window, stride, dilation, strict=True)
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in spans]
    return np.stack([x[_tap(tap, stride, dilation, counts)] for tap in np.ndindex(*window)])


def _with_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def conv(x, weights, bias=None, *, stride=1, padding=0, dilation=1, groups=1):
    windows = _windows(_padded(x, _pairs(padding, x.ndim - 2)), weights.shape[2:], stride, dilation)
    flat = weights.reshape(*weights.shape[:2], len(windows))
    by_group = zip(np.split(windows, groups, 2), np.split(flat, groups), strict=True)
    return _with_bias(
        np.concatenate([np.einsum("tni...,oit->no...", *p) for p in by_group], 1), bias
    )


def conv_transpose(
    x, weights, bias=None, *, stride=1, padding=0, output_padding=0, dilation=1, groups=1
):
    rank, window = x.ndim - 2, weights.shape[2:]
    stride, dilation, extra = (_each(v, rank) for v in (stride, dilation, output_padding))
    spans = zip(x.shape[2:], window, stride, dilation, extra, strict=True)
    sizes = [(n - 1) * s + (k - 1) * d + 1 + e for n, k, s, d, e in spans]
    y = np.zeros((len(x), weights.shape[1] * groups, *sizes))
    for tap in np.ndindex(*window):
        by_group = zip(np.split(x, groups, 1), np.split(weights[(..., *tap)], groups), strict=True)
        terms = [np.einsum("ni...,io->no...", *pair) for pair in by_group]
        y[_tap(tap, stride, dilation, x.shape[2:])] += np.concatenate(terms, 1)
    kept = (slice(a, n - b) for n, (a, b) in zip(sizes, _pairs(padding, rank), strict=True))
    return _with_bias(y[(..., *kept)], bias)


def _pool(x, window, fill, stride=None, padding=0, dilation=1, ceil_mode=False):
    """The windows, with `fill` in the padding and NaN where they hang over that."""
    rank = x.ndim - 2
    window, pairs = _each(window, rank), _pairs(padding, rank)
    stride = _each(stride or window, rank)
    padded = _padded(x.astype(float), pairs, fill)
    if not ceil_mode:
        return _windows(padded, window, stride, dilation)
    windows = _windows(
        _padded(padded, [(0, s - 1) for s in stride], np.nan), window, stride, dilation
    )
    starts = zip(x.shape[2:], pairs, stride, strict=True)
    return windows[(..., *(slice(math.ceil((n + pair[0]) / s)) for n, pair, s in starts))]


def max_pool(x, window, **options):
    return np.nanmax(_pool(x, window, -np.inf, **options), 0)


def avg_pool(x, window, *, count_include_pad=True, **options):
    return np.nanmean(_pool(x, window, 0 if count_include_pad else np.nan, **options), 0)


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def group_norm(x, groups):
    return layer_norm(x.reshape(len(x), groups, -1)).reshape(x.shape)


def attention(q, k, v, causal=False):
    if q.ndim > 2:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return np.exp(log_softmax(scores)) @ v


def threefry(key, counter):
    keys = [key.astype(np.uint32), (key >> 32).astype(np.uint32)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = counter.astype(np.uint32) + keys[0], (counter >> 32).astype(np.uint32) + keys[1]
    for done, bits in enumerate(([13, 15, 26, 6, 17, 29, 16, 24] * 3)[:20], 1):
        a = a + b
        b = (b << bits | b >> (32 - bits)) ^ a
        if done % 4 == 0:
            a, b = a + keys[done // 4 % 3], b + keys[(done // 4 + 1) % 3] + done // 4
    return a.astype(np.uint64) | b.astype(np.uint64) << 32
