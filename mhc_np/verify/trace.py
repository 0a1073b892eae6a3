"""What a model's check reads: its trace, token by token, and its checkpoint.

A *trace* has the tensors that a model had at each mHC layer, under the names of docs/traces.md.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.checkpoints import Checkpoint
from mhc_np.checkpoints.loading import to_checkpoint
from mhc_np.checkpoints.names import Rename
from mhc_np.checkpoints.stored import StoredModel, open_model
from mhc_np.conventions import ConventionLike, as_convention
from mhc_np.files.tensors import StoredTensor
from mhc_np.printing import printable
from mhc_np.verify.judge import row_any
from mhc_np.verify.manifest import (
    Request,
    find_manifest,
    ignored_keys,
    open_dump,
    some_of,
    unknown_version,
)
from mhc_np.verify.recording import as_float_tensor, as_stored, names_in, read_tokens
from mhc_np.verify.report import Fault
from mhc_np.verify.spec.operations import PARAMETERS, gradients_of

TRACE_VERSION = 3  # each only added names, so the earlier ones read alike
PARAMETER_GRADIENTS = gradients_of(PARAMETERS)
_LAYER_KEY = re.compile(r"layers\.(\d{1,9})\.(?:(attn|ffn)\.)?(\w+)")
_OF_BOTH = "x", "norm_weight", "grad_x", *PARAMETER_GRADIENTS
_OF_A_LAYER = {"y", "u", "u_normed", "h_pre", "h_post", "h_res", "x_next", *_OF_BOTH}
_OF_A_LAYER |= {"grad_y", "grad_u", "grad_x_next", "mean_next"}
_OF_THE_EXIT = "out", "out_normed", "positions", "grad_out", "draft_x", *_OF_BOTH
_OF_THE_MODEL = "input", "call", "version", *(f"exit.{name}" for name in _OF_THE_EXIT)
_TOKENS_AT_ONCE = 32  # few, so that a chunk is small at a real width
_SETTINGS_OF_ONE_OP = "op", "options", "require", "names", "parameter_dtype", "contract"


class Trace:
    """A trace's tensors by name, from a mapping or from files.

    They are fetched on demand, so that only a few layers are in memory at once.
    """

    def __init__(self, source: Any, resources: contextlib.ExitStack) -> None:
        self.request, self.warnings = Request(), list[Fault]()  # those of its manifest
        if isinstance(source, str | os.PathLike):
            if manifest := find_manifest(Path(source)):
                self.request = manifest.request()
                self.warnings = manifest.warnings(unused=_SETTINGS_OF_ONE_OP)
            source = open_dump(Path(source), manifest, resources)
            self._fetch: Callable[[str], StoredTensor] = source.__getitem__
        else:
            names_in("trace", source)
            self._fetch = functools.lru_cache(8)(lambda key: as_stored(key, source[key]))

        self._keys: dict[str, str] = {}  # from the names with k in running order
        for key in source:
            if (name := _usual_name(key)) and self._keys.setdefault(name, key) != key:
                raise ValueError(f"trace: {self._keys[name]} and {key} both mean {name}")
        self.warnings += ignored_keys("trace", [str(key) for key in source if not _usual_name(key)])
        self.layers = sorted({int(n.split(".")[1]) for n in self._keys if n.startswith("layers.")})
        self.has_exit = "exit.out" in self or "exit.out_normed" in self
        self.has_gradients = any(".grad_" in name for name in self._keys)

        version = self["version"].read_all().ravel().tolist() if "version" in self else [1]
        if version not in [[known] for known in range(1, TRACE_VERSION + 1)]:
            raise ValueError(f"trace: {unknown_version(version[:3], TRACE_VERSION)}")
        if not self.layers:
            got = printable(some_of(map(str, source)))
            raise ValueError(f"trace: expected tensors such as layers.0.x, got {got}")
        required = [f"layers.{k}.{tensor}" for k in self.layers for tensor in "xy"]
        for name in (name for name in required + ["exit.x"] * self.has_exit if name not in self):
            rule = "Every layer needs its x and its y, and exit.out needs exit.x"
            raise ValueError(f"trace: lacks {name}. {rule}")

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> StoredTensor:
        return self._fetch(self._keys[name])


def _usual_name(key: Any) -> str | None:
    """The name by k for a key, so layers.7.x for layers.3.ffn.x. None if it has no meaning."""
    if not ((match := _LAYER_KEY.fullmatch(str(key))) and match[3] in _OF_A_LAYER):
        return key if key in _OF_THE_MODEL else None
    # With a sublayer, the number is that of a block, which has two layers.
    k = 2 * int(match[1]) + (match[2] == "ffn") if match[2] else int(match[1])
    return f"layers.{k}.{match[3]}"


def _count_tokens(tensor: StoredTensor, each: int) -> int:
    if tensor.size % each:
        expected = f"{each} values for each token, as the checkpoint has it"
        raise ValueError(f"{tensor.origin}: expected {expected}, got the shape {tensor.shape}")
    return tensor.size // each


class Tokens:
    """Reads a trace's tensors by token, whichever shapes they were stored in.

    `leading` is the shape of the token axes, and `call` has each token's call, if that is known.
    """

    def __init__(self, trace: Trace, dtype: str, n: int, width: int) -> None:
        self.trace, self.dtype, self.n, self.width = trace, dtype, n, width
        first = self._stored(f"layers.{trace.layers[0]}.x")
        self.count = _count_tokens(first, n * width)
        self.leading: Shape = first.shape[:-2]
        if math.prod(self.leading) != self.count:
            self.leading = (self.count,)
        self.length = max([1, *self.leading][-1], 1)  # of a sequence
        self.call = self._integers("call") if "call" in trace else None
        if self.call is not None and len(self.call) != self.count:
            expected = f"a number for each of {self.count} tokens"
            raise ValueError(f"call: expected {expected}, got {len(self.call)}")
        # Filling in an exit's tensor reads all of it, and so must not be done for each chunk.
        self.tensor = functools.lru_cache(8)(self._with_all_tokens)

    def _with_all_tokens(self, name: str) -> StoredTensor:
        """The tensor with all tokens. Any that the exit lacks are filled in: see `present`."""
        tensor, positions = self._stored(name), self._positions(name)
        if positions is None:
            return tensor
        rows = tensor.read_all().reshape(len(positions), -1)
        each, row_of = rows.shape[1], np.full(self.count, -1)
        row_of[positions] = np.arange(len(positions))
        # A token that the exit leaves out has no gradient. Its other values need only be finite.
        filler = np.full((1, each), 0 if ".grad_" in name else 1, rows.dtype)
        rows = np.concatenate([rows, filler])  # last, where the -1 in `row_of` finds it

        def read(start: int, stop: int) -> Array:
            first = start // each
            values = rows[row_of[first : -(-stop // each)]].ravel()
            return values[start - first * each : stop - first * each]

        return replace(tensor, shape=(*self.leading, *self._shape(name)), read=read)

    def present(self, *names: str) -> Array:
        """A mask of the tokens that all of these tensors have."""
        mask = np.ones(self.count, bool)
        for positions in map(self._positions, names):
            if positions is not None:
                mask &= np.isin(np.arange(self.count), positions)
        return mask

    def rows(self, name: str, at: Array) -> Array:
        """Read the tokens at these positions."""
        tensor, shape = self.tensor(name), self._shape(name)
        if _count_tokens(tensor, math.prod(shape)) != self.count:
            expected = f"{self.count} tokens like the first layer"
            raise ValueError(f"{tensor.origin}: expected {expected}, got the shape {tensor.shape}")
        return read_tokens(tensor, at, shape)

    def chunks(self, mask: Array | None = None) -> Iterator[Array]:
        """Yield the positions of the tokens in the mask, or of all, a few at a time."""
        positions = np.arange(self.count) if mask is None else np.flatnonzero(mask)
        for start in range(0, len(positions), _TOKENS_AT_ONCE):
            yield positions[start : start + _TOKENS_AT_ONCE]

    def finite(self, name: str) -> Array:
        """A mask of the tokens that hold no NaN and no infinity."""
        mask = np.ones(self.count, bool)
        for at in self.chunks():
            mask[at] = ~row_any(~np.isfinite(self.rows(name, at)))
        return mask

    def _shape(self, name: str) -> Shape:
        """The shape that one token has in this tensor."""
        n, tensor = self.n, name.rpartition(".")[2].removeprefix("grad_")
        shapes: dict[str, Shape] = {"h_pre": (n,), "h_post": (n,), "h_res": (n, n)}
        shapes |= dict.fromkeys(("x", "x_next", "draft_x"), (n, self.width))
        return shapes.get(tensor, (self.width,))

    def _stored(self, name: str) -> StoredTensor:
        """The trace's tensor as floats, with flattened streams given their two axes again."""
        tensor, shape = as_float_tensor(self.trace[name], self.dtype), self._shape(name)
        is_flat = shape == (self.n, self.width) and tensor.shape[-1:] == (math.prod(shape),)
        if is_flat and tensor.shape[-2:] != shape:
            return replace(tensor, shape=(*tensor.shape[:-1], *shape))
        return tensor

    def _positions(self, name: str) -> Array | None:
        """The positions of the tokens that a tensor has, or None if it has all.

        Engines compute the exit only for the tokens whose logits they need.
        """
        if not name.startswith("exit."):
            return None
        tensor, every = self._stored(name), np.arange(self.count)
        count = _count_tokens(tensor, math.prod(self._shape(name)))
        if "exit.positions" in self.trace:
            stated = self._integers("exit.positions")
            if len(np.intersect1d(stated, every)) != len(stated):
                expected = f"distinct tokens from 0 to {self.count - 1}"
                raise ValueError(f"exit.positions: expected {expected}, got {stated[:8].tolist()}")
            choices = [stated, every]
        else:  # guess by the count: the very last token, the last of each sequence, or of each call
            choices = [every, every[-1:], every.reshape(self.leading or 1)[..., -1:].ravel()]
            if self.call is not None:
                choices.append(np.flatnonzero(np.diff(self.call, append=np.inf)))
        for positions in choices:
            if len(positions) == count and (count or positions is every):
                return None if positions is every else positions
        raise ValueError(
            f"{tensor.origin}: expected {self.count} tokens like the first layer, or the last of "
            f"each sequence or call, or those of exit.positions; got the shape {tensor.shape}"
        )

    def _integers(self, name: str) -> Array:
        values = self.trace[name].read_all().ravel()
        if values.dtype.kind not in "iuf" or not np.isfinite(values).all() or (values % 1).any():
            raise ValueError(f"{name}: expected integers, got {values[:4].tolist()}")
        return values.astype(int)


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint, with what its files say about the rest of the model.

    Layers go by their k, and the exit by the model's depth. The defaults are for a bare
    `Checkpoint`, which has no files.
    """

    checkpoint: Checkpoint
    changed_at: frozenset[int] = frozenset()
    ggml_types: Mapping[int, str] = field(default_factory=dict)  # of the weights, in a GGUF file
    norm_weight: Callable[[int], Array | None] = lambda k: None
    norm_eps: Callable[[], float | None] = lambda: None  # of the sublayers' norms and the final one


@contextlib.contextmanager
def open_checkpoint_info(
    source: Any, convention: ConventionLike | None, names: Rename | None, part: str | None
) -> Iterator[CheckpointInfo]:
    """Open a checkpoint in any form that `check_model` takes.

    Its files stay open, because the norms' weights are read only if the trace needs them.
    """
    if not isinstance(source, Checkpoint | CheckpointInfo):
        with open_model(source, names, part) as stored:
            yield _from_files(stored, convention)
        return
    if names is not None or part is not None:
        raise ValueError("names, part: expected None with a Checkpoint, which is loaded already")
    info = source if isinstance(source, CheckpointInfo) else CheckpointInfo(source)
    if convention is not None:
        checkpoint = info.checkpoint._replace(convention=as_convention(convention))
        info = replace(info, checkpoint=checkpoint)
    yield info


def _from_files(stored: StoredModel, convention: ConventionLike | None) -> CheckpointInfo:
    checkpoint, config = to_checkpoint(stored, convention), stored.config
    types = {}
    if config.origin.endswith(".gguf"):
        modules = [*stored.layers, (checkpoint.head and stored.head()) or {}]
        types = {k: m["weight"].type_name for k, m in enumerate(modules) if "weight" in m}
    changed_at = frozenset(() if stored.part else config.changed_at())  # ids of the main model
    norms = stored.norm_weight, config.sublayer_norm_eps
    return CheckpointInfo(checkpoint, changed_at, types, *norms)
