"""The slow sums in float64, for a token whose values are too large or too small for float32."""

import numpy as np

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.mixing import stream_row
from mhc_np.kernels.cpu.runtime.compiler import helper
from mhc_np.kernels.cpu.tile.memory import lanes, load, zeros
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.tile.arithmetic import absolute, maximum


@helper
def is_zero(x: Array, t: int) -> bool:
    """True if token t is all zeros. Such padding is common, and needs no slow sums."""
    (_, rows, width), largest = x.shape, zeros(x, 1, 1)
    for j in range(rows):
        for c in range(0, width, lanes(x)):
            largest = maximum(largest, absolute(load(x, (t, j, c), width - c, 1, 1)))
    return lane_sum(largest)[0] == 0


@helper
def sums_in_float64(x: Array, t: int, n: int, weight: Array, k: int) -> tuple[float, float]:
    """The sum of v² for token t, and its dot product with row k of the weight."""
    squares, dot, width = 0.0, 0.0, x.shape[2]
    for j in range(n):
        for c in range(width):
            # It goes through a tile, because `load` is what widens 16 bits.
            value = np.float64(lane_sum(load(x, (t, stream_row(x, j), c), 1, 1, 1))[0])
            squares += value * value
            dot += value * weight[k, j * width + c]
    return squares, dot
