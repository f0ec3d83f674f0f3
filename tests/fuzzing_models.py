"""The small ONNX models and functions that `fuzzing` mutates."""

from functools import cache

import numpy as np
import onnx
from onnx_models import floats, parse

import mgrt
from mgrt import nn

IMAGE, MATRIX = floats(1, 4, 5, 6), floats(3, 4)
f32 = np.float32


def model(nodes, x=MATRIX, functions="", **weights):
    """A graph from x to y, and its feed."""
    dtype = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    shape = ", ".join(["n", *map(str, x.shape[1:])])
    text = f"({dtype}[{shape}] x) => (float[] y) {{{nodes}}} {functions}"
    return parse(text, 20, **weights), {"x": x}


@cache
def onnx_models():
    window = "kernel_shape=[2, 3], strides=[2, 1], pads=[1, 0, 1, 1]"
    quantized = {"s": f32(0.1), "z": np.uint8(100)}
    recurrent = {"x": floats(3, 2, 4), "n": np.int32([3, 2]), "h": floats(1, 2, 2)}
    return [
        model(
            "p = Gemm<alpha=2.0, transB=1>(x, w, b) y = Softmax<axis=1>(p)", w=MATRIX, b=floats(3)
        ),
        model("p = MatMul(x, w) q = Clip(p, a, b) y = Pow(q, b)", w=MATRIX.T, a=f32(0), b=f32(2)),
        model("p = Cast<to=6>(x) q = Mod<fmod=0>(p, k) y = Div(q, k)", k=np.int32([3])),
        model("p = Less(x, k) q = Where(p, x, k) y = LeakyRelu<alpha=0.1>(q)", k=f32(0.5)),
        model('y = Einsum<equation="ij,kj->ik">(x, w)', w=MATRIX),
        model(
            f"y = Conv<group=2, dilations=[1, 2], {window}>(x, w, b)",
            IMAGE,
            w=floats(2, 2, 2, 3),
            b=floats(2),
        ),
        model(
            f"y = ConvTranspose<output_padding=[1, 0], {window}>(x, w)", IMAGE, w=floats(4, 2, 2, 3)
        ),
        model(
            f"p, i = MaxPool<{window}>(x) y = MaxUnpool<{window}>(p, i, s)", IMAGE, s=IMAGE.shape
        ),
        model(f"p = AveragePool<count_include_pad=1, {window}>(x) y = LRN<size=3>(p)", IMAGE),
        model(f"p = LpPool<p=2, {window}>(x) y = GlobalAveragePool(p)", IMAGE),
        model(
            "p = BatchNormalization(x, k, k, k, k) y = InstanceNormalization(p, k, k)",
            IMAGE,
            k=f32([1, 2, 3, 4]),
        ),
        model("y = LayerNormalization<axis=1, epsilon=0.01>(x, k, k)", k=floats(4)),
        model('y = Resize<mode="linear", antialias=1>(x, , s)', IMAGE, s=f32([1, 1, 0.5, 2])),
        model("y = Resize<axes=[2, 3]>(x, , , s)", IMAGE, s=[7, 4]),
        model("y = GridSample<align_corners=1>(x, g)", IMAGE, g=floats(1, 2, 3, 2)),
        model(
            "y = RoiAlign<output_height=2, sampling_ratio=2>(x, r, i)",
            IMAGE,
            r=f32([[0, 1, 3, 4]]),
            i=[0],
        ),
        model(
            "p = Reshape(x, s) q = Transpose<perm=[2, 0, 1]>(p) y = Flatten<axis=2>(q)",
            s=[0, -1, 2],
        ),
        model(
            "p = Unsqueeze(x, a) q = Expand(p, s) r = Tile(q, s) y = ReduceSum(r, a)",
            a=[0],
            s=[2, 1, 1],
        ),
        model(
            "p = SpaceToDepth<blocksize=2>(x) y = DepthToSpace<blocksize=2>(p)", floats(1, 1, 2, 4)
        ),
        model(
            "p = Slice(x, s, e, a, k) y = Pad(p, w)", s=[3], e=[0], a=[1], k=[-2], w=[1, 0, -1, 2]
        ),
        model('p = Pad<mode="reflect">(x, w) y = Trilu<upper=0>(p, k)', w=[1, 0, 1, 2], k=1),
        model("a, b = Split<axis=1>(x, s) y = Concat<axis=1>(b, a, x)", s=[1, 3]),
        model("s = Shape(x) n = Gather(s, k) r = Range(k, n, k) y = Gather<axis=1>(x, r)", k=1),
        model(
            "s = Shape<start=1>(x) d = Mul(s, k) c = ConstantOfShape(d) y = Concat<axis=0>(c, c)",
            k=[2],
        ),
        model(
            "p = GatherElements<axis=1>(x, i) y = ScatterElements<axis=0>(x, i, p)",
            i=[[0, 2], [1, 0]],
        ),
        model('p = GatherND(x, i) y = ScatterND<reduction="add">(x, i, p)', i=[[0], [2]]),
        model("p = ArgMax<axis=1, keepdims=0>(x) y = OneHot<axis=0>(p, d, v)", d=4, v=f32([0, 1])),
        model(
            "p, i = TopK<axis=1>(x, k) q = CumSum<reverse=1>(p, a) y = ReduceMax(q, k)", k=[1], a=0
        ),
        model("p = Relu(x) q = NonZero(p) y, i = Unique<axis=1>(q)"),
        model(
            "y = NonMaxSuppression(x, s, k, t)",
            abs(floats(1, 3, 4)),
            s=floats(1, 1, 3),
            k=[2],
            t=f32([0.5]),
        ),
        model(
            "p = QuantizeLinear(x, s, z) q = MatMulInteger(p, w, z) y = DequantizeLinear(q, s)",
            w=np.ones((4, 2), "u1"),
            **quantized,
        ),
        model(
            "p = QuantizeLinear(x, s, z) y = QLinearConv(p, s, z, w, s, z, s, z)",
            IMAGE,
            w=np.full((2, 4, 1, 1), 103, "u1"),
            **quantized,
        ),
        model(
            "y, l = LSTM<hidden_size=2, clip=2.0>(x, w, r, b, n, h)",
            w=floats(1, 8, 4),
            r=floats(1, 8, 2),
            b=floats(1, 16),
            **recurrent,
        ),
        model(
            "y = GRU<hidden_size=2, linear_before_reset=1>(x, w, r, , n, h)",
            w=floats(1, 6, 4),
            r=floats(1, 6, 2),
            **recurrent,
        ),
        model("w = HannWindow(n) y = STFT<onesided=1>(x, k, w)", floats(1, 12, 1), n=4, k=2),
        model("p = CenterCropPad<axes=[1]>(x, s) y = Shrink<lambd=0.3>(p)", s=[6]),
        model(
            "s = SplitToSequence<axis=1>(x, k) t = SequenceErase(s, i) "
            "y = ConcatFromSequence<axis=0>(t)",
            k=2,
            i=0,
        ),
        model(
            """m = ReduceMax<keepdims=0>(x) c = Greater(m, k)
            y = If(c) <then_branch = a () => (t) {t = Neg(x)},
                       else_branch = b () => (e) {e = Add(x, k)}>""",
            k=f32(0),
        ),
        model(
            """z, y = Loop(n, t, x) <body = a (int64 i, bool c, float[n, 4] v) => (d, w, r) {
                d = Less(i, k) w = Add(v, x) r = ReduceSum<keepdims=0>(w)
            }>""",
            n=6,
            k=7,
            t=True,
        ),
        model(
            """z, y = Scan(s, x) <num_scan_inputs=1, scan_input_directions=[1],
                body = a (float[4] t, float[4] v) => (u, w) {u = Add(t, v) w = Neg(u)}>""",
            s=floats(4),
        ),
        model(
            "p = custom.Scaled<by=0.5>(x) y = custom.Scaled<by=2.0>(p)",
            functions="""<domain: "custom", opset_import: ["" : 20]>
            Scaled <by> (a) => (b) {k = Constant<value_float: float = @by>() b = Mul(a, k)}""",
        ),
    ]


KERNEL, WEIGHTS, STATE = floats(2, 4, 2, 3), floats(4, 5), mgrt.zeros(8)


def views(x):
    return mgrt.concat([x[::-1, 1::2].T, mgrt.pad(x, 1)[:2, :3]], axis=1).reshape(-1), x[1:] * 2


def layer(x):
    return nn.softmax(mgrt.tanh(x @ WEIGHTS) + 1), x.max(0).astype(np.int32) // 2


def windows(x):
    return mgrt.grad(lambda x: nn.max_pool(nn.conv(x, KERNEL, padding=1), 2).sum())(x)


def routines(x, indices):
    y = mgrt.cumulative_sum(mgrt.sort(x, axis=1), axis=0)
    y[indices] += mgrt.take(x, indices, axis=0)
    return y, x[x > 0], mgrt.searchsorted(mgrt.sort(x[0]), x[1])


def counts(x, indices):
    repeated = mgrt.repeat(x[0, :2], indices)
    return repeated * x[0][x[0] == x[0].max()], x.argmax(1), mgrt.argsort(x, axis=0)


def checks(x, indices):
    picked = x[indices, indices] + mgrt.stop_gradient(x)[0, 0] * x.shape[0]
    flagged = mgrt.cond(x[0, 0] < 9, lambda: x, lambda: x.reshape(5, 5, 5))
    return picked, flagged, mgrt.checksum(x)[0]


def control(x):
    total, rows = mgrt.scan(lambda total, row: (total + row, total * 2), x[0], x, reverse=True)
    return mgrt.cond(total.sum() > 0, lambda: rows[1:], lambda: -x[:-1])


HEAD, TAIL = STATE[:4], STATE[1::2]


def writes(x):
    HEAD[1:3] += x[0, :2]
    x[1, ::2] = TAIL[:2]
    return TAIL + HEAD, x * 1


FUNCTIONS = [
    *((function, [MATRIX]) for function in (views, layer, control, writes)),
    (windows, [IMAGE]),
    *((function, [MATRIX, np.array([2, 0])]) for function in (routines, counts, checks)),
]
