"""Real models against ONNX Runtime. They are fetched once, into the user's cache."""

import itertools
import os
import shutil
import subprocess
import wave

import numpy as np
import pytest

import mgrt
from bench.models import BENCHMARKS, OTHER_MODELS, UnavailableError
from mgrt.cli.comparison import TOLERANCE, relative_error
from mgrt.cli.peers import onnxruntime_session

MODELS = {benchmark.name: benchmark for benchmark in BENCHMARKS}
OTHERS = {benchmark.name: benchmark for benchmark in OTHER_MODELS}

# Shapes of the first input, beside the benchmark's own.
OTHER_SHAPES = {
    "silero-vad": [(2, 576), (3, 576), (1, 288), (5, 288)],
    "ocr-cls": [(2, 3, 48, 100), (3, 3, 48, 77)],
    "ocr-v6-rec": [(2, 3, 48, 104), (1, 3, 48, 517), (3, 3, 48, 33)],
    "ocr-v6-det": [(2, 3, 96, 160), (1, 3, 224, 64)],
    "magika": [(2, 2048), (3, 2048)],
    "basic-pitch": [(2, 43844, 1)],
    "minilm-16": [(2, 7), (1, 1), (3, 33)],
    "minilm-128": [(1, 512)],
}

SPEECH = (
    "The harbour was still when the first boats came in. Nobody spoke for a while. "
    "Then a bell rang twice, the market opened, and everyone began to talk at once. "
)


def quick_ones(names):
    quick = ("silero-vad", "ocr-cls")
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]


def load_both(name, device="cpu"):
    """The model in mgrt and in ONNX Runtime, each as a function of its inputs."""
    try:
        path = (MODELS | OTHERS)[name].source.fetch()
    except UnavailableError as error:
        pytest.skip(str(error))
    session = onnxruntime_session(path, threads=1)
    names = [port.name for port in session.get_inputs()]

    def reference(*inputs):
        return session.run(None, dict(zip(names, inputs, strict=True)))

    return mgrt.load(path, device=device), reference


def assert_agree(model, reference, inputs):
    assert relative_error(model(*inputs), reference(*inputs)) < TOLERANCE, inputs[0].shape


@pytest.mark.parametrize("name", quick_ones(MODELS))
def test_agrees_at_the_benchmark_shape_and_at_others(name):
    model, reference = load_both(name)
    for shape in [MODELS[name].shape, *OTHER_SHAPES[name]]:
        assert_agree(model, reference, MODELS[name].inputs(shape))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("silero-vad", marks=pytest.mark.gpu_sample),
        pytest.param("ocr-cls", marks=pytest.mark.full),
        pytest.param("minilm-16", marks=pytest.mark.full),
    ],
)
def test_agrees_on_every_device(name, device):
    model, reference = load_both(name, device)
    for shape in [MODELS[name].shape, OTHER_SHAPES[name][0]]:
        assert_agree(model, reference, MODELS[name].inputs(shape))


def speech(folder, rate):
    """Sentences with silence after them, at a sample rate."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    plain = os.environ | {"LD_PRELOAD": ""}  # it hangs under AddressSanitizer
    subprocess.run(["espeak-ng", "-w", folder / "speech.wav", SPEECH], check=True, env=plain)
    with wave.open(str(folder / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        times = np.arange(0, len(samples), file.getframerate() / rate)
    resampled = np.interp(times, np.arange(len(samples)), samples)
    return np.concatenate([resampled, np.zeros(2 * rate)]).astype(np.float32)


@pytest.mark.parametrize(("rate", "context", "step"), [(16000, 64, 512), (8000, 32, 256)])
def test_silero_streams_speech_with_its_own_state(tmp_path, rate, context, step):
    audio = np.resize(speech(tmp_path, rate), (1, context + 1000 * step))

    def stream(model):
        state, probabilities = np.zeros((2, 1, 128), np.float32), []
        for start in range(0, 1000 * step, step):
            probability, state = model(
                audio[:, start : start + context + step], state, np.array(rate)
            )
            probabilities.append(probability.item())
        return np.array(probabilities), state

    ours, theirs = map(stream, load_both("silero-vad"))
    assert 0.3 < np.mean(theirs[0] > 0.5) < 0.95, "the audio must hold both speech and silence"
    assert relative_error(ours, theirs) < TOLERANCE
    np.testing.assert_allclose(ours[0], theirs[0], atol=TOLERANCE)


def count(name):
    return mgrt.counters()[name]


@pytest.mark.full
def test_minilm_masks_padding():
    ids, mask, types = MODELS["minilm-16"].inputs((2, 16))
    mask[1, 9:], types[0, 5:] = 0, 1
    assert_agree(*load_both("minilm-16"), (ids, mask, types))


@pytest.mark.full
def test_minilm_takes_every_length_with_few_compilations():
    benchmark, (model, reference) = MODELS["minilm-16"], load_both("minilm-16")
    for length in (16, 23, 128):
        model(*benchmark.inputs((1, length)))
    before = count("compilations")
    for length in range(2, 513):
        inputs = benchmark.inputs((1, length))
        if length % 51 == 2:
            assert_agree(model, reference, inputs)
        else:
            assert model(*inputs)[0].shape == (1, length, 384)
    assert count("compilations") - before <= 2


@pytest.mark.parametrize("name", quick_ones(["ocr-cls", "ocr-v6-rec"]))
def test_ocr_takes_any_width_with_few_compilations(name):
    benchmark, (model, reference) = MODELS[name], load_both(name)
    before = count("compilations")
    for width in itertools.chain([192, 100], range(65, 200, 7)):
        assert_agree(model, reference, benchmark.inputs((1, 3, 48, width)))
    assert count("compilations") - before <= 3


@pytest.mark.unguarded
@pytest.mark.parametrize("name", quick_ones(["silero-vad", "ocr-cls", "minilm-16"]))
def test_a_warm_run_allocates_only_its_results(name):
    model, inputs = load_both(name)[0], MODELS[name].inputs()
    for _ in range(2):
        model(*inputs)
    before = mgrt.counters()
    for _ in range(10):
        model(*inputs)
    assert count("allocations") - before["allocations"] <= 10 * len(model.outputs)
    for counter in ("system_allocations", "compilations", "plans"):
        assert count(counter) == before[counter], counter


@pytest.mark.full
@pytest.mark.parametrize("name", OTHERS)
def test_other_models_of_the_same_kinds(name):
    assert_agree(*load_both(name), OTHERS[name].inputs())
