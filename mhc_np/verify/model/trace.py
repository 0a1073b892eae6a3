"""A trace: the tensors that a model had at each mHC layer, under the names of docs/traces.md."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mhc_np.files.tensors import StoredTensor
from mhc_np.printing import printable
from mhc_np.verify.files.manifest import Manifest, Settings, find_manifest, list_keys, open_dump
from mhc_np.verify.files.recording import as_stored
from mhc_np.verify.spec.operations import PARAMETERS, gradients_of

TRACE_VERSION = 2  # which only added names, so version 1 reads alike
PARAMETER_GRADIENTS = gradients_of(PARAMETERS)
_LAYER_KEY = re.compile(r"layers\.(\d{1,9})\.(?:(attn|ffn)\.)?(\w+)")
_OF_BOTH = "x", "norm_weight", "grad_x", *PARAMETER_GRADIENTS
_OF_A_LAYER = {"y", "u", "u_normed", "h_pre", "h_post", "h_res", "x_next", *_OF_BOTH}
_OF_A_LAYER |= {"grad_y", "grad_u", "grad_x_next"}
_OF_THE_EXIT = "out", "out_normed", "positions", "grad_out", *_OF_BOTH
_OF_THE_MODEL = "input", "call", "version", *(f"exit.{name}" for name in _OF_THE_EXIT)
_SETTINGS_OF_ONE_OP = "op", "options", "require", "names", "parameter_dtype", "contract"


class Trace:
    """A trace's tensors by name, from a mapping or from files.

    They are fetched on demand, so that only a few layers are in memory at once.
    """

    def __init__(self, source: Any, resources: contextlib.ExitStack) -> None:
        self.settings = Settings()  # those of its manifest
        self.ignored: list[str] = []  # what it holds that has no effect, in words
        self._fetch: Callable[[str], StoredTensor]
        if isinstance(source, str | os.PathLike):
            manifest = find_manifest(Path(source))
            if manifest:
                self._read_manifest(manifest)
            source = open_dump(Path(source), manifest, resources)
            self._fetch = source.__getitem__
        elif isinstance(source, Mapping):
            self._fetch = functools.lru_cache(8)(lambda key: as_stored(key, source[key]))
        else:
            raise TypeError(
                f"trace: expected a dict of arrays or a path, got {type(source).__name__}"
            )

        self._keys: dict[str, str] = {}  # from the names with k in running order
        self.unknown_keys: list[str] = []
        for key in source:
            self._add(key)
        numbers = {int(name.split(".")[1]) for name in self._keys if name.startswith("layers.")}
        self.layers = sorted(numbers)
        self._check()
        if self.unknown_keys:
            self.ignored.append(f"the trace has {list_keys(self.unknown_keys)}, which is ignored")

    @property
    def has_exit(self) -> bool:
        return "exit.out" in self or "exit.out_normed" in self

    @property
    def has_gradients(self) -> bool:
        return any(".grad_" in name for name in self._keys)

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> StoredTensor:
        return self._fetch(self._keys[name])

    def _read_manifest(self, manifest: Manifest) -> None:
        self.settings, path = manifest.settings(), manifest.path
        if unknown := manifest.unknown_keys():
            self.ignored.append(f"{path}: ignored {list_keys(unknown)}")
        if unused := [key for key in _SETTINGS_OF_ONE_OP if getattr(self.settings, key)]:
            self.ignored.append(
                f"{path}: ignored {list_keys(unused)}, which only a dump of one op has"
            )

    def _add(self, key: Any) -> None:
        """File a key under its usual name, in which layers.3.ffn.x is layers.7.x."""
        name = key
        if (match := _LAYER_KEY.fullmatch(str(key))) and match[3] in _OF_A_LAYER:
            number, sublayer, tensor = match.groups()
            k = int(number)
            if sublayer:  # then the number is that of a block, which has two layers
                k = 2 * k + 1 if sublayer == "ffn" else 2 * k
            name = f"layers.{k}.{tensor}"
        elif key not in _OF_THE_MODEL:
            self.unknown_keys.append(str(key))
            return
        if name in self._keys:
            raise ValueError(f"trace: {self._keys[name]} and {key} both mean {name}")
        self._keys[name] = key

    def _check(self) -> None:
        """Raise if the version is unknown, or a tensor that every trace needs is missing."""
        if "version" in self:
            version = self["version"].read_all().ravel()
            if version.tolist() not in [[known] for known in range(1, TRACE_VERSION + 1)]:
                raise ValueError(
                    f"trace: expected version 1 to {TRACE_VERSION}, got {version[:3].tolist()}; "
                    "a newer version needs a newer mhc-np"
                )
        if not self.layers:
            got = printable(", ".join([*self._keys, *self.unknown_keys][:4])) or "nothing"
            raise ValueError(
                f"trace: expected tensors such as layers.0.x and layers.0.y, got {got}"
            )
        required = [f"layers.{k}.{tensor}" for k in self.layers for tensor in "xy"]
        if self.has_exit:
            required.append("exit.x")
        for name in required:
            if name not in self:
                raise ValueError(
                    f"trace: lacks {name}. Every layer needs its x and its y, and exit.out needs "
                    "exit.x"
                )


def count_tokens(tensor: StoredTensor, values_of_a_token: int) -> int:
    tokens, rest = divmod(math.prod(tensor.shape), values_of_a_token)
    if rest:
        raise ValueError(
            f"{tensor.origin}: expected {values_of_a_token} values for each token, as the "
            f"checkpoint has it, got the shape {tensor.shape}"
        )
    return tokens
