"""`mgrt.onnx` in the place of the `onnxruntime` module."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import platformdirs
import pytest
from onnx_models import assert_same, floats, parse
from test_models import speech

import mgrt
from mgrt import onnx as ort
from mgrt.cli.peers import onnxruntime_session


def two_outputs():
    text = "(float[n, 2] x, int64[] k) => (float[n, 2] y, int64[1] s) {y = Neg(x) s = Abs(k)}"
    model = parse(text)
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    model.producer_name, model.model_version = "tests", 7
    return model.SerializeToString()


def test_a_session_describes_its_model_as_onnx_runtime_does():
    ours, theirs = ort.InferenceSession(two_outputs()), onnxruntime_session(two_outputs(), 1)
    for method in ("get_inputs", "get_outputs"):
        expected = [(arg.name, arg.type, arg.shape) for arg in getattr(theirs, method)()]
        assert list(map(dataclasses.astuple, getattr(ours, method)())) == expected
    for name, value in dataclasses.asdict(ours.get_modelmeta()).items():
        assert getattr(theirs.get_modelmeta(), name) == value
    assert ours.get_providers() == theirs.get_providers()


def test_run_chooses_outputs_and_casts_lists(tmp_path):
    (tmp_path / "model.onnx").write_bytes(two_outputs())
    session, feed = ort.InferenceSession(str(tmp_path / "model.onnx")), {"k": [-3], "x": [[1, 2]]}
    y, s = np.float32([[-1, -2]]), np.array([3])
    assert type(session.run(None, feed)) is list
    assert_same(session.run([], feed), [y, s])
    assert_same(session.run(["s", "y"], feed, ort.RunOptions()), [s, y])
    with pytest.raises(mgrt.GraphError, match=r"'z' is not among the outputs \['y', 's'\]"):
        session.run(["z"], feed)
    for wrong in ({"x": y}, {**feed, "z": y}):
        with pytest.raises(mgrt.GraphError, match=r"the inputs are \['x', 'k'\], but the feed"):
            session.run(None, wrong)
    with pytest.raises(mgrt.GraphError, match=r"'x'.*float32.*float64"):
        session.run(None, {**feed, "x": np.zeros((1, 2))})


def test_each_session_has_its_own_thread_count():
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads = mgrt.env.max_threads + 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(two_outputs(), sess_options=options)
    assert session.executable.node is mgrt.CompNode(f"multithread{threads}")
    assert_same(session.run(["y"], {"x": floats(3, 2), "k": [1]}), [-floats(3, 2)])
    assert ort.InferenceSession(two_outputs()).executable.node is mgrt.CompNode("cpu")


@pytest.mark.gpu_sample
def test_the_first_available_provider_is_used(device):
    name = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is not available"):
        session = ort.InferenceSession(
            two_outputs(), providers=["CoreMLExecutionProvider", (name, {"device_id": 0})]
        )
    assert session.executable.node is mgrt.CompNode(device)
    assert session.get_providers()[0] == name in ort.get_available_providers()
    assert_same(session.run(["y"], {"x": floats(3, 2), "k": [1]}), [-floats(3, 2)])


def installed(requirement, *options):
    """The folder in the user's cache that a client is installed into, apart from this venv."""
    cache = platformdirs.user_cache_path("mgrt-bench", ensure_exists=True)
    folder = cache / f"{requirement.replace('==', '-')}-{sys.implementation.cache_tag}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            target = Path(scratch, "site")
            pip = [sys.executable, "-m", "pip", "install", "--retries=1", "--target", target]
            if subprocess.run([*pip, *options, requirement], capture_output=True).returncode:
                pytest.skip(f"pip cannot install {requirement}")
            target.rename(folder)
    return folder


def run_client(runtime, folder, script, *arguments):
    """What a script leaves in `result`, in a process where `onnxruntime` is this module."""
    program = (
        f"import json, sys, bench, {runtime}\n"  # importing `bench` turns telemetry off
        f"sys.modules['onnxruntime'] = {runtime}\n"
        f"sys.path.append({str(folder)!r})\n"
        f"{script}\n"
        f"assert ('onnxruntime.capi' in sys.modules) == {runtime == 'onnxruntime'}\n"
        "print(json.dumps(result))"
    )
    command, root = [sys.executable, "-c", program, *arguments], Path(__file__).parent.parent
    done = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


READ_TEXT = """
import pathlib, cv2, numpy, rapidocr
image = numpy.full((260, 640, 3), 255, numpy.uint8)
for row, line in enumerate(sys.argv[1:]):
    cv2.putText(image, line, (20, 60 + 80 * row), cv2.FONT_HERSHEY_DUPLEX, 1.2, (0, 0, 0), 2)
models = pathlib.Path(rapidocr.__file__).parent / "models"
paths = {f"{m}.model_path": str(*models.glob(f"*_{m.lower()}_*")) for m in ("Det", "Cls", "Rec")}
found = rapidocr.RapidOCR(params=paths)(image)
result = found.txts, found.boxes.tolist()
"""


@pytest.mark.full
def test_rapidocr_reads_the_same_text():
    folder, lines = installed("rapidocr==3.10.0"), ["The harbour was still", "Gate 27", "Boats in"]
    ours, theirs = (run_client(x, folder, READ_TEXT, *lines) for x in ("mgrt.onnx", "onnxruntime"))
    assert ours == theirs
    assert ours[0] == lines


FIND_SPEECH = """
import numpy, silero_vad, torch
model = silero_vad.load_silero_vad(onnx=True)
result = silero_vad.get_speech_timestamps(torch.from_numpy(numpy.load(sys.argv[1])), model)
"""


@pytest.mark.full
def test_silero_vad_finds_the_same_segments(tmp_path):
    pytest.importorskip("torch")
    folder, audio = installed("silero-vad==6.3", "--no-deps"), tmp_path / "audio.npy"
    np.save(audio, np.tile(speech(tmp_path, 16000), 2))
    ours, theirs = (run_client(x, folder, FIND_SPEECH, audio) for x in ("mgrt.onnx", "onnxruntime"))
    assert ours == theirs
    assert len(ours) > 1
