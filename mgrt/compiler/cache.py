"""The disk cache of machine code. Whatever goes wrong with it costs only time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import mkstemp

from mgrt._core.env import env

MAX_BYTES = 256 << 20
DIGEST_BYTES = sha256().digest_size
SHARDS = 256  # one for each first byte of a key, so that trimming never lists the whole cache


def cached(key_parts: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the disk if these key parts have been seen before."""
    key = sha256("\0".join(key_parts).encode()).hexdigest()
    path = env.cache_dir / "kernels" / key[:2] / key
    with suppress(OSError):
        stored = path.read_bytes()
        image = stored[DIGEST_BYTES:]
        if stored[:DIGEST_BYTES] == _digest(key, image):
            with suppress(OSError):
                path.touch()
            return image
    image = build()
    with suppress(OSError):
        _store(path, _digest(key, image) + image)
    return image


def _digest(key: str, image: bytes) -> bytes:
    return sha256(key.encode() + image).digest()


def _store(path: Path, contents: bytes) -> None:
    shard = path.parent
    # The files are code that will be run, so only their owner may write them.
    shard.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    shard.mkdir(mode=0o700, exist_ok=True)
    room = MAX_BYTES // SHARDS
    for entry in sorted(shard.iterdir(), key=lambda entry: -entry.stat().st_mtime):
        room -= entry.stat().st_size
        if room < 0:
            entry.unlink(missing_ok=True)
    descriptor, temporary = mkstemp(dir=shard)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(contents)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
