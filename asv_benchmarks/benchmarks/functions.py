"""The time of every public function. ``--bench 'functions.*simplex.*bfloat16'`` picks works."""

import mhc_np

from . import common
from .works import BOTH, FORWARD, WORKS


class Forward(common.Timed):
    param_names = ("work",)
    params = (list(WORKS),)
    pass_ = FORWARD

    def setup(self, name):
        mhc_np.set_num_threads(common.THREADS)
        work = WORKS[name]
        self.call = work.calls(work.arguments())[1][self.pass_]
        self.call()  # compiling is measured elsewhere

    def time_call(self, name):
        self.call()


class WithBackward(Forward):
    params = ([name for name, work in WORKS.items() if BOTH in work.passes],)
    pass_ = BOTH


@common.with_unit("times that at n = 8")
def track_cost_of_an_entry_at_n_9():
    """Sinkhorn changes kernels between the two. It should stay under 4."""
    nine, eight = (common.normal(2**19 // n**2, n, n, deviation=2) for n in (9, 8))
    return common.ratio_in_turn(lambda: mhc_np.sinkhorn(nine), lambda: mhc_np.sinkhorn(eight))
