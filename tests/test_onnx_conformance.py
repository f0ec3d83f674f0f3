"""The onnx package's node cases, for the supported operators: a right answer or a ModelError."""

import functools
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx_models import assert_same, run_reference

import mgrt
from mgrt.onnx.registry import CONVERTERS

# The inputs, from this position on, that decide shapes. The cases feed them at run time, which is
# refused, so each case is also tried with them as constants.
SHAPE_INPUTS = dict.fromkeys(["ConstantOfShape", "Range"], 0) | dict.fromkeys(
    [
        *("Dropout", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile"),
        *("Unsqueeze", "Upsample"),
        *(name for name in CONVERTERS if name.startswith("Reduce")),
    ],
    1,
)
# This case counts the overhang of `ceil_mode` as padding. ONNX Runtime does not, and nor does mgrt.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
SAMPLE = random.Random(0).sample(sorted(CONVERTERS), 12)


@functools.cache
def all_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def passes(case, first_constant=None):
    """False if the case is refused. A wrong answer, or any other error, fails the test."""
    inputs, expected = (list(map(as_array, values)) for values in case.data_sets[0])
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    if first_constant is not None:
        for info, value in list(zip(model.graph.input, inputs, strict=True))[first_constant:]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
        del inputs[first_constant:]
    try:
        results = mgrt.load(model)(*inputs)
    except mgrt.ModelError:
        return False
    expected = run_reference(model, *inputs) if case.name == DISPUTED else map(np.asarray, expected)
    expected = list(expected)
    rounding = {"float16": 2**-9, "bfloat16": 2**-6}.get(expected[0].dtype.name, 0)
    try:
        assert_same(results, expected, max(case.rtol, rounding), max(case.atol, rounding, 1e-6))
    except AssertionError as error:
        error.add_note(f"in {case.name}")
        raise
    return True


def count_passes(operator, cases):
    cases = [case for case in cases if [n.op_type for n in case.model.graph.node] == [operator]]
    retried = operator in SHAPE_INPUTS
    return sum(passes(c) or (retried and passes(c, SHAPE_INPUTS[operator])) for c in cases)


@pytest.mark.parametrize(
    "operator",
    [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.full) for name in CONVERTERS],
)
def test_cases_of_one_operator(operator):
    assert count_passes(operator, all_cases()) > 0


@pytest.mark.full
def test_cases_of_several_operators():
    """Mostly function operators, expanded into their bodies."""
    cases = [case for case in all_cases() if len(case.model.graph.node) > 1]
    assert sum(map(passes, cases)) > 100
