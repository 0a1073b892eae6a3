"""h_res = I. A thread writes one entry."""

from numba import cuda

from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.runtime.compiler import Kernel
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.runtime.elementwise import for_each_entry
from mhc_np.kernels.cuda.tile.memory import Matrix, store, zeros
from mhc_np.layout import Layout


def forward(z: DeviceArray, layout: Layout, convention: Convention) -> DeviceArray:
    out = z.device.empty((len(z), layout.n, layout.n), z.dtype)
    return for_each_entry(_identity, out, layout.n)


def backward(
    grad: DeviceArray, z: DeviceArray, layout: Layout, convention: Convention
) -> DeviceArray:
    return z.device.empty(z.shape, z.dtype)  # it has no res part to write


@Kernel
def _identity(out: Matrix, n: int) -> None:
    entry, zero = cuda.grid(1), zeros(out, 1, 1)
    on_diagonal = entry // n % n == entry % n
    store(out, (0, entry), zero + 1 if on_diagonal else zero)
