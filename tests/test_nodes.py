"""Comp nodes, their memory and threads, and the settings."""

import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

import mgrt
from mgrt._core import pool
from mgrt._core.intake import empty
from mgrt._core.settings import usable_cpus


def python(code, **variables):
    command = [sys.executable, "-c", code]
    environment = os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.gpu_sample
def test_a_queue_is_one_object_under_all_its_names(device):
    names = {"cpu": ["cpu:default"], "gpu0": ["gpu", "gpux", "gpu0:0", "cuda", "cuda:0"]}[device]
    node = mgrt.CompNode(device)
    assert all(mgrt.CompNode(name) is node for name in [*names, str(node), node])
    assert pickle.loads(pickle.dumps(node)) is node


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_an_ambiguous_name_gives_both_spellings(kind):
    with pytest.raises(mgrt.DeviceError, match=f"'{kind}1'.*'{kind}0:1'"):
        mgrt.CompNode(f"{kind}:1")


def test_other_names_are_refused():
    with pytest.raises(mgrt.DeviceError, match="no comp node 'tpu'"):
        mgrt.CompNode("tpu")
    with pytest.raises(TypeError, match="a device is"):
        mgrt.CompNode(0)


def test_xpu_falls_back_to_the_cpu():
    result = python("import mgrt; print(mgrt.CompNode('xpu'))", CUDA_VISIBLE_DEVICES="")
    assert result.stdout == "cpu\n", result.stderr


def test_importing_loads_nothing_heavy():
    loaded = set(python("import mgrt, sys; print(*sys.modules)").stdout.split())
    heavy = {"cuda", "llvmlite", "onnx", "rich", "platformdirs", "mgrt.compiler", "mgrt._core.cuda"}
    assert "mgrt" in loaded
    assert not loaded & heavy


# Memory


@pytest.mark.gpu_sample
@pytest.mark.unguarded
def test_live_bytes_are_counted_and_blocks_are_reused(device):
    node = mgrt.CompNode(device)
    gc.collect()
    before = node.memory_stats()["live_bytes"]
    tensor = empty((1000,), np.float32, node)
    assert node.memory_stats()["live_bytes"] == before + 4000
    del tensor
    assert node.memory_stats()["live_bytes"] == before
    fetched = mgrt.counters()["system_allocations"]
    empty((999,), np.float32, node)
    assert mgrt.counters()["system_allocations"] == fetched


@pytest.mark.unguarded
def test_blocks_are_aligned_and_hold_what_was_asked_for():
    sizes = [*range(600), *(2**bits + extra for bits in range(10, 23) for extra in (-1, 0, 1))]
    arrays = [empty((size,), np.uint8).numpy() for size in sizes]
    spans = sorted((array.ctypes.data, array.size) for array in arrays)
    assert all(start % 64 == 0 for start, _ in spans)
    assert all(a + size <= b for (a, size), (b, _) in pairwise(spans))


@pytest.mark.unguarded
def test_the_cache_is_bounded():
    tensors = [empty((50 << 20,), np.uint8) for _ in range(12)]
    del tensors
    assert 0 < mgrt.CompNode("cpu").memory_stats()["cached_bytes"] <= 256 << 20


@pytest.mark.parametrize("shape", [(2**55,), (2**40, 2**40)])
def test_too_much_memory_is_an_error(shape):
    with pytest.raises(mgrt.OutOfMemoryError):
        empty(shape, np.uint8)


# Threads


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_cover_each_element_once(threads):
    with mgrt.env.override(max_threads=threads):
        for size in range(1_000_000, 1_000_100, 7):
            values = np.arange(size, dtype=np.int32)
            tensor = mgrt.asarray(values)
            assert np.array_equal((tensor + tensor).numpy(), 2 * values)
    assert pool.worker_count() >= threads - 1


def test_callers_on_many_threads_share_the_pool():
    def work(fill):
        tensor = mgrt.asarray(np.full(500_000, fill, np.int32))
        return all(((tensor + tensor).numpy() == 2 * fill).all() for _ in range(20))

    with mgrt.env.override(max_threads=3), ThreadPoolExecutor(4) as callers:
        assert all(callers.map(work, range(8)))


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"a/b/cpu.max": "150000 100000"}, 1),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "20000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"a/b/cpu.max": "1600000 100000"}, 8),
    ],
)
def test_the_default_thread_count_follows_affinity_and_quota(files, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in {"member": "0::/a/b\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path, tmp_path / "member") == limit


# Settings


def test_settings_start_from_the_environment():
    code = "from mgrt import env; print(env.max_threads, env.default_float, env.cache_dir)"
    result = python(code, MGRT_MAX_THREADS="7", MGRT_DEFAULT_FLOAT="float64", MGRT_CACHE_DIR="/k")
    assert result.stdout == "7 float64 /k\n"
    assert "MGRT_MAX_THREADS cannot be 'many'" in python(code, MGRT_MAX_THREADS="many").stderr


def test_an_override_ends_with_its_block():
    with mgrt.env.override(default_float=np.float64):
        assert mgrt.env.default_float == np.float64
    assert mgrt.env.default_float == np.float32


@pytest.mark.parametrize(
    "setting", [{"max_threads": 0}, {"default_float": "int32"}, {"cpu_features": "sse"}]
)
def test_a_bad_setting_changes_nothing(setting):
    before = repr(mgrt.env)
    with pytest.raises(ValueError, match="cannot be"), mgrt.env.override(cache_dir="/", **setting):
        pass
    assert repr(mgrt.env) == before
