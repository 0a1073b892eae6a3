"""Checkpoints under any names, and in GGUF files."""

import gguf
import numpy as np

import mhc_np
from support.compare import assert_same_bits


def assert_holds(checkpoint, tensors):
    want = [array.astype(np.float32) for array in tensors.values()]
    assert_same_bits((checkpoint.layers, checkpoint.head), want)


def named(layer, head, convention="deepseek_v4", mlp="ffn", blocks=2):
    """Random tensors in running order, under names with {i}, {sub} and {part} in them."""
    rng, tensors = np.random.default_rng(0), {}
    for i in range(blocks):
        for sub in ("attn", mlp):
            params = mhc_np.init_params(4, 8, rng=rng, convention=convention)
            for part, array in zip(("fn", "base", "scale"), params, strict=True):
                noise = rng.standard_normal(array.shape, np.float32)
                tensors[layer.format(i=i, sub=sub, part=part)] = array + noise
    for part, shape in (("fn", (4, 32)), ("base", 4), ("scale", 1)):
        tensors[head.format(part=part)] = rng.standard_normal(shape, np.float32)
    return tensors


def save_gguf(
    path, tensors, blocks=2, drafts=0, types=None, architecture="deepseek4", keys=None, **options
):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(blocks)
    writer.add_nextn_predict_layers(drafts)
    writer.add_layer_norm_rms_eps(1e-5)
    usual = {"count": 4, "sinkhorn_iterations": 7, "epsilon": 1e-4}
    for key, value in (keys or {f"hyper_connection.{k}": v for k, v in usual.items()}).items():
        add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        add(f"{architecture}.{key}", value)
    writer.add_token_list(["a", "b"])
    for name, array in tensors.items():
        kind = types if types and "_fn" in name else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_tensors(suffix=".weight", **options):
    return named("blk.{i}.hc_{sub}_{part}" + suffix, "output_hc_{part}" + suffix, **options)
