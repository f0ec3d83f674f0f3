"""Converters against ONNX Runtime, where the onnx package's own cases do not reach: old opsets,
constant inputs, and sizes that are only known at run time."""

import itertools

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_same, floats, parse, run_reference

import mgrt


def f32(*values):
    return np.array(values, np.float32)


def case(name, nodes, shape, opset=18, marks=(), **weights):
    """Nodes from the float input `x` to the float output `y`. The last axis of `x` is open."""
    return pytest.param(nodes, shape, opset, weights, id=name, marks=marks)


BIG = 2**63 - 1
IMAGE = (1, 2, 5, 6)

CASES = [
    case("slice-9", "y = Slice<starts=[1, -4], ends=[1000, -1]>(x)", (3, 6), 9),
    case("slice-to-end", "y = Slice(x, s, e, a, k)", (2, 7), s=[1], e=[BIG], a=[1], k=[2]),
    case("slice-reversed", "y = Slice(x, s, e, a, k)", (2, 7), s=[-1], e=[-BIG], a=[1], k=[-2]),
    case("slice-from-before", "y = Slice(x, s, e, a, k)", (2, 7), s=[-99], e=[-99], a=[1], k=[-1]),
    case("slice-from-beyond", "y = Slice(x, s, e, a, k)", (2, 7), s=[BIG], e=[1], a=[1], k=[-1]),
    case("pad-9", "y = Pad<pads=[0, 1, 1, 2], value=1.5>(x)", (2, 3), 9),
    case("pad-crop", "y = Pad(x, p, v)", (3, 6), 11, p=[-1, 2, 1, -3], v=np.float32(2)),
    case("pad-reflect", 'y = Pad<mode="reflect">(x, p)', (2, 5), p=[0, 3, 1, 2]),
    case("clip-9", "y = Clip<min=-0.5>(x)", (2, 5), 9),
    case("clip-upper", "y = Clip(x, , m)", (2, 5), 11, m=np.float32(0.25)),
    case("softmax-11", "y = Softmax<axis=1>(x)", (2, 3, 4), 11),
    case("softmax-13", "y = Softmax<axis=1>(x)", (2, 3, 4), 13),
    case("squeeze-11", "u = Unsqueeze<axes=[-1, 0]>(x) y = Squeeze(u)", (1, 3, 4), 11),
    case("squeeze-no-axes", "y = Squeeze<axes: ints = []>(x)", (1, 3, 4), 11),
    case("sum-7", "y = Sum(x, x, x)", (2, 3), 7),
    case("batch-norm-7", "y = BatchNormalization<spatial=1>(x, k, k, k, k)", IMAGE, 7, k=f32(1, 2)),
    case("batch-norm-vector", "y = BatchNormalization(x, k, k, k, k)", (4,), k=f32(2)),
    case("layer-norm-12", "y = LayerNormalization<axis=1>(x, k)", (2, 3), 12, k=f32(2)),
    case("blank-auto-pad", 'y = MaxPool<auto_pad="", kernel_shape=[2], pads=[1, 0]>(x)', (1, 2, 5)),
    case("quantize-nothing", "q, y, z = DynamicQuantizeLinear(x)", (0, 3)),
    case(
        "mean-of-large-halves",
        "b = Mul(x, zero) s = Add(b, k) h = Cast<to=10>(s) m = Mean(h, h) y = Cast<to=1>(m)",
        (3,),
        zero=f32(0),
        k=f32(6e4),
    ),
    case(
        "rnn-empty-sequence",
        "t = Transpose(x) s, y = RNN<hidden_size=2>(t, w, r, , n, r)",
        (4, 2, 3),
        w=floats(1, 2, 4),
        r=floats(1, 2, 2),
        n=np.int32([0, 2]),
    ),
    case("split-11", "a, b = Split<axis=0, split=[1, 2]>(x) y = Mul(a, b)", (3, 4), 11),
    case("split-uneven", "a, b, y = Split<axis=0, num_outputs=3>(x)", (5, 4)),
    case("reduce-11", "y = ReduceSum<axes=[-1, 0], keepdims=0>(x)", (2, 3, 4), 11),
    case("reduce-nothing", "y = ReduceSum<noop_with_empty_axes=1>(x)", (2, 3), 13),
    case("reshape-copy", "y = Reshape(x, s)", (2, 3, 4), s=[0, -1, 3]),
    case("gather-last", "y = Gather<axis=1>(x, i)", (2, 5), i=-1),
    case("gather-many", "y = Gather<axis=1>(x, i)", (2, 5), i=[[0, -2], [3, 3]]),
    case("expand-both", "y = Expand(x, s)", (3, 1, 4), s=[2, 1, 2, 1]),
    case("cube", "y = Pow(x, p)", (2, 5), p=np.float32(3)),
    case(
        "gemm", "y = Gemm<transA=1, alpha=0.5, beta=2.0>(x, w, c)", (3, 4), w=floats(3, 2), c=f32(1)
    ),
    case(
        "conv-same-lower",
        'y = Conv<auto_pad="SAME_LOWER", strides=[2, 3], group=2>(x, w, b)',
        IMAGE,
        w=floats(4, 1, 2, 4),
        b=floats(4),
    ),
    case(
        "conv-transpose-shape",
        "y = ConvTranspose<strides=[2, 2], pads=[1, 0, 0, 1], output_padding=[1, 0]>(x, w)",
        IMAGE,
        w=floats(2, 3, 3, 2),
    ),
    case(
        "max-pool-same",
        'y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[2, 3], strides=[1, 2]>(x)',
        IMAGE,
        9,
    ),
    case(
        "average-pool-ceil",
        "y = AveragePool<ceil_mode=1, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 0, 1]>(x)",
        IMAGE,
    ),
    case("upsample-9", "y = Upsample(x, s)", IMAGE, 9, s=f32(1, 1, 2, 3)),
    case("celu-negative", "y = Celu<alpha=-1.5>(x)", IMAGE),
    case("resize-10", "y = Resize(x, s)", IMAGE, 10, s=f32(1, 1, 0.6, 1.5)),
    case("resize-10-linear", 'y = Resize<mode="linear">(x, s)', IMAGE, 10, s=f32(1, 1, 2, 0.75)),
    case("resize-inexact-scale", "y = Resize(x, , s)", (1, 1, 10, 10), s=f32(1, 1, 0.7, 1)),
    case(
        "resize-to-computed-size",
        'n = Shape(x) m = Mul(n, k) y = Resize<mode="linear">(x, , , m)',
        IMAGE,
        k=[1, 1, 2, 3],
    ),
    case(
        "shape-arithmetic",
        """n = Shape(x) w = Gather(n, one) half = Div(w, two) h = Unsqueeze(half, zeros)
        n32 = Cast<to=6>(h) n64 = Cast<to=7>(n32) y = Slice(x, zeros, n64, ones)""",
        (2, 7),
        one=1,
        two=2,
        zeros=[0],
        ones=[1],
    ),
    case(
        "size-as-data",
        "n = Shape(x) f = Cast<to=1>(n) p = ReduceProd(f) y = Div(x, p)",
        (2, 5),
    ),
    case(
        "range-of-size",
        "n = Shape(x) w = Gather(n, one) r = Range(w, zero, back) f = Cast<to=1>(r) y = Mul(x, f)",
        (2, 5),
        one=1,
        zero=0,
        back=-1,
    ),
    case(
        "expand-as-pytorch-exports-it",
        """n = Shape<start=1>(x) s = Concat<axis=0>(minus, n) r = Shape(s)
        ones = ConstantOfShape<value=int64[1] {1}>(r) kept = Equal(s, minus)
        t = Where(kept, ones, s) e = Expand(w, t) y = Add(x, e)""",
        (2, 5),
        minus=[-1],
        w=floats(2, 1),
    ),
]

TRANSFORMATIONS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
CASES += [
    case(
        f"resize-{transformation}-{rounding}-{scale}",
        f"""y = Resize<coordinate_transformation_mode="{transformation}",
        nearest_mode="{rounding}">(x, , s)""",
        (1, 1, 3, 5),
        marks=() if transformation == "half_pixel" and scale == 2 else pytest.mark.full,
        s=f32(1, 1, 1, scale),
    )
    for transformation, rounding, scale in itertools.product(TRANSFORMATIONS, ROUNDINGS, [0.5, 2])
]


@pytest.mark.parametrize(("nodes", "shape", "opset", "weights"), CASES)
def test_agrees_with_onnx_runtime_at_exact_and_symbolic_sizes(nodes, shape, opset, weights):
    declared = ", ".join([*map(str, shape[:-1]), "n"])
    model = parse(f"(float[{declared}] x) => (float[] y) {{ {nodes} }}", opset, **weights)
    executable = mgrt.load(model)
    for more in (0, 3, 4):
        x = floats(*shape[:-1], shape[-1] + more)
        assert_same(executable(x), run_reference(model, x))


@pytest.mark.parametrize("folded", [False, True])
def test_integer_division_rounds_towards_zero(folded):
    a, b = np.array([-7, 7, -7, 7, 6]), np.array([2, -2, -2, 2, -3])
    nodes = (
        "(int64[5] q, int64[5] r, int64[5] f) {q = Div(a, b) r = Mod(a, b) f = Mod<fmod=1>(a, b)}"
    )
    if folded:
        results = mgrt.load(parse(f"() => {nodes}", a=a, b=b))()
    else:
        results = mgrt.load(parse(f"(int64[5] a, int64[5] b) => {nodes}"))(a, b)
    assert_same(results, [np.array([-3, -3, 3, 3, -2]), a % b, np.fmod(a, b)])


def test_interpolated_integers_are_rounded_and_saturated():
    """As in the reference implementation. ONNX Runtime truncates some."""
    model = parse('(uint8[4] x) => (y) {y = Resize<mode="cubic">(x, , s)}', s=f32(2))
    x = np.uint8([0, 255, 255, 3])
    assert_same(mgrt.load(model)(x), ReferenceEvaluator(model).run(None, {"x": x}))


def test_folded_integers_wrap():
    model = parse(
        "() => (int8[2] y) {s = Add(a, a) y = Cast<to=3>(s)}", a=np.int32([2**30 + 1, 100])
    )
    assert_same(mgrt.load(model)(), [np.int8([2, -56])])


@pytest.mark.parametrize("transformation", ["pytorch_half_pixel", "tf_crop_and_resize"])
def test_resizing_to_one_element_that_data_asks_for(transformation):
    model = parse(
        f"""(float[4, 5] x, float[2] f) => (float[] y) {{
            g = Mul(x, zero) m = ReduceMax<keepdims=0>(g) h = Add(f, m) s = Cast<to=7>(h)
            y = Resize<mode="linear", coordinate_transformation_mode="{transformation}">(x, r, , s)
        }}""",
        zero=np.float32(0),
        r=f32(0.1, 0.2, 0.9, 0.7),
    )
    executable = mgrt.load(model)
    for sizes in (f32(1, 3), f32(2, 1)):
        assert_same(executable(floats(4, 5), sizes), run_reference(model, floats(4, 5), sizes))
