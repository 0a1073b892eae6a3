"""A checkpoint's parameters as they are stored, before a convention gives them a meaning."""

import contextlib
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
)
from mhc_np.checkpoints.sources import Source, open_source
from mhc_np.files.tensors import FileError, StoredTensor, printable

WIDE_TYPES = "float64", "float32"
_FLOAT_TYPES = *WIDE_TYPES, "float16", "bfloat16"


class Parameter(NamedTuple):
    """One parameter, with its pieces joined and 16-bit or quantised values widened to float32."""

    values: Array
    name: str  # in the file
    origin: str  # the name with its file, for messages
    type_name: str  # in the file
    is_quantised: bool


Module = dict[str, Parameter]  # a layer or a head


class StoredModel:
    """The main model of an opened checkpoint, or its draft `part`."""

    def __init__(self, source: Source, part: str | None) -> None:
        self.config, self.part, self.source = source.config, part, source
        self.config.check_has_tensors(bool(source.names))
        self.layers = list(map(self._read, layer_names(source.names, self.config.blocks(), part)))
        self.is_gated = "down" in self.layers[0]

    def head(self) -> Module | None:
        """Read the head, if there is one. A convention without a head never asks."""
        names = head_names(self.source.names, self.config.blocks(), self.part)
        if names and ("down" in names) != self.is_gated:
            first = next(iter(names.values()))[0]
            raise FileError(f"{first} and the layers are of two models: one has a gated residual")
        return self._read(names) if names else None

    def _read(self, module: ModuleNames) -> Module:
        parameters = {}
        for parameter, plain_names in module.items():
            names = [self.source.names[name] for name in plain_names]
            pieces = list(map(self.source.fetch, names))
            narrowest = next((p for p in pieces if p.type_name not in WIDE_TYPES), pieces[0])
            parameters[parameter] = Parameter(
                _joined(pieces, is_matrix=parameter == "weight"),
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
    """Open what `load_checkpoint` takes."""
    if names is not None and not callable(names):
        raise TypeError(f"names: expected a function of a name, got {type(names).__name__}")
    check_part(part)
    with contextlib.ExitStack() as resources:
        yield StoredModel(open_source(source, resources, names), part)


@quiet
def without_gain(module: Module) -> Module:
    """Fold the norm's learned weight, if there is one, into the projection's."""
    if "gain" not in module:
        return module
    weight, gain = module["weight"], module["gain"]
    if weight.values.ndim == 2 and gain.values.shape == weight.values.shape[1:]:
        values = weight.values * gain.values
    elif weight.values.ndim == 2 and gain.values.shape == weight.values.shape[:1]:
        values = weight.values * gain.values[:, None]  # transposed, which the caller will say
    else:
        raise FileError(
            f"{gain.origin}: expected a value for each column of {weight.name}, whose shape is "
            f"{weight.values.shape}, got shape {gain.values.shape}"
        )
    folded = weight._replace(values=values, name=f"{weight.name} · {gain.name}")
    return {"weight": folded, "bias": module["bias"], "scale": module["scale"]}


def _joined(pieces: list[StoredTensor], is_matrix: bool) -> Array:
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
