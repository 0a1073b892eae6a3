"""The layer under another framework's autograd: the modules `torch` and `jax`, imported on use.

Read `functions` first. It defines each function once, as a pair of NumPy `Passes`. `torch` and
`jax` only convert the arguments, and run such a pair under their autograd.
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("jax", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
