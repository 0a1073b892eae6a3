"""Manifold-Constrained Hyper-Connections (mHC), forward and backward, in NumPy and Numba.

The public interface is the names in ``__all__``. The modules that define them may change.
"""

from mhc_np.conventions import CONVENTIONS, Convention
from mhc_np.kernels.threads import get_num_threads, set_num_threads
from mhc_np.ops.coefficients import (
    compute_logits,
    compute_logits_backward,
    constrain,
    constrain_backward,
)
from mhc_np.ops.layer import layer, layer_pre, layer_pre_backward, layer_vjp
from mhc_np.ops.mixing import aggregate, aggregate_backward, layer_post, layer_post_backward
from mhc_np.ops.sinkhorn import sinkhorn, sinkhorn_backward
from mhc_np.params import LayerParams, Mappings, init_params

__version__ = "0.1.0"

__all__ = [
    "CONVENTIONS",
    "Convention",
    "LayerParams",
    "Mappings",
    "aggregate",
    "aggregate_backward",
    "compute_logits",
    "compute_logits_backward",
    "constrain",
    "constrain_backward",
    "get_num_threads",
    "init_params",
    "layer",
    "layer_post",
    "layer_post_backward",
    "layer_pre",
    "layer_pre_backward",
    "layer_vjp",
    "set_num_threads",
    "sinkhorn",
    "sinkhorn_backward",
]
