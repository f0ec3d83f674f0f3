"""The disk cache of machine code: private, bounded, and never the cause of a failure."""

import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mgrt
from mgrt.backends.cpu import jit, target
from mgrt.compiler import cache


@pytest.fixture(autouse=True)
def root(tmp_path):
    with mgrt.env.override(cache_dir=tmp_path):
        yield tmp_path / "kernels"


def builds(key="key", image=b"code"):
    """Whether the image had to be built. Either way it is right."""
    calls = []
    assert cache.cached([key], lambda: calls.append(key) or image) == image
    return bool(calls)


def entries(root):
    return [path for path in root.rglob("*") if not path.is_dir()]


def compiles(device="cpu"):
    before, x = mgrt.counters()["kernels_built"], np.arange(5, dtype=np.float32)
    np.testing.assert_array_equal(mgrt.compile(lambda x: x * 2, device=device)(x), x * 2)
    return mgrt.counters()["kernels_built"] > before


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_an_entry_is_reused_and_private(root, size):
    previous = os.umask(0)
    try:
        assert [builds(image=bytes(size)) for _ in range(2)] == [True, False]
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (root, *root.rglob("*"))} == {0}


DAMAGE = {
    "empty": lambda path, stored: path.write_bytes(b""),
    "cut": lambda path, stored: path.write_bytes(stored[:-1]),
    "altered": lambda path, stored: path.write_bytes(stored[:-1] + b"!"),
    "pipe": lambda path, stored: os.mkfifo(path, 0o600),
    "link": lambda path, stored: path.symlink_to(path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(root, damage):
    builds()
    (entry,) = entries(root)
    stored = entry.read_bytes()
    entry.unlink()
    DAMAGE[damage](entry, stored)
    assert [builds(), builds()] == [True, False]


def test_an_entry_serves_only_its_own_key(root):
    builds("one", b"first")
    (first,) = entries(root)
    builds("two", b"second")
    (second,) = set(entries(root)) - {first}
    first.replace(second)
    assert builds("two", b"second")


@pytest.mark.parametrize("level", range(3), ids=["entry", "folder", "root"])
@pytest.mark.parametrize("exposure", ["group", "everyone", "owner"])
def test_nothing_is_loaded_that_another_user_could_have_written(root, level, exposure):
    builds()
    (entry,) = entries(root)
    path = [entry, entry.parent, root][level]
    if exposure != "owner":
        path.chmod(0o720 if exposure == "group" else 0o702)
    elif os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        pytest.skip("only root can give a file away")
    assert [builds(), builds()] == [True, path != entry]


def test_a_read_only_cache_is_read(root, monkeypatch):
    builds("old")
    real_open = os.open

    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    def open_to_read(path, flags, *arguments, **keywords):
        return (refuse if flags & os.O_WRONLY else real_open)(path, flags, *arguments, **keywords)

    with monkeypatch.context() as patch:  # permissions would not stop root
        patch.setattr(os, "open", open_to_read)
        for name in ("mkdir", "utime", "unlink", "replace"):
            patch.setattr(os, name, refuse)
        assert [builds("old"), builds("new"), builds("new")] == [False, True, True]


def test_a_cache_that_cannot_be_made_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    with mgrt.env.override(cache_dir=tmp_path / "file" / "cache"):
        assert [compiles(), compiles()] == [True, True]


def test_a_full_disk_leaves_nothing_behind(root):
    script = (
        "import resource; from mgrt.compiler.cache import cached;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100));"
        "assert cached(['key'], lambda: bytes(1000)) == bytes(1000)"
    )
    variables = os.environ | {"MGRT_CACHE_DIR": str(root.parent)}
    subprocess.run([sys.executable, "-Bc", script], env=variables, check=True)
    assert root.is_dir() and not entries(root)


def test_writers_and_trimmers_may_race(root, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 20)

    def use(turn):
        return builds(f"key{turn % 7}", bytes([turn % 7]) * 100_000)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(use, range(400))) >= 7
    assert all(len(entry.name) == 64 for entry in entries(root))


def test_the_cache_is_bounded_and_keeps_what_is_used(root, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 4 << 20)
    builds("favourite", bytes(100_000))
    (favourite,) = entries(root)
    (favourite.parent / "notes.txt").touch()
    for number in range(30):
        os.utime(favourite, (0, 0))
        assert not builds("favourite", bytes(100_000))
        builds(f"large{number}", bytes(300_000))
    for number in range(1500):
        builds(f"small{number}", bytes(3000))
    builds("huge", bytes(5 << 20))
    assert 2 << 20 < sum(entry.stat().st_size for entry in entries(root)) <= 4 << 20
    assert (favourite.parent / "notes.txt").exists()


def test_the_key_holds_the_version_of_llvm_and_the_processors_features(monkeypatch):
    assert [compiles(), compiles()] == [True, False]
    assert str(jit.llvm.llvm_version_info) in jit.VERSION
    monkeypatch.setattr(jit, "VERSION", "LLVM (99, 0, 0)")
    assert [compiles(), compiles()] == [True, False]
    # Without a feature that changes no IR.
    features = target.llvm.get_host_cpu_features()
    features["aes"] = not features.get("aes")
    monkeypatch.setattr(target.llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(target, "_target", target._target.__wrapped__)
    with mgrt.env.override(cpu_features="host"):
        assert [compiles(), compiles()] == [True, False]


@pytest.mark.gpu_sample
@pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux")
@pytest.mark.parametrize("device", ["gpu0"], indirect=True)
def test_the_key_holds_the_version_and_the_flags_of_nvrtc(monkeypatch, device):
    from mgrt._core.cuda import nvrtc

    assert [compiles(device), compiles(device)] == [True, False]
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    assert compiles(device)
    monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "-DUNUSED"))
    assert compiles(device)
