"""The onnx package's node cases, through `mgrt.onnx.backend`: a right answer or a ModelError."""

import functools
import random
import runpy
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx_models import assert_same, floats, parse

import mgrt
from mgrt.onnx import backend
from mgrt.onnx.registry import NEWEST_OPSET

PARTS, SAMPLE = 16, 60
LEAST_SHARE = 0.85

# These expect the numbers of NumPy's generator, so only their dtypes and shapes can be checked.
RANDOM = ("test_bernoulli",)
# Their expected values carry the reference's own rounding: of each float16 step, which leaves them
# further from the exact answer than ours, and of a float32 FFT, which the exact answer misses too.
ROUNDING = {"test_attention_4d_causal_fp16": 2**-10, "test_dft_inverse": 1e-6}


@functools.cache
def all_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def as_array(value):
    proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if proto else np.asarray(value)


@functools.cache
def passes(index, device):
    """False if a case is refused. A wrong answer, or any other error, fails the test."""
    case = all_cases()[index]
    try:
        model = backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            results, expected = model.run(inputs), list(map(as_array, outputs))
            if case.name.startswith(RANDOM):
                assert_same(results, expected, atol=1)
                return False
            slack = [atol for name, atol in ROUNDING.items() if case.name.startswith(name)]
            # As in ONNX's own runner, bfloat16 is allowed two units in the last place.
            rtol = 2**-6 if expected[0].dtype.name == "bfloat16" else case.rtol
            assert_same(results, expected, rtol, max([case.atol, *slack]))
    except mgrt.ModelError:
        return False
    except Exception as error:
        error.add_note(f"in {case.name}")
        raise
    return True


def count_passes(indices, device):
    passed, errors = 0, []
    for index in indices:
        try:
            passed += passes(index, device)
        except Exception as error:
            errors.append(error)
    if errors:
        raise ExceptionGroup(f"{len(errors)} cases neither pass nor are refused", errors)
    return passed


def test_a_sample_of_cases():
    sample = random.Random(0).sample(range(len(all_cases())), SAMPLE)
    assert count_passes(sample, "cpu") > SAMPLE * 3 / 4


@pytest.mark.full
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_passes_or_is_refused(part, device):
    indices = range(part, len(all_cases()), PARTS)
    assert count_passes(indices, device) > len(indices) * 3 / 4


@pytest.mark.full
def test_the_share_of_cases_that_pass():
    count = len(all_cases())
    passed = count_passes(range(count), "cpu")
    print(f"{passed} of the {count} node cases of onnx {onnx.__version__} pass")
    # The share is promised for the newest release. An older one has another mix of cases.
    assert passed / count >= LEAST_SHARE - 0.05 * (onnx.defs.onnx_opset_version() < NEWEST_OPSET)


def test_the_backend_interface():
    x, model = floats(2, 3), parse("(float[2, 3] x) => (float[2, 3] y) {y = Neg(x)}")
    for inputs in (x, [x], {"x": x}):
        assert_same([backend.run_model(model, inputs)["y"]], [-x])
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_same(backend.run_node(node, [x, np.float32(0)]), [np.minimum(x, 0)])
    assert backend.is_compatible(model)
    assert not backend.is_compatible(parse("(float[1] x) => (float[1] y) {y = custom.Mystery(x)}"))
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
    assert issubclass(backend.Backend, onnx.backend.base.Backend)


@pytest.mark.skipif(
    onnx.defs.onnx_opset_version() != NEWEST_OPSET, reason="this onnx has other operators"
)
def test_the_table_in_the_docs_is_current(request):
    tool = runpy.run_path(request.config.rootpath / "tools" / "onnx_table.py")
    assert tool["PAGE"].read_text() == tool["updated_page"](), "run tools/onnx_table.py"
