"""MiniLM as a service meets it: start-up, memory, lengths never seen before, and 8-bit weights."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rich.console import Console

import mgrt
from bench.models import BENCHMARKS, OnHub, tokens
from bench.peers import openvino_model
from mgrt.cli.comparison import OURS
from mgrt.cli.peers import onnxruntime_model, onnxruntime_session
from mgrt.cli.timing import THOROUGH, Contestant, race

MINILM = next(each for each in BENCHMARKS if each.name == "minilm-16")
QUANTIZED = OnHub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
STARTS = 5

# Each runs in a new process, with the model's path as its argument.
PRELUDE = "import sys, bench, numpy; path = sys.argv[1]; x = numpy.ones((1, 16), 'i8')\n"
FIRST_RESULTS = {
    OURS: "import mgrt; model = mgrt.load(path); model(x, x, x)",
    "openvino": "import openvino; core = openvino.Core();"
    "model = core.compile_model(path, 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'});"
    "model([x, x, x])",
    "onnxruntime": "import onnxruntime; model = onnxruntime.InferenceSession(path);"
    "model.run(None, {port.name: x for port in model.get_inputs()})",
}
REPORT = "\nimport os; print(open('/proc/self/statm').read().split()[1], flush=True); os._exit(0)"


def start(code: str, path: Path, cache: Path) -> tuple[float, float]:
    """The seconds that a process takes, and its resident MiB at the end."""
    environment = os.environ | {"MGRT_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", PRELUDE + code + REPORT, str(path)]
    began = time.perf_counter()
    pages = subprocess.run(command, env=environment, check=True, capture_output=True).stdout
    return time.perf_counter() - began, int(pages) * os.sysconf("SC_PAGE_SIZE") / 2**20


def report_starts(console: Console, path: Path) -> None:
    samples: dict[str, list[tuple[float, float]]] = {}
    for _ in range(STARTS):
        with tempfile.TemporaryDirectory() as cache:
            named = Path(cache) / "model.onnx"  # OpenVINO takes the format from the name
            named.symlink_to(path)
            runs = {"import numpy": "", "import mgrt": "import mgrt"}
            runs |= {f"{OURS}, empty cache": FIRST_RESULTS[OURS]} | FIRST_RESULTS
            for name, code in runs.items():
                samples.setdefault(name, []).append(start(code, named, Path(cache)))
    for name, taken in samples.items():
        seconds, resident = map(statistics.median, zip(*taken, strict=True))
        console.print(f"{name:20} {seconds * 1e3:6.0f} ms {resident:6.0f} MiB")


def report_new_lengths(console: Console, path: Path) -> None:
    """Each length once, after three others. The two take turns at every call."""
    ours, theirs = mgrt.load(path), onnxruntime_session(path, mgrt.env.max_threads)
    names = [port.name for port in theirs.get_inputs()]
    rng = np.random.default_rng(0)
    totals = np.zeros(2)
    for number, length in enumerate(rng.permutation(np.arange(2, 257))):
        inputs = tokens(rng, (1, length))
        times = [time.perf_counter()]
        (got,) = ours(*inputs)
        times.append(time.perf_counter())
        (expected,) = theirs.run(None, dict(zip(names, inputs, strict=True)))
        times.append(time.perf_counter())
        np.testing.assert_allclose(got, expected, atol=1e-3)
        totals += np.diff(times) * (number >= 3)
    console.print(f"new lengths: {totals[0]:.2f} s, {totals[1] / totals[0]:.2f}x onnxruntime")


def report_quantized(console: Console, path: Path) -> None:
    """The answers are compared in the tests: one flipped rounding moves them by a tenth."""
    for length in (16, 128):
        inputs = MINILM.inputs((1, length))
        contestants = {
            OURS: Contestant(mgrt.load(path), inputs),
            "onnxruntime": onnxruntime_model(path, inputs, mgrt.env.max_threads),
            "openvino": openvino_model(path, inputs, mgrt.env.max_threads),
        }
        ours, *peers = race(contestants, THOROUGH).values()
        console.print(f"8-bit, {length} tokens: {ours * 1e3:.2f} ms, {min(peers) / ours:.2f}x")


def main() -> None:
    console, path = Console(), MINILM.source.fetch()
    report_starts(console, path)
    report_new_lengths(console, path)
    report_quantized(console, QUANTIZED.fetch())
    console.print(f"Threads: {mgrt.env.max_threads}. A ratio is the peer's time over mgrt's.")


if __name__ == "__main__":
    main()
