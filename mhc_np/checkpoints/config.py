"""What a checkpoint says of its model: in a config.json, or in a GGUF file's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mhc_np.checks import check_integer, check_number
from mhc_np.conventions import CONVENTIONS, Convention
from mhc_np.files.documents import check_stored_iterations, read_json_object
from mhc_np.files.tensors import FileError

_MODEL_TYPES = {
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v41",
    "glm5_next": "glm5",
    "hy_v4": "hy4",
    "hy_v4_vl": "hy4",
}
_TYPE_KEYS = "model_type", "architectures"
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
}


@dataclass
class Config:
    """`values` has the keys of a config.json. `origin` names the file in messages."""

    origin: str = "config.json"
    values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, path: Path) -> "Config":
        if not path.exists():
            return cls()
        outer = read_json_object(path)
        inner = outer.get("text_config")
        values = outer | inner if isinstance(inner, dict) else outer
        # DeepSeek-V4.1 may keep V4's type, at either level.
        marks = [str(level.get(key)) for level in (outer, values) for key in _TYPE_KEYS]
        if any("DeepseekV41" in mark or mark.startswith("deepseek_v41") for mark in marks):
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
        """How many the model has, if it says. Any after those belong to a draft model."""
        for key in ("num_hidden_layers", "n_layers"):
            if key in self.values:
                return check_integer(f"{self.origin}: {key}", self.values[key], minimum=1)
        return None

    def convention(self) -> Convention:
        model_type = self.values.get("model_type")
        name = _MODEL_TYPES.get(str(model_type).removesuffix("_text"))
        if name is None:
            found = f"model_type {model_type!r}" if self.values else "no config.json"
            raise ValueError(
                f"convention: expected one of {', '.join(CONVENTIONS)}, or a {self.origin} whose "
                f"model_type is one of {', '.join(_MODEL_TYPES)}, got None and {found}"
            )
        rules = CONVENTIONS[name]
        norm_key = "rms_norm_eps" if "rms_norm_eps" in self.values else "norm_eps"
        eps = self._number("hc_eps", rules.pre_eps)
        rules = replace(rules, pre_eps=eps, norm_eps=self._number(norm_key, rules.norm_eps))
        if name == "hy4":
            post_scale = self._number("hc_magnitude", rules.post_scale)
            return replace(rules, post_eps=eps, post_scale=post_scale)
        iterations = self.values.get("hc_sinkhorn_iters", rules.iterations)
        check_stored_iterations(self.origin, iterations)
        label = f"{self.origin}: hc_sinkhorn_iters"
        return replace(rules, eps=eps, iterations=check_integer(label, iterations, minimum=1))

    def refuse_other_models(self, has_mhc_tensors: bool) -> None:
        """No convention helps with these, so none is asked for."""
        model_type = str(self.values.get("model_type", ""))
        if model_type.startswith("qwen4"):
            reason = "its gated residual has no logits, matrix or scale, and is not mHC"
        elif model_type and not has_mhc_tensors:
            reason = "found no mHC tensors under any name that this package knows"
        else:
            return
        raise FileError(f"{self.origin}: cannot load the model_type {model_type!r}: {reason}")

    def _number(self, key: str, default: float) -> float:
        return check_number(f"{self.origin}: {key}", self.values.get(key, default))
