"""The backend "numba". Its functions are those of `mhc_np.ops.backends.Backend`."""

from mhc_np.kernels.cpu.gates import constrain, constrain_backward, pre_gate, pre_gate_backward
from mhc_np.kernels.cpu.history import mix_history, mix_history_backward
from mhc_np.kernels.cpu.mixing import aggregate, aggregate_backward, layer_post, layer_post_backward
from mhc_np.kernels.cpu.projection import compute_logits, head, layer_pre
from mhc_np.kernels.cpu.projection_backward import add_shares, compute_logits_backward
from mhc_np.kernels.cpu.sinkhorn_dispatch import sinkhorn, sinkhorn_backward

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
