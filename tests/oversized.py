"""Small files that describe too much. `python tests/oversized.py NAME` tries one under caps."""

import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
from fuzzing import rewritten
from onnx_models import parse

import mgrt

MOST_BYTES, MOST_CPU_SECONDS = 1 << 30, 60


def graph(nodes, functions="", **weights):
    return parse(f"(float[n] x) => (float[] y) {{{nodes}}} {functions}", **weights)


def calls(depth, width):
    """Each function calls the one before it `width` times."""
    header = '<domain: "custom", opset_import: ["" : 18, "custom" : 1]>'
    functions = [f"{header} F0 (v0) => (v1) {{v1 = Neg(v0)}}"]
    for level in range(1, depth):
        body = " ".join(f"v{i + 1} = custom.F{level - 1}(v{i})" for i in range(width))
        functions.append(f"{header} F{level} (v0) => (v{width}) {{{body}}}")
    return graph(f"y = custom.F{depth - 1}(x)", " ".join(functions))


def nested(depth, wrap, **weights):
    """Built inside out, without the parser's recursion. `wrap` has a `body` that gives `y`."""
    model = graph("y = Neg(x)", **weights)
    for _ in range(depth):
        outer = graph(wrap).graph
        body = outer.node[-1].attribute[0].g
        body.node.extend(model.graph.node)
        del model.graph.node[:]
        model.graph.node.extend(outer.node)
    return model


def branches(depth):
    wrap = """m = ReduceMax<keepdims=0>(x) c = Greater(m, k)
        y = If(c) <then_branch = a () => (y) {}, else_branch = b () => (x) {}>"""
    return nested(depth, wrap, k=np.float32(0))


def loops(depth):
    wrap = "y = Loop(k, , x) <body = a (int64 i, bool c, float[n] x) => (c, y) {}>"
    return nested(depth, wrap, k=4)


def chain(first, step, count, last, **weights):
    steps = " ".join(step.format(old=f"v{i}", new=f"v{i + 1}") for i in range(count))
    return graph(f"{first} {steps} {last.format(old=f'v{count}')}", **weights)


def saved(edit):
    with tempfile.TemporaryDirectory() as folder:
        mgrt.load(graph("y = Neg(x)")).save(path := Path(folder, "file"))
        return rewritten(path.read_bytes(), edit)


def square_sizes(document):
    for _ in range(60):
        last = {"size": len(document["sizes"]) - 1}
        document["sizes"].append({"sum": [[last, last], [1]]})


def nest_blocks(document):
    operators = document["traces"][0]["operators"]
    for _ in range(100):
        block = {"block": {"operators": [operators.pop()], "results": []}}
        operators.append({"primitive": "cond", "inputs": [], "outputs": [], "attributes": [block]})


def add_operators(document):
    document["traces"][0]["operators"] += [0] * 300_000


def add_axes(document):
    document["traces"][0]["operators"][0]["outputs"][0]["shape"] = [1] * 65


WIDE = "e = Expand(x, s)"
SHAPE = {"s": [1, 2**30, 2]}
# Each with what its refusal says.
CASES = {
    "rank": (lambda: graph("y = Reshape(x, s)", s=[1] * 64 + [2]), "64 axes"),
    "growing rank": (
        lambda: chain("v0 = Neg(x)", "{new} = Unsqueeze({old}, k)", 70, "y = Neg({old})", k=[0]),
        "64 axes",
    ),
    "long shape": (lambda: graph("y = Reshape(x, s)", s=np.ones(10**6, int)), "10,000 integers"),
    "bytes": (lambda: graph("y = Expand(x, s)", s=[2**40, 2**40, 2]), "bytes in a tensor"),
    "branches": (lambda: branches(33), "32 levels"),
    "calls": (lambda: calls(2000, 1), "32 levels"),
    "expansion": (lambda: calls(30, 10), "250,000 nodes"),
    "unrolling": (lambda: loops(20), "250,000 nodes"),
    "sequence": (lambda: graph(f"{WIDE} y = SplitToSequence<axis=1>(e)", **SHAPE), "10,000 items"),
    "window": (lambda: graph(f"{WIDE} y = LRN<size=1000000000>(e)", **SHAPE), "10,000 channels"),
    "padding": (lambda: graph('y = Pad<mode="wrap">(x, k)', k=[0, 2**40]), "10,000 repeats"),
    "strides": (
        lambda: graph(f"{WIDE} y = ConvTranspose<strides=[1000000000]>(e, e)", s=[1, 1, 2]),
        "10,000 phases",
    ),
    "filter": (
        lambda: graph('y = Resize<mode="linear", antialias=1>(x, , k)', k=np.float32([1e-9])),
        "10,000 taps",
    ),
    "folding": (
        lambda: chain(
            "v0 = Neg(k)", "{new} = Concat<axis=0>({old}, {old})", 40, "y = Neg({old})", k=[1]
        ),
        "OutOfMemoryError",
    ),
    "saved rank": (lambda: saved(add_axes), "64 axes"),
    "saved nesting": (lambda: saved(nest_blocks), "32 levels"),
    "saved operators": (lambda: saved(add_operators), "250,000 nodes"),
    "saved sizes": (lambda: saved(square_sizes), "1,000 terms"),
}


def main(*names):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    room = pages * resource.getpagesize() + MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))
    for name in names:
        try:
            mgrt.load(CASES[name][0]())(np.ones(2, np.float32))
        except mgrt.Error as error:
            print(f"{name}: {type(error).__name__}: {str(error)[:300]!r}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
