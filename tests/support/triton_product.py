"""A Triton kernel that needs all three of the mends in the manual's `triton_on_cpu.py`."""

import triton
import triton.language as tl


@triton.autotune([triton.Config({"size": 16}, num_warps=warps) for warps in (2, 4)], key=[])
@triton.jit
def product(a, b, out, size: tl.constexpr):
    at = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)).to(tl.bfloat16))
