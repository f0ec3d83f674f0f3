"""The disk cache of machine code. Whatever goes wrong with it costs only time.

Its files will be run, so each must be the user's own, in folders that are. They are checked once
they are open, and reached through those descriptors, so that nobody can swap one meanwhile.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from mgrt._core.env import env

MAX_BYTES = 256 << 20
# Half of it is for large entries, in one folder. The many small ones have a folder for each first
# byte of a key, so that trimming never lists the whole cache.
_LARGE_FOLDER, _LARGE_BYTES, _SMALL_FOLDERS = "large", 64 << 10, 256
_BLOCK_BYTES = 4096  # the least that a file takes on a disk
_DIGEST_BYTES = sha256().digest_size
_ENTRY_OR_DRAFT = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+)?")


def cached(key_parts: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the disk if these key parts have been seen before."""
    key = sha256("\0".join(key_parts).encode()).hexdigest()
    for name in (key[:2], _LARGE_FOLDER):
        with suppress(OSError), _folder(name, create=False) as folder:
            return _read(folder, key)
    image = build()
    is_large = len(image) > _LARGE_BYTES
    room = MAX_BYTES // 2 // (1 if is_large else _SMALL_FOLDERS) - _on_disk(len(image))
    if room >= 0:
        name = _LARGE_FOLDER if is_large else key[:2]
        with suppress(OSError), _folder(name, create=True) as folder:
            _trim(folder, room)
            _write(folder, key, image)
    return image


def _digest(key: str, image: bytes) -> bytes:
    return sha256(key.encode() + image).digest()


def _on_disk(image_bytes: int) -> int:
    return image_bytes + _BLOCK_BYTES


@contextmanager
def _open_private(path: str | os.PathLike[str], flags: int, folder: int | None) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600, dir_fd=folder)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"another user could have written {path}")
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _folder(name: str, create: bool) -> Iterator[int]:
    path = env.cache_dir / "kernels"
    if create:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _open_private(path, os.O_DIRECTORY, None) as root:
        if create:
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=root)
        with _open_private(name, os.O_DIRECTORY | os.O_NOFOLLOW, root) as folder:
            yield folder


def _read(folder: int, key: str) -> bytes:
    # Opening a pipe would otherwise wait for a writer.
    with _open_private(key, os.O_NOFOLLOW | os.O_NONBLOCK, folder) as entry:
        stored = os.read(entry, min(os.fstat(entry).st_size, MAX_BYTES))
        image = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != _digest(key, image):
            raise OSError(f"the entry {key} is damaged")
        with suppress(OSError):
            os.utime(entry)
        return image


def _trim(folder: int, room: int) -> None:
    """Deletes the entries that were used longest ago, until the rest fit."""
    entries = {}
    for name in filter(_ENTRY_OR_DRAFT.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):  # another process is trimming too
            entries[name] = os.lstat(name, dir_fd=folder)
    for name in sorted(entries, key=lambda name: -entries[name].st_mtime_ns):
        room -= _on_disk(entries[name].st_size)
        if room < 0:
            with suppress(OSError):
                os.unlink(name, dir_fd=folder)


def _write(folder: int, key: str, image: bytes) -> None:
    draft = f"{key}.{os.urandom(8).hex()}"
    try:
        with (
            _open_private(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder) as descriptor,
            open(descriptor, "wb", closefd=False) as file,
        ):
            file.write(_digest(key, image) + image)
        os.replace(draft, key, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
