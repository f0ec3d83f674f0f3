"""Installs mgrt in a new environment, each way that a user might, and runs a model there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[1]
MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
dense (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, -4}> {
    product = MatMul(x, w)
    y = Relu(product)
}
"""
USE = """
import pathlib, sys, numpy, mgrt
package = pathlib.Path(mgrt.__file__).parent
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists() and (package / "_core/tensor.pyi").exists()
numpy.save("y.npy", mgrt.load("model.onnx")(numpy.load("x.npy"))[0])
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def checkout(tmp_path):
    """A new repository with the tracked files as they are now, and nothing built."""
    folder = tmp_path / "checkout"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", *author, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_a_model(source, checkout, tmp_path):
    if source == "git":
        url = f"git+file://localhost{checkout}"  # older pips refuse a URL without a host
    else:
        run(sys.executable, "-m", "build", f"--{source}", cwd=checkout)
        (archive,) = (checkout / "dist").iterdir()
        url = archive.as_uri()
    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run(programs / "python", "-m", "pip", "install", f"mgrt[onnx] @ {url}", cwd=tmp_path)
    shutil.rmtree(checkout)

    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.array([[1, 1], [2, 0]], np.float32))
    run(programs / "python", "-c", USE, cwd=tmp_path)
    assert np.load(tmp_path / "y.npy").tolist() == [[4, 0], [2, 4]]
    assert "usage" in run(programs / "mgrt", "--help", cwd=tmp_path)
