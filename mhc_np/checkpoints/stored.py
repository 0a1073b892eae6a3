"""A checkpoint's parameters as they are stored, before a convention gives them a meaning."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, as_computed, quiet
from mhc_np.checkpoints.names import (
    ModuleNames,
    Rename,
    check_part,
    head_names,
    layer_names,
    norm_names,
    plain_names,
)
from mhc_np.checkpoints.sources import Source, open_source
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


class StoredModel:
    """The main model of an opened checkpoint, or its draft `part`."""

    def __init__(self, source: Source, part: str | None, rename: Rename | None) -> None:
        self.config, self.part, self.source = source.config, part, source
        self.config.check_has_tensors(bool(source.names))
        self._rename, self._names = rename, layer_names(source.names, self.config.blocks(), part)
        self.layers = list(map(self._read, self._names))
        self.is_gated = "down" in self.layers[0]

    def head(self) -> Module | None:
        """Read the head, or return None if the checkpoint has none.

        It is read only on request, so that a damaged head does not stop a convention that has no
        use for it.
        """
        names = head_names(self.source.names, self.config.blocks(), self.part)
        if names and ("down" in names) != self.is_gated:
            first = next(iter(names.values()))[0]
            raise FileError(f"{first} and the layers are of two models: one has a gated residual")
        return self._read(names) if names else None

    def norm_weight(self, k: int) -> Array | None:
        """The weight of the norm before layer k's sublayer, or None if it is not stored.

        For k = len(layers), it is that of the final norm.
        """
        at_exit = k == len(self.layers)
        for name in norm_names(self._names[k - at_exit], at_exit, is_draft=bool(self.part)):
            if name in self._all_names:
                return _values_of(self.source.fetch(self._all_names[name]))
        return None

    @functools.cached_property
    def _all_names(self) -> dict[str, str]:
        return dict(plain_names(self.source.all_names, self._rename))

    def _read(self, module: ModuleNames) -> Module:
        """Read the parameters of one layer or head."""
        parameters = {}
        for parameter, plain in module.items():
            names = [self.source.names[name] for name in plain]
            pieces = list(map(self.source.fetch, names))
            narrowest = next((p for p in pieces if p.type_name not in WIDE_TYPES), pieces[0])
            parameters[parameter] = Parameter(
                _join_pieces(pieces, is_matrix=parameter == "weight"),
                name=printable(" + ".join(names)),
                origin=" + ".join([pieces[0].origin, *map(printable, names[1:])]),
                type_name=narrowest.type_name,
                is_quantised=narrowest.is_quantised,
            )
        return parameters


@contextlib.contextmanager
def open_model(
    source: Any, names: Rename | None = None, part: str | None = None
) -> Iterator[StoredModel]:
    """Open a checkpoint within a ``with`` block. The arguments are those of `load_checkpoint`."""
    if names is not None and not callable(names):
        raise TypeError(f"names: expected a function of a name, got {type(names).__name__}")
    check_part(part)
    with contextlib.ExitStack() as resources:
        yield StoredModel(open_source(source, resources, names), part, names)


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
            f"{tensor.origin}: expected floats of 16 to 64 bits, got {tensor.type_name}"
        )
    # A single scale may be stored with no axis.
    return as_computed(tensor.origin, np.atleast_1d(tensor.read_all()))
