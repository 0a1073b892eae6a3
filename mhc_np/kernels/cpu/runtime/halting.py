"""Ctrl-C for a kernel whose smallest piece of work is too long to wait for."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.tile.registers import intrinsic
from mhc_np.kernels.runtime.threads import run_apart

NEVER = np.zeros(1, np.uint8)


def run_until_interrupted(task: Callable[[Array], bool]) -> bool:
    """Call ``task(halt)``. After Ctrl-C, `is_set(halt)` tells its kernels to give up."""
    halt = np.zeros_like(NEVER)
    try:
        return run_apart(lambda: task(halt))
    finally:
        halt[0] = 1


@intrinsic
def is_set(typer: Any, halt: Any) -> Any:
    """The load is atomic, or LLVM would move it out of the loop."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(halt)(context, builder, args[0]).data
        return builder.load_atomic(data, "monotonic", 1)

    return types.uint8(halt), codegen
