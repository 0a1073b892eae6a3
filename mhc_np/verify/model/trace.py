"""A trace: the tensors that a model had at each mHC layer, under the names of docs/traces.md."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np.files.tensors import StoredTensor
from mhc_np.verify.check_files import find_manifest, open_dump
from mhc_np.verify.compare_arrays import as_stored
from mhc_np.verify.files.manifest import Settings

TRACE_VERSION = 1
_OF_A_LAYER = re.compile(r"layers\.(\d{1,9})\.(?:(attn|ffn)\.)?(x|y|u|h_pre|h_post|h_res|x_next)")
_OF_THE_MODEL = "input", "exit.x", "exit.out", "version"


class Trace:
    """Tensors are fetched on demand, so that only a few layers are in memory at once."""

    def __init__(self, source: Any, resources: contextlib.ExitStack) -> None:
        self.settings = Settings()  # those of its manifest
        self._fetch: Callable[[str], StoredTensor]
        if isinstance(source, str | os.PathLike):
            manifest = find_manifest(Path(source))
            self.settings = manifest.settings() if manifest else self.settings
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

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> StoredTensor:
        return self._fetch(self._keys[name])

    def _add(self, key: Any) -> None:
        name = key
        if match := _OF_A_LAYER.fullmatch(str(key)):
            number, sublayer, tensor = match.groups()
            k = 2 * int(number) + (sublayer == "ffn") if sublayer else int(number)
            name = f"layers.{k}.{tensor}"
        elif key not in _OF_THE_MODEL:
            return self.unknown_keys.append(str(key))
        if name in self._keys:
            raise ValueError(f"trace: {self._keys[name]} and {key} both mean {name}")
        self._keys[name] = key

    def _check(self) -> None:
        if "version" in self:
            version = self["version"].read_all().ravel()
            if not np.array_equal(version, [TRACE_VERSION]):
                raise ValueError(
                    f"trace: expected version {TRACE_VERSION}, got {version[:3].tolist()}; "
                    "a newer version needs a newer mhc-np"
                )
        if not self.layers:
            got = ", ".join([*self._keys, *self.unknown_keys][:4]) or "nothing"
            raise ValueError(
                f"trace: expected tensors such as layers.0.x and layers.0.y, got {got}"
            )
        required = [f"layers.{k}.{tensor}" for k in self.layers for tensor in "xy"]
        for name in required + ["exit.x"] * ("exit.out" in self):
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
