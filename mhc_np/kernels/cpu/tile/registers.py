"""Finds the size of this CPU's SIMD registers, and how many of them a tile may fill."""

from numba import config, extending

from mhc_np.kernels.runtime.numba_internals import get_host_cpu_features

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
if "+avx512f" in _FEATURES:
    VECTOR_BYTES = 64
elif "+avx" in _FEATURES:
    VECTOR_BYTES = 32
else:
    VECTOR_BYTES = 16
# The registers that hold the sums of a matrix product. They leave room for its operands:
# AVX-512 and Arm have 32 registers, and the others 16.
ACCUMULATORS = 24 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 12

intrinsic = extending.intrinsic(prefer_literal=True)
