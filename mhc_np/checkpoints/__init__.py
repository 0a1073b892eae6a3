"""Loads the mHC parameters of a trained model, and finds the convention to run them in.

Read `loading` first: it has `load_checkpoint`. It works through these, in this order:

- `sources` opens the files, and `config` reads what they say about the model. `models` lists the
  models whose convention is known.
- `spellings` lists each project's tensor names, by which `names` sorts tensors into layers.
- `stored` reads the parameters as they are. `loading` then checks their shapes.

Apart from those, `weight_layouts` converts other projects' weights, and `differences` serves
``mhc-np diff``, with the casts, moves and factors of `conversions`.

Terms:

- A block is a transformer block. It usually has two mHC layers, for its attention and its MLP.
- A module is a layer or a head, with its parameters.
- A parameter is stored whole, or as three pieces: pre, post and res.
- A tensor's plain name is its name after the user's renaming, without wrappers or ".weight".
- A draft model is the extra blocks for multi-token prediction (MTP). The argument `part` picks it.
- "gain" is the learned weight of an mHC layer's own norm.
"""

from mhc_np.checkpoints.loading import Checkpoint, load_checkpoint
from mhc_np.checkpoints.weight_layouts import adapt_weight, adapt_weight_backward

__all__ = ["Checkpoint", "adapt_weight", "adapt_weight_backward", "load_checkpoint"]
