"""Time the example simulator with its policy bound, and with ONNX Runtime called from Python.

Install the example first: pip install --no-build-isolation examples/embedding
"""

from __future__ import annotations

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from rich.console import Console

import mgrt
from bench.onnx_namespace import export
from bench.options import add_thorough
from mgrt.api import BoundRun
from mgrt.cli.comparison import OURS, compare
from mgrt.cli.peers import onnxruntime_session
from mgrt.cli.programs import ArrayProgram
from mgrt.cli.tables import comparison_table, format_time
from mgrt.cli.timing import QUICK, THOROUGH, Contestant, Schedule, race

RUNS = 100_000
REPEAT = "void repeat(int (*run)(void*), void* context, int n) { while (n--) run(context); }"


def _smallest_run(schedule: Schedule) -> float:
    """The seconds of a whole run that adds two numbers, which bound the overhead from above."""
    x = np.ones(1, np.float32)
    bound = BoundRun(mgrt.compile(mgrt.add), [x, x], [np.empty_like(x)])
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "repeat.so")
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=REPEAT, text=True, check=True)
        repeat = ctypes.CDLL(str(library)).repeat
    arguments = ctypes.c_void_p(bound.function), ctypes.c_void_p(bound.context), RUNS
    return race({OURS: Contestant(repeat, arguments)}, schedule)[OURS] / RUNS


def _in_onnxruntime(layers: list[np.ndarray]) -> Callable[[np.ndarray], float]:
    def define(xp):
        return lambda state: xp.tanh(xp.tanh(state @ layers[0]) @ layers[1]) @ layers[2]

    model = export(ArrayProgram("policy", define, [], [(4,)]))
    session = onnxruntime_session(model.SerializeToString(), threads=1)
    name, outputs = session.get_inputs()[0].name, [session.get_outputs()[0].name]
    return lambda state: session.run(outputs, {name: state})[0].item()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.embedding", description=__doc__)
    add_thorough(parser)
    schedule = THOROUGH if parser.parse_args().thorough else QUICK
    try:
        from cartpole import learner, simulator
    except ModuleNotFoundError:
        parser.error("first run: pip install --no-build-isolation examples/embedding")

    weights, _, _ = learner.learn()
    starts = learner.random_starts(np.random.default_rng(1), 8)
    ours = simulator.Simulator(learner.policy, simulator.Mailbox(weights))
    theirs = _in_onnxruntime(list(learner.matrices(weights)))
    contestants = {
        OURS: Contestant(ours.run, (starts,)),
        "ONNX Runtime": Contestant(simulator.run_through_python, (theirs, starts)),
    }
    lengths = ours.run(starts)
    result = compare(f"{lengths.sum():,} steps", contestants, lengths, schedule)
    Console().print(comparison_table("cart-pole, one thread", [result]))
    print(f"A bound run that adds two numbers takes {format_time(_smallest_run(schedule))}.")


if __name__ == "__main__":
    main()
