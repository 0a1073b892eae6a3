"""The backend "cuda": every step of the layer as a kernel for NVIDIA GPUs.

Start at `backend`, which lists the kernel of each step, and `limits`, which says what is refused.
Then read `mixing`, the simplest kernels, and after it `gates`, `residuals/`, `logits`,
`logits_backward` and `history`. In each file the host's functions come first, and the kernels that
they launch follow. `tile/` is how a kernel reaches memory, and `runtime/` compiles and launches it.

Sinkhorn and the gates give each thread one matrix, in its registers. The mixing kernels give each
block one token. The projection gives it 32 tokens, which share each part of the weight that is
loaded. The streams' gradient gives it 64 channels of many tokens, and is written once. Sums have a
fixed order and use no atomics, and offsets have 64 bits.

Kernels see every array as a matrix, so stream j of token t is row t·n + j of x. Indices have the
same names throughout: t is a token, c a channel, and k a logit. `span` is the number of
neighbouring channels that a thread takes at once. A tile called `nan` holds 0, or NaN for an
undefined token, and is added to results to spread that NaN.
"""
