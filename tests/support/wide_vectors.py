"""A pytest plugin: the kernels take AVX-512's vectors and tiles, whatever this CPU has.

LLVM cuts the vectors into those that there are. The cache does not tell the two apart, so give the
run a NUMBA_CACHE_DIR of its own.
"""

from mhc_np.kernels.cpu.tile import registers

registers.VECTOR_BYTES, registers.ACCUMULATORS = 64, 24
