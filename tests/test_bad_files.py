"""Files that were damaged or made in bad faith: fuzzing, and where their names may go."""

import json
import re
import subprocess
import sys

import fuzzing
import numpy as np
import onnx
import pytest
from onnx_models import floats, parse
from queues import child_environment

import mgrt
from mgrt._core.graph import primitives
from mgrt.ops.custom.operators import defined
from mgrt.transforms.files import container

NAME = '../MARK"*/ </script><img src=x>\n#error {0} %s \\'


def fuzz(kind, first, count):
    command = [sys.executable, fuzzing.__file__, kind, str(first), str(count)]
    done = subprocess.run(
        command, env=child_environment(), capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[done.stderr.rfind("trying seed") :]
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert "faults" not in outcomes, done.stdout
    assert min(outcomes["agreed"], outcomes["refused"]) > count / 10


@pytest.mark.parametrize("kind", ["onnx", "saved"])
def test_mutants_are_right_or_refused(kind):
    fuzz(kind, 0, 250)


@pytest.mark.full
@pytest.mark.parametrize("first", range(1000, 9000, 2000))
@pytest.mark.parametrize("kind", ["onnx", "saved"])
def test_many_mutants_are_right_or_refused(kind, first):
    fuzz(kind, first, 2000)


def test_every_primitive_is_in_a_file_that_is_fuzzed():
    """A new one may need an entry in `files/preconditions.py`, which fuzzing would show."""
    files = (container.unpack(fuzzing.saved_file(at))[0] for at in range(len(fuzzing.FUNCTIONS)))
    fuzzed = {
        item[key] for file in files for item, key in fuzzing.places(file) if key == "primitive"
    }
    plain = {p.name for p in primitives.values() if p.kind.name not in ("ELEMENTWISE", "COMPOSITE")}
    # A mutant's loop may rightly never end, and the rest need other nodes or operators.
    assert plain - fuzzed <= {"repeat", "transfer", "host_call", "collective"}


def test_a_custom_kernel_gets_only_what_its_signature_says(tmp_path, request):
    operator = mgrt.define_host_op(np.negative, "float32[n] -> float32[n]", name="negated")
    request.addfinalizer(lambda: (primitives.pop("negated"), defined.pop("negated")))
    mgrt.compile(operator).executable(floats(3)).save(tmp_path / "file")

    def shrink_result(document):
        for item, key in list(fuzzing.places(document)):
            if key == "primitive" and item[key] == "host_call":
                item["attributes"][1][0][0] = [1]

    with pytest.raises(mgrt.Error, match="host_call cannot take"):
        mgrt.load(fuzzing.rewritten((tmp_path / "file").read_bytes(), shrink_result))(floats(3))


def oddly_named_model():
    model = parse(
        """(float[n, 4] x, int64[2] i) => (float[] y) {
            p = MatMul(x, w) s = Softmax(p) g = Gather(s, i) m = ReduceMax<keepdims=0>(g)
            c = Greater(m, k)
            y = If(c) <then_branch = a () => (t) {t = Neg(g)},
                       else_branch = b () => (e) {e = Exp(g)}>
        }""",
        w=floats(4, 8),
        k=np.float32(0),
    )
    for part in fuzzing.messages(model.graph):
        if isinstance(part, onnx.NodeProto):
            for names in (part.input, part.output):
                names[:] = [NAME + name for name in names]
        if isinstance(part, onnx.TensorShapeProto.Dimension) and part.dim_param:
            part.dim_param = NAME
        elif hasattr(part, "name") and not isinstance(part, onnx.AttributeProto):
            part.name, part.doc_string = NAME + part.name, NAME
    return model


def rename_everything(document):
    for item, key in list(fuzzing.places(document)):
        if key == "symbol":
            item[key][0] += NAME
        elif key == "primitive" and "outputs" in item:
            item["location"] = NAME
            for value in item["outputs"]:
                value["name"] = NAME


@pytest.mark.gpu_sample
@pytest.mark.parametrize("kind", ["onnx", "saved"])
def test_a_name_is_never_more_than_text(tmp_path, device, kind):
    source = oddly_named_model()
    if kind == "saved":
        mgrt.load(source).save(tmp_path / "file")
        source = fuzzing.rewritten((tmp_path / "file").read_bytes(), rename_everything)
    executable, dumps = mgrt.load(source, device=device), tmp_path / "out" / "dumps"
    with mgrt.env.override(dump_dir=dumps):
        for rows in (3, 5):  # the second has a run-time size
            assert executable(floats(rows, 4), np.array([0, 2]))[0].shape == (2, 8)
    files = [path for path in dumps.parent.rglob("*") if path.is_file()]
    assert all(
        re.fullmatch(r"dumps/\d+-\d+\.\w+\.\w+", str(p.relative_to(dumps.parent))) for p in files
    )
    sources = [path.read_text() for path in files if path.suffix != ".txt"]
    assert len(sources) == 2
    assert all(len(text) > 1000 and "MARK" not in text for text in sources)

    page, data = mgrt.write_plan(
        executable.memory_plan((5, 4), (2,)), tmp_path / "p.html", title=NAME
    )
    (script,) = (part for part in page.read_text().split("<") if "MARK" in part)
    opening, _, content = script.partition(">")
    assert "application/json" in opening
    assert json.loads(content) == json.loads(data.read_text())
    assert content.count("MARK") > 1
    assert not re.search(
        r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", page.read_text()
    )


@pytest.mark.parametrize(
    "node",
    [
        'Resize<mode="?">(x, , s)',
        'Pad<mode="?">(x, s)',
        'Einsum<equation="?">(x)',
        'ScatterND<reduction="?">(x, x, x)',
        'RNN<activations=["?"]>(x, x, x)',
    ],
)
def test_a_string_attribute_is_one_of_a_few_words(node):
    model = parse(f"(float[1, 1, 1] x) => (float[] y) {{y = {node}}}", s=np.float32([1, 1, 1]))
    (attribute,) = model.graph.node[0].attribute
    value = [NAME] if attribute.strings else NAME
    attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))
    before = mgrt.counters()["compilations"]
    with pytest.raises(mgrt.Error, match="MARK"):
        mgrt.load(model)(floats(1, 1, 1))
    assert mgrt.counters()["compilations"] == before
