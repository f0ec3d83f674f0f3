"""Loops, functions, and shapes that come from inputs or data, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_same, floats, parse, run_reference

import mgrt


def compilations():
    return mgrt.counters()["compilations"]


def check(model, *calls, device="cpu"):
    executable = mgrt.load(model, device=device)
    for inputs in calls:
        arrays = list(map(np.asarray, inputs))
        assert_same(executable(*arrays), run_reference(model, *arrays))
    return executable


def loop(steps, **weights):
    """A loop that carries `v` from the input `x`, and stacks `row`. `steps` is its body."""
    body = f"b (int64 i, bool c, float[] v) => (bool more, float[] w, float[] row) {{{steps}}}"
    inputs = "float[n] x, int64 count, bool go"
    text = (
        f"({inputs}) => (float[] y, float[] rows) {{y, rows = Loop(count, go, x) <body = {body}>}}"
    )
    return parse(text, **weights)


@pytest.mark.gpu_sample
def test_a_counted_loop_takes_any_count_without_compiling(device):
    model = loop("more = Identity(c) k = Cast<to=1>(i) w = Add(v, k) row = Mul(w, x)")
    executable, before = check(model, (floats(3), 2, True), device=device), compilations()
    for count in (1, 7, 30):
        inputs = floats(3), np.array(count), np.array(True)
        assert_same(executable(*inputs), run_reference(model, *inputs))
    for count, go in ((0, True), (-1, True), (5, False)):
        assert_same(executable(floats(3), count, go), [floats(3), floats(0, 3)])
    assert compilations() == before


def test_a_loop_may_end_early():
    steps = "w = Add(v, v) row = Neg(w) m = ReduceMax<keepdims=0>(w) more = Less(m, limit)"
    x = np.float32([1, 3])
    check(loop(steps, limit=np.float32(100)), (x, 2**63 - 1, True), (x, 2, True), (x / 8, 99, True))


def test_a_loop_whose_value_grows_is_written_out():
    body = "b (int64 i, bool c, float[] v) => (bool c, float[] w) {w = Concat<axis=0>(v, x)}"
    text = f"(float[n] x) => (float[] y) {{y = Loop(count, , x) <body = {body}>}}"
    executable = mgrt.load(parse(text, count=9))
    for size in (2, 3, 4):
        assert_same(executable(floats(size)), [np.tile(floats(size), 10)])


def test_scan_follows_its_axes_and_directions():
    body = "b (float[] s, float[] e) => (float[] t, float[] o) {t = Add(s, e) o = Mul(t, e)}"
    how = "scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1]"
    scan = f"Scan<num_scan_inputs=1, {how}, scan_output_directions=[1], body={body}>(h, x)"
    model = parse(f"(float[2] h, float[2, n] x) => (float[] y, float[] z) {{y, z = {scan}}}")
    check(model, *[(floats(2), floats(2, length)) for length in (3, 4, 9, 1)])


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("LSTM", 4, ""),
        ("LSTM", 4, ", clip=0.5, input_forget=1"),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset=1"),
        ("RNN", 1, ', activations=["LeakyRelu", "Elu"], activation_alpha=[0.3, 0.7]'),
    ],
)
def test_recurrent_layers_in_both_directions_on_ragged_batches(operator, gates, attributes):
    node = f'{operator}<hidden_size=3, direction="bidirectional"{attributes}>(x, w, r, b, n)'
    model = parse(
        f"(float[t, 2, 4] x, int32[2] n) => (float[] y, float[] h) {{y, h = {node}}}",
        w=floats(2, 3 * gates, 4),
        r=floats(2, 3 * gates, 3) / 2,
        b=floats(2, 6 * gates),
    )
    check(model, *[(floats(length, 2, 4), np.int32([length, 2])) for length in (3, 5)])


def with_functions(text, *functions):
    model = parse(text)
    header = '<domain: "custom", opset_import: ["" : 18, "custom" : 1]>'
    model.functions.extend(onnx.parser.parse_function(f"{header} {each}") for each in functions)
    return model


def test_local_functions_nest_and_take_attributes_and_omitted_inputs():
    model = with_functions(
        """(float[n] x) => (float[n] y) {
            a = custom.Outer<slope=0.5>(x) b = custom.Outer(x) y = Sub(a, b)
        }""",
        "Outer <slope: float = 2.0> (x) => (y) {y = custom.Inner<alpha: float = @slope>(x)}",
        "Inner <alpha> (x, top) => (y) {l = Elu<alpha: float = @alpha>(x) y = Clip(l, , top)}",
    )
    assert_same(mgrt.load(model)(floats(9)), [np.expm1(np.minimum(floats(9), 0)) * -1.5])


def test_a_function_that_calls_itself_is_refused():
    text = "(float[n] x) => (float[n] y) {y = custom.F(x)}"
    with pytest.raises(mgrt.ModelError, match="calls itself"):
        mgrt.load(with_functions(text, "F (x) => (y) {y = custom.F(x)}"))


def test_an_expanded_operator_takes_run_time_sizes():
    text = "(float[1, 2, n, 4] x) => (float[] y) {y = Attention<is_causal=1>(x, x, x)}"
    executable = check(parse(text, 23), [floats(1, 2, 3, 4)], [floats(1, 2, 5, 4)])
    before, x = compilations(), floats(1, 2, 9, 4)
    assert_same(executable(x), run_reference(parse(text, 23), x))
    assert compilations() == before


def test_axes_and_shapes_may_be_inputs():
    total = parse("(float[2, n, 4] x, int64[k] axes) => (float[] y) {y = ReduceSum(x, axes)}")
    calls = [(floats(2, 3, 4), axes) for axes in ([0], [1, 2], [-1], [0], [1], [2, 0])]
    executable, before = check(total, *calls), compilations()
    assert executable(axes=[1, 2], x=floats(2, 3, 4))[0].shape == (2, 1, 1)
    assert executable.execute(floats(2, 3, 4), mgrt.asarray([0])).outputs[0].shape == (1, 3, 4)
    assert (compilations(), executable.wait().run_id) == (before, len(calls) + 2)
    assert executable.static_sources == ("x", "axes")
    with pytest.raises(TypeError, match="expected 2 inputs"):
        executable(floats(2, 3, 4))
    reshape = parse("(float[2, 6] x, int64[2] s) => (float[] y) {y = Reshape(x, s)}")
    check(reshape, *[(floats(2, 6), s) for s in ([3, 4], [4, 3], [1, 12], [6, 2], [-1, 3], [0, 6])])


def test_a_size_that_keeps_changing_stops_costing_compilations():
    model = parse("(float[20] x, int64[1] k) => (float[] y, int64[] i) {y, i = TopK(x, k)}")
    executable = check(model, *[(floats(20), [k]) for k in range(1, 6)])
    before = compilations()
    assert [len(executable(floats(20), [k])[0]) for k in range(21)] == list(range(21))
    assert compilations() == before
    with pytest.raises(mgrt.GraphError, match="cannot take 21"):
        executable(floats(20), [21])


@pytest.mark.parametrize(("scale", "most"), [(2.0, 2), (0.75, None)])
def test_shapes_may_go_through_floats(scale, most):
    nodes = """s = Shape(x) f = Cast<to=1>(s) m = Mul(f, k) r = Floor(m) sizes = Cast<to=7>(r)
        y = Resize<mode="linear">(x, , , sizes)"""
    model = parse(f"(float[1, 1, n] x) => (float[] y) {{{nodes}}}", k=np.float32([1, 1, scale]))
    executable = check(model, *[[floats(1, 1, size)] for size in (4, 5)])
    before = compilations()
    assert executable(floats(1, 1, 12))[0].shape == (1, 1, 12 * scale)
    assert most is None or compilations() == before


@pytest.mark.gpu_sample
def test_sizes_may_come_from_data(device):
    nodes = """
        positive = Greater(x, zero) places = NonZero(positive) rows = Transpose(places)
        picked = GatherND(x, rows) s = Shape(picked) wide = Concat<axis=0>(s, one)
        column = Reshape(picked, wide) flat = Reshape(column, all) doubled = Add(flat, picked)
        y = ScatterND(x, rows, doubled)
    """
    text = f"(float[n, 40] x) => (float[] y, float[] column) {{{nodes}}}"
    model = parse(text, zero=np.float32(0), one=[1], all=[-1])
    x = floats(3, 40)
    check(model, [x], [-x], [-abs(x)], [floats(5, 40)], device=device)


def test_a_size_from_data_may_leave_nothing():
    nodes = """m = ReduceMax<keepdims=0>(x) k = Cast<to=7>(m) r = Range(zero, k, one)
        f = Cast<to=1>(r) y = ReduceMax(f)"""
    model = parse(f"(float[n] x) => (int64[] r, float[] y) {{{nodes}}}", zero=0, one=1)
    check(model, [np.float32([1, 4])], [np.float32([-3, -2])])


def test_sequences_of_a_known_length():
    nodes = """
        parts = SplitToSequence<axis=1>(x, two) last = SequenceAt(parts, back)
        rest = SequenceErase(parts) turned = SequenceInsert(rest, last, zero)
        y = ConcatFromSequence<axis=1>(turned)
    """
    model = parse(f"(float[n, 5] x) => (float[] y) {{{nodes}}}", two=2, back=-1, zero=0)
    check(model, [floats(2, 5)], [floats(3, 5)])


def test_random_numbers_are_fresh_at_each_run_and_follow_their_seed():
    node = "RandomNormalLike<mean=3.0, scale=0.5, seed=1.0>(x)"
    model, x = parse(f"(float[n] x) => (float[n] y) {{y = {node}}}"), floats(10000)
    executable = mgrt.load(model)
    (first,), (second,) = executable(x), executable(x)
    assert (first.mean(), first.std()) == pytest.approx((3, 0.5), abs=0.02)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert_same(mgrt.load(model)(x), [first])


@pytest.mark.gpu_sample
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integer_products_are_exact(dtype, device):
    rng = np.random.default_rng(0)
    x, w = (
        rng.integers(0, 256, (1, 4, 5, 37), np.uint8),
        rng.integers(0, 256, (37, 19)).astype(dtype),
    )
    k, zeros = rng.integers(0, 256, (6, 2, 3, 3)).astype(dtype), np.arange(110, 129).astype(dtype)
    nodes = "y = MatMulInteger(x, w, a, b) z = ConvInteger<group=2, pads=[1, 0, 2, 1]>(x, k, a, c)"
    text = f"(uint8[1, 4, n, 37] x) => (int32[] y, int32[] z) {{{nodes}}}"
    model = parse(text, w=w, k=k, a=np.uint8(131), b=zeros, c=zeros[:6])
    centred, weights = x - 131.0, k - zeros[:6, None, None, None].astype(float)
    expected = [
        centred @ (w - zeros.astype(float)),
        mgrt.nn.conv(centred, weights, padding=[(1, 2), (0, 1)], groups=2).numpy(),
    ]
    assert_same(mgrt.load(model, device=device)(x), [each.astype(np.int32) for each in expected])


def test_the_steps_of_a_scan_may_take_their_shapes_from_data():
    steps = (
        "head = Slice(row, zero, cut) tail = Slice(row, cut, end) y = Concat<axis=0>(tail, head)"
    )
    body = f"b (float[n] row, int64[1] cut) => (float[] y) {{{steps}}}"
    scan = f"ys = Scan(x, cuts) <num_scan_inputs = 2, body = {body}>"
    text = f"(float[m, n] x, int64[m, 1] cuts) => (float[] ys) {{{scan}}}"
    model = parse(text, zero=np.array([0]), end=np.array([99]))
    check(model, (floats(1, 5), [[2]]), (floats(3, 7), [[1], [6], [0]]))
