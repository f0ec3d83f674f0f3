"""`mgrt.benchmark`, and `mgrt bench` on operators. No test depends on how long anything takes."""

import json

import numpy as np
import pytest

import mgrt
from mgrt.cli import main, measuring
from mgrt.cli.costs import Work, peaks
from mgrt.cli.timing import Schedule

X = np.ones((4, 8), np.float32)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(measuring, "peaks", lambda node, threads: Work(1e11, 1e10))
    monkeypatch.setattr(measuring, "QUICK", Schedule(1, 1, 1e-4, 0))


@pytest.mark.gpu_sample
def test_a_compiled_function_is_counted_and_profiled(device):
    function = mgrt.compile(lambda x: x @ np.ones((8, 3), np.float32) + x[:, :3])
    x = mgrt.asarray(X, device=device)
    result = mgrt.benchmark(function, x, expected=np.full((4, 3), 9), profile=True, duration=0)
    assert result.device == str(x.device) and result.error == 0 and result.p99 >= result.median
    assert result.gflops * 1e9 * result.median == pytest.approx(2 * 4 * 8 * 3 + 4 * 3)
    assert "matmul" in "".join(result.kernels) and not mgrt.env.profiling


def test_any_callable_races_the_peers_that_agree():
    peers = {"right": np.negative, "wrong": np.abs, "broken": len}
    result = mgrt.benchmark(lambda x: -x, X, peers=peers, duration=0)
    assert list(result.race) == ["mgrt", "right"] and list(result.left_out) == ["wrong", "broken"]
    assert result.gflops is result.planned_bytes is result.error is None
    with pytest.raises(mgrt.Error, match="relative error"):
        mgrt.benchmark(np.negative, X, expected=X)


def test_the_command_sweeps_an_operator(tmp_path, capsys):
    words = "bench sum --shape Nx8 --sweep 2,5 --set axis=1 --alone --profile --json"
    assert main([*words.split(), str(tmp_path / "out.json")]) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert [each["name"] for each in results] == ["sum 2x8", "sum 5x8"]
    assert all(each["error"] < 1e-6 and each["kernels"] for each in results)
    assert "GFLOP/s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("matmul", "a --shape for each input"),
        ("matmul --shape 2x3 --shape 2x3", "matmul"),
        ("exp --shape 3 --sweep 1,2", "an N in it"),
        ("exp --shape 3 --set axis", "KEY=VALUE"),
    ],
)
def test_bad_requests_are_explained(words, message, capsys):
    assert main(["bench", *words.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.full
def test_the_command_races_and_plots(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["bench", "exp", "--shape", "64", "--plot", str(tmp_path / "plot.txt")]) == 1
    assert main(["bench", "exp", "--shape", "64", "--plot", str(tmp_path / "plot.svg")]) == 0
    assert "NumPy" in capsys.readouterr().out and "NumPy" in (tmp_path / "plot.svg").read_text()
    assert min(peaks(mgrt.CompNode("cpu"), 1)) > 0
