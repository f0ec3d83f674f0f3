"""Graphs and their parts as JSON, as text and in Graphviz's language."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.executable import Executable
from mgrt._core.graph import Block, Graph, Operator, Value
from mgrt._core.primitive import Kind
from mgrt.transforms.files.encoding import Encoder, Json, array_type, encode_ports

MAX_SHOWN_ELEMENTS = 8


def to_json(item: Executable | Graph | Operator | Value) -> str:
    """An object with an `id`, and the tables of the sizes and constants that it mentions."""
    encoder = Encoder()
    if isinstance(item, Executable):
        document = _executable(item, encoder)
    elif isinstance(item, Graph):
        document = _graph(item, encoder)
    elif isinstance(item, Operator):
        document = encoder.operator(item) | {"name": item.name, "graph": item.graph.id}
    else:
        place = {"name": item.name, "operator": item.op.id, "graph": item.op.graph.id}
        document = encoder.value(item) | place
    return json.dumps(document | encoder.tables())


def _graph(graph: Graph, encoder: Encoder) -> Json:
    return {"id": graph.id, "operators": encoder.operators(graph.operators)}


def _executable(executable: Executable, encoder: Encoder) -> Json:
    return {
        "id": executable.id,
        "node": executable.node and str(executable.node),
        "inputs": encode_ports(executable.inputs),
        "outputs": encode_ports(executable.outputs),
        "options": executable.options and executable.options.as_dict(),
        "state": [{"name": name} | array_type(t) for name, t in executable.state.items()],
        "graph": executable.graph and _graph(executable.graph, encoder),
    }


def to_text(graph: Graph) -> str:
    """One line for each operator. Branches and loop bodies are indented under theirs."""
    return "\n".join([f"graph {graph.id}", *_lines(graph.operators, "  ")])


def _lines(operators: Iterable[Operator], indent: str) -> Iterator[str]:
    for op in operators:
        outputs = ", ".join(f"{_name(value)}: {_type(value)}" for value in op.outputs)
        arguments = filter(None, (", ".join(map(_name, op.inputs)), _attributes(op)))
        call = f"{op.primitive.name}({'; '.join(arguments)})"
        notes = [repr(tag) for tag in op.trackers]
        notes += [f"priority {op.priority}"] if op.priority else []
        notes += [f"gradient of {op.forward.name}"] if op.forward else []
        notes += [f"with {_name(value)}" for value in op.dependencies]
        line = indent + " = ".join(filter(None, (outputs, call)))
        yield f"{line}  # {', '.join(notes)}" if notes else line
        for block in _bodies(op):
            yield f"{indent}  block"
            yield from _lines(block.operators, indent + "    ")
            yield f"{indent}    return {', '.join(map(_name, block.results))}"


def _name(value: Value) -> str:
    return value.name if value.name.isprintable() and " " not in value.name else repr(value.name)


def _type(value: Value) -> str:
    return f"{value.dtype}{list(value.dims)}"


def _bodies(op: Operator) -> list[Block]:
    """Its blocks. A composite is shown as the one operator that it is."""
    blocks = [item for item in op.attributes if isinstance(item, Block)]
    return [] if op.primitive.kind is Kind.COMPOSITE else blocks


def _attributes(op: Operator) -> str:
    return ", ".join(_attribute(item) for item in op.attributes if not isinstance(item, Block))


def _attribute(item: Any) -> str:
    if isinstance(item, Constant):
        small = item.array.size <= MAX_SHOWN_ELEMENTS and item.array.ndim <= 1
        return " ".join(str(item.array).split()) if small else "..."
    return str(item) if isinstance(item, np.dtype) else repr(item)


def to_dot(graph: Graph) -> str:
    """A box for each operator, and a frame around each branch and loop body."""
    edges: list[str] = []
    boxes = list(_boxes(graph.operators, edges))
    style = 'node [shape=box, style="rounded,filled", fillcolor=white, fontname=Helvetica]'
    return "\n".join([f"digraph graph_{graph.id} {{", style, *boxes, *edges, "}"]) + "\n"


def _boxes(operators: Iterable[Operator], edges: list[str]) -> Iterator[str]:
    for op in operators:
        named = [_name(value) for value in op.outputs if value.given_name is not None]
        label = [*named, op.name, *map(_type, op.outputs), *map(repr, op.trackers)]
        colour = ", fillcolor=lightgrey" if op.primitive.kind is Kind.LEAF else ""
        yield f"op{op.id} [label={_quoted(label)}{colour}]"
        edges += [f"op{value.op.id} -> op{op.id}" for value in op.inputs]
        edges += [f"op{value.op.id} -> op{op.id} [style=dashed]" for value in op.dependencies]
        for position, block in enumerate(_bodies(op)):
            title = _quoted([f"{op.name}, block {position}"])
            yield f"subgraph cluster_{op.id}_{position} {{ label={title}"
            yield from _boxes(block.operators, edges)
            yield "}"
            edges += [f"op{value.op.id} -> op{op.id} [style=dotted]" for value in block.results]


def _quoted(lines: Iterable[str]) -> str:
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("&"): "&amp;"}
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'
