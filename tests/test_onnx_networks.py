"""Whole networks against ONNX Runtime: a voice, a quantised encoder, and exporters' output."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import floats

import mgrt
from bench.models import OnHub, UnavailableError, tokens
from mgrt.cli.comparison import TOLERANCE, relative_error
from mgrt.cli.peers import onnxruntime_session

pytestmark = pytest.mark.full

PIPER = OnHub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
QUANTIZED_MINILM = OnHub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
CLASSICS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def fetch(source):
    try:
        return source.fetch()
    except UnavailableError as error:
        pytest.skip(str(error))


def load_both(source):
    session = onnxruntime_session(source, threads=1)
    names = [port.name for port in session.get_inputs()]
    return mgrt.load(source), lambda *x: session.run(None, dict(zip(names, x, strict=True)))


def compilations():
    return mgrt.counters()["compilations"]


def phonemes(count, scales):
    ids = np.random.default_rng(count).integers(3, 60, (1, count))
    ids[:, ::2] = 0  # the voice expects padding between phonemes
    return ids, np.array([count]), np.float32(scales)


def test_the_piper_voice():
    model, reference = load_both(fetch(PIPER))
    for count in (21, 34, 27):
        inputs = phonemes(count, [0, 1, 0])
        assert relative_error(model(*inputs), reference(*inputs)) < 1e-3
    before = compilations()
    first, second = (model(*phonemes(40, [0.667, 1, 0.8]))[0] for _ in range(2))
    assert np.isfinite(first).all()
    assert not np.array_equal(first, second), "the noise is fresh at every run"
    assert compilations() == before


def test_the_quantized_minilm():
    """One rounding that falls the other way moves all that follows, so a few inputs are only close.

    ONNX Runtime differs from itself as much, between its optimisation levels.
    """
    (model, reference), errors = load_both(fetch(QUANTIZED_MINILM)), []
    for seed, shape in enumerate([(1, 16)] * 4 + [(2, 7), (1, 5), (2, 3), (1, 9), (3, 33)]):
        inputs = tokens(np.random.default_rng(seed), shape)
        (ours,), (theirs,) = model(*inputs), reference(*inputs)
        lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
        assert ((ours * theirs).sum(-1) / lengths).min() > 0.98
        errors.append(relative_error([ours], [theirs]))
    assert np.median(errors) < TOLERANCE


def with_random_weights(model):
    """The shipped networks fill each weight with one number, which would hide most mistakes."""
    graph, rng = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        noise = rng.random(shape, np.float32) - 0.5
        depth = np.prod(shape[1:]) if np.sum(shape > 1) > 1 else 0
        weight = noise * np.float32(np.sqrt(12 / depth)) if depth else noise / 4 + 0.5
        graph.initializer.append(onnx.numpy_helper.from_array(weight, node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":  # it would flatten the differences
        graph.output[0].name = graph.node.pop().input[0]
        graph.output[0].type.tensor_type.ClearField("shape")
    model.ir_version = max(model.ir_version, 4)
    return model


@pytest.mark.parametrize("path", CLASSICS, ids=lambda path: path.stem.removeprefix("light_"))
def test_a_classic_network(path, tmp_path):
    onnx.save(with_random_weights(onnx.load(path)), tmp_path / path.name)
    model, reference = load_both(tmp_path / path.name)
    (tmp_path / path.name).unlink()
    x = floats(*model.inputs[0].shape)
    assert relative_error(model(x), reference(x)) < TOLERANCE


@pytest.fixture(params=["torchscript", "dynamo"])
def export(request, tmp_path):
    """Exports a network of `torch_networks` with some axes open, and loads it in both runtimes."""
    torch = pytest.importorskip("torch")
    dynamo = request.param == "dynamo"
    if dynamo:
        pytest.importorskip("onnxscript")
    import torch_networks

    def run(name, inputs, axes):
        torch.manual_seed(0)
        network, path = getattr(torch_networks, name)().eval(), tmp_path / "model.onnx"
        names = [f"input{position}" for position in range(len(inputs))]
        if dynamo:
            open_axes = {"dynamic_shapes": tuple(axes)}
        else:
            open_axes = {"dynamic_axes": dict(zip(names, axes, strict=True))}
        arguments = tuple(torch.from_numpy(x.copy()) for x in inputs)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                network, arguments, path, input_names=names, dynamo=dynamo, **open_axes
            )
        return load_both(path)

    return run


def test_resnet18_from_pytorch(export):
    model, reference = export("resnet18", [floats(2, 3, 224, 224)], [{0: "batch"}])
    for batch in (1, 2, 3):
        x = floats(batch, 3, 224, 224)
        assert relative_error(model(x), reference(x)) < TOLERANCE


def test_gpt2_from_pytorch_decodes_with_its_cache(export):
    prompt, cache = np.array([[5, 17, 101, 3]]), floats(2, 1, 4, 3, 16)
    axes = [{1: "length"}, {3: "past"}, {3: "past"}]
    model, reference = export("GPT2", [prompt, cache, cache], axes)
    inputs = (prompt, cache[:, :, :, :0], cache[:, :, :, :0])
    for step in range(40):
        if step == 4:
            before = compilations()
        logits, *caches = results = model(*inputs)
        assert relative_error(results, reference(*inputs)) < TOLERANCE
        inputs = (logits[:, -1:].argmax(-1), *caches)
    assert compilations() == before
