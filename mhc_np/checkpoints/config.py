"""Reads a model's configuration, from a config.json or from a GGUF file's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mhc_np.checks import check_integer, check_number
from mhc_np.conventions import CONVENTIONS, Convention
from mhc_np.files.documents import check_stored_iterations, read_json_object
from mhc_np.files.tensors import FileError

# Maps each config key that a model's code reads to the fields of `Convention` that it sets. If two
# keys set one field, the later wins.
_Settings = dict[str, tuple[str, ...]]
_NORM: _Settings = {"norm_eps": ("norm_eps",), "rms_norm_eps": ("norm_eps",)}
_DEEPSEEK: _Settings = _NORM | {"hc_eps": ("eps", "pre_eps"), "hc_sinkhorn_iters": ("iterations",)}
_HY4: _Settings = _NORM | {"hc_eps": ("pre_eps", "post_eps"), "hc_magnitude": ("post_scale",)}
_XING4: _Settings = _DEEPSEEK | {"hc_eps": ("eps",), "mhc_h_res_clamp_max": ("res_clamp",)}
_MOTIF: _Settings = {"mhc_sinkhorn_iters": ("iterations",), "mhc_h_post_alpha_end": ("post_scale",)}
_PANGU: _Settings = _NORM | {"mhc_recur_norm": ("iterations",)}
# For each model_type, its default convention and the keys that change it.
_MODEL_TYPES = {
    "deepseek_v4": (CONVENTIONS["deepseek_v4"], _DEEPSEEK),
    "deepseek_v41": (CONVENTIONS["deepseek_v41"], _DEEPSEEK),
    "glm5_next": (CONVENTIONS["glm5"], _DEEPSEEK),
    "hy_v4": (CONVENTIONS["hy4"], _HY4),
    "hy_v4_vl": (CONVENTIONS["hy4"], _HY4),
    "hy_v4_flash": (CONVENTIONS["hy4"], _HY4),
    "Motif": (CONVENTIONS["motif3"], _MOTIF),
    "xing4_0": (CONVENTIONS["xing4"], _XING4),
    "openpangu_v2": (replace(CONVENTIONS["deepseek_v4"], norm_eps=1e-5), _PANGU),
}
_STREAM_KEYS = "hc_mult", "hc_count", "mhc_expansion_rate", "mhc_num_stream"
_TYPE_KEYS = "model_type", "architectures"
# From GGUF's names to those of a config.json.
_GGUF_ARCHITECTURES = {
    "deepseek4": "deepseek_v4",
    "deepseek41": "deepseek_v41",
    "glm5-next": "glm5_next",
    "glm5next": "glm5_next",
    "hyv4": "hy_v4",
}
_GGUF_KEYS = {
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "hyper_connection.magnitude": "hc_magnitude",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "block_count": "num_hidden_layers",
    "ple.layers": "engram_layer_ids",
}


@dataclass
class Config:
    """A model's configuration.

    `values` has the keys of a config.json, also for a GGUF file. `origin` names the file in
    messages.
    """

    origin: str = "config.json"
    values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, path: Path) -> "Config":
        """Read a config.json, with its text_config merged in. With no file, the config is empty."""
        if not path.exists():
            return cls()
        outer = read_json_object(path)
        inner = outer.get("text_config")
        values = outer | inner if isinstance(inner, dict) else outer
        # DeepSeek-V4.1 may keep V4's model_type, so look for its own name at both levels.
        type_names = [str(level.get(key)) for level in (outer, values) for key in _TYPE_KEYS]
        if any("DeepseekV41" in name or name.startswith("deepseek_v41") for name in type_names):
            values = values | {"model_type": "deepseek_v41"}
        return cls(values=values)

    @classmethod
    def from_gguf(cls, path: Path, metadata: Mapping[str, Any]) -> "Config":
        architecture = str(metadata.get("general.architecture"))
        values = {
            ours: metadata[f"{architecture}.{key}"]
            for key, ours in _GGUF_KEYS.items()
            if f"{architecture}.{key}" in metadata
        }
        model_type = _GGUF_ARCHITECTURES.get(architecture, architecture)
        return cls(path.name, values | {"model_type": model_type})

    def blocks(self) -> int | None:
        """The number of blocks in the main model, or None. Later blocks belong to a draft model."""
        for key in ("num_hidden_layers", "n_layers"):
            if key in self.values:
                return check_integer(f"{self.origin}: {key}", self.values[key], minimum=1)
        return None

    def changed_at(self) -> set[int]:
        """The indices of the layers before which the model changes its streams outside mHC."""
        ids_start_at = 1 if self._model_type() == "hy_v4_flash" else 0
        # For each key, what to add to an id to get the block that receives the changed streams.
        keys = {
            "engram_layer_ids": -ids_start_at,  # Engram runs before the block that is named
            "ple_layer_ids": -1,  # these count the blocks from 1
            "block_post_layernorm_idx": 1,  # the norm runs after the block that is named
        }
        layers = set()
        for key, offset in keys.items():
            label, ids = f"{self.origin}: {key}", self.values.get(key)
            if ids is None:
                continue
            if not isinstance(ids, list):
                ids = [ids]
            for stated in ids:
                block = check_integer(label, stated, minimum=max(-offset, 0)) + offset
                layers.add(2 * block)  # the first of its two layers
        return layers

    def sublayer_norm_eps(self) -> float | None:
        """The eps of the norms before the sublayers and after the exit, if the config gives it."""
        stated = [key for key in _NORM if key in self.values]
        return self._value(stated[-1], "norm_eps") if stated else None

    def check_streams(self, n: int) -> None:
        """Raise unless the config agrees with tensors for n streams."""
        for key in _STREAM_KEYS:
            stated = self.values.get(key, n)
            if not isinstance(stated, int | float):
                raise FileError(f"{self.origin}: {key}: expected an integer, got {stated!r}")
            if stated != n:
                raise FileError(f"{self.origin} has {key} {stated}, and the tensors n = {n}")

    def has_convention(self) -> bool:
        """True if the model's type is one whose convention is known."""
        return self._model_type() in _MODEL_TYPES

    def convention(self) -> Convention:
        """The convention of the model's type, with the config's own values applied."""
        if not self.has_convention():
            model_type = self.values.get("model_type")
            found = f"model_type {model_type!r}" if self.values else "no config.json"
            raise ValueError(
                f"convention: expected one of {', '.join(CONVENTIONS)}, or a {self.origin} whose "
                f"model_type is one of {', '.join(_MODEL_TYPES)}, got None and {found}"
            )
        named, settings = _MODEL_TYPES[self._model_type()]
        convention = self._with_settings(settings, named)
        if "mhc_h_res_clamp_max" in settings:
            lowest = self.values.get("mhc_h_res_clamp_min", -(named.res_clamp or 0))
            if lowest != -(convention.res_clamp or 0):
                raise FileError(
                    f"{self.origin}: expected clamps of one size and both signs, got "
                    f"mhc_h_res_clamp_min {lowest!r} and mhc_h_res_clamp_max {convention.res_clamp}"
                )
        return convention

    def gated_convention(self) -> Convention:
        """The convention for Qwen4's gated residual: h_res = I, and the config's norm eps."""
        return self._with_settings(_NORM, Convention(residual="identity", exit="head"))

    def check_has_tensors(self, has_mhc_tensors: bool) -> None:
        """Raise if the config names a model type and the checkpoint has no mHC tensors."""
        model_type = str(self.values.get("model_type", ""))
        if model_type and not has_mhc_tensors:
            raise FileError(
                f"{self.origin}: cannot load the model_type {model_type!r}: found no mHC tensors "
                "under any name that this package knows"
            )

    def _model_type(self) -> str:
        return str(self.values.get("model_type")).removesuffix("_text")

    def _with_settings(self, settings: _Settings, convention: Convention) -> Convention:
        keys = {name: key for key in settings if key in self.values for name in settings[key]}
        return replace(convention, **{name: self._value(key, name) for name, key in keys.items()})

    def _value(self, key: str, field_name: str) -> Any:
        """Check the value of `key`, and convert it to that of the convention's field."""
        label, value = f"{self.origin}: {key}", self.values[key]
        if field_name == "iterations":
            check_stored_iterations(self.origin, value)
            return check_integer(label, value, minimum=1)
        number = check_number(label, value, positive=field_name == "res_clamp")
        return 1 + number if key == "mhc_h_post_alpha_end" else number
