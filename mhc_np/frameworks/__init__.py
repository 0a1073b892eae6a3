"""The package under another framework's autograd: the modules `torch` and `jax`, imported on use.

Read in this order:

- `functions` describes each function once: its two passes in NumPy, and the shapes of its results.
- `calls` defines a `Call`: one pass of one function with its options. It runs batches for `vmap`,
  and can be written as text.
- `interface` has the public signatures, which are the same in both frameworks.
- `torch` and `jax` make an operator of a `Call`. `openmp` speeds up PyTorch's.
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("jax", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
