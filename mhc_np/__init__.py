"""Manifold-Constrained Hyper-Connections (mHC), forward and backward, in NumPy and Numba.

A token's state x is n streams of width C. A layer computes logits z from x, and from them three
sets of coefficients: h_pre reads the streams into the sublayer's input u, h_post writes its output
y back, and h_res mixes the streams. A `Convention` fixes the details on which implementations
differ.

The public interface is the names in ``__all__``. The modules that define them may change. To read
the source, begin with ``paper.py``, which is the whole method in one file. Then ``reference/``
defines each step, ``backend.py`` chains the steps, and ``ops/`` has the public functions.
"""

import importlib
from types import ModuleType

from mhc_np import diagnostics
from mhc_np.checkpoints import Checkpoint, adapt_weight, adapt_weight_backward, load_checkpoint
from mhc_np.conventions import CONVENTIONS, Convention
from mhc_np.kernels.runtime.threads import get_num_threads, set_num_threads
from mhc_np.ops.backends import get_backend, set_backend
from mhc_np.ops.coefficients import (
    compute_logits,
    compute_logits_backward,
    constrain,
    constrain_backward,
)
from mhc_np.ops.ends import collapse, collapse_backward, expand, expand_backward
from mhc_np.ops.history import (
    history_skip,
    history_skip_backward,
    mix_history,
    mix_history_backward,
    mix_history_matrix,
    mix_history_matrix_backward,
)
from mhc_np.ops.initial import init_params
from mhc_np.ops.layer import (
    layer,
    layer_post_pre,
    layer_post_pre_backward,
    layer_pre,
    layer_pre_backward,
    layer_vjp,
)
from mhc_np.ops.mixing import aggregate, aggregate_backward, layer_post, layer_post_backward
from mhc_np.ops.projections import (
    project_birkhoff,
    project_birkhoff_backward,
    project_doubly_stochastic,
    project_doubly_stochastic_backward,
    project_matrix_mixing,
    project_matrix_mixing_backward,
)
from mhc_np.ops.simplex import (
    project_identity_preserving,
    project_identity_preserving_backward,
    project_simplex,
    project_simplex_backward,
)
from mhc_np.ops.sinkhorn import sinkhorn, sinkhorn_backward
from mhc_np.ops.stack import stack, stack_streams, stack_streams_vjp, stack_vjp
from mhc_np.params import HeadParams, LayerParams, Mappings

__version__ = "0.2.0"

__all__ = [
    "CONVENTIONS",
    "Checkpoint",
    "Convention",
    "HeadParams",
    "LayerParams",
    "Mappings",
    "adapt_weight",
    "adapt_weight_backward",
    "aggregate",
    "aggregate_backward",
    "collapse",
    "collapse_backward",
    "compute_logits",
    "compute_logits_backward",
    "constrain",
    "constrain_backward",
    "diagnostics",
    "expand",
    "expand_backward",
    "get_backend",
    "get_num_threads",
    "history_skip",
    "history_skip_backward",
    "init_params",
    "layer",
    "layer_post",
    "layer_post_backward",
    "layer_post_pre",
    "layer_post_pre_backward",
    "layer_pre",
    "layer_pre_backward",
    "layer_vjp",
    "load_checkpoint",
    "mix_history",
    "mix_history_backward",
    "mix_history_matrix",
    "mix_history_matrix_backward",
    "project_birkhoff",
    "project_birkhoff_backward",
    "project_doubly_stochastic",
    "project_doubly_stochastic_backward",
    "project_identity_preserving",
    "project_identity_preserving_backward",
    "project_matrix_mixing",
    "project_matrix_mixing_backward",
    "project_simplex",
    "project_simplex_backward",
    "set_backend",
    "set_num_threads",
    "sinkhorn",
    "sinkhorn_backward",
    "stack",
    "stack_streams",
    "stack_streams_vjp",
    "stack_vjp",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("bench", "frameworks", "relatives", "verify"):  # most programs never need these
        return importlib.import_module(f"mhc_np.{name}")
    raise AttributeError(f"module 'mhc_np' has no attribute {name!r}")
