"""Reads a model's configuration, from a config.json or from a GGUF file's metadata."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mhc_np.checkpoints.models import MEGATRON, MODELS, NORM, Settings, model_types
from mhc_np.checkpoints.spellings import MENTIONS_MHC
from mhc_np.checks import check_flag, check_integer, check_number
from mhc_np.conventions import CONVENTIONS, Convention, ConventionLike, as_convention
from mhc_np.files.documents import check_stored_iterations, read_json_object, stored_convention
from mhc_np.files.tensors import FileError

SHIFTED_NORMS = "preshifted_norm_weights"  # mlx-vlm's key for a Qwen4 that stores 1 + w
_OWN_CONVENTION = "mhc_convention"
_NESTED_KEYS = "text_config", "llm_config", "language_config"  # in a multimodal model's config
_BLOCK_KEYS = "num_hidden_layers", "n_layers"
_WIDTH_KEYS = "hidden_size", "embedding_length"
_STREAM_KEYS = (
    "hc_mult",
    "hc_count",
    "mhc_expansion_rate",
    "mhc_num_stream",
    "num_residual_streams",
    "mhc_num_residual_streams",
)
_ITERATION_KEYS = (
    "hc_sinkhorn_iters",
    "mhc_sinkhorn_iters",
    "mhc_sinkhorn_iterations",
    "mhc_recur_norm",
)
_SYNONYMS = {
    **dict.fromkeys(_WIDTH_KEYS, "the width"),
    **dict.fromkeys(_STREAM_KEYS, "the number of streams"),
    **dict.fromkeys(_ITERATION_KEYS, "iterations"),
    **dict.fromkeys(NORM, "norm_eps"),
}
_MAY_MATTER = re.compile(r"sinkhorn|stream|(?<![a-z])(iter|eps)")  # in a key of an unknown model
# If one of these is false, the model ignores tensors that we would load.
_SWITCHES = (
    "use_mhc",
    "mhc_enabled",
    "mhc_use_gamma",
    "enable_hyper_connections",
    "enable_mhc_connections",
)
# From GGUF's keys to those of a config.json. Other keys stay as they are.
_GGUF_KEYS = {
    "hyper_connection.count": ("hc_mult",),
    "hyper_connection.sinkhorn_iterations": _ITERATION_KEYS,
    "hyper_connection.epsilon": ("hc_eps",),
    "hyper_connection.magnitude": ("hc_magnitude",),
    "mhc.enabled": ("mhc_enabled",),
    "mhc.expansion_rate": ("mhc_expansion_rate",),
    "mhc.sinkhorn_iterations": _ITERATION_KEYS,
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "block_count": ("num_hidden_layers",),
    "ple.layers": ("engram_layer_ids",),
}
# The keys that a GGUF file may leave out, since its tensors show them.
_GGUF_TENSORS = {"block_post_layernorm_idx": "block_post_norm", "engram_layer_ids": "engram_"}


@dataclass
class Config:
    """A model's configuration.

    `values` has the keys of a config.json, also for a GGUF file. `origin` names the file in
    messages. `type_names` are the model types and architectures that it states.
    """

    origin: str = "config.json"
    values: dict[str, Any] = field(default_factory=dict)
    type_names: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, path: Path) -> "Config":
        """Read a config.json, with its text_config merged in. With no file, the config is empty."""
        if not path.exists() and not path.is_symlink():
            return cls()
        outer = read_json_object(path)
        values: dict[str, Any] = {}
        names: list[str] = []
        for level in (outer, *map(outer.get, _NESTED_KEYS)):
            if isinstance(level, dict):
                values |= level
                stated = [level.get("model_type"), *_as_list(level.get("architectures"))]
                own = list(map(str, filter(None, stated)))
                # The language model's own type wins, but V4.1 may keep V4's name there.
                wins = model_types(own) and model_types(names) != ["deepseek_v41"]
                names = own if wins else names + own
        return cls(values=values, type_names=tuple(dict.fromkeys(names)))

    @classmethod
    def from_gguf(
        cls, path: Path, metadata: Mapping[str, Any], tensors: Collection[str]
    ) -> "Config":
        architecture = str(metadata.get("general.architecture"))
        values = {}
        for key, stem in _GGUF_TENSORS.items():
            matches = (re.match(rf"blk\.(\d{{1,6}})\.{stem}", name) for name in tensors)
            values[key] = sorted({int(match[1]) for match in matches if match})
        for key, value in metadata.items():
            if key.startswith(f"{architecture}."):
                key = key.removeprefix(f"{architecture}.")
                values |= dict.fromkeys(_GGUF_KEYS.get(key, (key,)), value)
        return cls(path.name, values, (architecture,))

    def blocks(self) -> int | None:
        """The number of blocks in the main model, or None. Later blocks belong to a draft model."""
        for key in _BLOCK_KEYS:
            if key in self.values:
                return check_integer(f"{self.origin}: {key}", self.values[key], minimum=1)
        return None

    def changed_at(self) -> set[int]:
        """The indices of the layers before which the model changes its streams outside mHC."""
        ids_start_at = int(any(name.startswith("hy_v4_flash") for name in self.type_names))
        # For each key, what to add to an id to get the block that receives the changed streams.
        keys = {
            "engram_layer_ids": -ids_start_at,  # Engram runs before the block that is named
            "ple_layer_ids": -1,  # these count the blocks from 1
            "block_post_layernorm_idx": 1,  # the norm runs after the block that is named
        }
        return {
            2 * (check_integer(f"{self.origin}: {key}", stated, minimum=max(-offset, 0)) + offset)
            for key, offset in keys.items()
            for stated in _as_list(self.values.get(key))
        }

    def sublayer_norm_eps(self) -> float | None:
        """The eps of the norms before the sublayers and after the exit, if the config gives it."""
        stated = [key for key in ("layernorm_epsilon", *NORM) if key in self.values]
        return self._value(stated[-1], "norm_eps") if stated else None

    def flag(self, key: str) -> bool | None:
        value = self.values.get(key)
        return None if value is None else check_flag(f"{self.origin}: {key}", value)

    def mhc_settings(self) -> dict[str, Any]:
        """The values that seem to bear on mHC, whatever the model. Synonyms get one name."""
        own = {k: v for k, v in self.values.items() if k not in (_OWN_CONVENTION, *_NESTED_KEYS)}
        return {
            _SYNONYMS.get(key, key): value
            for key, value in _flattened(own)
            if key in _SYNONYMS or MENTIONS_MHC.search(key) or _MAY_MATTER.search(key)
        }

    def check_agrees(self, n: int, width: int) -> None:
        """Raise unless the config agrees with tensors for n streams of this width."""
        for keys, name, found in ((_STREAM_KEYS, "n", n), (_WIDTH_KEYS, "the width C", width)):
            for key in keys:
                stated = self.values.get(key, found)
                if not isinstance(stated, int | float):
                    raise FileError(f"{self.origin}: {key}: expected an integer, got {stated!r}")
                if stated != found:
                    raise FileError(
                        f"{self.origin} has {key} {stated}, and the tensors {name} = {found}"
                    )
        for key in _SWITCHES:
            if self.values.get(key) in (False,):
                raise FileError(f"{self.origin} has {key} false, yet those tensors are present")

    def has_convention(self) -> bool:
        """True if the config states its convention, or names a model whose convention is known."""
        return self.values.get(_OWN_CONVENTION) is not None or bool(model_types(self.type_names))

    def convention(self, given: ConventionLike | None = None) -> Convention:
        """The `given` convention, or else the one stated, or else that of the model's type."""
        if given is None and self.values.get(_OWN_CONVENTION) is not None:
            given = stored_convention(self.origin, _OWN_CONVENTION, self.values[_OWN_CONVENTION])
        if given is None:
            return self._model_convention()
        given = as_convention(given)
        return self._megatron_convention() if given == CONVENTIONS["megatron_dev"] else given

    def gated_convention(self) -> Convention:
        """The convention for Qwen4's gated residual: h_res = I, and the config's norm eps."""
        return self._with_settings(NORM, Convention(residual="identity", exit="head"))

    def describe_type(self) -> str:
        if self.type_names:
            return f"model_type {' / '.join(map(repr, self.type_names))}"
        return "no model_type" if self.values else "no config.json"

    def _model_convention(self) -> Convention:
        found = model_types(self.type_names)
        if not found:
            raise ValueError(
                f"convention: expected one of {', '.join(CONVENTIONS)}, or a config.json with "
                f"{_OWN_CONVENTION}, or with a model_type among {', '.join(MODELS)}, got None and "
                f"{self.describe_type()}"
            )
        if len(found) > 1:
            raise FileError(
                f"{self.origin} names two models, {found[0]} and {found[1]}; give the convention"
            )
        named, settings, _ = MODELS[found[0]]
        convention = self._with_settings(settings, named)
        if "mhc_h_res_clamp_max" in settings:
            lowest = self.values.get("mhc_h_res_clamp_min", -(named.res_clamp or 0))
            if lowest != -(convention.res_clamp or 0):
                raise FileError(
                    f"{self.origin}: expected clamps of one size and both signs, got "
                    f"mhc_h_res_clamp_min {lowest!r} and mhc_h_res_clamp_max {convention.res_clamp}"
                )
        return convention

    def _megatron_convention(self) -> Convention:
        convention = self._with_settings(MEGATRON, CONVENTIONS["megatron_dev"])
        if self.flag("mhc_norm_eps_inside_sqrt"):  # then the layers use the head's eps too
            norm_eps = convention.head_norm_eps or 0
            convention = replace(convention, norm_eps_inside=True, norm_eps=norm_eps)
        if self.flag("mhc_learned_output_contract") is False:
            convention = replace(convention, exit="mean")
        return convention

    def _with_settings(self, settings: Settings, convention: Convention) -> Convention:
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


def _flattened(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each value that is not an object, with its keys joined by dots."""
    pending = list(values.items())
    for key, value in pending:
        if isinstance(value, dict):
            pending += [(f"{key}.{inner}", item) for inner, item in value.items()]
        else:
            yield key, value


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
