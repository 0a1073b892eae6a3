"""Optional dependencies, imported on use."""

import importlib
from types import ModuleType


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an error that says `purpose` needs it and `extra` installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}. "
            f'In a clone of mhc-np, run: pip install ".[{extra}]"'
        ) from error
