"""The backend "numba": the layer's steps as kernels for CPUs.

Start at `backend`, which lists the kernel of each step. Then read:

- `tokens`, `gates` and `mixing`: how threads share a call, and the simplest kernels.
- The forward pass, from the outside in: `forward_pass`, `logits`, `projection` and `products`.
  `float_range` matters only for extreme values, and can be skipped.
- The backward pass: `mixing_backward`, `logits_backward` and `projection_backward`.
- `residuals/` and `history`, each of which can be read alone.

`tile/` is how a kernel reaches memory, and `runtime/` compiles it. The files share these terms:

- A *vector* is one SIMD register, and a *lane* is one number in it.
- A *tile* is a small matrix of vectors, held in registers.
- A *span* is the channels that one row of a tile covers.
- A *run* is 1 or 2 neighbouring channels (2 for float32 on AVX-512), or the lanes that hold them.
  The projection keeps a dot product as one partial sum for each lane of a run.
- A *piece* is the channels that are summed before that sum joins the total. This keeps a long sum
  accurate.
- A *panel* is the channels that are worked on while they are in the cache.
- A *block* is the tokens that go through the panels together.
- A *chunk* is the tokens that a thread takes at a time.
- A *mixing* is a `layer_post`, or a sum of that form, which a kernel computes on its way.
- A *workspace* is scratch memory, which Python allocates because kernels cannot. `room` is the part
  of it that is still free.

Mostly, t is a token, i and j are streams, c is a channel, and k is one of the m logits. v is the
n·C values of a token. A `like` argument is there only for its type or its shape.
"""
