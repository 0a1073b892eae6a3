"""The mHC parameters of a trained model, and the convention to run them in."""

from mhc_np.checkpoints.loading import Checkpoint, load_checkpoint
from mhc_np.checkpoints.weight_layouts import adapt_weight, adapt_weight_backward

__all__ = ["Checkpoint", "adapt_weight", "adapt_weight_backward", "load_checkpoint"]
