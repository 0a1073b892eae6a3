"""Small checkpoints, written without the package."""

import json

import numpy as np

DEEPSEEK = "layers.{block}.hc_{sublayer}_{part}", "hc_head_{part}"
TRANSFORMERS = "model.layers.{block}.{sublayer}_hc.{part}", "model.hc_head.hc_{part}"


def tensors(spelling=DEEPSEEK, blocks=2, n=4, width=6):
    """In running order, with the head last."""
    rng, result = np.random.default_rng(0), {}

    def add(template, m, scales, **where):
        for part, shape in {"fn": (m, n * width), "base": m, "scale": scales}.items():
            result[template.format(part=part, **where)] = rng.standard_normal(shape, np.float32)

    for block in range(blocks):
        for sublayer in ("attn", "ffn"):
            add(spelling[0], n * (n + 2), 3, block=block, sublayer=sublayer)
    add(spelling[1], n, 1)
    return result


def write_config(folder, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"} | config))
