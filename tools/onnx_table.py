"""Writes the table of supported operators into docs/onnx.md, from the importer's registry."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

import onnx

from mgrt.onnx.converters import FAMILIES
from mgrt.onnx.converters.microsoft import DOMAIN
from mgrt.onnx.functions import is_expanded
from mgrt.onnx.registry import NEWEST_OPSET, converters_of, registered

PAGE = Path(__file__).parent.parent / "docs" / "onnx.md"
TABLE = re.compile(r"^\| family \| operators \|\n(?:\|.*\n)*", re.MULTILINE)
OLDEST_OPSET = 7
EXPANDED, REFUSED = "expanded from the schema", "**not supported**"


def table() -> str:
    """A row for each family. Opsets are named only if some from the oldest on are left out."""
    history = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain in ("", "ai.onnx.preview") and not schema.deprecated:
            history[schema.name].append(schema)
    standard = [family for family in FAMILIES if not family.startswith("microsoft.")]
    rows: dict[str, list[str]] = {family: [] for family in (*standard, EXPANDED, REFUSED)}
    for name, schemas in sorted(history.items()):
        schemas.sort(key=lambda schema: schema.since_version)
        converters, entry = converters_of(name), f"`{name}`"
        if name == "Constant":
            family = "shapes"
        elif converters:
            family = converters[0].function.__module__.rpartition(".")[2]
            opsets = [opset for converter in converters for opset in converter.opsets]
            if min(opsets) > max(schemas[0].since_version, OLDEST_OPSET):
                entry += f" (from {min(opsets)})"
            if max(opsets) < NEWEST_OPSET:
                entry += f" (to {max(opsets)})"
        else:
            family = EXPANDED if is_expanded(schemas[-1]) else REFUSED
        rows[family].append(entry)
    others = sorted(name.removeprefix(f"{DOMAIN}::") for name in registered() - history.keys())
    rows[f"ONNX Runtime's (`{DOMAIN}`)"] = [f"`{name}`" for name in others]
    lines = [f"| {family} | {' '.join(entries)} |\n" for family, entries in rows.items()]
    return "".join(["| family | operators |\n|---|---|\n", *lines])


def updated_page() -> str:
    return TABLE.sub(lambda _: table(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(updated_page())
