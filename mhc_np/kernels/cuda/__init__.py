"""The backend "cuda". Its functions are those of `mhc_np.ops.backends.Backend`."""

from mhc_np.kernels.cuda.composites import head, layer_pre
from mhc_np.kernels.cuda.constraints import (
    constrain,
    constrain_backward,
    sinkhorn,
    sinkhorn_backward,
)
from mhc_np.kernels.cuda.gates import pre_gate, pre_gate_backward
from mhc_np.kernels.cuda.history import mix_history, mix_history_backward
from mhc_np.kernels.cuda.mixing import (
    aggregate,
    aggregate_backward,
    layer_post,
    layer_post_backward,
)
from mhc_np.kernels.cuda.projection import compute_logits
from mhc_np.kernels.cuda.projection_backward import add_shares, compute_logits_backward

__all__ = [
    "add_shares",
    "aggregate",
    "aggregate_backward",
    "compute_logits",
    "compute_logits_backward",
    "constrain",
    "constrain_backward",
    "head",
    "layer_post",
    "layer_post_backward",
    "layer_pre",
    "mix_history",
    "mix_history_backward",
    "pre_gate",
    "pre_gate_backward",
    "sinkhorn",
    "sinkhorn_backward",
]
