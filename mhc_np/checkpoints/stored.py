"""A checkpoint's parameters as they are stored, before a convention gives them a meaning."""

import bisect
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, as_computed, quiet
from mhc_np.checkpoints.names import (
    NO_KNOWN_NAMES,
    ModuleIndex,
    ModuleNames,
    Rename,
    check_part,
    norm_names,
    pieces_of,
    plain_names,
    stem_of,
)
from mhc_np.checkpoints.sources import Source, open_source
from mhc_np.checkpoints.spellings import MENTIONS_MHC, PADDLE_HEAD
from mhc_np.files.tensors import FileError, StoredTensor
from mhc_np.printing import printable

WIDE_TYPES = "float64", "float32"
_FLOAT_TYPES = *WIDE_TYPES, "float16", "bfloat16"


class Parameter(NamedTuple):
    """One parameter, with its pieces joined and 16-bit or quantised values widened to float32."""

    values: Array
    name: str  # as in the file
    origin: str  # the name with its file, for messages
    type_name: str  # as stored, before any widening
    is_quantised: bool


Module = dict[str, Parameter]  # a layer or a head


class StoredCheckpoint:
    """An opened checkpoint, with its main model and any draft blocks."""

    def __init__(self, source: Source, rename: Rename | None) -> None:
        self.source, self.config, self._rename = source, source.config, rename
        if self.config.type_names and not source.names:
            cause = f"cannot load the {self.config.describe_type()}: {NO_KNOWN_NAMES}"
            raise FileError(f"{self.config.origin}: {cause}")
        self.index = ModuleIndex(source.names, self.config.blocks())

    @functools.cached_property
    def all_names(self) -> dict[str, str]:
        """From every tensor's plain name to its name in the file."""
        return dict(plain_names(self.source.all_names, self._rename))

    @functools.cached_property
    def related_names(self) -> list[str]:
        """The sorted plain names of all tensors that seem to belong to mHC, known or not."""
        names = filter(MENTIONS_MHC.search, self.all_names)
        return sorted(name for name in names if not name.endswith("_extra_state"))  # Megatron's

    @functools.cached_property
    def _is_transposed(self) -> bool:
        heads = (name for plain, name in self.source.names.items() if plain.endswith(PADDLE_HEAD))
        shapes = (self.source.fetch(name).shape for name in heads)
        return any(shape[:1] > shape[1:] for shape in shapes)

    def read(self, module: ModuleNames) -> Module:
        """Read the parameters of one layer or head."""
        parameters = {}
        for parameter, plain in module.items():
            names = [self.source.names[name] for name in plain]
            pieces = list(map(self.source.fetch, names))
            narrowest = next((p for p in pieces if p.type_name not in WIDE_TYPES), pieces[0])
            values = _join_pieces(pieces, is_matrix=parameter == "weight")
            parameters[parameter] = Parameter(
                values.T.copy() if parameter == "weight" and self._is_transposed else values,
                name=printable(" + ".join(names)),
                origin=" + ".join([pieces[0].origin, *map(printable, names[1:])]),
                type_name=narrowest.type_name,
                is_quantised=narrowest.is_quantised,
            )
        return parameters

    def read_as_stored(self, plain: str) -> Parameter:
        """Read a tensor that belongs to no known parameter, even if it holds integers."""
        name = self.all_names[plain]
        tensor = self.source.fetch(name)
        values = np.atleast_1d(tensor.read_all())
        if values.dtype.kind not in "biuf":
            raise FileError(f"{tensor.origin}: expected numbers, got {tensor.type_name}")
        return Parameter(values.astype(np.float64), name, tensor.origin, tensor.type_name, False)


class StoredModel:
    """The main model of an opened checkpoint, or its draft `part`."""

    def __init__(self, checkpoint: StoredCheckpoint, part: str | None) -> None:
        check_part(part)
        self.checkpoint, self.config, self.part = checkpoint, checkpoint.config, part
        self.layer_names = checkpoint.index.layers(part)
        self.layers = list(map(checkpoint.read, self.layer_names))
        self.is_gated = "down" in self.layers[0]

    def head_names(self) -> ModuleNames | None:
        names = self.checkpoint.index.head(self.part)
        if names and ("down" in names) != self.is_gated:
            first = pieces_of(names)[0]
            raise FileError(f"{first} and the layers are of two models: one has a gated residual")
        return names

    def head(self) -> Module | None:
        """Read the head, or return None if the checkpoint has none.

        It is read only on request, so that a damaged head does not stop a convention that has no
        use for it.
        """
        names = self.head_names()
        return self.checkpoint.read(names) if names else None

    def norm_weight(self, k: int) -> Array | None:
        """The weight of the norm before layer k's sublayer, or None if it is not stored.

        For k = len(layers), it is that of the final norm.
        """
        at_exit, stored = k == len(self.layers), self.checkpoint.all_names
        for name in norm_names(self.layer_names[k - at_exit], at_exit, is_draft=bool(self.part)):
            if name in stored:
                return _values_of(self.checkpoint.source.fetch(stored[name]))
        return None

    def check_nothing_is_left_out(self, with_head: bool) -> None:
        """Raise if the checkpoint has tensors without which the ones read would be untrue."""
        related, head = self.checkpoint.related_names, self.head_names() if with_head else None
        for module in filter(None, [*self.layer_names, head]):
            pieces, stem = pieces_of(module), stem_of(module)
            start = bisect.bisect_left(related, stem)
            for name in related[start : start + len(pieces) + 1]:
                if name.startswith(stem) and name not in pieces:
                    raise FileError(
                        f"cannot apply the tensor {self.checkpoint.all_names[name]}, which may be "
                        f"a scale, an adapter or a norm's weight for {pieces[0]}. Fold it in, or "
                        "skip it with names="
                    )


@contextlib.contextmanager
def open_checkpoint(source: Any, names: Rename | None = None) -> Iterator[StoredCheckpoint]:
    """Open a checkpoint within a ``with`` block. The arguments are those of `load_checkpoint`."""
    if names is not None and not callable(names):
        raise TypeError(f"names: expected a function of a name, got {type(names).__name__}")
    with contextlib.ExitStack() as resources:
        yield StoredCheckpoint(open_source(source, resources, names), names)


@contextlib.contextmanager
def open_model(
    source: Any, names: Rename | None = None, part: str | None = None
) -> Iterator[StoredModel]:
    """Like `open_checkpoint`, for one part of it."""
    with open_checkpoint(source, names) as checkpoint:
        yield StoredModel(checkpoint, part)


@quiet
def fold_gain(module: Module) -> Module:
    """Fold the norm's learned weight, if there is one, into the projection's."""
    if "gain" not in module:
        return module
    weight, gain = module["weight"], module["gain"]
    if weight.values.ndim == 2 and gain.values.shape == weight.values.shape[1:]:
        values = weight.values * gain.values
    elif weight.values.ndim == 2 and gain.values.shape == weight.values.shape[:1]:
        values = weight.values * gain.values[:, None]  # transposed: the caller reports that
    else:
        raise FileError(
            f"{gain.origin}: expected a value for each column of {weight.name}, whose shape is "
            f"{weight.values.shape}, got shape {gain.values.shape}"
        )
    folded = weight._replace(values=values, name=f"{weight.name} · {gain.name}")
    return {"weight": folded, "bias": module["bias"], "scale": module["scale"]}


def _join_pieces(pieces: list[StoredTensor], is_matrix: bool) -> Array:
    """Read a parameter, and concatenate its pre, post and res pieces if it has those."""
    arrays = list(map(_values_of, pieces))
    if len(arrays) == 1:
        return arrays[0]
    pre, post, res = arrays if is_matrix else [array.ravel() for array in arrays]
    if pre.shape != post.shape or pre.shape[1:] != res.shape[1:]:
        raise FileError(
            f"{pieces[0].origin}: cannot join its pre, post and res pieces, whose shapes are "
            f"{', '.join(str(piece.shape) for piece in pieces)}"
        )
    return np.concatenate([pre, post, res])


def _values_of(tensor: StoredTensor) -> Array:
    if not (tensor.is_quantised or tensor.type_name in _FLOAT_TYPES):
        raise FileError(
            f"{tensor.origin}: expected floats of 16 to 64 bits, got {tensor.type_name}. "
            "Quantised values are read only from GGUF files"
        )
    # A single scale may be stored with no axis.
    return as_computed(tensor.origin, np.atleast_1d(tensor.read_all()))
