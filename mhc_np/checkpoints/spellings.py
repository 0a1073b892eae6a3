"""The names under which each project stores a layer's or a head's parameters."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from mhc_np.layout import PARTS

# For each parameter, the ending of its tensor's name, or the endings of its three pieces.
# "gain" is the learned weight of an mHC layer's norm.
Endings = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True, eq=False)
class Spelling:
    """One project's way of naming its tensors.

    A name is the block's prefix, then `stem`, then one of the `endings`. The words of `sublayers`
    fill the stem's ``{}``, and are listed in running order.
    """

    stem: str
    endings: Endings
    sublayers: tuple[str, ...] = ("",)

    @functools.cached_property
    def suffixes(self) -> list[str]:
        """The names of all of a block's tensors, without the block's prefix."""
        return [
            self.stem.format(sublayer) + ending
            for sublayer in self.sublayers
            for endings in self.endings.values()
            for ending in endings
        ]


def _in_pieces(name: str) -> tuple[str, ...]:
    return tuple(f"{name}_{part}" for part in PARTS)


_DEEPSEEK: Endings = {"weight": ("fn",), "bias": ("base",), "scale": ("scale",)}
_MEGATRON: Endings = {"weight": ("mapping_proj",), "bias": ("bias",), "scale": _in_pieces("alpha")}
_MOTIF: Endings = {
    "weight": _in_pieces("proj"),
    "bias": _in_pieces("bias"),
    "scale": _in_pieces("alpha"),
    "gain": ("rms_norm",),
}
_PANGU: Endings = {
    "weight": ("phi",),
    "bias": ("branch_beta",),
    "scale": ("branch_alpha",),
    "gain": ("norm_gamma",),
}
_PANGU_HEAD: Endings = {**_PANGU, "bias": ("branch_beta_pre",), "scale": ("branch_alpha_pre",)}
_PANGU_GGUF: Endings = {**_PANGU, "bias": ("beta",), "scale": ("alpha",), "gain": ("gamma",)}
_QWEN4_EXIT: Endings = {
    "norm_weight": ("hc_norm",),
    "down": ("input_mix_weight_down",),
    "up": ("input_mix_weight_up",),
}
_QWEN4: Endings = {**_QWEN4_EXIT, "inject": ("block_inject_weight",)}

LAYERS = [
    Spelling("hc_{}_", _DEEPSEEK, ("attn", "ffn")),  # DeepSeek and GGUF
    Spelling("{}_hc.", _DEEPSEEK, ("attn", "ffn")),  # transformers and MLX
    Spelling("{}_hc.hc_", _DEEPSEEK, ("attn", "ffn")),  # Xing 4
    Spelling("hc_{}_layer.hc_pre.hc_", _DEEPSEEK, ("attn", "mlp")),  # Hy4 in SGLang and vLLM
    Spelling("hc_pre.hc_{}_layer.hc_", _DEEPSEEK, ("attn", "mlp")),  # Hy4 as transformers saves it
    Spelling("hc_{}_pre.hc_", _DEEPSEEK, ("attn", "ffn")),  # torchtitan
    Spelling("{}_hyper_connection.", _MEGATRON, ("self_attention", "mlp")),  # and ERNIE 5.5
    Spelling("{}_hyper_connection.", _MEGATRON, ("self_attn", "mlp")),  # Maxwell
    Spelling("hyper_connection.", _MEGATRON),  # its hybrid models, with one sublayer to a block
    Spelling("mhc_{}.", _MOTIF, ("attn", "ffn")),
    Spelling("{}_mhc_module.", _PANGU, ("attn", "mlp")),
    Spelling("{}_mhc_", _PANGU_GGUF, ("attn", "mlp")),
    Spelling("{}_hyper_connection.", _QWEN4, ("attn", "mlp")),
]
HEADS = [
    Spelling("hc_head_", _DEEPSEEK),  # DeepSeek and Megatron, and others after a prefix
    Spelling("hc_head.hc_", _DEEPSEEK),  # transformers and torchtitan
    Spelling("hc_head.", _DEEPSEEK),  # MLX
    Spelling("output_hc_", _DEEPSEEK),  # GGUF
    Spelling("merge_mhc_module.", _PANGU_HEAD),
    Spelling("merge_mhc_", _PANGU_GGUF),
    Spelling("hyper_connection_mixer.", _QWEN4_EXIT),
]
# ERNIE 5.5's head. A checkpoint that has it holds every weight as PaddlePaddle does, transposed.
PADDLE_HEAD = "mhc_contract.hc_head_fn"
# Finds the names of tensors, and the keys of a config, that have to do with mHC in some way.
MENTIONS_MHC = re.compile(r"(?<![a-z])m?hc(?![a-z])|hyper_connection")
# The norms before a block's attention and before its MLP. A block that has a pre_mlp_layernorm
# uses its post_attention_layernorm, if any, on the attention's output.
SUBLAYER_NORMS = (
    ("attn_norm", "attention_norm", "input_layernorm"),
    ("ffn_norm", "pre_mlp_layernorm", "post_attention_layernorm"),
)
FINAL_NORMS = "norm", "output_norm", "final_layernorm", "shared_head.norm", "nextn.shared_head_norm"
# What wrappers put into a name: of activation checkpointing, FSDP, torch.compile and NeMo.
WRAPPERS = "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "_fp32_params"
