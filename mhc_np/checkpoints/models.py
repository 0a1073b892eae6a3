"""The models whose convention is known: how a config names each, and which of its keys count."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from mhc_np.conventions import CONVENTIONS, Convention

# Maps each config key that a model's code reads to the fields of `Convention` that it sets. If two
# keys set one field, the later wins.
Settings = dict[str, tuple[str, ...]]


class Model(NamedTuple):
    convention: Convention  # before the config's own values are applied
    settings: Settings
    names: str  # a pattern for its model_type, its `architectures`, and its architecture in GGUF


NORM: Settings = {"norm_eps": ("norm_eps",), "rms_norm_eps": ("norm_eps",)}
_DEEPSEEK: Settings = NORM | {"hc_eps": ("eps", "pre_eps"), "hc_sinkhorn_iters": ("iterations",)}
_HY4: Settings = NORM | {"hc_eps": ("pre_eps", "post_eps"), "hc_magnitude": ("post_scale",)}
_XING4: Settings = _DEEPSEEK | {"hc_eps": ("eps",), "mhc_h_res_clamp_max": ("res_clamp",)}
_MOTIF: Settings = {
    "mhc_sinkhorn_iters": ("iterations",),
    "mhc_h_post_alpha_end": ("post_scale",),
    "mhc.h_post_coefficient": ("post_scale",),  # in GGUF
}
_PANGU: Settings = NORM | {"mhc_recur_norm": ("iterations",)}
_MAXWELL: Settings = {"mhc_sinkhorn_iterations": ("iterations",)}
# A Megatron config names no model, so its keys go with the convention megatron_dev.
MEGATRON: Settings = _MAXWELL | {"layernorm_epsilon": ("head_norm_eps", "head_pre_eps")}

_V4 = CONVENTIONS["deepseek_v4"]
_EPS_OUTSIDE = replace(_V4, norm_eps_inside=False)

MODELS = {
    "deepseek_v4": Model(_V4, _DEEPSEEK, "DeepseekV4|deepseek4"),
    "deepseek_v41": Model(
        CONVENTIONS["deepseek_v41"], _DEEPSEEK, "deepseek_v41.*|DeepseekV41.*|deepseek41"
    ),
    "glm5_next": Model(CONVENTIONS["glm5"], _DEEPSEEK, "Glm5Next|glm5-?next"),
    "hy_v4": Model(CONVENTIONS["hy4"], _HY4, "hy_v4_vl|hy_v4_flash|HYV4|HYV4VL|hyv4"),
    "Motif": Model(CONVENTIONS["motif3"], _MOTIF, "motif3"),
    "xing4_0": Model(CONVENTIONS["xing4"], _XING4, "Xing4_0"),
    "openpangu_v2": Model(replace(_V4, norm_eps=1e-5), _PANGU, "OpenPanguV2|openpangu"),
    "maxwell_moe": Model(_EPS_OUTSIDE, _MAXWELL, "MaxwellMoe"),
    "ernie5_5_moe": Model(_EPS_OUTSIDE, _DEEPSEEK, "Ernie5_5_Moe"),
}


def model_types(names: Iterable[str]) -> list[str]:
    """The keys of `MODELS` that any of these model types or architectures stand for."""
    bare = {re.sub(r"(_text|(Text)?(Model|For[A-Z]\w*))$", "", name) for name in names}
    found = [
        key
        for key, model in MODELS.items()
        if any(name == key or re.fullmatch(model.names, name) for name in bare)
    ]
    return ["deepseek_v41"] if "deepseek_v41" in found else found  # it may keep an older name too
