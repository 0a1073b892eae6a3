"""Runs the kernels on PyTorch's OpenMP threads.

Those spin for milliseconds after each of its operators, so threads of our own would find no core.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from types import ModuleType

from mhc_np.kernels.runtime.threads import Team

_Job = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def team_of(torch: ModuleType) -> Team | None:
    """PyTorch's threads as a `Team`, if they are OpenMP's and the system is Linux."""
    if sys.platform != "linux":
        return None
    # Every OpenMP runtime on Linux has GCC's entry point. This finds the one that PyTorch uses.
    parallel, process = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None), os.getpid()
    if parallel is None:
        return None

    def team(job: Callable[[], None], count: int) -> None:
        size, tickets = torch.get_num_threads(), iter(range(count))

        def member(_: object) -> None:
            if next(tickets, None) is not None:
                job()

        # OpenMP hangs in a forked child. And it would end the threads that a smaller team omits.
        if 1 < count <= size and os.getpid() == process:
            parallel(_Job(member), None, size, 0)

    return team
