"""How much of a call cannot run in parallel, and so the most that more cores can gain.

    python asv_benchmarks/thread_ceiling.py

Kernels release the GIL, and nearly all else holds it. So this counts the processor time inside the
kernels and outside them. It needs no large machine: with more threads than cores, the work is cut
up and handed out just the same.
"""

import statistics
import time

from benchmarks import common

import mhc_np
from mhc_np.kernels.cpu.runtime.compiler import Kernel

THREAD_COUNTS, DEPTH, ROUNDS = (2, 16, 64), 8, 7
in_kernels = []


def time_every_kernel():
    compile_kernel = Kernel._compile

    def compile_timed(kernel, args):
        entry_point = compile_kernel(kernel, args)

        def timed(*args):
            start = time.thread_time()
            result = entry_point(*args)
            in_kernels.append(time.thread_time() - start)
            return result

        return timed

    Kernel._compile = compile_timed


def serial_share(function):
    in_kernels.clear()
    start = time.process_time()
    function()
    return 1 - sum(in_kernels) / (time.process_time() - start)


def main():
    time_every_kernel()
    h, layers, _ = common.stack_inputs(2048, DEPTH)
    x = mhc_np.expand(h, 4)
    _, pullback = mhc_np.stack_streams_vjp(x, layers, [common.identity_vjp] * DEPTH)
    works = {
        "a layer": lambda: mhc_np.layer(x, layers[0], common.identity),
        "a stack": lambda: mhc_np.stack_streams(x, layers, [common.identity] * DEPTH),
        "its backward pass": lambda: pullback((x, None)),
    }
    print(f"| 2,048 tokens | {' | '.join(f'{count} threads' for count in THREAD_COUNTS)} |")
    print("|---" * (len(THREAD_COUNTS) + 1) + "|")
    for name, function in works.items():
        cells = []
        for count in THREAD_COUNTS:
            mhc_np.set_num_threads(count)
            function()
            share = statistics.median(serial_share(function) for _ in range(ROUNDS))
            cells.append(f"{share:.1%}, {1 / (share + (1 - share) / count):.1f}×")  # Amdahl's law
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
