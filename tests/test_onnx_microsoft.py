"""ONNX Runtime's own operators, against ONNX Runtime, and models that its tools have rewritten."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_same, floats, parse, run_reference

import mgrt
from mgrt.cli.comparison import relative_error
from mgrt.cli.peers import onnxruntime_session
from mgrt.onnx.attributes import attribute_type
from mgrt.onnx.registry import converters_of

f32, i32, u8 = np.float32, np.int32, np.uint8


def integers(dtype, *shape, high=None):
    limits = np.iinfo(dtype)
    low, high = (limits.min // 2, limits.max // 2) if high is None else (0, high)
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return (0.01 + abs(floats(*shape)) / 50).astype(f32)


def model_of(node, inputs, weights):
    """One node, with every size of its inputs open."""
    outputs, _, call = node.partition(" = ")
    domain = "" if call.startswith("Simplified") else "com.microsoft."
    model = parse(f"() => () {{{outputs} = {domain}{call}}}", 17, **weights)
    for name, x in inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, [None] * x.ndim))
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in model.graph.node[0].output if name
    )
    return model


def case(node, inputs, *, slack=1e-5, **weights):
    """`inputs(n)` is the feed for a length. Integer results may be 1 off, as ties round apart."""
    return pytest.param(node, inputs, weights, slack, id=node.partition(" = ")[2][:60])


def tokens(n):
    return {"x": floats(2, n, 16)}


def image(n):
    return {"x": floats(2, 4, 5, n)}


def bytes_of(*shape, dtype=u8):
    return lambda n: {"x": integers(dtype, *(n if size is None else size for size in shape))}


def mask_of(n):
    return (np.arange(n) < np.array([[n], [n - 2]])).astype(i32)


def sentences(n):
    ids = {"x": integers(i32, 2, n, high=11), "t": integers(i32, n, 2, high=2).T}
    return ids | {"m": mask_of(n)}


def grouped(n, past, ends=None, room=0, query=64):
    """`n` tokens after `past`, in caches with so much more room."""
    total = past + n
    cached = {"pk": floats(2, 2, past + room, 16), "pv": floats(2, 2, past + room, 16, seed=1)}
    new = {"k": floats(2, n, 32), "v": floats(2, n, 32, seed=1)} if query == 64 else {}
    lengths = {"e": i32(ends or [total - 1] * 2), "t": np.array(total, i32)}
    return {"x": floats(2, n, query), **new, **cached, **lengths}


VECTORS = {"g": floats(16), "b": floats(16, seed=1), "c": floats(16, seed=2)}
PROJECTION = {"w": floats(16, 48) / 4, "b": floats(48)}
ANGLES = {"cos": np.cos(floats(20, 8)), "sin": np.sin(floats(20, 8))}
FROM, TO = {"s": f32(0.031), "z": u8(70)}, {"t": f32(0.0173), "o": u8(33)}
COLUMNS = {"w": integers(np.int8, 16, 48), "ws": scales(48), "wz": integers(np.int8, 48) // 16}
GQA = "y, nk, nv = GroupQueryAttention<num_heads=4, kv_num_heads=2"

CASES = [
    case(
        'y = FusedConv<activation="Clip", activation_params=[-1.0, 2.0], strides=[2, 1]>(x, w, b)',
        image,
        w=floats(3, 4, 2, 2),
        b=floats(3),
    ),
    case('y = FusedConv<activation="Relu", group=2>(x, w, , x)', image, w=floats(4, 2, 1, 1)),
    case(
        'y = FusedGemm<activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.3, '
        "transB=1>(x, w, b)",
        lambda n: {"x": floats(n, 16)},
        w=floats(3, 16),
        b=floats(3),
    ),
    case("y = FusedMatMul<alpha=0.5, transB=1>(x, x)", tokens),
    case("y = FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, x)", image),
    case("y = Gelu(x)", tokens),
    case("y = BiasGelu(x, b)", tokens, b=floats(16)),
    case("y = FastGelu(x, b)", tokens, b=floats(16)),
    case("y = QuickGelu(x)", tokens),
    case("y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)", tokens, g=floats(16)),
    case("y, m, d, s = SkipLayerNormalization<epsilon=0.1>(x, x, g, b, c)", tokens, **VECTORS),
    case("y = SkipLayerNormalization(x, x, g)", tokens, g=floats(16)),
    case("y, , d, s = SkipSimplifiedLayerNormalization(x, x, g, b)", tokens, **VECTORS),
    case(
        "y, n, e = EmbedLayerNormalization(x, t, w, p, s, g, b, m)",
        sentences,
        **{"w": floats(11, 16), "p": floats(9, 16), "s": floats(2, 16), **VECTORS},
    ),
    case(
        "y, n = EmbedLayerNormalization(x, , w, p, , g, b, , t)",
        sentences,
        **{"w": floats(11, 16), "p": floats(9, 16), **VECTORS},
    ),
    *(
        case(
            f"y = Attention<num_heads=2, unidirectional={causal}>(x, w, b, {name})",
            lambda n, name=name, mask=mask: {**tokens(n), name: mask(n)},
            **PROJECTION,
        )
        for name, causal, mask in [
            ("ends", 0, lambda n: i32([n, 2])),
            ("bounds", 0, lambda n: i32([n, 3, 1, 2])),
            ("keys", 1, mask_of),
            ("pairs", 0, lambda n: integers(i32, 2, n, n, high=2) | np.eye(n, dtype=i32)),
        ]
    ),
    case(
        "y, q = Attention<num_heads=2, unidirectional=1, scale=0.3>(x, w, b, , p)",
        lambda n: {**tokens(n), "p": floats(2, 2, 2, n + 1, 8)},
        **PROJECTION,
    ),
    case(
        "y = Attention<num_heads=2, qkv_hidden_sizes=[12, 12, 24]>(x, w, b, , , a)",
        lambda n: {**tokens(n), "a": floats(1, 2, n, n)},
        **PROJECTION,
    ),
    case(
        "y = MultiHeadAttention<num_heads=4>(x, k, k, b, m)",
        lambda n: {**tokens(n), "k": floats(2, n + 1, 16), "m": mask_of(n + 1)},
        b=floats(48),
    ),
    case(
        "y = MultiHeadAttention<num_heads=2>(x, k, k, b)",
        lambda n: {**tokens(n), "k": floats(2, 2, 3, 8)},
        b=floats(48),
    ),
    case(
        "y, k, v = MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, , , , p, p)",
        lambda n: {**tokens(n), "p": floats(2, 2, n - 1, 8)},
    ),
    case(
        "y = RotaryEmbedding(x, p, cos, sin)",
        lambda n: {"x": floats(2, n, 32), "p": integers(np.int64, 2, n, high=20)},
        **ANGLES,
    ),
    case(
        "y = RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=16>(x, p, cos, sin)",
        lambda n: {"x": floats(2, 2, n, 20), "p": np.array([n])},
        **ANGLES,
    ),
    case(f"{GQA}>(x, k, v, pk, pv, e, t)", lambda n: grouped(n, 0)),
    case(
        f"{GQA}, do_rotary=1>(x, , , pk, pv, e, t, cos, sin)",
        lambda n: grouped(1, n, [n, n - 2], query=128),
        **ANGLES,
    ),
    case(
        f"{GQA}, local_window_size=3, scale=0.2>(x, k, v, pk, pv, e, t)",
        lambda n: grouped(1, n, room=4),
    ),
    case("y = QuantizeLinear(x, t, o)", tokens, t=f32(0.001), o=np.int16(5)),
    case(
        "y = DequantizeLinear(x, s, z)", bytes_of(None, dtype=np.uint16), s=f32(3), z=np.uint16(9)
    ),
    *(
        case(f"y = {call}(x, s, z, t, o)", bytes_of(2, 4, 5, None), **FROM, **TO)
        for call in [
            "QLinearAveragePool<kernel_shape=[2, 3], pads=[1, 0, 0, 1]>",
            "QLinearGlobalAveragePool<channels_last=1>",
            "QLinearLeakyRelu<alpha=0.2>",
            "QLinearSigmoid",
        ]
    ),
    *(
        case(
            f"y = QLinearSoftmax<opset={opset}, axis=1>(x, s, z, t, o)",
            bytes_of(2, 3, None),
            **{**FROM, "t": f32(1 / 256), "o": u8(0)},
        )
        for opset in (11, 13)
    ),
    case("y = QLinearAdd(x, s, z, x, t, o, s, o)", bytes_of(3, None), **FROM, **TO),
    case(
        "y = QLinearMul(x, s, z, x, t, z, s, z)",
        bytes_of(9, None, dtype=np.int8),
        **{**FROM, **TO, "z": np.int8(-3)},
    ),
    case("y = QLinearConcat<axis=1>(t, o, x, s, z, x, t, o)", bytes_of(2, None), **FROM, **TO),
    case(
        "y = QLinearWhere(c, x, s, z, x, t, o, t, z)",
        bytes_of(2, None),
        **{"c": [[True], [False]], **FROM, **TO},
    ),
    case(
        "y = QLinearConv<channels_last=1, pads=[1, 1, 1, 1]>(x, s, z, w, ws, wz, t, o, b)",
        bytes_of(1, 5, None, 4),
        **{"w": integers(np.int8, 3, 4, 3, 3), "ws": scales(3) / 9, "wz": np.int8([0] * 3)},
        **{"b": i32([900, -50, 7]), **FROM, **TO},
    ),
    case("y = NhwcMaxPool<kernel_shape=[2, 2], pads=[1, 1, 0, 0]>(x)", bytes_of(1, 5, None, 4)),
    *(
        case(
            f"y = QGemm<transA=1, alpha=0.5>(x, s, z, w, ws, wz, c{output})",
            bytes_of(16, None),
            **{"c": integers(i32, 48, high=999), **COLUMNS, **FROM, **TO},
        )
        for output in ("", ", t, o")
    ),
    case(
        "y = MatMulIntegerToFloat(x, w, s, ws, z, wz, b)",
        bytes_of(2, None, 16),
        **{"b": floats(48), **COLUMNS, **FROM},
    ),
    case("y = DynamicQuantizeMatMul(x, w, ws, wz, b)", tokens, b=floats(48), **COLUMNS),
    case(
        'y, h, c = DynamicQuantizeLSTM<hidden_size=4, direction="bidirectional">'
        "(x, w, r, b, , , , , ws, wz, rs, rz)",
        lambda n: {"x": floats(n, 2, 6)},
        slack=2e-2,  # ONNX Runtime also rounds the inputs and states
        **{"w": integers(u8, 2, 6, 16), "ws": scales(2, 16) / 3, "wz": np.full((2, 16), 64, u8)},
        **{"r": integers(u8, 2, 4, 16), "rs": scales(2) / 3, "rz": u8([60, 70])},
        b=floats(2, 32),
    ),
    case(
        "y = QAttention<num_heads=2>(x, w, b, s, ws, m, z, wz)",
        lambda n: {"x": integers(u8, 2, n, 16), "m": i32([n, 2])},
        slack=1e-4,
        **{"b": floats(48), **COLUMNS, **FROM},
    ),
    case(
        "y, n = QEmbedLayerNormalization(x, t, w, p, e, g, g, m, s, u, s, u, s, z, o, o, z, z)",
        sentences,
        **{"w": integers(u8, 11, 16), "p": integers(u8, 9, 16), "e": integers(u8, 2, 16)},
        **{"g": integers(u8, 16), "u": f32(0.02), "o": u8(33), **FROM},
    ),
    *(
        case(
            f"y = MatMulNBits<bits={bits}, K=40, N=5, block_size=16>(x, w, s, {zero}, , b)",
            lambda n: {"x": floats(2, n, 40)},
            slack=1e-4,
            **{"w": integers(u8, 5, 3, 2 * bits, high=256), "s": scales(15), "b": floats(5)},
            **{"packed": integers(u8, 5, -(-3 * bits // 8), high=256), "whole": floats(5, 3)},
        )
        for bits, zero in [(4, ""), (4, "packed"), (4, "whole"), (8, "packed"), (2, "packed")]
    ),
    case(f"{GQA}, local_window_size=0>(x, k, v, pk, pv, e, t)", lambda n: grouped(1, n)),
    case(
        "y = GatherBlockQuantized<block_size=16>(w, x, s, z)",
        lambda n: {"x": np.arange(-n, n).reshape(2, n)},
        **{"w": integers(u8, 5, 20, high=256), "s": scales(5, 3), "z": integers(u8, 5, 2)},
    ),
]


@pytest.mark.parametrize("lengths", [[4], pytest.param([4, 5, 7, 6, 8], marks=pytest.mark.full)])
@pytest.mark.parametrize(("node", "inputs", "weights", "slack"), CASES)
def test_agrees_with_onnx_runtime(node, inputs, weights, slack, lengths):
    model = model_of(node, inputs(4), weights)
    executable = mgrt.load(model)
    for feed in map(inputs, lengths):
        results, expected = executable(**feed), run_reference(model, *feed.values())
        for result, reference in zip(results, expected, strict=True):
            assert (result.dtype, result.shape) == (reference.dtype, reference.shape)
            atol = 1 if reference.dtype.itemsize < 4 else slack
            np.testing.assert_allclose(result.astype(float), reference, 1e-4, atol)
            assert reference.dtype.kind == "f" or np.mean(result != reference) < 0.1


def test_decoding_with_a_cache_stops_compiling():
    model = parse(
        """(float[2, n, 64] x, float[2, n, 32] k, float[2, n, 32] v, float[2, 2, p, 16] pk,
            float[2, 2, p, 16] pv, int32[2, m] mask) => (y, nk, nv) {
            count = ReduceSum<keepdims=0>(mask, axes) e = Sub(count, one)
            shape = Shape<start=1>(mask) t = Cast<to=6>(shape)
            y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
                (x, k, v, pk, pv, e, t, cos, sin)
        }""",
        **{"axes": [1], "one": i32(1), **ANGLES},
    )
    executable, caches = mgrt.load(model), [floats(2, 2, 0, 16)] * 2
    for step, n in enumerate([3] + [1] * 9):
        if step == 4:
            before = mgrt.counters()["compilations"]
        x, k, v = (floats(2, n, width, seed=step) for width in (64, 32, 32))
        feed = x, k, -v, *caches, np.ones((2, caches[0].shape[2] + n), i32)
        _, *caches = results = executable(*feed)
        assert_same(results, run_reference(model, *feed))
    assert mgrt.counters()["compilations"] == before


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("BeamSearch(x)", r"com\.microsoft\.BeamSearch \(opset 1\): the operator is not supported"),
        ("nchwc.Conv(x, x)", "one kind of processor.*ORT_ENABLE_EXTENDED"),
        ("Attention<num_heads=1, do_rotary=1>(x, x)", "do_rotary=1 is not supported"),
        ("MatMulNBits<K=1, N=1, block_size=16>(x, x, x, , x)", "input 'g_idx' is not supported"),
        ('FusedConv<activation="Det">(x, x)', "activation='Det' is not supported"),
    ],
)
def test_the_rest_is_refused_by_name(node, message):
    with pytest.raises(mgrt.ModelError, match=message):
        mgrt.load(parse(f"(float[1] x) => (y) {{y = com.microsoft.{node}}}"))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("MatMulNBits<K=16, N=5, block_size=16777216>(x, w, s)", "not K=16 in blocks of 16777216"),
        ("MatMulNBits<K=16, N=5, block_size=0>(x, w, s)", "not 1 blocks of 0"),
        ("MatMulNBits<K=16, N=5, block_size=16, bits=8>(x, w, s)", "rows of 8 numbers"),
        ("MatMulNBits<K=16, N=5, block_size=8>(x, w, s)", "not 1 blocks of 8"),
        ("MultiHeadAttention<num_heads=0>(x, x, x)", "16 features among 0 heads"),
        ("MultiHeadAttention<num_heads=3>(x, x, x)", "16 features among 3 heads"),
    ],
)
def test_attributes_must_suit_the_operands(node, message):
    model = model_of(f"y = {node}", tokens(4), {"w": integers(u8, 5, 1, 8), "s": scales(5)})
    with pytest.raises((mgrt.ModelError, mgrt.GraphError), match=message):
        mgrt.load(model)(**tokens(4))


def test_a_negative_position_does_not_count_from_the_tables_end():
    feed = tokens(4) | {"p": np.full((2, 4), -1)}
    with pytest.raises(mgrt.GraphError, match="position cannot be negative"):
        mgrt.load(model_of("y = RotaryEmbedding(x, p, cos, sin)", feed, ANGLES))(**feed)


def test_copies_between_providers_change_nothing():
    model = parse("(float[n] x) => (y) {there = MemcpyFromHost(x) y = MemcpyToHost(there)}")
    assert_same(mgrt.load(model)(floats(3)), [floats(3)])


def test_segments_need_both_their_ids_and_their_table():
    weights = {"w": floats(11, 16), "g": floats(16)}
    model = model_of("y, n = EmbedLayerNormalization(x, , w, w, w, g, g)", sentences(4), weights)
    with pytest.raises(mgrt.ModelError, match="given together"):
        mgrt.load(model)(**sentences(4))


def test_attributes_have_the_types_and_allow_the_defaults_of_the_schemas():
    """ONNX Runtime writes every default into the files that it saves."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    for schema in get_all_operator_schema():
        for converter in converters_of(f"{schema.domain}::{schema.name}"):
            for name, formal in schema.attributes.items():
                if name in converter.annotations or formal._default_value:
                    wanted = attribute_type(converter.annotations.get(name))
                    assert wanted == formal.type.value, (schema.name, name)


def network():
    """Convolutions, an LSTM and a block of attention, from an image to probabilities."""
    shapes = {"k": (8, 3, 3, 3), "kb": (8,), "w": (1, 64, 16), "r": (1, 64, 16), "d": (16, 16)}
    shapes |= {"g": (16,), "e": (5, 64), "eb": (5,)}
    return parse(
        """(float[1, 3, 8, 8] x) => (float[1, 5] y) {
            c = Conv<pads=[1, 1, 1, 1]>(x, k, kb) a = LeakyRelu(c) s = Sigmoid(a) m = Mul(a, s)
            p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(m)
            u = Resize<mode="linear">(p, , halved) j = Concat<axis=1>(u, u)
            t = Reshape(j, steps) l = LSTM<hidden_size=16>(t, w, r) h = Reshape(l, rows)
            q = MatMul(h, d) ht = Transpose<perm=[0, 2, 1]>(h) o = MatMul(q, ht)
            z = Softmax(o) v = MatMul(z, h) n = Add(v, h) i = LayerNormalization(n, g, g)
            f = Flatten(i) b = Gemm<transB=1>(f, e, eb) y = Softmax(b)
        }""",
        17,
        **{name: floats(*shape, seed=ord(name[0])) / 4 for name, shape in shapes.items()},
        **{"halved": f32([1, 1, 0.5, 0.5]), "steps": [4, 1, 16], "rows": [1, 4, 16]},
    )


def quantize(source, target, **static):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": floats(1, 3, 8, 8)}])

        def get_next(self):
            return next(self.feeds, None)

    if static:
        quantization.quantize_static(source, target, Samples(), **static)
    else:
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)


def halve(source, target):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def optimize(source, target):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


@pytest.mark.full
@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("tool", ["none", "float16", "dynamic", "QDQ", "QOperator"])
def test_a_model_that_a_tool_has_rewritten(tool, optimized, tmp_path):
    from onnxruntime.quantization import QuantFormat, QuantType

    onnx.save(network(), path := tmp_path / "model.onnx")
    if tool == "float16":
        halve(path, path)
    elif tool == "dynamic":
        quantize(path, path)
    elif tool != "none":
        quantize(path, path, quant_format=QuantFormat[tool], activation_type=QuantType.QUInt8)
    if optimized:
        optimize(path, path := tmp_path / "optimized.onnx")
    x = floats(1, 3, 8, 8)
    expected = onnxruntime_session(path, threads=1).run(None, {"x": x})
    assert relative_error(mgrt.load(path)(x), expected) < (1e-5 if tool == "none" else 3e-2)


def test_onnx_runtimes_own_format_is_named(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    optimize(tmp_path / "model.onnx", tmp_path / "model.ort")
    with pytest.raises(mgrt.ModelError, match=r"own \.ort format"):
        mgrt.load(tmp_path / "model.ort")
