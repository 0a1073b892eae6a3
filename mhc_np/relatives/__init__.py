"""The relatives of mHC: other residual connections with several streams or states.

Each is one file that can be read alone, with its backward pass under its forward pass: ``tanh`` is
the original Hyper-Connections, ``gated`` is Qwen4's gated residual, and ``attention`` is Attention
Residuals. Their `_forward` and `_backward` are the definitions, which compute in float64 and which
`kernels.cpu.relatives` replaces. ``common`` has the conversions, and the RMS norm N of all three.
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
