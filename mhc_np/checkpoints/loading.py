"""Turns a checkpoint's stored parameters into a `Checkpoint`, checking their shapes."""

from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, Shape, quiet
from mhc_np.checkpoints.config import SHIFTED_NORMS
from mhc_np.checkpoints.names import Rename
from mhc_np.checkpoints.stored import Module, Parameter, StoredModel, fold_gain, open_model
from mhc_np.conventions import Convention, ConventionLike
from mhc_np.files.tensors import FileError
from mhc_np.layout import Layout
from mhc_np.ops.inputs import infer_layout
from mhc_np.origins import remember_model
from mhc_np.params import HeadParams, LayerParams
from mhc_np.relatives import GatedParams
from mhc_np.tensors import TENSORS

# Qwen4's released norm weights average about 0.2, and those of shifted conversions about 1.2.
_LARGEST_MEAN_NORM_WEIGHT = 0.5


class Checkpoint(NamedTuple):
    """What `stack` needs of a model, besides its sublayers.

    Attributes
    ----------
    layers : list of LayerParams
        In the order in which they run: each block's attention, then its MLP.
    head : HeadParams or None
    convention : Convention

    Notes
    -----
    Qwen4's layers and head are `relatives.GatedParams`, for `relatives.gated_pre` and not for
    `stack`. Its eps is the convention's `norm_eps`.
    """

    layers: list[Any]
    head: Any
    convention: Convention


def load_checkpoint(
    source: Any,
    *,
    convention: ConventionLike | None = None,
    names: Rename | None = None,
    part: str | None = None,
) -> Checkpoint:
    """Load a model's mHC tensors, and no others. docs/checkpoints.md lists the names that it knows.

    Parameters
    ----------
    source : mapping of arrays, or path
        The path is that of an .npz, .safetensors or .gguf file, a folder of shards, or their index.
    convention : str or Convention, optional
        Without it, the ``config.json`` beside the weights, or a GGUF file's own metadata, must give
        ``"mhc_convention"``, or else a known model, whose eps values and counts are read there too.
        A given convention is used as it is, but ``megatron_dev`` takes a Megatron config's values.
    names : function, optional
        Translates each tensor's name to one that the package knows, or to None to skip the tensor.
    part : str, optional
        ``"mtp.0"`` loads the first block of the draft model in place of the main model, and
        ``"mtp"`` all of its blocks. The head is None if that part has none.

    Returns
    -------
    Checkpoint
        16-bit and quantised tensors are widened to float32. A learned norm weight is folded into
        the weight.
    """
    with open_model(source, names, part) as model:
        checkpoint = to_checkpoint(model, convention)
        remember_model(*checkpoint, () if model.part else model.config.changed_at())
        return checkpoint


def to_checkpoint(model: StoredModel, convention: ConventionLike | None) -> Checkpoint:
    """Build the `Checkpoint`, checking every shape against what the convention needs."""
    if model.is_gated:
        return _gated_checkpoint(model, convention)
    convention = model.config.convention(convention)
    model.check_nothing_is_left_out(with_head=convention.exit == "head")
    bias = model.layers[0]["bias"]
    layout = infer_layout(bias.origin, bias.values.shape, convention)
    width = _width(model.layers[0]["weight"], layout)
    layers = [LayerParams(*_checked_arrays(layer, layout, width)) for layer in model.layers]
    model.config.check_agrees(layout.n, width)
    head = model.head() if convention.exit == "head" else None
    if head is None:
        if convention.exit == "head" and not model.part:
            raise FileError(
                "the tensor hc_head_fn is missing, and the convention's exit is 'head'. If the "
                "model joins its streams in another way, give a convention with that exit"
            )
        return Checkpoint(layers, None, convention)
    return Checkpoint(
        layers, HeadParams(*_checked_arrays(head, Layout.of_head(layout.n), width)), convention
    )


def _gated_checkpoint(model: StoredModel, convention: ConventionLike | None) -> Checkpoint:
    """Build the `Checkpoint` of a model with Qwen4's gated residual."""
    if convention is not None:
        raise ValueError("convention: expected None, since Qwen4's gated residual is not mHC")
    model.check_nothing_is_left_out(with_head=True)
    first, shift = model.layers[0], _norm_shift(model)
    length = first["norm_weight"].values.size
    n, rank = (_other_axis(first[name], length) for name in ("inject", "down"))
    model.config.check_agrees(n, length // max(n, 1))
    shapes = (length,), (rank, length), (length, rank), (n, length)

    def params(module: Module) -> GatedParams:
        arrays: list[Any] = [
            _check_shape(module[name], shape) if name in module else None
            for name, shape in zip(GatedParams._fields, shapes, strict=True)
        ]
        return GatedParams(arrays[0] - shift, *arrays[1:])

    head = model.head()
    if head is None and not model.part:
        raise FileError("the tensors of the exit, hyper_connection_mixer, are missing")
    layers = list(map(params, model.layers))
    return Checkpoint(layers, head and params(head), model.config.gated_convention())


@quiet
def _norm_shift(model: StoredModel) -> int:
    """What was added to the w of Qwen4's norms: 0, or 1 as in many conversions to MLX.

    Only the values tell such a file from a right one, so they can refuse it but not correct it.
    """
    is_shifted = model.config.flag(SHIFTED_NORMS)
    mean = np.concatenate([layer["norm_weight"].values.ravel() for layer in model.layers]).mean()
    if is_shifted is None and mean > _LARGEST_MEAN_NORM_WEIGHT:
        raise FileError(
            f"{model.layers[0]['norm_weight'].origin}: the norms' weights average {mean:.2f}, so "
            "they seem to hold 1 + w in place of w, as in many conversions to MLX. Put "
            f'"{SHIFTED_NORMS}": true in config.json to have the 1 subtracted, or false if they '
            "do hold w"
        )
    return int(bool(is_shifted))


def _other_axis(matrix: Parameter, known: int) -> int:
    """The length of the axis that is not `known` long, even if the matrix is transposed."""
    shape = matrix.values.shape
    if len(shape) != 2 or known not in shape:
        raise FileError(f"{matrix.origin}: expected a matrix with an axis of {known}, got {shape}")
    return shape[1] if shape[0] == known else shape[0]


def _width(weight: Parameter, layout: Layout) -> int:
    """The width C of the streams, even from a transposed weight, which `_check_shape` refuses."""
    shape = weight.values.shape
    if len(shape) == 2:
        length = shape[0] if shape[1] == layout.logits else shape[1]
        if length and length % layout.n == 0:
            return length // layout.n
    raise FileError(f"{weight.origin}: expected shape ({layout.logits}, {layout.n}·C), got {shape}")


def _checked_arrays(module: Module, layout: Layout, width: int) -> list[Array]:
    """A module's weight, bias and scale, with any gain folded in and their shapes checked."""
    return [
        _check_shape(parameter, TENSORS[name].shape(layout, width))
        for name, parameter in fold_gain(module).items()
    ]


def _check_shape(parameter: Parameter, shape: Shape) -> Array:
    found = parameter.values.shape
    if found != shape:
        hint = ": it is stored transposed" if found[::-1] == shape else ""
        raise FileError(f"{parameter.origin}: expected shape {shape}, got {found}{hint}")
    return parameter.values
