"""Finds the size of this CPU's SIMD registers, and how many of them a tile may fill."""

import platform

from numba import config, extending

from mhc_np.kernels.runtime.numba_internals import get_host_cpu_features

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
if "+avx512f" in _FEATURES:
    VECTOR_BYTES = 64
elif "+avx" in _FEATURES:
    VECTOR_BYTES = 32
else:
    VECTOR_BYTES = 16
# LLVM reports no features on Apple silicon, so Arm is known by its architecture.
_IS_ARM64 = platform.machine().lower() in ("arm64", "aarch64")
# The registers that hold the sums of a matrix product. The rest are for its operands: AVX-512 and
# 64-bit Arm have 32 registers, and the others 16.
ACCUMULATORS = 24 if "+avx512f" in _FEATURES or _IS_ARM64 else 12

intrinsic = extending.intrinsic(prefer_literal=True)
