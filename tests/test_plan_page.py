"""`mgrt plan` and `mgrt.write_plan`."""

import html
import json
import re

import numpy as np
import onnx
import pytest
from browser import opened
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
    with opened(page) as browser:
        elements = browser.evaluate("document.documentElement.outerHTML")
    return re.sub(r"<script.*?</script>|<template.*?</template>", "", elements, flags=re.DOTALL)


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


@pytest.fixture
def drawn(tmp_path):
    """The page for a chain of tagged layers, in a browser, and its one arena as in the JSON."""
    graph = mgrt.Graph()
    x = graph.input("x", (64, 32), np.float32)
    for layer, width in enumerate((64, 128, 96, 48, 80, 32)):
        with graph.tracker(f"Layer {layer}"):
            x = mgrt.tanh(x @ floats(x.shape[1], width))
    page, data = mgrt.write_plan(graph.compile([x]).memory_plan(), tmp_path / "plan.html")
    with opened(page) as browser:
        yield browser, json.loads(data.read_text())["arenas"][0]


def spot(browser, across, up):
    """The point of the drawing that is these fractions of the way along its axes."""
    box = browser.evaluate("document.querySelector('canvas').getBoundingClientRect().toJSON()")
    margin = browser.evaluate("MARGIN")
    left, right = box["left"] + margin["left"], box["right"] - margin["right"]
    top, bottom = box["top"] + margin["top"], box["bottom"] - margin["bottom"]
    return left + across * (right - left), bottom + up * (top - bottom)


def tip_at(browser, point):
    browser.mouse("Moved", *point)
    return browser.evaluate("tip.hidden ? null : tip.textContent")


def drawing(browser):
    browser.mouse("Moved", 1, 1)
    return browser.evaluate("document.querySelector('canvas').toDataURL()")


@pytest.mark.full
def test_hovering_names_the_buffer_under_the_pointer(drawn):
    browser, arena = drawn
    for buffer in arena["buffers"]:
        middle = (buffer["offset"] + buffer["nbytes"] / 2) / arena["nbytes"]
        lines = tip_at(browser, spot(browser, (buffer["last"] + 0.5) / 6, middle)).split("\n")
        assert lines[:2] == [buffer["operator"]["name"], *buffer["operator"]["trackers"]]
        assert lines[-1] == buffer["operator"]["location"]
    assert tip_at(browser, spot(browser, 0.5 / 6, 1.03)).endswith("\n16 KiB in use")
    assert tip_at(browser, (1, 1)) is None


@pytest.mark.full
def test_dragging_zooms_in_and_a_double_click_zooms_out(drawn):
    browser, _ = drawn

    def steps_shown():
        return [tip_at(browser, spot(browser, end, 1.03))[:6] for end in (0.01, 0.99)]

    whole = drawing(browser)
    browser.drag(spot(browser, 3.5 / 6, 0.5), spot(browser, 1.5 / 6, 0.5))
    assert steps_shown() == ["step 1", "step 3"]
    assert drawing(browser) != whole
    browser.drag(spot(browser, 0.5, 0.5), spot(browser, 1.03, 0.5))  # past the drawing's edge
    assert steps_shown() == ["step 2", "step 3"]
    browser.drag(*[spot(browser, 0.5, 0.5)] * 2, clicks=2)
    assert steps_shown() == ["step 0", "step 5"]
    assert drawing(browser) == whole


@pytest.mark.full
def test_searching_filters_the_table_and_dims_the_drawing(drawn):
    browser, _ = drawn
    tags = "[...document.querySelectorAll('td:nth-child(2)')].map(cell => cell.textContent)"
    whole = drawing(browser)
    assert browser.evaluate(tags) == [f"Layer {layer}" for layer in (1, 2, 4, 0, 3)]
    browser.evaluate("document.querySelector('input').focus()")
    browser.call("Input.insertText", text="lAYER 2")
    assert browser.evaluate(tags) == ["Layer 2"]
    assert drawing(browser) != whole
    browser.call("Input.insertText", text="(")
    assert browser.evaluate(tags) == []
