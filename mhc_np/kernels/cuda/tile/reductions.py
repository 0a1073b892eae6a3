"""Sums over the threads of a block, in a fixed order."""

from numba import cuda

from mhc_np.kernels.cuda.runtime.compiler import device_function
from mhc_np.kernels.cuda.tile.memory import (
    WARP,
    Matrix,
    load_whole,
    shared,
    store_whole,
    sum_lanes,
    zeros,
)
from mhc_np.kernels.sinkhorn.rules import MAX_STREAMS
from mhc_np.kernels.tile.arithmetic import Tile

THREADS = 128  # in a block: at most this many
_SIDE_BY_SIDE = THREADS // WARP * MAX_STREAMS


@device_function
def sum_block(tile: Tile, like: Matrix, rows: int, columns: int) -> Tile:
    """The sum of every thread's tile, in thread 0. The whole block must call."""
    by_warp, tile = shared(like, rows, _SIDE_BY_SIDE), sum_lanes(tile, WARP)
    if cuda.threadIdx.x % WARP == 0:
        store_whole(by_warp, (0, cuda.threadIdx.x // WARP * columns), tile)
    cuda.syncthreads()  # every warp has written
    total = zeros(like, rows, columns)
    if cuda.threadIdx.x == 0:
        for warp in range(cuda.blockDim.x // WARP):
            total = total + load_whole(by_warp, (0, warp * columns), rows, columns)
    cuda.syncthreads()  # thread 0 has read, so the next call may write
    return total


def threads_for(work: int) -> int:
    """Whole warps, and no more than `work` can occupy."""
    return min(-(-max(work, 1) // WARP) * WARP, THREADS)
