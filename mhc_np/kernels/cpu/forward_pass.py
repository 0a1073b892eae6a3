"""The Python side of the forward pass: allocates its results, and shares out its tokens.

The pass is `layer_post`, `compute_logits`, the gates and `aggregate` in one. Its kernels are in
`logits`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mhc_np.arrays import Array, DType, Shape, compute_type
from mhc_np.backend import Params, Saved
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.gates import gates_of
from mhc_np.kernels.cpu.logits import ForwardOutputs, Settings, forward_few, forward_many
from mhc_np.kernels.cpu.mixing import Mixing, distinct_streams, no_mixing, safe_in_place
from mhc_np.kernels.cpu.projection import (
    BLOCK,
    block_for,
    has_short_strip,
    logit_vectors,
    pack_weight,
    scratch_for,
)
from mhc_np.kernels.cpu.residuals import sinkhorn, sinkhorn_lanes
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import FixedKernel
from mhc_np.kernels.cpu.tile.workspace import workspace
from mhc_np.kernels.cpu.tokens import chunk_of, over_tokens
from mhc_np.layout import Layout
from mhc_np.params import Mappings

_FEWEST_TO_PACK = 64  # tokens, which repay packing the weight


class ForwardPass:
    """The plan of the pass for one convention, one shape of token and one set of types.

    It is made once and kept, because for a few tokens Python takes a good part of the time. With a
    plan for Sinkhorn, each thread also runs that on the logits that it has made.
    """

    def __init__(
        self, convention: Convention, shape: Shape, m: int, dtype: DType, plan: sinkhorn.Plan | None
    ) -> None:
        (n, width), eps = shape, convention.norm_eps
        self.dtype, self.plan = compute_type(dtype), plan
        itemsize, block = self.dtype.itemsize, block_for(n, width, m, self.dtype.itemsize)
        inside, outside = (eps, 0.0) if convention.norm_eps_inside else (0.0, eps)
        gates = gates_of(convention, Layout.of_head(n))  # which needs only where post begins
        self.settings = Settings(inside, outside, gates, logit_vectors(m, itemsize), block)
        self.scratch = scratch_for(block, n, width, m, itemsize)
        self.no_mixing = no_mixing(dtype, self.dtype)
        self.few, self.sinkhorn = FixedKernel(forward_few), FixedKernel(sinkhorn_lanes.forward)

    def run(
        self,
        x: Array,
        params: Params,
        previous_pre: Array | None = None,
        mixing: Mixing | None = None,
        u: Array | None = None,
    ) -> tuple[Array, Saved, Mappings, Array, bool]:
        """Write any `mixing` to x, and then compute z, what is saved, the mappings and u.

        The last result is True if the mappings are final. For that the pass needs a `plan`, and
        every logit must be valid and within the range of Sinkhorn's fastest kernel. A `u` that is
        given is written to, unless it is empty.
        """
        (tokens, n, width), m, dtype = x.shape, len(params.bias), self.dtype
        # `saved` has weight @ v / r, then r and its root. A head has m = n, and so no h_post.
        z, saved = np.empty((tokens, m), dtype), np.empty((tokens, m + 2))
        pre, post = np.empty((tokens, n), dtype), np.empty((tokens if m > n else 0, n), dtype)
        res = np.empty((tokens if self.plan else 0, n, n), dtype)
        u = empty((tokens, width), x.dtype) if u is None else u
        outputs = ForwardOutputs(z, saved, pre, post, u)
        applied = pre if previous_pre is None else previous_pre
        per_token = distinct_streams(x), mixing or self.no_mixing, applied, res, outputs
        if tokens <= BLOCK:
            is_provisional = self._run_chunk(self.few.call, params, *per_token)
        else:
            chunk = min(chunk_of(x, BLOCK), self.plan.chunk if self.plan else tokens)
            kernel = self.few.call
            if tokens >= _FEWEST_TO_PACK:
                short_strip = has_short_strip(self.settings.vectors)
                kernel = partial(forward_many, pack_weight(params.weight, n), short_strip)
            work = partial(self._run_chunk, kernel, params)
            is_provisional = over_tokens(work, chunk, *per_token)
        return z, saved, Mappings(pre, post, res), u, not is_provisional

    def _run_chunk(
        self,
        kernel: Callable[..., bool],
        params: Params,
        x: Array,
        mixing: Mixing,
        applied: Array,
        res: Array,
        outputs: ForwardOutputs,
    ) -> bool:
        """Run the kernels on one chunk. Returns True if its mappings are not final."""
        plan, mixing, scratch = self.plan, safe_in_place(mixing, x), workspace(self.scratch)
        if kernel(outputs, applied, x, mixing, params, self.settings, scratch) or plan is None:
            return True
        rows, redo = res.reshape(len(x), plan.n * plan.n), np.empty((1, len(x)), self.dtype)
        failures: float = self.sinkhorn.call(
            rows, redo, outputs.z, plan.offset, plan.n, plan.rules, None
        )
        return failures > 0
