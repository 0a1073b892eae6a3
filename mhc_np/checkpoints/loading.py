"""`load_checkpoint`."""

import contextlib
from typing import Any, NamedTuple

from mhc_np.arrays import Array, as_computed
from mhc_np.checkpoints.names import head_names, layer_names
from mhc_np.checkpoints.sources import Source, open_source
from mhc_np.conventions import Convention, ConventionLike, as_convention
from mhc_np.files.tensors import FileError
from mhc_np.layout import Layout
from mhc_np.ops.inputs import infer_layout
from mhc_np.params import HeadParams, LayerParams
from mhc_np.tensors import TENSORS


class Checkpoint(NamedTuple):
    """What `stack` needs of a model, besides its sublayers.

    Attributes
    ----------
    layers : list of LayerParams
        In the order in which they run: each block's attention, then its MLP.
    head : HeadParams or None
    convention : Convention
    """

    layers: list[LayerParams]
    head: HeadParams | None
    convention: Convention


def load_checkpoint(source: Any, *, convention: ConventionLike | None = None) -> Checkpoint:
    """Load a model's mHC tensors, and no others. docs/models.md lists the names that it knows.

    Parameters
    ----------
    source : mapping of arrays, or path
        Of an .npz, .safetensors or .gguf file, of a folder of shards, or of their index.
    convention : str or Convention, optional
        Used as it is. Without it, the ``config.json`` beside the weights, or a GGUF file's own
        metadata, must give the model's type; its eps values and counts are then read from there.

    Returns
    -------
    Checkpoint
        16-bit tensors are widened to float32.
    """
    with contextlib.ExitStack() as resources:
        opened = open_source(source, resources)
        config = opened.config
        config.refuse_other_models(has_mhc_tensors=bool(opened.names))
        rules = config.convention() if convention is None else as_convention(convention)
        names = layer_names(opened.names, config.blocks())

        layout, width = _sizes(opened, names[0], rules)
        layers = [LayerParams(*_read(opened, parts, layout, width)) for parts in names]
        head = None
        if rules.exit == "head":
            parts = head_names(opened.names)
            head = HeadParams(*_read(opened, parts, Layout.of_head(layout.n), width))
    return Checkpoint(layers, head, rules)


def _sizes(source: Source, first_layer: list[str], convention: Convention) -> tuple[Layout, int]:
    weight, bias, _ = first_layer
    layout = infer_layout(bias, source.fetch(bias).shape, convention)
    n, shape = layout.n, source.fetch(weight).shape
    if not shape or shape[-1] == 0 or shape[-1] % n:
        raise FileError(f"{weight}: expected shape ({layout.logits}, {n}·C), got {shape}")
    stated = source.config.values.get("hc_mult", n)
    if stated != n:
        raise FileError(f"{source.config.origin} has hc_mult {stated}, and the tensors n = {n}")
    return layout, shape[-1] // n


def _read(source: Source, names: list[str], layout: Layout, width: int) -> list[Array]:
    arrays = []
    for parameter, tensor in zip(HeadParams._fields, map(source.fetch, names), strict=True):
        shape = TENSORS[parameter].shape(layout, width)
        if (tensor.shape or (1,)) != shape:  # a head's one scale may be stored with no axis
            raise FileError(f"{tensor.origin}: expected shape {shape}, got {tensor.shape}")
        if tensor.type_name not in ("float64", "float32", "float16", "bfloat16"):
            raise FileError(
                f"{tensor.origin}: expected floats of 16 to 64 bits, got {tensor.type_name}"
            )
        arrays.append(as_computed(tensor.origin, tensor.read_all().reshape(shape)))
    return arrays
