"""The bytes of a saved file: safetensors, with a version, a checksum and a JSON document."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from mgrt._core.errors import ModelError

FORMAT_VERSION = 1
_DIGITS = 64  # of a SHA-256
# safetensors writes the metadata first, and it has one entry, so every file starts the same way.
_OPENING = re.compile(
    rb'.{8}\{"__metadata__":\{"mgrt":"\{\\"format_version\\":(\d{1,9})'
    rb'(?:,\\"checksum\\":\\"([0-9a-f]{64}))?',
    re.DOTALL,
)


def pack(document: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> list[Any]:
    """The file's bytes, in pieces."""
    stamped = {"format_version": FORMAT_VERSION, "checksum": "0" * _DIGITS, **document}
    text = json.dumps(stamped, separators=(",", ":"), allow_nan=False)
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    content = safetensors.numpy.save(dense, {"mgrt": text})
    opening = _OPENING.match(content)
    assert opening is not None
    before, after = _around_checksum(content, opening)
    return [before, _checksum(before, after), after]


def unpack(content: bytes) -> tuple[dict[str, Any], dict[str, bytearray]]:
    """The document, and the bytes of each array by name."""
    opening = _OPENING.match(content)
    if opening is None:
        raise ModelError("it is not a file that mgrt saved, or its header is damaged")
    if int(opening[1]) != FORMAT_VERSION:
        raise ModelError(
            f"its format version is {int(opening[1])}, and this mgrt reads {FORMAT_VERSION}"
        )
    if opening[2] is None or opening[2] != _checksum(*_around_checksum(content, opening)):
        raise ModelError("its checksum does not match, so it has been truncated or altered")
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    try:
        arrays = {name: array["data"] for name, array in safetensors.deserialize(content)}
    except safetensors.SafetensorError as error:
        raise ModelError(str(error)) from None
    return json.loads(header["__metadata__"]["mgrt"]), arrays


def _around_checksum(content: bytes, opening: re.Match[bytes]) -> tuple[memoryview, memoryview]:
    return memoryview(content)[: opening.start(2)], memoryview(content)[opening.end(2) :]


def _checksum(before: memoryview, after: memoryview) -> bytes:
    digest = hashlib.sha256(before)
    digest.update(after)
    return digest.hexdigest().encode()


def write_atomically(path: str | os.PathLike[str], pieces: list[Any]) -> None:
    """Leaves `path` as it was or with all of the pieces, whatever happens meanwhile."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must stay one
        with open(path, "wb") as file:
            file.writelines(pieces)
        return
    target = Path(path).resolve()
    draft = target.with_name(f".mgrt-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode & 0o777)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
