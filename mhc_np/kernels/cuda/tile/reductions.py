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

THREADS = 128  # the most in a block
_SHARED_COLUMNS = THREADS // WARP * MAX_STREAMS  # room for the widest tile of every warp


@device_function
def sum_block(tile: Tile, like: Matrix, rows: int, columns: int) -> Tile:
    """Sum the tiles of all threads in the block, which must all call it. Thread 0 gets the sum."""
    by_warp, tile = shared(like, rows, _SHARED_COLUMNS), sum_lanes(tile, WARP)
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
    """The size of a block for `work` threads' work: whole warps, and at most `THREADS`."""
    return min(-(-max(work, 1) // WARP) * WARP, THREADS)
