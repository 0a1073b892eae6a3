"""Times ports of mHC, through the adapters that `verify.check` takes.

`compare` times several side by side, and `suite` tracks one with asv. Read ``clock`` first, which
does all the timing, for the package's own benchmarks too. ``devices`` makes calls that end only
when their work has, and ``adapter`` checks a port and makes its inputs. ``own`` has the package's
kernels as ports, and ``timings`` the results.
"""

from mhc_np.bench.asv_suite import suite
from mhc_np.bench.comparison import compare
from mhc_np.bench.timings import Row, Timings

__all__ = ["Row", "Timings", "compare", "suite"]
