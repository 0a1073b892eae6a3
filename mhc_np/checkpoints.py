"""The mHC parameters of a trained model, and the convention to run them in."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mhc_np.arrays import Array, ArrayLike, as_computed, as_float, as_shaped
from mhc_np.checks import check_integer, check_number
from mhc_np.conventions import CONVENTIONS, Convention, ConventionLike, as_convention
from mhc_np.files.documents import check_stored_iterations, path_named_in, read_json_object
from mhc_np.files.tensors import FileError, StoredTensor, in_memory, open_tensors
from mhc_np.ops.inputs import count_streams
from mhc_np.params import HeadParams, LayerParams

_PARTS = "fn", "base", "scale"
_SUBLAYERS = "attn", "ffn"
_LAYER_NAME = re.compile(
    r"(.*\.|)layers\.(\d{1,6})\.(hc_(attn|ffn)_|(attn|ffn)_hc\.)(fn|base|scale)"
)
_HEAD_NAME = re.compile(r"(.*\.|)(hc_head_|hc_head\.hc_)(fn|base|scale)")
_DRAFT_MODEL = re.compile(r"(^|\.)mtp\.")  # multi-token prediction, which is no part of the stack
_MODEL_TYPES = {"deepseek_v4": "deepseek_v4", "deepseek_v41": "deepseek_v41", "glm5_next": "glm5"}

Fetch = Callable[[str], StoredTensor]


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
    """Load a model's mHC tensors, and no others, under DeepSeek's names or transformers'.

    Parameters
    ----------
    source : mapping of arrays, or path
        Of an .npz or .safetensors file, or of a folder of shards.
    convention : str or Convention, optional
        Used as it is. Without it, the ``config.json`` beside the weights must give the model's
        type; its eps values and iteration count are then read from there.

    Returns
    -------
    Checkpoint
        16-bit tensors are widened to float32.
    """
    if not isinstance(source, Mapping | str | os.PathLike):
        raise TypeError(f"source: expected a path or a mapping, got {type(source).__name__}")
    with contextlib.ExitStack() as resources:
        if isinstance(source, Mapping):
            names = [name for name in source if isinstance(name, str)]
            fetch: Fetch = lambda name: in_memory(name, as_float(name, source[name]))  # noqa: E731
            config = {}
        else:
            path = Path(source)
            names, fetch = _open(path, resources)
            config = _read_config((path if path.is_dir() else path.parent) / "config.json")
        rules = _convention_of(config) if convention is None else as_convention(convention)
        names = [name for name in names if not _DRAFT_MODEL.search(name)]

        layer_names = _layer_names(names, config)
        n = count_streams(layer_names[0][1], _read(fetch(layer_names[0][1])))
        m, length = n * (n + 2), (0, *fetch(layer_names[0][0]).shape)[-1]
        if length == 0 or length % n:
            shape = fetch(layer_names[0][0]).shape
            raise FileError(f"{layer_names[0][0]}: expected shape ({m}, {n}·C), got {shape}")
        if config.get("hc_mult", n) != n:
            raise FileError(f"config.json has hc_mult {config['hc_mult']}, and the tensors n = {n}")
        layers = [LayerParams(*_read_parts(fetch, parts, m, length, 3)) for parts in layer_names]
        head = None
        if rules.exit == "head":
            head = HeadParams(*_read_parts(fetch, _head_names(names), n, length, 1))
    return Checkpoint(layers, head, rules)


def adapt_weight(
    weight: ArrayLike,
    n: int,
    *,
    transposed: bool = False,
    streams_last: bool = False,
    norm_weight: ArrayLike = None,
) -> Array:
    """Bring a layer's or a head's weight from another layout into this package's.

    Parameters
    ----------
    weight : (m, n·C) array
    n : int
        The number of streams.
    transposed : bool
        The weight is (n·C, m), as in Liger.
    streams_last : bool
        Channel c of stream i is in column c·n + i, as in TransformerEngine, and not i·C + c.
    norm_weight : (n·C,) array, optional
        The norm's learned weight, in the order of the weight's columns, to fold in.

    Returns
    -------
    (m, n·C) array
    """
    array, n = as_computed("weight", weight), check_integer("n", n, minimum=1)
    given = array.shape
    array = array.T if transposed else array
    if array.ndim != 2 or len(array) not in (n, n * (n + 2)) or array.shape[1] % n:
        layout = "(n·C, m)" if transposed else "(m, n·C)"
        raise ValueError(
            f"weight: expected shape {layout} with m = {n * (n + 2)} or {n}, got {given}"
        )
    m, length = array.shape
    if norm_weight is not None:
        array = array * as_shaped("norm_weight", norm_weight, (length,), array.dtype, "(n·C,)")
    if streams_last:
        array = array.reshape(m, length // n, n).mT.reshape(m, length)
    return array.copy()


def _open(path: Path, resources: contextlib.ExitStack) -> tuple[list[str], Fetch]:
    """With an index, a shard is opened only if it holds a tensor that is asked for."""
    shards: dict[Path, dict[str, StoredTensor]] = {}
    where: dict[str, Path] = {}

    def shard(file: Path) -> dict[str, StoredTensor]:
        if file not in shards:
            shards[file] = open_tensors(file, resources)
        return shards[file]

    def fetch(name: str) -> StoredTensor:
        if name not in shard(where[name]):
            raise FileError(f"{where[name]}: lacks {name}, which the index puts there")
        return shard(where[name])[name]

    index = path / "model.safetensors.index.json"
    if index.is_file():
        weight_map = read_json_object(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise FileError(f"{index}: expected a weight_map from tensor names to files")
        for name in filter(_is_mhc, weight_map):
            # A model hub's cache is made of links.
            where[name] = path_named_in(index, weight_map[name], follow_links=True)
        return list(where), fetch

    files = [path]
    if path.is_dir():
        files = _visible(path, "*.safetensors") or _visible(path, "*.npz")
        if not files:
            raise FileError(f"{path}: holds no .safetensors or .npz file")
    for file in files:
        for name in filter(_is_mhc, shard(file)):
            if where.setdefault(name, file) != file:
                raise FileError(f"{name} is in both {where[name]} and {file}; name one file")
    return list(where), fetch


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _is_mhc(name: str) -> bool:
    return bool(_LAYER_NAME.fullmatch(name) or _HEAD_NAME.fullmatch(name))


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json_object(path) if path.exists() else {}
    text_config = config.get("text_config")
    return config | text_config if isinstance(text_config, dict) else config


def _convention_of(config: dict[str, Any]) -> Convention:
    model_type = config.get("model_type")
    name = _MODEL_TYPES.get(str(model_type).removesuffix("_text"))
    if "DeepseekV41" in str(config.get("architectures")):  # some such configs keep V4's type
        name = "deepseek_v41"
    if name is None:
        found = f"model_type {model_type!r}" if config else "no config.json"
        raise ValueError(
            f"convention: expected one of {', '.join(CONVENTIONS)}, or a config.json whose "
            f"model_type is one of {', '.join(_MODEL_TYPES)}, got None and {found}"
        )
    rules = CONVENTIONS[name]
    iterations = config.get("hc_sinkhorn_iters", rules.iterations)
    check_stored_iterations("config.json", iterations)
    eps = check_number("config.json: hc_eps", config.get("hc_eps", rules.eps))
    norm_key = "norm_eps" if "rms_norm_eps" not in config else "rms_norm_eps"
    return replace(
        rules,
        iterations=check_integer("config.json: hc_sinkhorn_iters", iterations, minimum=1),
        eps=eps,
        pre_eps=eps,
        norm_eps=check_number(f"config.json: {norm_key}", config.get(norm_key, rules.norm_eps)),
    )


def _layer_names(names: list[str], config: dict[str, Any]) -> list[list[str]]:
    matches = [match for name in names if (match := _LAYER_NAME.fullmatch(name))]
    if not matches:
        raise FileError(
            "found no mHC tensors: expected names like layers.0.hc_attn_fn or layers.0.attn_hc.fn"
        )
    template = _only(
        f"{match[1]}layers.{{0}}.{'hc_{1}_' if match[4] else '{1}_hc.'}{{2}}" for match in matches
    )
    # A draft model may also be stored as layers after the last.
    blocks = config.get("num_hidden_layers", 1 + max(int(match[2]) for match in matches))
    present, layers = set(names), []
    for block in range(check_integer("config.json: num_hidden_layers", blocks, minimum=1)):
        for sublayer in _SUBLAYERS:
            name = template.replace("{0}", str(block)).replace("{1}", sublayer)
            layers.append(_require([name.replace("{2}", part) for part in _PARTS], present))
    return layers


def _head_names(names: list[str]) -> list[str]:
    stems = [match[1] + match[2] for name in names if (match := _HEAD_NAME.fullmatch(name))]
    stem = _only(stems or ["hc_head_"])
    return _require([stem + part for part in _PARTS], set(names))


def _only(patterns: Iterable[str]) -> str:
    first, *others = sorted(set(patterns))
    if others:
        raise FileError(f"found the tensors of more than one model: {first} and {others[0]}")
    return first


def _require(wanted: list[str], present: set[str]) -> list[str]:
    for name in wanted:
        if name not in present:
            raise FileError(f"the tensor {name} is missing")
    return wanted


def _read_parts(fetch: Fetch, names: list[str], m: int, length: int, scales: int) -> list[Array]:
    tensors = [fetch(name) for name in names]
    for tensor, shape in zip(tensors, [(m, length), (m,), (scales,)], strict=True):
        if tensor.shape != shape:
            raise FileError(f"{tensor.origin}: expected shape {shape}, got {tensor.shape}")
    return [_read(tensor) for tensor in tensors]


def _read(tensor: StoredTensor) -> Array:
    if tensor.type_name not in ("float64", "float32", "float16", "bfloat16"):
        raise FileError(
            f"{tensor.origin}: expected floats of 16 to 64 bits, got {tensor.type_name}"
        )
    return as_computed(tensor.origin, tensor.read_all())
