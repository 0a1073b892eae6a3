"""The backend "numba": the layer's steps as kernels for CPUs.

Start at `backend`, which lists the kernel of each step. Then read:

- `tokens`, `gates` and `mixing`: how threads share a call, and the simplest kernels.
- The forward pass, from the outside in: `forward_pass`, `logits`, `projection` and `products`.
  `float_range` matters only for extreme values, and can be skipped.
- The backward pass: `mixing_backward`, `logits_backward` and `projection_backward`.
- `residuals/`, `history`, `simplex`, `blas` and `relatives/`, each of which can be read alone.

`tile/` is how a kernel reaches memory, and `runtime/` compiles it. The files share these terms:

- A *vector* is one SIMD register, and a *lane* is one number in it.
- A *tile* is a small matrix of vectors, held in registers.
- A *span* is the channels that one row of a tile covers.
- The *unroll* is the neighbouring channels that a projection multiplies at a time: 2 for float32 on
  AVX-512, and otherwise 1.
- A *summation block* is the channels that are summed before that sum joins the total. This keeps a
  long sum accurate.
- A *panel* is the channels that are worked on while they are in the cache.
- A *block* is the tokens that go through the panels together.
- A *chunk* is the tokens that a thread takes at a time.
- A *mixing* is a `layer_post`, or a sum of that form, which a kernel computes on its way.
- *Scratch* is a kernel's working memory, which Python allocates because kernels cannot.

Mostly, t is a token, i and j are streams, c is a channel, and k is one of the m logits. v is the
n·C values of a token. A `like` argument is there only for its type or its shape.
"""
