"""The case table: for each operator, its inputs and what NumPy makes of them.

An input is written as `dtype[shape]`, then any of these words:
`strided` (reversed and with gaps), `special` (with NaN, infinities, zeros or an integer's limits),
`positive`, `small` (integers below 4) and `constant` (captured, not passed). The size `n` varies.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import references
from ml_dtypes import bfloat16

import mgrt
from mgrt import nn
from mgrt.ops.primitives import bits, elementwise, movement
from mgrt.ops.primitives.checks import refusal

DTYPES = {
    "bool": np.dtype(bool),
    "bf16": np.dtype(bfloat16),
    **{
        f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "iu" for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}


def is_float(dtype):
    return dtype.kind not in "biu"


def shape_of(text, n):
    return tuple(n if size == "n" else int(size) for size in re.findall(r"[\[,](\w+)", text))


def make_input(text, n, rng):
    dtype, shape, words = DTYPES[text.partition("[")[0]], shape_of(text, n), text.split()
    count = math.prod(shape)
    if is_float(dtype):
        values, special = rng.standard_normal(count), [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1]
    elif dtype.kind == "b":
        values, special = rng.integers(0, 2, count), [0, 1]
    else:
        limits, bound = np.iinfo(dtype), 4 if "small" in words else 40
        values = rng.integers(max(limits.min, 1 - bound), bound, count)
        special = [limits.min, limits.max, 0, 1, -1 if limits.min else 2]
    values = (abs(values) if "positive" in words else values).astype(dtype)
    if "special" in words:
        chosen = rng.random(count) < (0.5 if len(shape) < 2 else 0.05)
        values[chosen] = rng.choice(np.array(special, dtype), chosen.sum())
    values = values.reshape(shape)
    if "strided" in words:
        spaced = np.empty((*shape[::-1], 2), dtype)[..., 0].T[::-1]
        spaced[...] = values
        return spaced
    return values


@dataclass
class Case:
    name: str
    function: Callable
    reference: Callable
    inputs: tuple[str, ...]
    # Floats need only be close, to a reference that is given float64. The result has this dtype.
    rounds_to: np.dtype | None = None
    full: bool = False  # left to `make test-full`

    def __str__(self):
        return "-".join([self.name, *self.inputs]).replace(" ", "_")

    def arrays(self, n):
        """The inputs. Those that do not depend on `n` are the same every time."""
        return [make_input(text, n, np.random.default_rng(i)) for i, text in enumerate(self.inputs)]

    def expected(self, arrays):
        if self.rounds_to is not None:
            arrays = [array.astype(np.float64) for array in arrays]
        with np.errstate(all="ignore"):
            result = np.asarray(self.reference(*arrays))
            return result if self.rounds_to is None else result.astype(self.rounds_to)


CASES: list[Case] = []


def exact(name, function, reference, *inputs, full=False):
    CASES.append(Case(name, function, reference, inputs, full=full))


def close(name, function, reference, *inputs, dtype=None, full=False):
    dtype = DTYPES[dtype or inputs[0].partition("[")[0]]
    CASES.append(Case(name, function, reference, inputs, dtype, full))


def both(add, name, function, *inputs, **options):
    """A row whose `function(namespace, *arrays)` serves for mgrt and for NumPy."""
    add(name, partial(function, mgrt), partial(function, np), *inputs, **options)


def same(add, name, *inputs, full=False, result=None, **options):
    """A row for a function that NumPy has under the same name."""
    label = name + "".join(f",{key}={value}" for key, value in options.items())
    extra = {"dtype": result} if result else {}
    both(add, label, lambda xp, *xs: getattr(xp, name)(*xs, **options), *inputs, full=full, **extra)


# Elementwise: every dtype that makes sense, of which `make test` takes those that are named.

FLOATS = "f16 bf16 f32 f64"
INTEGERS = "i8 i16 i32 i64 u8 u16 u32 u64"
NUMBERS = f"{FLOATS} {INTEGERS}"


def sweep(add, names, arity, dtypes, quick):
    for name in names.split():
        for dtype in dtypes.split():
            inputs = [f"{dtype}[n] special"] + [f"{dtype}[67,1] special"] * (arity - 1)
            same(add, name, *inputs, full=dtype not in quick.split())


sweep(exact, "add multiply", 2, f"bool {NUMBERS}", "bool bf16 f32 i8")
sweep(exact, "subtract", 2, NUMBERS, "f16 u8")
sweep(exact, "divide", 2, NUMBERS, "f32 i16")
sweep(exact, "floor_divide remainder fmod", 2, f"f32 f64 {INTEGERS}", "f32 i32 u8")
sweep(exact, "negative positive square", 1, NUMBERS, "f32")
sweep(exact, "abs", 1, f"bool {NUMBERS}", "f32 i8")
sweep(exact, "sign", 1, f"f16 f32 f64 {INTEGERS}", "f32 u8")
sweep(exact, "reciprocal sqrt", 1, FLOATS, "f32")
sweep(exact, "floor ceil trunc round", 1, f"{FLOATS} i32", "f32")
sweep(exact, "isnan isinf isfinite signbit", 1, f"{FLOATS} i32", "f32")
sweep(exact, "copysign", 2, FLOATS, "f64")
sweep(exact, "equal not_equal less less_equal greater greater_equal", 2, NUMBERS, "f32")
sweep(exact, "equal less", 2, "bool", "bool")
sweep(exact, "logical_and logical_or logical_xor", 2, "bool f32 i8", "bool")
sweep(exact, "logical_not", 1, "bool f32 i8", "f32")
sweep(exact, "bitwise_and bitwise_or bitwise_xor", 2, f"bool {INTEGERS}", "i16")
sweep(exact, "bitwise_invert", 1, f"bool {INTEGERS}", "bool u32")
sweep(exact, "bitwise_left_shift bitwise_right_shift", 2, INTEGERS, "i32 u8")
sweep(exact, "maximum minimum", 2, f"bool {INTEGERS}", "bool i64")
sweep(close, "maximum minimum hypot pow atan2 logaddexp", 2, FLOATS, "f32")
sweep(close, "exp expm1 log log1p log2 log10 sin cos tan asin acos atan", 1, FLOATS, "f32")
sweep(close, "sinh cosh tanh asinh acosh atanh", 1, FLOATS, "f32")
for dtype in FLOATS.split():
    x = f"{dtype}[3,n] special"
    row = partial(close, full=dtype not in ("f32", "f16"))
    # Between equal zeros, NumPy's float16 departs from C and from its other dtypes.
    exact("nextafter", mgrt.nextafter, references.nextafter, x, f"{dtype}[20,1,1] special")
    row("erf", mgrt.erf, references.erf, x)
    row("sigmoid", mgrt.sigmoid, references.sigmoid, x)
    row("relu", nn.relu, lambda x: np.maximum(x, 0), x)
    row("leaky_relu", nn.leaky_relu, lambda x: np.where(x < 0, x / 100, x), x)
    row("silu", nn.silu, lambda x: x * references.sigmoid(x), x)
    row("hard_sigmoid", nn.hard_sigmoid, lambda x: np.clip(x / 6 + 0.5, 0, 1), x)
    row("hard_swish", nn.hard_swish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1), x)
    row("elu", partial(nn.elu, alpha=0.5), lambda x: np.where(x > 0, x, np.expm1(x) / 2), x)
    row("softplus", nn.softplus, lambda x: np.logaddexp(x, 0), x)
    row("gelu", nn.gelu, lambda x: x * (1 + references.erf(x / 2**0.5)) / 2, x)
close(
    "gelu,approximate",
    partial(nn.gelu, approximate=True),
    lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "f32[n]",
)
close("multiply_add", elementwise.multiply_add, lambda a, b, c: a * b + c, *["f32[n]"] * 3)
same(exact, "pow", "i32[n] special", "i32[9,1] positive")
same(exact, "pow", "u64[n] special", "u64[9,1] special")
for power in (-1, 0, 0.5, 1, 2, 3, 4, 2.5):
    both(close, f"pow,{power}", lambda xp, x, p=power: xp.pow(x, p), "f32[n]")
both(exact, "integer_by_constants", lambda xp, x: x**5 // 7 % -3 + (x >> 2) + (x << 40), "i32[n]")
same(exact, "where", "bool[n]", "f32[3,1] special", "i8[]")
same(exact, "where", "f32[n] special", "bool[n]", "bool[n]")
same(exact, "clip", "i32[4,n]", "i32[n]", "i8[]")
both(close, "clip,constants", lambda xp, x: xp.clip(x, -0.5, 0.25), "f32[n] special")
both(close, "clip,above", lambda xp, x: xp.clip(x, max=0.25), "f64[n] special")

both(exact, "clip,beyond", lambda xp, x: xp.clip(x, -500, 7), "i8[n] special")
for decimals in (2, -1):
    both(
        close, f"round,{decimals}", lambda xp, x, d=decimals: xp.round(x * 50, d), "f64[n] special"
    )
same(exact, "round", "i32[n]", decimals=-1)
same(exact, "isclose", "f32[n] special", "f32[9,1] special", rtol=0.5, equal_nan=True)
same(exact, "nan_to_num", "f16[n] special", neginf=-7)
exact("threefry", bits.threefry, references.threefry, "u64[n] special", "u64[3,1] special")

# Layouts and promotion

for shapes in (
    ("f32[]", "f32[]"),
    ("f32[0]", "f32[1]"),
    ("f32[3,0,2]", "f32[2]"),
    ("f32[n,5] strided", "f32[n,5]"),
    ("f32[2,1,n]", "f32[3,1] strided"),
    ("f32[n,1]", "f32[n]"),
    ("f32[n,16]", "f32[16] constant"),
    ("f32[301,257]", "f32[301,257] strided"),
    ("i8[n]", "u8[n]"),
    ("i32[n]", "f32[n]"),
    ("bool[n]", "f16[]"),
    ("i64[n]", "u64[n]"),
):
    same(exact, "add", *shapes)
same(exact, "less", "i64[n] special", "u64[9,1] special")
both(exact, "weak", lambda xp, x: (3 - x) * 2, "u8[n]")
both(exact, "weak", lambda xp, x: x / 0.1, "f16[n]")
both(exact, "weak", lambda xp, x: x * 0.1, "i16[n]")
both(exact, "compare_out_of_range", lambda xp, x: (x > -1) & (x != 300) & (x > 7), "u8[n] special")
both(exact, "compare_out_of_range", lambda xp, x: (x > -1) & (x < 2**63 + 5), "u64[n] special")
both(exact, "lists", lambda xp, x: xp.add([[1], [2]], x) * [0.5], "f32[n]")
same(close, "exp", "i16[n] small", result="f32")
for source in DTYPES:
    for target in DTYPES:
        quick = (source, target) in [("f32", "i32"), ("f64", "f16"), ("f32", "bf16"), ("u8", "f32")]
        fits = not is_float(DTYPES[source]) or DTYPES[target].kind not in "iu"
        both(
            exact,
            f"astype,{target}",
            lambda xp, x, dtype=DTYPES[target]: xp.astype(x, dtype),
            f"{source}[n] {'special' if fits else 'positive'}",
            full=not quick,
        )

# Creation. Each has an input, for its size and its device.

for name, make in {
    "zeros": lambda xp, n, on: xp.zeros((n, 2), dtype=xp.int8, device=on),
    "ones": lambda xp, n, on: xp.ones(n, dtype=xp.float32, device=on),
    "full": lambda xp, n, on: xp.full((0, n), True, device=on),
    "arange": lambda xp, n, on: xp.arange(n, device=on),
    "arange,down": lambda xp, n, on: xp.arange(2 * n, 3, -3, dtype=xp.int32, device=on),
    "arange,floats": lambda xp, n, on: xp.arange(0.5, 4, 0.25, dtype=xp.float32, device=on),
    "eye": lambda xp, n, on: xp.eye(n, 7, k=-2, dtype=xp.float32, device=on),
    "asarray": lambda xp, n, on: xp.asarray([[1, n], [True, 4]], device=on),
}.items():
    both(exact, name, lambda xp, x, make=make: make(xp, x.shape[0], x.device), "f32[n]")
both(close, "linspace", lambda xp, x: xp.linspace(-1, 2.5, x.shape[0], device=x.device), "f32[n]")
both(close, "linspace,arrays", lambda xp, x, y: xp.linspace(x, y, 3), "f32[n]", "f32[3,1]")
both(close, "linspace,open", lambda xp, x: xp.linspace(0, 1, 5, endpoint=False), "f32[1]")
same(exact, "zeros_like", "f16[2,n]")
same(exact, "ones_like", "bool[]")
same(exact, "full_like", "i16[n]", fill_value=-7)
same(exact, "tril", "f32[2,n,7] special", k=-1)
same(exact, "triu", "bool[5,n]", k=2)
both(exact, "meshgrid", lambda xp, *xs: xp.stack(xp.meshgrid(*xs)), "i8[n]", "i8[3]", "i8[2]")

# Manipulation

for name, function, *inputs in [
    ("reshape", lambda xp, x: xp.reshape(x, (3, -1, 2)), "f32[n,6]"),
    ("reshape", lambda xp, x: xp.reshape(x, (-1,)), "i16[4,n] strided"),
    ("reshape", lambda xp, x: xp.reshape(x, (2, 0, 5)), "f32[0,3]"),
    ("permute_dims", lambda xp, x: xp.permute_dims(x, (2, 0, -2)), "f32[3,n,18]"),
    ("matrix_transpose", lambda xp, x: xp.matrix_transpose(x), "f64[2,n,35]"),
    ("moveaxis", lambda xp, x: xp.moveaxis(x, (0, -1), (2, 0)), "u8[2,3,n,5]"),
    ("swapaxes", lambda xp, x: xp.swapaxes(x, 0, -1), "f32[2,n,3]"),
    ("diagonal", lambda xp, x: xp.diagonal(x, -2, 2, 0), "f32[n,2,9]"),
    ("diag", lambda xp, x: xp.diag(x, 2), "f32[n] special"),
    ("trace", lambda xp, x: xp.trace(x, 1), "i8[n,7]"),
    ("outer", lambda xp, a, b: xp.outer(a, b), "f32[n]", "i8[2,3]"),
    ("unravel_index", lambda xp, x: xp.stack(xp.unravel_index(x, (2, 4, 5))), "u8[n]"),
    ("broadcast_to", lambda xp, x: xp.broadcast_to(x, (2, x.shape[0], 3)), "bf16[n,1]"),
    ("expand_dims", lambda xp, x: xp.expand_dims(x, axis=(0, -1)), "f32[n]"),
    ("squeeze", lambda xp, x: xp.squeeze(x, axis=(0, 2)), "f32[1,n,1]"),
    ("flip", lambda xp, x: xp.flip(x), "f32[3,n]"),
    ("flip", lambda xp, x: xp.flip(x, axis=0), "f32[0,2]"),
    ("concat", lambda xp, *xs: xp.concat(xs, axis=-1), "f32[2,n]", "f32[2,0]", "i8[2,5] strided"),
    ("concat,flat", lambda xp, *xs: xp.concat(xs, axis=None), "bool[2,n]", "bool[]"),
    ("concat,many", lambda xp, x: xp.concat([x + i for i in range(19)]), "i32[n]"),
    ("stack,many", lambda xp, x: xp.stack([x[::-1] + i for i in range(11)], 1), "f32[n,2]"),
    ("stack", lambda xp, *xs: xp.stack(xs, axis=-1), "f16[n]", "f16[n]", "f16[n]"),
    ("unstack", lambda xp, x: xp.subtract(*xp.unstack(x, axis=1)), "f32[n,2]"),
    ("split", lambda xp, x: xp.concat(xp.split(x, 3, axis=1)[::-1]), "f32[n,6]"),
    ("split,indices", lambda xp, x: xp.concat(xp.split(x, [2, -1, 99])[::-1]), "f32[n]"),
    ("tile", lambda xp, x: xp.tile(x, (2, 1, 3)), "f32[2,n]"),
    ("tile,last", lambda xp, x: xp.tile(x, (2,)), "i64[n,1]"),
    ("repeat", lambda xp, x: xp.repeat(x, 3, axis=1), "f32[2,n,2]"),
    ("repeat,flat", lambda xp, x: xp.repeat(x, 2), "u8[n,2]"),
    ("repeat,each", lambda xp, x: xp.repeat(x, [2, 0, 1], axis=1), "f32[n,3]"),
    ("roll", lambda xp, x: xp.roll(x, (3, -8), axis=(0, 1)), "f32[n,5]"),
    ("roll,data", lambda xp, x, shift: xp.roll(x, shift, 1), "f32[2,n]", "i8[]"),
    ("roll,flat", lambda xp, x: xp.roll(x, 4), "i16[n,2] strided"),
    ("broadcast_arrays", lambda xp, *xs: xp.stack(xp.broadcast_arrays(*xs)), "u8[n]", "u8[2,1]"),
    ("along", lambda xp, x, i: xp.take_along_axis(x, i, axis=1), "f32[n,4,3]", "i32[n,9,1] small"),
    ("getitem", lambda xp, x, i, j: x[i, :, j], "f32[4,n,5]", "i64[3,1] small", "u8[n] small"),
    ("take", lambda xp, x, i: xp.take(x, i, axis=0), "f32[40,24]", "i64[2,n]"),
    ("take,last", lambda xp, x, i: xp.take(x, i, axis=-1), "f16[n,4]", "i8[21] small"),
    ("take,flat", lambda xp, x, i: xp.take(x, i), "i32[2,n] strided", "u64[] small"),
    ("pad", lambda xp, x: xp.pad(x, ((1, 0), (2, 17)), constant_values=3), "f32[2,n]"),
    ("pad,values", lambda xp, x: xp.pad(x, 1, constant_values=((1, 2), (3, 4))), "i8[2,n]"),
    ("pad,array", lambda xp, x, y: xp.pad(x, 2, constant_values=y), "f32[n]", "f32[2]"),
    ("pad,empty", lambda xp, x: xp.pad(x, (1, 2)), "f32[0]"),
    *(
        (f"pad,{mode}", lambda xp, x, m=mode: xp.pad(x, ((7, 1), (0, 2), (3, 4)), m), "f32[3,1,n]")
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ),
]:
    both(exact, name, function, *inputs)


def _with_slice_written(xp, x, new):
    result = xp.asarray(x, copy=True)
    result[::-2, 1:] = new
    return result


def _written(xp, x, key, new):
    result = xp.asarray(x, copy=True)
    result[key] = new
    return result


def _added_at(xp, x, indices, new):
    result = xp.asarray(x, copy=True)
    (np.add.at if xp is np else mgrt.add_at)(result, (indices, slice(1, None)), new)
    return result


def _put_along(xp, x, indices, new):
    result = xp.asarray(x, copy=True)
    xp.put_along_axis(result, indices, new, 1)
    return result


def _wrong_branch(value, limit):
    return ValueError("the wrong branch ran")


def _branch_that_cannot_run(x):
    attributes = (x.shape, x.dtype, _wrong_branch)
    return mgrt.cond(mgrt.any(x > 100), lambda: movement.fail.apply((), attributes), lambda: -x)


both(exact, "setitem", _with_slice_written, "f32[5,n]", "f32[3,1]")
both(exact, "setitem,mask", _written, "f32[n,3]", "bool[n]", "f32[3]")
both(exact, "setitem,indices", _written, "i16[4,3] strided", "i64[n] small", "i16[n,1]")
both(exact, "add_at", _added_at, "f32[4,3] strided", "i64[n] small", "f32[n,1]")
both(exact, "put_along_axis", _put_along, "f32[n,4]", "i32[n,2] small", "f32[2]")
exact("cond", _branch_that_cannot_run, np.negative, "f32[n]")

# Reductions

for x, axis in [
    ("f32[n]", None),
    ("f32[5,n]", -1),
    ("f32[n,37]", 0),
    ("f32[3,n,2] strided", (0, 2)),
    ("f32[n,3,17] special", 1),
    ("f32[]", None),
    ("f32[4,n]", ()),
    ("f64[2,n]", 1),
    ("f16[n,300]", 1),
    ("bf16[700,n]", 0),
]:
    for name in ("sum", "max", "mean", "var", "min", "std"):
        same(close, name, x, axis=axis, keepdims=name == "max", full=name in ("min", "std"))
same(close, "sum", "f32[300007] positive")
same(close, "min", "f32[7,n] special", axis=1)
same(close, "std", "f32[n,5]", axis=0, correction=1)
same(close, "prod", "f32[n,5]", axis=1)
same(close, "mean", "i32[n,5]", axis=0, result="f64")
same(close, "mean", "f32[0,3]", axis=0)
for name in ("sum", "prod", "any", "all"):
    same(exact, name, "f32[0,3]", axis=0)
    same(exact, name, "bool[n,2]", axis=1)
    same(exact, name, "u8[3,n] special", axis=1, keepdims=True)
same(exact, "sum", "i32[n] special", dtype=np.int8)
same(exact, "max", "i16[n,3]", axis=0)
same(exact, "min", "bool[3,n]", axis=0)
same(exact, "max", "f32[0,3]", axis=1)
for name in ("argmax", "argmin"):
    same(exact, name, "f32[9,n] special", axis=1)
    same(exact, name, "i8[n,6] small", axis=0, keepdims=True)
    same(exact, name, "f16[3,n] strided", keepdims=True)

same(close, "mean", "i8[n,5]", axis=0, dtype=np.float32, result="f32")
for order in (2, 1, 0, np.inf, 3.5):
    ours, theirs = (partial(m.vector_norm, axis=-1, ord=order) for m in (mgrt, np.linalg))
    close(f"vector_norm,{order}", ours, theirs, "f32[3,n]")
close("logsumexp", partial(mgrt.logsumexp, axis=0), np.logaddexp.reduce, "f32[n,40] special")
same(close, "median", "f32[3,n,2]", axis=(0, 1), keepdims=True)
same(close, "quantile", "f16[n,3]", q=[0, 0.3, 1], axis=0)
same(exact, "count_nonzero", "f32[n,9] special", axis=0)

# Running totals, sorting and searching

same(close, "cumulative_sum", "f32[3,n]", axis=1)
same(exact, "cumulative_sum", "bool[n,5]", axis=0, include_initial=True)
same(exact, "cumulative_prod", "i8[n] small", include_initial=True)
same(exact, "diff", "f32[n,4] special", axis=0, n=2)
both(
    exact,
    "diff,ends",
    lambda xp, x, y: xp.diff(x, prepend=y, append=True),
    "bool[2,n]",
    "bool[2,3]",
)
same(exact, "sort", "f32[3,n] special", stable=True)
same(exact, "argsort", "i8[n,3] small", axis=0, stable=True)
exact(
    "argsort,descending",
    partial(mgrt.argsort, descending=True),
    lambda x: np.argsort(-x, stable=True),
    "i32[2,n] small",
)
both(
    exact,
    "searchsorted",
    lambda xp, x, y: xp.searchsorted(xp.sort(x), y, side="right"),
    "f32[n] special",
    "f32[2,n] special",
)
same(exact, "isin", "f32[2,n] special", "f32[9] special")
same(exact, "isin", "i8[n]", "i32[0]", invert=True)
same(exact, "isin", "i64[n] special", "u64[9] special")
for largest in (True, False):
    exact(
        f"top_k,{largest}",
        lambda x, largest=largest: mgrt.top_k(x, 3, 0, largest=largest).indices,
        lambda x, sign=1 - 2 * largest: np.argsort(sign * x, 0, stable=True)[:3],
        "i32[n,2] small",
    )
both(exact, "histogram", lambda xp, x: xp.histogram(x, 7, (-1, 1))[0], "f32[2,n] special")
both(exact, "histogram,edges", lambda xp, x: xp.histogram(x, [-9, 0, 0, 3, 30])[0], "i8[n]")
both(
    close,
    "histogram,density",
    lambda xp, x: xp.histogram(x, density=True)[0],
    "i16[n]",
    dtype="f64",
)
both(
    close, "interp", lambda xp, x, a, b: xp.interp(x, xp.sort(a), b, 9), "f32[2,n]", *["f32[n]"] * 2
)
exact("refuse", lambda x: x + refusal(x < 0, "negative"), np.int64, "i32[n] small positive")

# Sizes that depend on data

both(exact, "nonzero", lambda xp, x: xp.stack(xp.nonzero(x)), "i8[3,n] small")
both(exact, "getitem,mask", lambda xp, x: x[x[..., 0] > 0] * 2, "f32[2,n,3]")
both(exact, "unique_all", lambda xp, x: xp.concat(xp.unique_all(x), axis=None), "i64[2,n]")
both(exact, "getitem,bounds", lambda xp, x, i: x[i : i - 3 : -1], "f32[n]", "i8[] small")
same(exact, "bincount", "u8[n]", minlength=3)
both(exact, "bincount,weights", lambda xp, x, w: xp.bincount(x, w), "u8[n] small", "f64[n]")
both(exact, "repeat,counts", lambda xp, x, n: xp.repeat(x, n), "f32[n]", "i32[n] small positive")

for x, axis in [("f32[3,n]", -1), ("f32[2,n,5]", 1), ("f16[n,40]", 1), ("f32[2,0]", 1)]:
    reference = partial(references.log_softmax, axis=axis)
    close("log_softmax", partial(nn.log_softmax, axis=axis), reference, x)
    close("softmax", partial(nn.softmax, axis=axis), lambda x, f=reference: np.exp(f(x)), x)
close("softmax", nn.softmax, lambda x: np.exp(references.log_softmax(x)), "f32[40,n] special")


def layer(name, *inputs, full=False, **options):
    label = name + "".join(f",{key}={value}" for key, value in options.items())
    function, reference = (partial(getattr(m, name), **options) for m in (nn, references))
    close(label, function, reference, *inputs, full=full)


layer("layer_norm", "f32[n,50]", "f32[50] constant", "f32[50] constant")
layer("layer_norm", "bf16[2,3,n]", axis=(1, 2), eps=0.1)
layer("batch_norm", "f32[2,5,n]", "f32[5]", "f32[5] positive", "f32[5]", "f32[5]")
layer("batch_norm", "f16[n,5]", "f32[5] constant", "f32[5] positive constant")
layer("rms_norm", "f32[n,50]", "f32[50] constant")
layer("group_norm", "f32[2,6,3,n]", groups=2)
layer("attention", "f32[2,4,n,8]", "f32[2,2,7,8]", "f32[2,2,7,5]", causal=True)
layer("attention", "f16[n,8]", "f16[n,8]", "f16[n,3]")

# Contractions

for a, b in [
    ("f32[n,33]", "f32[33,50]"),
    ("f32[n,64]", "f32[64,100] constant"),
    ("f32[7,n] strided", "f32[n,3] strided"),
    ("f32[20,30] constant", "f32[30,n]"),
    ("f32[1,130]", "f32[130,257] constant"),
    ("f32[n]", "f32[n]"),
    ("f32[n]", "f32[2,n,5]"),
    ("f32[2,n,21]", "f32[21]"),
    ("f32[3,1,n,8]", "f32[2,8,n]"),
    ("f32[2,0]", "f32[0,3]"),
    ("f32[0,4]", "f32[4,3] constant"),
    ("f32[n,9] special", "f32[9,18] special"),
    ("f32[97,700]", "f32[700,131]"),
    ("f64[n,19]", "f64[19,21] constant"),
    ("f16[n,96]", "f16[96,40] constant"),
    ("bf16[n,70]", "bf16[70,9]"),
]:
    same(close, "matmul", a, b)
same(exact, "matmul", "i8[n,20]", "i32[20,5]")
same(exact, "matmul", "bool[n,3]", "bool[3,5]")
same(close, "cross", "f32[3,n]", "f32[3]", axis=0)
for mode in ("full", "same", "valid"):
    same(close, "convolve", "f32[n]", "f32[4]", mode=mode)
same(exact, "convolve", "i32[n]", "i8[50]", mode="same")
same(close, "vecdot", "f32[n,3,1]", "f32[3,5]", axis=-2)
same(close, "tensordot", "f32[n,3,4]", "f32[4,2,3]", axes=((1, 2), (2, 0)))
for subscripts, *inputs in [
    ("bhqd,bhkd->bhqk", "f32[2,3,n,8]", "f32[2,1,n,8]"),
    ("...ii", "f32[2,n,n]"),
    ("i,ij,jk->k", "f32[n]", "f32[n,6]", "f32[6,4] constant"),
]:
    both(close, f"einsum,{subscripts}", lambda xp, *xs, s=subscripts: xp.einsum(s, *xs), *inputs)

layer("conv", "f32[1,3,9,n]", "f32[8,3,3,3] constant", "f32[8] constant", padding=1)
layer("conv", "f32[2,24,n,5]", "f32[40,24,1,1] constant")
layer("conv", "f32[1,20,6,n]", "f32[20,1,5,5] constant", padding=2, stride=(2, 1), groups=20)
layer("conv", "f32[n,4,11]", "f32[6,2,3]", "f32[6]", dilation=2, groups=2, padding=[(0, 3)])
layer("conv", "f32[1,2,4,5,n] strided", "f32[3,2,2,3,2]", stride=2, padding=(0, 1, 1))
layer("conv", "f32[1,32,8,n]", "f32[1,32,7,3] constant", padding=(3, 1))
layer("conv", "f32[0,3,5]", "f32[4,3,2]")
layer("conv", "f16[1,8,n,7]", "f16[16,8,3,3] constant", padding=1, stride=2)
layer("conv", "f64[1,3,n]", "f64[5,3,4] constant", padding=5)
layer("conv_transpose", "f32[1,6,4,n]", "f32[6,5,2,2] constant", "f32[5] constant", stride=2)
layer("conv_transpose", "f32[2,3,n]", "f32[3,4,3]", dilation=2, padding=1)
layer("conv_transpose", "f32[1,2,9,n] special", "f32[2,3,3,2]", stride=(2, 3), dilation=(1, 2))
layer("max_pool", "f32[1,19,7,n]", window=3, stride=2, padding=1)
layer("max_pool", "i8[2,3,n]", window=2, ceil_mode=True)
layer("avg_pool", "f32[1,19,6,n]", window=2)
layer("avg_pool", "f16[1,3,n]", window=3, stride=2, padding=1, count_include_pad=False)
exact(
    "upsample_nearest",
    partial(nn.upsample_nearest, scales=(2, 3)),
    lambda x: x.repeat(2, 2).repeat(3, 3),
    "f32[1,5,3,n]",
)


def _odd_windows(count, quick):
    rng = np.random.default_rng(0)

    def some(low, high, size):
        return tuple(rng.integers(low, high + 1, size).tolist())

    def spell(*sizes):
        return f"f32[{','.join(map(str, sizes))}]"

    for i in range(count):
        rank, groups, batch = 1 + i % 3 % 2 + (i % 7 == 6), (1, 1, 2, 5)[i % 4], 1 + i % 2
        inputs, outputs = rng.choice([1, 2, 3, 8, 17, 24, 35], 2).tolist()
        window, spatial = some(1, 3, rank), (*some(5, 9, rank - 1), "n")
        steps = {"stride": some(1, 3, rank), "dilation": some(1, 2, rank), "full": i >= quick}
        x, kind = spell(batch, inputs * groups, *spatial), " constant" * (i % 5 > 0)
        bias = spell(outputs * groups) + kind
        padding = [some(0, 2, 2) for _ in window]
        weights = spell(outputs * groups, inputs, *window) + kind
        layer("conv", x, weights, bias, padding=padding, groups=groups, **steps)
        weights = spell(inputs * groups, outputs, *window) + kind
        extra = {"padding": padding, "output_padding": some(0, 1, rank), "groups": groups}
        layer("conv_transpose", x, weights, bias, **extra, **steps)
        pooling = {"padding": [some(0, k // 2, 2) for k in window], "ceil_mode": i % 2 == 0}
        layer("max_pool", x, window=window, **pooling, **steps)
        layer("avg_pool", x, window=window, count_include_pad=i % 3 == 0, **pooling, **steps)


_odd_windows(80, quick=8)
