"""The files that a command is to write, checked before it does its work."""

from __future__ import annotations

import os
from pathlib import Path

from mgrt.cli.inputs import UsageError


def check_writable(path: Path, *sources: str) -> None:
    """`sources` are the words of the command line that may name what it reads."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file in it")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")
    if path.is_file() and any(os.path.isfile(each) and path.samefile(each) for each in sources):
        raise UsageError(f"writing {path} would destroy a file that the command reads")
