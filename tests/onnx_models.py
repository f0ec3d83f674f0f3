"""Small ONNX models for the tests, written in ONNX's text format."""

import numpy as np
import onnx
import onnx.parser

import bench  # noqa: F401  (it turns ONNX Runtime's telemetry off)
from mgrt.cli.peers import onnxruntime_model


def parse(text, opset=18, **weights):
    """`text` is a graph without its name: (inputs) => (outputs) {nodes}."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "com.microsoft" : 1, "custom" : 1]>'
    model = onnx.parser.parse_model(f"{header} main {text}")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def run_reference(model, *inputs):
    return onnxruntime_model(model.SerializeToString(), inputs, threads=1).answer()


def assert_same(results, expected, rtol=1e-4, atol=1e-5):
    assert len(results) == len(expected)
    for result, reference in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (reference.dtype, reference.shape)
        if reference.dtype.kind in "biu":
            np.testing.assert_array_equal(result, reference)
        else:
            np.testing.assert_allclose(result.astype(float), reference.astype(float), rtol, atol)
