"""The `mgrt` command, and the harness in bench/ that builds on it."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_models import floats, parse

import mgrt
from bench.peers import onnxruntime_program
from mgrt.cli import main, timing
from mgrt.cli.comparison import TOLERANCE, Comparison, compare, relative_error
from mgrt.cli.costs import work_of
from mgrt.cli.programs import PROGRAMS
from mgrt.cli.tables import format_time, mean_ratio
from mgrt.cli.timing import Contestant, Schedule


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a model of `x * k + b` and inputs for it."""
    text = "(float[n] x, float k, float[n] b) => (float[n] y) {p = Mul(x, k) y = Add(p, b)}"
    model = parse(text)
    model.graph.output[0].name = model.graph.node[1].output[0] = "../[sum]:0"
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", floats(3))
    np.save(tmp_path / "b.npy", floats(3, seed=1))
    np.save(tmp_path / "wide.npy", np.zeros(3))
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.save(tmp_path / "complex.npy", np.zeros(3, np.complex64))
    gather = parse("(int64 i) => (float y) {y = Gather(w, i)}", w=floats(3))
    onnx.save(gather, tmp_path / "gather.onnx")
    mgrt.compile(mgrt.negative).executable(1).save(tmp_path / "numbers.safetensors")
    onnx.save(parse("(float[n] x) => (y) {y = RandomNormalLike(x)}"), tmp_path / "random.onnx")
    (tmp_path / "empty.onnx").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    return tmp_path


@pytest.mark.gpu_sample
@pytest.mark.parametrize("words", ["x.npy 2 b.npy -o out", "b=b.npy -o out x.npy k=2.0"])
def test_run_prints_and_saves_the_outputs(folder, capsys, device, words):
    assert main(["run", "m.onnx", "--device", str(device), *words.split()]) == 0
    expected = 2 * floats(3) + floats(3, seed=1)
    np.testing.assert_allclose(np.load(folder / "out" / "____sum__0.npy"), expected, rtol=1e-6)
    assert ["../[sum]:0", "float32", "(3,)"] in [
        line.split()[:3] for line in capsys.readouterr().out.splitlines()
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run absent.onnx", "absent.onnx: No such file"),
        ("run empty.onnx", "empty.onnx is empty"),
        ("run m.onnx x.npy", "missing inputs: k float32[], b float32[n]"),
        ("run m.onnx x.npy 2 b.npy b.npy", "too many inputs"),
        ("run m.onnx z=x.npy", "'z=x.npy' names no input"),
        ("run m.onnx x=x.npy x=b.npy", "'x' is given twice"),
        ("run m.onnx m.onnx 2 b.npy", "cannot read m.onnx as a .npy file"),
        ("run m.onnx pickled.npy 2 b.npy", "cannot read pickled.npy"),
        ("run m.onnx wide.npy 2 b.npy", "float64"),
        ("run m.onnx --device abacus", "abacus"),
        ("bench m.onnx --shape x=3y", "expected a shape such as"),
        ("bench lstm-cell --shape 3", "are for a model"),
        ("run m.onnx complex.npy 2 b.npy", "complex.npy holds complex64"),
        ("run m.onnx x.npy 2 .", ".: Is a directory"),
        ("run gather.onnx 7", "index 7 is out of"),
        ("run numbers.safetensors 7", "declares no inputs"),
        ("bench tanh --shape 3 --dtype float7", "--dtype must be one of"),
        ("bench tanh --shape 3 --shape 3", "tanh does not take these"),
        ("bench sum --shape 3 --set axes=0", "sum does not take these"),
        ("bench lstm-cel", "is not a file, a function of mgrt"),
        ("run m.onnx 1,2 2 b.npy", "neither a file nor a literal"),
        ("run gather.onnx 0.5", "cannot hold 0.5"),
        ("run m.onnx x.npy 2 b.npy -o b.npy", "-o takes a folder"),
        ("plan m.onnx -o m.onnx", "would destroy a file that the command reads"),
        ("bench m.onnx x=x.npy --json ./x.npy", "would destroy a file that the command reads"),
        ("plan m.onnx -o .", "is a folder"),
        ("bench m.onnx --json absent/out.json", "there is no folder absent"),
        ("plan m.onnx --shape 99999999999999999999", "no array can have the shape"),
        ("bench result_type --shape 3", "computes no array"),
        ("bench random.onnx --shape 99", "--alone times it unchecked"),
    ],
)
def test_an_error_is_one_line(folder, capsys, words, message):
    assert main(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("mgrt: error: ")
    assert message in line


def test_an_input_may_be_a_literal(folder):
    text = "(float[n] x, bool c, float k) => (float[n] y) {y = Where(c, x, k)}"
    onnx.save(parse(text), "where.onnx")
    for condition, expected in [("true", [1, -2.5]), ("false", [-np.inf] * 2)]:
        assert main(["run", "where.onnx", "[1,-2.5]", condition, "k=-inf", "-o", "."]) == 0
        assert np.load("y.npy").tolist() == expected


@pytest.mark.parametrize(
    ("words", "written"),
    [("run m.onnx /dev/stdin 2 b.npy -o out", "out/____sum__0.npy"), ("plan m.onnx", "plan.json")],
)
def test_a_reader_that_has_gone_costs_no_file_and_no_message(folder, words, written):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run(
            [sys.executable, "-m", "mgrt", *words.split()],
            input=(folder / "x.npy").read_bytes(),
            stdout=closed,
            stderr=subprocess.PIPE,
        )
    assert done.stderr == b""
    assert (folder / written).exists()


def test_the_bare_command_lists_what_it_can_do(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "Run a model once" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [ValueError, TypeError, IndexError])
def test_a_bug_keeps_its_traceback(folder, monkeypatch, kind):
    def broken(result):
        raise kind("a bug")

    monkeypatch.setattr("mgrt.cli.run._statistics", broken)
    with pytest.raises(kind, match="a bug"):
        main(["run", "m.onnx", "x.npy", "2", "b.npy"])


def test_run_names_the_outputs_of_a_saved_function(folder, capsys):
    mgrt.compile(mgrt.negative).executable(floats(3)).save("saved.safetensors")
    assert main(["run", "saved.safetensors", "x.npy", "-o", "out"]) == 0
    np.testing.assert_array_equal(np.load("out/output0.npy"), -floats(3))


@pytest.mark.parametrize("operator", ["Neg", "Mystery\x1b[2J"])
def test_a_name_cannot_control_the_terminal(folder, capsys, operator):
    model = parse("(float[n] x) => (float[n] y) {y = Neg(x)}")
    model.graph.output[0].name = model.graph.node[0].output[0] = "y\x1b[2J"
    model.graph.node[0].op_type = operator
    onnx.save(model, "named.onnx")
    main(["run", "named.onnx", "x.npy"])
    assert r"\x1b[2J" in "".join(capsys.readouterr())


def test_python_m_mgrt_exits_with_2_on_bad_usage():
    done = subprocess.run([sys.executable, "-m", "mgrt", "fly"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "invalid choice" in done.stderr


def test_bench_times_a_model_on_made_up_inputs(folder, capsys):
    assert main(["bench", "m.onnx", "k=2", "--shape", "x=5", "--shape", "5"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("x (5,)", "b (5,)", "warm call"))


def test_bench_says_why_onnx_runtime_is_left_out(folder, capsys):
    onnx.save(parse("(uint64[3] x) => (uint64[3] y) {y = Relu(x)}"), "unusual.onnx")
    assert main(["bench", "unusual.onnx"]) == 0
    assert "ONNX Runtime is left out" in capsys.readouterr().out


def test_a_pool_counts_one_operation_a_tap():
    x = np.ones((1, 2, 6, 6), np.float32)
    executable = mgrt.compile(lambda x: mgrt.nn.max_pool(x, 3)).executable(x)
    assert work_of(executable.prepare(x).program, (x,)).flops == 2 * 2 * 2 * 9


def test_bench_races_a_program(folder, capsys):
    assert main(["bench", "mlp-32-64-64-8"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("mlp-32-64-64-8", "NumPy", "ratio"))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_a_program_means_the_same_in_every_namespace(program):
    contestants = [program.in_numpy(), program.in_mgrt("cpu")]
    if not program.eager:
        contestants.append(onnxruntime_program(program, threads=1))
    expected, *others = (each.answer() for each in contestants)
    assert all(relative_error(results, expected) < TOLERANCE for results in others)


def test_contestants_take_turns_and_the_median_counts(monkeypatch):
    turns = []

    def batch_timer(contestant):
        costs = iter(contestant.arguments)

        def batch(count):
            turns.append(contestant.function)
            return count * next(costs)

        return batch

    monkeypatch.setattr(timing, "_batch_timer", batch_timer)
    # Two calls to warm up; then in each turn one batch that is dropped and one that counts.
    contestants = {
        "a": Contestant("a", (9, 1, 9, 1, 9, 50, 9, 2)),
        "b": Contestant("b", (9, 1, 9, 5, 9, 4, 9, 3)),
    }
    schedule = Schedule(turns=3, batches=1, batch_time=1, pause=0)
    assert timing.race(contestants, schedule) == {"a": 2, "b": 4}
    assert "".join(turns) == "aabb" * 4


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0, np.nan], [[1.0, 2.0]]])
def test_a_wrong_answer_is_never_timed(wrong):
    contestants = {"mgrt": Contestant(np.array, (wrong,))}
    with pytest.raises(mgrt.Error, match="work: the answer of mgrt"):
        compare("work", contestants, np.array([1.0, 2.0]), timing.QUICK)


def test_ratios_are_against_the_fastest_peer():
    comparisons = [
        Comparison("first", {"mgrt": 1, "slow": 9, "fast": 2}, 0),
        Comparison("second", {"mgrt": 1, "slow": 8}, 0),
        Comparison("alone", {"mgrt": 1}, 0),
    ]
    assert [each.ratio for each in comparisons] == [2, 8, None]
    assert mean_ratio(comparisons) == pytest.approx(4)


def test_times_have_three_digits_and_a_unit():
    times = [5.04e-8, 9.996e-4, 0.01234, 2.0]
    assert list(map(format_time, times)) == ["50.4 ns", "1 ms", "12.3 ms", "2 s"]


def test_the_harness_writes_json(tmp_path, request):
    words = ["rk4-pendulums", "--quick", "--peers", "numpy,onnxruntime", "--json"]
    command = [sys.executable, "-m", "bench", *words, tmp_path / "results.json"]
    subprocess.run(command, cwd=request.config.rootpath, check=True, capture_output=True)
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert list(result["seconds"]) == ["mgrt", "numpy", "onnxruntime"]
    assert result["error"] < TOLERANCE
