"""Make a trace from the tensors that llama.cpp's evaluation callback wrote: see docs/traces.md.

Usage: python llama_cpp_trace.py DUMP_FOLDER MODEL.gguf TRACE.npz
"""

import sys
from pathlib import Path

import numpy as np

import mhc_np


def trace_of(folder, model):
    layers = mhc_np.load_checkpoint(model).layers
    length = layers[0].weight.shape[1]  # n·C

    def first_of(*names, block=None):
        files = [Path(folder, f"{n}.bin" if block is None else f"{n}-{block}.bin") for n in names]
        return next((np.fromfile(file, np.float32) for file in files if file.exists()), None)

    trace, leaving = {}, first_of("hc_init")
    if leaving is None:
        raise SystemExit(f"{folder}: lacks hc_init.bin, the streams that enter the first layer")
    tokens = leaving.size // length
    for i in range(len(layers) // 2):
        changed = first_of("engram_out", block=i)
        if changed is not None and i:
            trace[f"layers.{i - 1}.ffn.x_next"] = leaving
        trace |= {
            f"layers.{i}.attn.x": leaving if changed is None else changed,
            f"layers.{i}.attn.u": first_of("hc_attn_pre", block=i),
            f"layers.{i}.attn.y": first_of("attn_out", "kda_out", block=i),
            f"layers.{i}.ffn.x": first_of("hc_attn_post", "hc_attn_out", block=i),
            f"layers.{i}.ffn.u": first_of("hc_ffn_pre", block=i),
            f"layers.{i}.ffn.y": first_of("ffn_out", block=i),
        }
        leaving = first_of("l_last", "l_out", block=i)
    trace = {name: a.reshape(tokens, -1) for name, a in trace.items() if a is not None}

    # The exit may have only the last token.
    width = trace["layers.0.attn.y"].shape[1]
    x, out = first_of("h_nextn") if leaving is None else leaving, first_of("hc_head", "hc_out")
    at_exit = {"exit.x": (x, length), "exit.out": (out, width)}
    return trace | {
        name: a.reshape(-1, size) for name, (a, size) in at_exit.items() if a is not None
    }


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    np.savez(sys.argv[3], **trace_of(*sys.argv[1:3]))
