"""`mgrt plan` and `mgrt.write_plan`."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx_models import floats, parse

import mgrt
from mgrt.cli import main

MARKUP = '</script><!--<img src=x onerror="document.title=1"> PLAN_AS_JSON &amp;'


def planned():
    graph = mgrt.Graph()
    x = graph.input("x", ("batch", 32), np.float32)
    with graph.tracker(MARKUP):
        for width in (64, 128, 32):
            x = mgrt.tanh(x @ floats(x.shape[1], width))
    x.op.inputs[0].op.inputs[0].name = MARKUP
    return graph.compile([x]).memory_plan((100, 32))


def test_the_json_describes_every_buffer(tmp_path):
    plan = planned()
    page, data = mgrt.write_plan(plan, tmp_path / "plan.html", title=MARKUP)
    described = json.loads(data.read_text())
    assert (described["nbytes"], described["lower_bound"]) == (plan.nbytes, plan.lower_bound)
    (arena,) = described["arenas"]
    found = {(b["nbytes"], b["first"], b["last"]) for b in arena["buffers"]}
    assert found >= {(100 * 64 * 4, 0, 1), (100 * 128 * 4, 1, 2)}
    assert {tag for b in arena["buffers"] for tag in b["operator"]["trackers"]} == {MARKUP}
    text = page.read_text()
    assert json.loads(re.search(r'id="plan">(.*?)</script>', text)[1]) == described
    assert "<img" not in text
    assert not re.search(r"https?:|src=\"|href=", text)


def test_the_page_and_its_json_cannot_share_a_name(tmp_path):
    with pytest.raises(mgrt.GraphError, match="where the JSON goes"):
        mgrt.write_plan(planned(), tmp_path / "plan.json")


@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors"])
def test_the_command(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    text = "(float[n, 8] x) => (float[n, 8] z) {y = MatMul(x, w) z = MatMul(y, w)}"
    onnx.save(parse(text, w=floats(8, 8)), "model.onnx")
    mgrt.load("model.onnx").save("model.safetensors")
    assert main(["plan", name, "-o", "out.html", "--shape", "x=50x8"]) == 0
    assert "saved out.html and out.json" in capsys.readouterr().out
    described = json.loads((tmp_path / "out.json").read_text())
    assert (described["title"], described["nbytes"]) == (name, 50 * 8 * 4)
    assert main(["plan", name, "--shape", "50x9"]) == 1
    assert "must have shape" in capsys.readouterr().err


def rendered(page):
    """The page's elements after its script has run, without that script."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not installed")
    # Its sandbox does not start for root, as which containers run. The page is our own.
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    options += ["--enable-logging=stderr", f"--user-data-dir={page.parent / 'profile'}"]
    done = subprocess.run(
        [browser, *options, page.as_uri()], capture_output=True, text=True, check=True, timeout=120
    )
    assert "CONSOLE" not in done.stderr
    return re.sub(r"<script.*?</script>|<template.*?</template>", "", done.stdout, flags=re.DOTALL)


@pytest.mark.full
def test_a_browser_shows_names_as_text(tmp_path):
    elements = rendered(mgrt.write_plan(planned(), tmp_path / "plan.html", title=MARKUP)[0])
    escaped = html.escape(MARKUP, quote=False)
    for part in (f"<title>{escaped}</title>", f"<td>{escaped}</td><td>{escaped}</td>", "50 KiB"):
        assert part in elements
    assert re.search(r'<canvas[^>]* width="\d+"', elements)
    assert "<img" not in elements


@pytest.mark.full
def test_a_browser_shows_an_empty_plan(tmp_path):
    plan = mgrt.compile(lambda x: x + 1).executable(floats(3)).memory_plan()
    assert "<b>0 B</b>" in rendered(mgrt.write_plan(plan, tmp_path / "plan.html")[0])
