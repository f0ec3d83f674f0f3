"""Transposes through shared memory, so that both the reads and the writes of a warp coalesce."""

from functools import cache
from typing import Any

from mgrt._core.cuda.custom import Kernel

TILE, THREADS = 32, 256
WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}

# For each of three axes: its extent, the target's step and the source's.
SOURCE = """
#include "intrinsics.cuh"
typedef long long Size;

extern "C" __global__ void transpose(Word* target, Word* source, Size batches, Size target_batch,
    Size source_batch, Size rows, Size target_row, Size source_row, Size columns,
    Size target_column, Size source_column) {
    __shared__ Word tile[TILE][TILE + 1];  // the padding spreads a column over the banks
    await_inputs();
    const Size across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE;
    const Size block = blockIdx.x, batch = block / across / down;
    const Size row = block / across % down * TILE, column = block % across * TILE;
    target += batch * target_batch + row * target_row + column * target_column;
    source += batch * source_batch + row * source_row + column * source_column;
    const int lane = threadIdx.x % TILE;
    for (int at = threadIdx.x / TILE; at < TILE; at += THREADS / TILE) {
        if (row + lane < rows && column + at < columns) {
            tile[at][lane] = source[lane * source_row + at * source_column];
        }
    }
    __syncthreads();
    for (int at = threadIdx.x / TILE; at < TILE; at += THREADS / TILE) {
        if (row + at < rows && column + lane < columns) {
            target[at * target_row + lane * target_column] = tile[lane][at];
        }
    }
}
"""


@cache
def _kernel(size: int) -> Kernel:
    constants = f"typedef {WORDS[size]} Word;\nconstexpr int TILE = {TILE}, THREADS = {THREADS};"
    return Kernel(constants + SOURCE, "transpose")


def transpose(target: Any, source: Any, axes: list[int]) -> bool:
    """Queue a copy whose axes `copying.arrange` has found. False if tiles do not suit it."""
    axes = [1, 0, 0, *axes] if len(axes) == 6 else axes
    if len(axes) > 9 or min(axes[3], axes[6]) < TILE // 2:
        return False
    blocks = axes[0] * -(-axes[3] // TILE) * -(-axes[6] // TILE)
    _kernel(target.dtype.itemsize).launch(blocks, THREADS, target, source, *axes)
    return True
