"""h_res = z_res, with 0 for a mask. A thread takes one token."""

import math

from numba import cuda

from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.runtime.compiler import Constant, Kernel, for_each_token
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.tile.memory import Matrix, load, store
from mhc_np.kernels.tile.arithmetic import if_above
from mhc_np.layout import Layout


def forward(z: DeviceArray, layout: Layout, convention: Convention) -> DeviceArray:
    n = layout.n
    out = z.device.empty((len(z), n * n), z.dtype)
    for_each_token(_unmasked, out, 0, z, layout.res.start, z, layout.res.start, Constant(n * n))
    return out.reshape(len(z), n, n)


def backward(
    grad: DeviceArray, z: DeviceArray, layout: Layout, convention: Convention
) -> DeviceArray:
    grad_z, offset, entries = z.device.empty(z.shape, z.dtype), layout.res.start, layout.n**2
    rows = grad.reshape(len(z), entries)
    for_each_token(_unmasked, grad_z, offset, rows, 0, z, offset, Constant(entries))
    return grad_z


@Kernel
def _unmasked(
    out: Matrix, out_at: int, values: Matrix, values_at: int, z: Matrix, z_at: int, entries: int
) -> None:
    """Copy `values` to `out`, with 0 wherever z is −inf. Each `_at` is an array's first column."""
    t = cuda.grid(1)
    if t < z.shape[0]:
        kept, logits = load(values, (t, values_at), 1, entries), load(z, (t, z_at), 1, entries)
        store(out, (t, out_at), if_above(logits, -math.inf, kept, 0))
