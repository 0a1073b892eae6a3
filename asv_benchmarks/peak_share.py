"""The share of the machine's peak multiply-add rate that each pass over the streams reaches.

    python asv_benchmarks/peak_share.py

The peak is that of a loop of independent multiply-adds in registers, on the same threads. Each pass
takes turns with it. Sinkhorn is held against a loop of divisions in the same way.
"""

from functools import partial

import numpy as np
from benchmarks import common

import mhc_np
from mhc_np.bench import clock
from mhc_np.kernels.cpu.runtime.compiler import Kernel
from mhc_np.kernels.cpu.tile.memory import lanes, load, store
from mhc_np.kernels.cpu.tile.registers import ACCUMULATORS, VECTOR_BYTES
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.kernels.tile.arithmetic import fma

TOKENS, STREAMS, WIDTH, DEPTH, ITERATIONS, STEPS = 2048, 4, 4096, 8, 20, 2**21
# For each value of the streams. The projection has 24 logits and a sum of squares.
PROJECTION, AGGREGATE, POST = 24 + 1, 1, STREAMS + 1
BACKWARD = (STREAMS + 2) + 2 * 24 + 2 + POST + AGGREGATE  # dots, both products, the norm, mixing


@Kernel
def multiply_and_add(values):
    span = lanes(values)
    tile, half = load(values, (0, 0), span, ACCUMULATORS, 1), load(values, (0, 0), span, 1, 1)
    for _ in range(STEPS):
        tile = fma(tile, half, half)
    store(values, (0, 0), span, tile)


@Kernel
def divide(values):
    span = lanes(values)
    tile = load(values, (0, 0), span, ACCUMULATORS, 1)
    for _ in range(STEPS):
        tile = 1 / tile
    store(values, (0, 0), span, tile)


def at_full_speed(kernel):
    """A function that runs `kernel` on all threads, and the operations on floats that it does."""
    shape, turns = (ACCUMULATORS, VECTOR_BYTES // 4), 2 * common.THREADS

    def run():
        run_in_chunks(lambda *_: kernel(np.full(shape, 0.3, np.float32)), turns, 1)

    run()
    return run, turns * STEPS * np.prod(shape)


def print_sinkhorn():
    """Twice the iterations cost one more share of the iterations, and that tells the share."""
    (peak, at_peak), z = at_full_speed(divide), 2 * common.normal(65536, STREAMS, STREAMS)
    usual, doubled = (
        partial(mhc_np.sinkhorn, z, convention=mhc_np.Convention(iterations=count))
        for count in (ITERATIONS, 2 * ITERATIONS)
    )
    iterating = common.ratio_in_turn(doubled, usual) - 1
    divisions = len(z) * 2 * ITERATIONS * STREAMS
    dividing = divisions / at_peak * common.ratio_in_turn(peak, usual)
    print(f"\nSinkhorn: the iterations take {iterating:.0%} of its time.")
    print(f"At the peak rate, its divisions alone would take {dividing:.0%}.")


def main():
    mhc_np.set_num_threads(common.THREADS)
    peak, at_peak = at_full_speed(multiply_and_add)
    h, layers, grad = common.stack_inputs(TOKENS, DEPTH)
    _, pullback = mhc_np.stack_vjp(h, layers, [common.identity_vjp] * DEPTH)
    x = mhc_np.expand(h, STREAMS)
    _, (_, post, res) = mhc_np.layer_pre(x, layers[0])
    passes = {
        "`layer_pre`": (lambda: mhc_np.layer_pre(x, layers[0]), PROJECTION + AGGREGATE, 1),
        "`layer_post`, in place": (lambda: mhc_np.layer_post(x, h, post, res, out=x), POST, 1),
        "`layer_post_pre`, in place": (
            lambda: mhc_np.layer_post_pre(x, h, post, res, layers[0], out=x),
            POST + PROJECTION + AGGREGATE,
            1,
        ),
        "a stack's backward pass, for each layer": (lambda: pullback(grad), BACKWARD, DEPTH),
    }
    print(f"The peak: {2 * at_peak / clock.take_turn(peak, seconds=1) / 1e9:.0f} GFLOP/s.\n")
    print("| pass | multiply-adds for each value | ms | share of the peak |\n|---|---|---|---|")
    for name, (function, each, count) in passes.items():
        share = count * each * x.size / at_peak * common.ratio_in_turn(peak, function, 11)
        seconds = clock.take_turn(function, seconds=1) / count
        print(f"| {name} | {each} | {1e3 * seconds:.0f} | {share:.0%} |")
    print_sinkhorn()


if __name__ == "__main__":
    main()
