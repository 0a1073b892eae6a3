"""The share of the machine's peak multiply-add rate that each pass over the streams reaches.

    python asv_benchmarks/peak_share.py

The peak is that of a loop of independent multiply-adds in registers, on the same threads. Each pass
takes turns with it.
"""

import numpy as np
from benchmarks import common

import mhc_np
from mhc_np.kernels.cpu.runtime.compiler import Kernel
from mhc_np.kernels.cpu.tile.memory import lanes, load, store
from mhc_np.kernels.cpu.tile.registers import LONG, SHORT, VECTOR_BYTES
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.kernels.tile.arithmetic import fma

TOKENS, STREAMS, WIDTH, DEPTH, STEPS = 2048, 4, 4096, 8, 2**21
# For each value of the streams. The projection has 24 logits and a sum of squares.
PROJECTION, AGGREGATE, POST = 24 + 1, 1, STREAMS + 1
BACKWARD = (STREAMS + 2) + 2 * 24 + 2 + POST + AGGREGATE  # dots, both products, the norm, mixing


@Kernel
def multiply_and_add(values):
    span = SHORT * lanes(values)
    tile, half = load(values, (0, 0), span, LONG, SHORT), load(values, (0, 0), span, 1, 1)
    for _ in range(STEPS):
        tile = fma(tile, half, half)
    store(values, (0, 0), span, tile)


def main():
    mhc_np.set_num_threads(common.THREADS)
    shape, turns = (LONG, SHORT * VECTOR_BYTES // 4), 2 * common.THREADS
    at_peak = turns * STEPS * np.prod(shape)

    def peak():
        run_in_chunks(lambda *_: multiply_and_add(np.full(shape, 0.5, np.float32)), turns, 1)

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
    peak()
    print(f"The peak: {2 * at_peak / common.seconds_of(peak, 1) / 1e9:.0f} GFLOP/s.\n")
    print("| pass | multiply-adds for each value | ms | share of the peak |\n|---|---|---|---|")
    for name, (function, each, count) in passes.items():
        share = count * each * x.size / at_peak * common.ratio_in_turn(peak, function, 11)
        seconds = common.seconds_of(function, 1) / count
        print(f"| {name} | {each} | {1e3 * seconds:.0f} | {share:.0%} |")


if __name__ == "__main__":
    main()
