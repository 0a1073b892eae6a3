"""A faster scheduler for Numba's simulator, whose own polls its threads while it holds the GIL.

The threads of a block take turns, each running to its next barrier.
"""

import threading

import numpy as np


def take_turns(monkeypatch):
    from numba.cuda.simulator.kernel import BlockManager, BlockThread

    class Thread(BlockThread):
        def __init__(self, *args):
            super().__init__(*args)
            self.turn, self.ended = threading.Semaphore(0), False

        def run(self):
            self.turn.acquire()
            super().run()
            self.ended = True
            self._manager.turn.release()

        def syncthreads(self):
            self._manager.turn.release()
            self.turn.acquire()

    def run(block, position, *args):
        block.turn = threading.Semaphore(0)
        threads = [
            Thread(lambda: block._f(*args), block, position, index, False)
            for index in np.ndindex(*block._block_dim)
        ]
        while not any(thread.ended for thread in threads):
            for thread in threads:
                if thread.ident is None:
                    thread.start()
                thread.turn.release()
                block.turn.acquire()
            threads.reverse()
        ended = [thread.ended for thread in threads]
        while waiting := [thread for thread in threads if not thread.ended]:
            waiting[0].turn.release()  # a thread left in a kernel would spoil later launches
            block.turn.acquire()
        for thread in threads:
            if thread.exception:
                raise thread.exception[0].with_traceback(thread.exception[1])
        assert all(ended), "some threads of a block missed a barrier"

    monkeypatch.setattr(BlockManager, "run", run)
