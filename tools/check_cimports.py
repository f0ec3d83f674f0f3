"""Checks that Cython sources import and cimport only downwards, which import-linter cannot see."""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
IMPORT = re.compile(r"\s*(?:from\s+([\w.]+)\s+c?import\s+\(?(\w*)|c?import\s+([\w.]+))")


def upward_imports(layers: list[str]) -> Iterator[str]:
    for path in sorted([*ROOT.glob("mgrt/*/**/*.pyx"), *ROOT.glob("mgrt/*/**/*.pxd")]):
        source = path.relative_to(ROOT)
        allowed = layers[layers.index(source.parts[1]) :]
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if match := IMPORT.match(line):
                package, layer, *_ = [*(match[3] or f"{match[1]}.{match[2]}").split("."), None]
                if package == "" or (package == "mgrt" and layer not in allowed):
                    yield f"{source}:{number}: relative, or not downwards: {line.strip()}"


if __name__ == "__main__":
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (contract,) = settings["tool"]["importlinter"]["contracts"]
    sys.exit("\n".join(upward_imports(contract["layers"])) or None)
