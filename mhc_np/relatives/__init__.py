"""The relatives of mHC: other residual connections with several streams or states.

Each is one file that can be read alone, with its backward pass under its forward pass: ``tanh`` is
the original Hyper-Connections, ``gated`` is Qwen4's gated residual, and ``attention`` is Attention
Residuals. They compute in float64, and round their results to the types that the rest of the
package gives. ``common`` has those conversions, and the RMS norm N that all three use.
"""

from mhc_np.relatives.attention import attend_history, attend_history_backward
from mhc_np.relatives.gated import GatedParams, gated_pre, gated_pre_backward
from mhc_np.relatives.tanh import TanhParams, tanh_pre, tanh_pre_backward

__all__ = [
    "GatedParams",
    "TanhParams",
    "attend_history",
    "attend_history_backward",
    "gated_pre",
    "gated_pre_backward",
    "tanh_pre",
    "tanh_pre_backward",
]
