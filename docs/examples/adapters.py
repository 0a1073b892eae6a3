"""Adapters that give other projects' kernels the signatures of the verifier's ops.

Usage: python adapters.py NAME [DEVICE]

Each adapter imports its own project. The versions are transformers 5.27.1, vLLM 0.36.0,
SGLang 1.0.1, FlashInfer 0.7.8 and TransformerEngine 2.21.0. Liger's adapter is in
test_triton_kernels.py.
"""

import sys

import torch

from mhc_np import verify


def transformers(x, weight, bias, scale):
    from transformers import DeepseekV4Config
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

    with torch.device("meta"):  # its own parameters are never used
        module = DeepseekV4HyperConnection(DeepseekV4Config())
    params = {"fn": weight, "base": bias, "scale": scale}
    post, comb, u = torch.func.functional_call(module, params, x[None])
    return u[0], post[0], comb[0]


def vllm(x, y, weight, bias, scale):
    """vLLM takes the scale before the bias, and y before x."""
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch

    post, comb, u = mhc_pre_torch(x, weight, scale, bias, 1e-6, 1e-6, 1e-6, 2.0, 20)
    return u, mhc_post_torch(y, x, post, comb)


def vllm_first_layer(x, weight, bias, scale, previous_pre):
    """DeepSeek-V4.1's first layer takes the embedding, and the sum of the weight's n blocks."""
    from vllm.model_executor.kernels.mhc.torch import mhc_pre_delayed_torch

    copies, folded = x[:, None].expand(-1, 4, -1), weight.unflatten(1, (4, -1)).sum(1)
    post, comb, u, pre = mhc_pre_delayed_torch(
        copies, folded, scale, bias, 1e-20, 1e-6, 1e-6, 2.0, 20, pre_mix=previous_pre, x=x
    )
    return u, post, comb, pre


def sglang(x, y, h_post, h_res, h_pre, norm_weight):
    """SGLang's kernel ends with the sublayer's norm, and takes only a width of 5120."""
    from sglang.kernels.ops.layernorm.hc_combine_norm import hc_combine_norm
    from sglang.kernels.ops.layernorm.mhc import _mhc_post_torch

    x_next = _mhc_post_torch(y, x, h_post[..., None], h_res)
    return x_next, hc_combine_norm(x_next.flatten(1), h_pre, norm_weight, 1e-6)


def flashinfer(x, y, h_post, h_res, weight, bias, scale, output_norm_weight):
    """FlashInfer's kernel ends with the sublayer's norm, and its defaults are GLM's eps values."""
    from flashinfer.experimental.mhc_fused_post_pre.reference import mhc_fused_post_pre_reference

    x_next, post, comb, u = mhc_fused_post_pre_reference(
        y, x, h_post[..., None], h_res, weight, scale, bias, output_norm_weight
    )
    return x_next, u, post[..., 0], comb


def transformer_engine(x, y, weight, bias, scale):
    """It has the streams last, in x and in the weight's columns, and two axes of tokens."""
    from transformer_engine.pytorch.triton import mhc

    streams = x.mT[:, None].contiguous()
    phi = weight.unflatten(1, (4, -1)).mT.flatten(1)
    u, post, res = mhc.mhc_generate_mix_and_aggregate(
        streams, phi, scale, bias[None], use_tf32=False
    )
    x_next = mhc.mhc_fused_expand_combine(y[:, None], None, post, streams, res, 4, use_tf32=False)
    return u[:, 0], x_next[:, 0].mT


SERVING = {"dtype": "bfloat16", "strict": True, "contract": ["contiguous"]}
SGLANG = {"widths": [5120], "options": {"output_norm_eps": 1e-6}, "level": "quick"}
SGLANG["contract"] = ["contiguous", "batch_invariant"]
TRAINING = {"backward": True, "rounding": ["atomics"], "level": "quick"}
# Each adapter's op, convention and other arguments of `check`.
CHECKS = {
    "transformers": ("layer_pre", "deepseek_v4", {}),
    "vllm": ("layer", "deepseek_v4", SERVING),
    "vllm_first_layer": ("layer_pre", "deepseek_v41", SERVING | {"options": {"broadcast": True}}),
    "sglang": ("post_aggregate", "deepseek_v41", SERVING | SGLANG),
    "flashinfer": ("post_pre", "glm5", {"dtype": "bfloat16", "options": {"output_norm_eps": 1e-5}}),
    "transformer_engine": ("layer", "transformer_engine", TRAINING),
}


def check(name, device=None, **changes):
    op, convention, how = CHECKS[name]
    how = how | {"convention": convention, "framework": "torch", "device": device} | changes
    return verify.check(op, globals()[name], **how)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in CHECKS:
        raise SystemExit(f"{__doc__}\nNames: {', '.join(CHECKS)}")
    print(report := check(*sys.argv[1:]))
    sys.exit(not report.passed)
