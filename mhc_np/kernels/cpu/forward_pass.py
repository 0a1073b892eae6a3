"""The Python side of the forward pass: allocates its results, and shares out its tokens.

The pass is `layer_post`, `compute_logits`, the gates and `aggregate` in one. Its kernel is in
`logits`.
"""

from functools import partial

import numpy as np

from mhc_np.arrays import Array, DType, Shape, compute_type
from mhc_np.backend import Params, Saved
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.gates import gates_of
from mhc_np.kernels.cpu.logits import ForwardOutputs, Norm, forward_kernel
from mhc_np.kernels.cpu.mixing import Mixing, distinct_streams, no_mixing, safe_in_place
from mhc_np.kernels.cpu.projection import BLOCK, logit_vectors, pack_weight, room_for
from mhc_np.kernels.cpu.residuals import sinkhorn, sinkhorn_lanes
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.tile.workspace import workspace
from mhc_np.kernels.cpu.tokens import chunk_of, over_tokens
from mhc_np.kernels.tile.halves import as_stored
from mhc_np.layout import Layout
from mhc_np.params import Mappings

_FEWEST_TO_PACK = 64  # tokens in a chunk, which repay packing the weight


class ForwardPass:
    """Runs the pass for one convention and one shape of token. It is made once and kept.

    It holds all that does not depend on the tokens, because for a few of them Python takes a good
    part of the time. With a `plan`, each thread also runs Sinkhorn on the logits that it has made.
    """

    def __init__(
        self, convention: Convention, shape: Shape, m: int, dtype: DType, plan: sinkhorn.Plan | None
    ) -> None:
        n, width = shape
        eps, self.dtype, self.plan = convention.norm_eps, compute_type(dtype), plan
        norm = Norm(eps, 0.0) if convention.norm_eps_inside else Norm(0.0, eps)
        self.settings = (
            norm,
            gates_of(convention, Layout.of_head(n)),  # which needs only where post begins
            logit_vectors(m, self.dtype.itemsize),
        )
        self.room = room_for(n, width, m, self.dtype.itemsize)
        self.no_mixing = no_mixing(dtype, self.dtype)
        self.not_packed = np.empty((0, 0, 0), self.dtype)

    def run(
        self,
        x: Array,
        params: Params,
        previous_pre: Array | None = None,
        mixing: Mixing | None = None,
        aggregates: bool = True,
    ) -> tuple[Array, Saved, Mappings, Array, bool]:
        """Write any `mixing` to x, and then compute z, what is saved, the mappings and u.

        The last result is True if the mappings are final. For that the pass needs a `plan`, and
        every logit must be valid and within the range of Sinkhorn's fastest kernel. Without
        `aggregates`, u is empty.
        """
        (tokens, n, width), m, dtype = x.shape, len(params.bias), self.dtype
        # `saved` has weight @ v / r, then r and its root. A head has m = n, and so no h_post.
        z, saved = np.empty((tokens, m), dtype), np.empty((tokens, m + 2))
        pre, post = np.empty((tokens, n), dtype), np.empty((tokens if m > n else 0, n), dtype)
        res = np.empty((tokens if self.plan else 0, n * n), dtype)
        u = empty((tokens if aggregates else 0, width), x.dtype)
        applied = pre if previous_pre is None else previous_pre
        outputs = z, saved, pre, post, as_stored(u)
        per_token = distinct_streams(x), mixing or self.no_mixing, applied, res, *outputs
        if tokens <= BLOCK:
            is_provisional = self._run_chunk(params, self.not_packed, *per_token)
        else:
            chunk = min(chunk_of(x, BLOCK), self.plan.chunk if self.plan else tokens)
            packed = pack_weight(params.weight, n) if chunk >= _FEWEST_TO_PACK else self.not_packed
            work = partial(self._run_chunk, params, packed)
            is_provisional = over_tokens(work, chunk, *per_token)
        return z, saved, Mappings(pre, post, res.reshape(-1, n, n)), u, not is_provisional

    def _run_chunk(
        self,
        params: Params,
        packed: Array,
        x: Array,
        mixing: Mixing,
        applied: Array,
        res: Array,
        *outputs: Array,
    ) -> bool:
        """Run the kernels on one chunk. Returns True if its mappings are not final."""
        plan, room = self.plan, workspace(self.room)
        mixing = safe_in_place(mixing, x)
        invalid = forward_kernel(
            ForwardOutputs(*outputs), applied, x, mixing, params, packed, *self.settings, room
        )
        if invalid or plan is None:
            return True
        redo = np.empty((1, len(x)), self.dtype)
        failures = sinkhorn_lanes.forward(
            res, redo, outputs[0], plan.offset, plan.n, plan.rules, sinkhorn.NEVER_HALT
        )
        return failures > 0
