"""`mgrt.load`: its options, control flow, folding, and what it says about bad models."""

import gzip
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_models import assert_same, floats, parse, run_reference

import mgrt
from mgrt._core.graph import primitives
from mgrt.onnx.attributes import attribute_type
from mgrt.onnx.files import read_model
from mgrt.onnx.registry import converters_of
from mgrt.ops.custom.operators import defined

WEIGHTS = floats(4, 3)


def dense():
    return parse("(float[n, 4] x) => (float[n, 3] y) {p = MatMul(x, w) y = Relu(p)}", w=WEIGHTS)


def assert_is_dense(executable, rows=2):
    x = floats(rows, 4)
    assert_same(executable(x), [np.maximum(x @ WEIGHTS, 0)])


@pytest.mark.gpu_sample
def test_paths_bytes_and_protos_load(tmp_path, device):
    path = tmp_path / "model.onnx"
    onnx.save(dense(), path)
    for source in (path, str(path), path.read_bytes(), dense()):
        assert_is_dense(mgrt.load(source, device=device))


def test_the_proto_is_neither_changed_nor_kept():
    model = dense()
    executable = mgrt.load(model)
    assert model == dense()
    model.Clear()
    assert_is_dense(executable)


def test_ports_are_as_declared_and_inputs_are_checked():
    executable = mgrt.load(dense())
    assert [tuple(port) for port in executable.inputs] == [("x", np.float32, ("n", 4))]
    assert [tuple(port) for port in executable.outputs] == [("y", np.float32, ("n", 3))]
    with pytest.raises(mgrt.GraphError, match=r"'x'.*float32.*float64"):
        executable(np.zeros((2, 4)))


def test_untidy_declarations_are_tolerated():
    model = dense()
    model.graph.input[0].name = model.graph.node[0].input[0] = "serving/input:0"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, (4, 3)))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 99
    executable = mgrt.load(model)
    assert_is_dense(executable)
    assert executable(**{"serving/input:0": floats(5, 4)})[0].shape == (5, 3)


def test_nodes_may_be_out_of_order_but_not_in_a_cycle():
    branch = "b () => (t) {t = Neg(u) u = Mul(p, x)}"
    nodes = f"y = If(c) <then_branch = {branch}, else_branch = {branch}> p = Add(x, q) q = Abs(x)"
    x = floats(3)
    results = mgrt.load(parse(f"(float[3] x, bool c) => (y) {{{nodes}}}"))(x, True)
    assert_same(results, [-(x + abs(x)) * x])
    with pytest.raises(mgrt.ModelError, match="reads 'p', which nothing before it defines"):
        mgrt.load(parse("(float[3] x) => (y) {y = Add(x, p) p = Neg(y)}"))


def test_a_value_is_exposed_by_its_bare_name():
    model, x = dense(), floats(2, 4)
    model.graph.output.extend([onnx.ValueInfoProto(name="p")])
    session = mgrt.onnx.InferenceSession(model)
    assert_same(session.run(["p"], {"x": x}), [x @ WEIGHTS])
    assert tuple(session.executable.outputs[1]) == ("p", np.float32, None)


def test_a_users_operator_is_not_taken_for_the_standard_one_of_its_name(request):
    mgrt.define_host_op(np.square, "float32[n] -> float32[n]", name="e", onnx_name="custom::Exp")
    request.addfinalizer(lambda: (primitives.pop("e"), defined.pop("e")))
    model = parse("(float[2] x) => (y) {e = custom.Exp(x) s = ReduceSum(e) y = Log(s)}")
    assert_same(mgrt.load(model)(np.float32([3, 4])), [np.log(np.float32([25]))])


def test_one_size_name_may_stand_for_different_sizes():
    model = parse("(float[n] a, float[n] b) => (float[n] y) {y = Concat<axis=0>(a, b)}")
    assert mgrt.load(model)(floats(2), floats(3))[0].shape == (5,)


def test_shapes_pins_an_input():
    executable = mgrt.load(dense(), shapes={"x": (2, 4)})
    assert_is_dense(executable)
    with pytest.raises(mgrt.GraphError, match="'x'"):
        executable(floats(3, 4))
    with pytest.raises(mgrt.GraphError, match=r"names 'z', but the inputs are \['x'\]"):
        mgrt.load(dense(), shapes={"z": (2, 4)})
    with pytest.raises(mgrt.GraphError, match=r"cannot be \(2, 5\)"):
        mgrt.load(dense(), shapes={"x": (2, 5)})


def test_graph_options_are_checked():
    assert_is_dense(mgrt.load(dense(), opt_level=0))
    with pytest.raises(mgrt.GraphError, match="optlevel"):
        mgrt.load(dense(), optlevel=0)


def test_trainable_weights_are_live_and_settings_are_not():
    nodes = "r = Resize(x, , scales) p = Pow(r, two) y = Mul(p, w)"
    weights = {"scales": np.float32([1, 1, 2]), "two": np.float32(2), "w": np.float32([3])}
    model = parse(f"(float[1, 1, 1] x) => (float[1, 1, 2] y) {{{nodes}}}", **weights)
    executable, x = mgrt.load(model, trainable=True), np.float32([[[2]]])
    assert executable(x)[0].tolist() == [[[12, 12]]]
    assert list(executable.state) == ["w"]
    executable.state["w"][...] = 5
    assert executable(x)[0].tolist() == [[[20, 20]]]


def test_a_model_inlines_into_a_compiled_function():
    executable, x = mgrt.load(dense()), floats(2, 4)
    fused = mgrt.compile(lambda x: executable(x * 2)[0] + 1)
    assert_same([fused(x)], [np.maximum(2 * x @ WEIGHTS, 0) + 1])


def test_outputs_may_be_inputs_weights_or_shapes():
    model = parse(
        "(float[n] x) => (float[n] x, float[2] w, int64[1] s) {s = Shape(x)}", w=floats(2)
    )
    executable = mgrt.load(model)
    for size in (3, 4, 5):
        assert_same(executable(floats(size)), [floats(size), floats(2), np.array([size])])


@pytest.mark.gpu_sample
def test_if_on_data_takes_either_branch(device):
    model = parse(
        """(float[n] x, int64 rate) => (float[n] y) {
            high = Equal(rate, limit)
            y = If(high) <
                then_branch = a () => (float[n] t) {t = Mul(x, w)},
                else_branch = b () => (float[n] e) {k = Constant<value_float=2.0>() e = Sub(k, x)}
            >
        }""",
        limit=16000,
        w=floats(1),
    )
    executable = mgrt.load(model, device=device)
    for rate in (16000, 8000):
        assert_same(executable(floats(5), rate), run_reference(model, floats(5), np.array(rate)))


def test_if_on_a_shape_imports_one_branch():
    model = parse(
        """(float[2, n] x) => (float[] y) {
            s = Shape<start=1>(x)
            thin = Equal(s, one)
            y = If(thin) <
                then_branch = a () => (float[] t) {t = Squeeze(x, one)},
                else_branch = b () => (float[] e) {e = Identity(x)}
            >
        }""",
        one=[1],
    )
    executable = mgrt.load(model)
    shapes = [executable(floats(2, size))[0].shape for size in (3, 4, 1, 5)]
    assert shapes == [(2, 3), (2, 4), (2,), (2, 5)]


def test_shape_arithmetic_stays_symbolic():
    model = parse(
        """(float[1, n, 4] x) => (float[] y) {
            s = Shape(x) lead = Slice(s, zero, two) n = Slice(s, one, two)
            rows = Slice(table, zero, n) placed = Add(x, rows)
            all = Slice(placed, zero, far, one)
            heads = Concat<axis=0>(lead, two, two) y = Reshape(all, heads)
        }""",
        **{"zero": [0], "one": [1], "two": [2], "far": [10**9], "table": floats(64, 4)},
    )
    executable, before = mgrt.load(model), mgrt.counters()["compilations"]
    for size in range(2, 65):
        x = floats(1, size, 4)
        assert_same(executable(x), [(x + floats(64, 4)[:size]).reshape(1, size, 2, 2)])
    assert mgrt.counters()["compilations"] - before == 2


def test_everything_unsupported_is_reported_at_once():
    model = parse(
        """(float[1, 1, 4] x, bool c) => (float[] y) {
            [first] a = Det(x)
            [second] b = custom.Mystery(a)
            [third] r = Resize<mode="sinc">(b, , x)
            [fourth] p, extra = Relu(r)
            [fifth] q = Cast<to=8>(p)
            [sixth] s = Relu<slope=1.0>(p)
            y = If(c) <
                then_branch = a () => (float[] t) {[inner] t = Det(x)},
                else_branch = b () => (float[] e) {e = Identity(x)}
            >
        }"""
    )
    with pytest.raises(mgrt.ModelError) as caught:
        mgrt.load(model)
    assert str(caught.value).splitlines()[1:] == [
        "  Det (opset 18): the operator is not supported; at node 'first', node 'inner'",
        "  custom.Mystery (opset 1): the operator is not supported; at node 'second'",
        "  Resize (opset 18): mode='sinc' is not supported; at node 'third'",
        "  Relu (opset 18): only 1 of its 2 outputs is supported; at node 'fourth'",
        "  Cast (opset 18): the element type STRING is not supported; at node 'fifth'",
        "  Relu (opset 18): the attribute 'slope' is not supported; at node 'sixth'",
    ]


@pytest.mark.parametrize(
    ("nodes", "opset", "error", "message"),
    [
        ("y = Add(x, x)", 6, mgrt.ModelError, "supported in opsets 7 to"),
        ("y = Add(x, x)", 999, mgrt.ModelError, r"Add \(opset 999\)"),
        ("y = Add(x, z)", 18, mgrt.ModelError, "node 'last' reads 'z', which nothing"),
        ("x = Relu(x)", 18, mgrt.ModelError, "'x', which is already defined"),
        ("z = Relu(x)", 18, mgrt.ModelError, "outputs reads 'y'"),
        ("y = Add(x)", 18, mgrt.ModelError, "missing a required argument: 'b'"),
        ("y = Concat(x, x)", 18, mgrt.ModelError, "axis"),
        ("y = Add(x, i)", 18, mgrt.ModelError, "one dtype, got float32, int64.*'last'"),
        ("y = Squeeze(x, k)", 18, mgrt.ModelError, "input 'axes'.*not from data.*'last'"),
        ("y = MatMul(x, x)", 18, mgrt.GraphError, r"\(2, 3\).*node 'last', MatMul \(opset 18\)"),
    ],
)
def test_errors_name_the_node_and_the_cause(nodes, opset, error, message):
    first = "r = ReduceMax<keepdims=0>(x) k = Cast<to=7>(r)" * ("k" in nodes)
    model = parse(f"(float[n, 3] x, int64[1] i) => (float[] y) {{{first} [last] {nodes}}}", opset)
    with pytest.raises(error, match=message):
        mgrt.load(model)(floats(2, 3), np.array([6]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (dense().SerializeToString()[:60], "truncated"),
        (dense().SerializeToString()[:2], "holds no graph"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"\xef\xbb\xbf\n  <!DOCTYPE html>", "HTML"),
        (gzip.compress(b"model", mtime=0), "gzip archive"),
        (bytes(100), "corrupt"),
    ],
    ids=["empty", "cut", "header", "lfs", "zip", "html", "gzip", "zeros"],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(mgrt.ModelError, match=rf"bad\.onnx .*{message}"):
        mgrt.load(tmp_path / "bad.onnx")


def test_a_folder_is_no_model(tmp_path):
    with pytest.raises(mgrt.ModelError, match="is a folder"):
        mgrt.load(tmp_path)


def test_every_truncation_is_refused():
    content = dense().SerializeToString()
    # After the first of its opsets, a model is whole.
    for length in range(content.rindex(b"com.microsoft") - 4):
        with pytest.raises(mgrt.ModelError, match=r"empty|truncated"):
            mgrt.load(content[:length])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Softmax<axis=1.0>(x)", "'axis' must be INT, not FLOAT"),
        ("y = LeakyRelu<alpha=[0.5]>(x)", "'alpha' must be FLOAT, not FLOATS"),
        ('y = Transpose<perm="10">(x)', "'perm' must be INTS, not STRING"),
        ("y = Shrink<lambd=1>(x)", "'lambd' must be FLOAT, not INT"),
        ("y = Constant<value_int=1.5>()", "'value_int' must be INT"),
        ("y = ReduceSum<keepdims=2>(x)", "'keepdims' must be 0 or 1"),
        ("y = Softmax<axis=0, axis=1>(x)", "'axis' is given twice"),
        ("y = Conv<bias=1.0>(x, x)", "'bias' must be an input"),
        ("y = Split<output_count=1>(x)", "'output_count' is not supported"),
        ("y = LSTM<axis=1>(x, x, x)", "'axis' is not supported"),
        ('y = GRU<direction="up">(x, x, x)', "direction='up' is not supported"),
        ("y = RandomUniformLike<mean=1.0>(x)", "'mean' is not supported"),
    ],
)
def test_attributes_are_checked_at_load(nodes, message):
    with pytest.raises(mgrt.ModelError, match=message):
        mgrt.load(parse(f"(float[2, 3] x) => (float[] y) {{{nodes}}}"))


def test_the_types_of_attributes_are_those_of_the_schemas():
    newest = onnx.defs.onnx_opset_version()
    for operator in {each.name for each in onnx.defs.get_all_schemas() if not each.domain}:
        for converter in converters_of(operator):
            opsets = (n for n in converter.opsets if n <= newest and onnx.defs.has(operator, n))
            for schema in (onnx.defs.get_schema(operator, opset) for opset in opsets):
                for name, formal in schema.attributes.items():
                    wanted = attribute_type(converter.annotations.get(name))
                    assert wanted == formal.type.value, (operator, name)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [4, 4]}, r"shape \(4, 4\), but 12 elements"),
        ({"dims": [-4, -3]}, "negative size"),
        ({"dims": [48], "data_type": onnx.TensorProto.BOOL}, "neither 0 nor 1"),
    ],
)
def test_an_inconsistent_tensor_is_named(fields, message):
    model = dense()
    model.graph.initializer[0].ClearField("dims")
    model.graph.initializer[0].MergeFrom(onnx.TensorProto(**fields))
    with pytest.raises(mgrt.ModelError, match=f"{message}.*at 'w'"):
        mgrt.load(model)


def save_with_external_weights(path, location, **entries):
    model = dense()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_beside_the_model_loads(tmp_path):
    path = save_with_external_weights(tmp_path / "m.onnx", "w.bin", offset=3, length=48)
    (tmp_path / "w.bin").write_bytes(b"pad" + WEIGHTS.tobytes())
    assert_is_dense(mgrt.load(path))
    with pytest.raises(mgrt.ModelError, match="load the model by its path"):
        mgrt.load(path.read_bytes())
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    with pytest.raises(mgrt.ModelError, match=r"w\.bin, which may be truncated; at 'w'"):
        mgrt.load(path)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(mgrt.ModelError, match=r"'w\.bin' is missing"):
        mgrt.load(path)


def test_external_data_in_a_hugging_face_cache_loads(tmp_path):
    save_with_external_weights(tmp_path / "blobs" / "aaaa", "model.onnx_data")
    (tmp_path / "blobs" / "bbbb").write_bytes(WEIGHTS.tobytes())
    snapshot = tmp_path / "snapshots" / "cccc"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/aaaa")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/bbbb")
    assert_is_dense(mgrt.load(snapshot / "model.onnx"))
    (tmp_path / "token").write_bytes(WEIGHTS.tobytes())
    (snapshot / "model.onnx_data").unlink()
    (snapshot / "model.onnx_data").symlink_to("../../token")
    with pytest.raises(mgrt.ModelError, match="leads outside the model's folder"):
        mgrt.load(snapshot / "model.onnx")


@pytest.mark.parametrize("location", ["../w.bin", "{root}/w.bin", "link.bin", "up/w.bin"])
def test_external_data_elsewhere_is_refused(tmp_path, location):
    path = save_with_external_weights(tmp_path / "in" / "m.onnx", location.format(root=tmp_path))
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    (path.parent / "link.bin").symlink_to(tmp_path / "w.bin")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(mgrt.ModelError, match="leads outside the model's folder"):
        mgrt.load(path)


def test_large_weights_are_read_from_the_file_and_not_through_protobuf(tmp_path):
    weight, branch = floats(300, 40), "b () => (float[] t) {t = Constant<value_float=0.0>()}"
    nodes = f"k = If(c) <then_branch = {branch}, else_branch = {branch}> y = Add(w, k)"
    model = parse(f"(bool c) => (float[] y) {{{nodes}}}", w=weight)
    for body in model.graph.node[0].attribute:
        value = onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(2 * weight))
        body.g.node[0].attribute[0].CopyFrom(value)
    (tmp_path / "blob").write_bytes(model.SerializeToString())
    (tmp_path / "model.onnx").symlink_to("blob")
    assert read_model(tmp_path / "model.onnx")[0].ByteSize() < 1000
    executable = mgrt.load(tmp_path / "model.onnx")
    (tmp_path / "blob").write_bytes(model.SerializeToString()[:-2000])
    assert_same(executable(True), [3 * weight])
    with pytest.raises(mgrt.ModelError, match="truncated"):
        mgrt.load(tmp_path / "model.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_files_name_need_not_be_utf_8(tmp_path):
    path, weight = tmp_path / "caf\udce9.onnx", floats(300, 40)
    path.write_bytes(parse("() => (float[] y) {y = Neg(w)}", w=weight).SerializeToString())
    assert_same(mgrt.load(path)(), [-weight])


def test_a_model_loads_only_the_converters_that_it_needs(tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx")
    script = "import sys, mgrt; mgrt.load(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "model.onnx"]
    ).split()
    assert b"mgrt.onnx.converters.layers" in loaded
    assert not {
        b"mgrt.onnx.converters.control",
        b"mgrt.onnx.backend",
        b"onnx",
        b"ml_dtypes",
        b"llvmlite",
    } & set(loaded)
