"""Opens a checkpoint, which is a mapping, a file or a folder of shards, and finds its tensors."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import as_float
from mhc_np.checkpoints.config import Config
from mhc_np.checkpoints.names import Rename, count_blocks, known_names
from mhc_np.files.documents import path_named_in, read_json_object
from mhc_np.files.gguf import open_gguf
from mhc_np.files.tensors import FileError, StoredTensor, in_memory, open_tensors
from mhc_np.printing import printable

_INDEX = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)")  # model-00001-of-00046.safetensors


class Source(NamedTuple):
    """An opened checkpoint. `fetch` opens any tensor, by its name in the file."""

    names: dict[str, str]  # from each mHC tensor's plain name to its name in the file
    fetch: Callable[[str], StoredTensor]
    config: Config
    all_names: Collection[str]  # every tensor's name in the file


def open_source(
    source: Any, resources: contextlib.ExitStack, rename: Rename | None = None
) -> Source:
    """Open the `source` of `load_checkpoint`. Its files stay open until `resources` closes."""
    if isinstance(source, Mapping):
        stored = [name for name in source if isinstance(name, str)]
        return Source(
            known_names(stored, rename),
            lambda name: _from_mapping(printable(name), source[name]),
            Config(),
            stored,
        )
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source: expected a path or a mapping, got {type(source).__name__}")

    path = Path(source)
    config_path = (path if path.is_dir() else path.parent) / "config.json"
    index = path if path.name.endswith(".index.json") else path / _INDEX
    if index.is_file() or index == path:
        return _open_index(index, Config.from_json(config_path), resources, rename)
    # A folder may hold more than the model: a trace, say, in another format.
    candidates = _files_by_format(path) if path.is_dir() else [[path]]
    for files in map(_with_all_shards, candidates):
        if files[0].suffix == ".gguf":
            opened = _open_gguf(files, rename)
        else:
            tensors = {file: open_tensors(file, resources) for file in files}
            opened = _merge_files(tensors, Config.from_json(config_path), rename)
        if opened.names:
            break
    return opened


def _from_mapping(name: str, value: Any) -> StoredTensor:
    """Wrap a mapping's value as a tensor, with the type name that it would have in a file."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "V":  # bfloat16, as NumPy saves it
        return in_memory(name, value)
    tensor = in_memory(name, as_float(name, value))
    # Narrow integers are bit patterns or quantised values: keep their type name, so that reading
    # them is refused. int64 passes, since Python's integers become that.
    type_name = str(getattr(value, "dtype", "")).rpartition(".")[2]
    is_encoded = "int" in type_name and type_name != "int64"
    return replace(tensor, type_name=type_name) if is_encoded else tensor


def _open_index(
    index: Path, config: Config, resources: contextlib.ExitStack, rename: Rename | None
) -> Source:
    """Open the shards that an index lists. Each is opened when one of its tensors is fetched."""
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise FileError(f"{index}: expected a weight_map from tensor names to files")
    file_names = {printable(name): file for name, file in weight_map.items()}
    open_shard = functools.cache(lambda file: open_tensors(file, resources))

    def file_of(name: str) -> Path:
        # Links are followed, because a model hub's cache is made of them.
        return path_named_in(index, file_names[name], follow_links=True)

    def fetch(name: str) -> StoredTensor:
        file = file_of(name)
        if name not in open_shard(file):
            raise FileError(f"{file}: lacks {name}, which the index puts there")
        return open_shard(file)[name]

    names = known_names(file_names, rename)
    for name in names.values():
        file_of(name)  # raises for a bad path, even if this tensor is never read
    return Source(names, fetch, config, file_names)


def _open_gguf(files: list[Path], rename: Rename | None) -> Source:
    """Open the one GGUF model among `files` that has mHC tensors, with all of its shards."""
    opened = {file: open_gguf(file) for file in files}
    # Only a model's first shard has its metadata. Its folder may hold other files, such as mmproj.
    holders = [file for file in files if known_names(opened[file].tensors, rename)]
    shards = _with_all_shards(holders[:1] or files[:1])
    if others := [file for file in holders if file not in shards]:
        raise FileError(f"mHC tensors are in both {shards[0]} and {others[0]}; name one file")
    metadata = opened[shards[0]].metadata
    config = Config.from_gguf(shards[0], metadata)
    source = _merge_files({file: opened[file].tensors for file in shards}, config, rename)

    # Some converters count a draft model's blocks in block_count, and others do not. Such a block
    # comes last, and has "nextn" tensors or no mHC ones.
    blocks = config.blocks()
    drafts = metadata.get(f"{metadata.get('general.architecture')}.nextn_predict_layers")
    if blocks and isinstance(drafts, int):
        stored = [name for file in shards for name in opened[file].tensors]
        for block in range(max(blocks - drafts, 1), blocks):
            has_nextn = any(name.startswith(f"blk.{block}.nextn.") for name in stored)
            if has_nextn or block >= count_blocks(source.names):
                config.values["num_hidden_layers"] = block
                break
    return source


def _files_by_format(folder: Path) -> list[list[Path]]:
    """The folder's weight files, as a list for each format that it has, the preferred first."""
    groups = [
        sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))
        for pattern in ("*.safetensors", "*.npz", "*.gguf")
    ]
    if not any(groups):
        raise FileError(f"{folder}: holds no .safetensors, .npz or .gguf file")
    return [files for files in groups if files]


def _with_all_shards(files: list[Path]) -> list[Path]:
    """Add the other shards of each file's set, and raise if one is missing.

    A shard alone would look like a model with fewer layers.
    """
    complete = set(files)
    for file in files:
        if match := _SHARD_NAME.fullmatch(file.name):
            stem, number, count, suffix = match.groups()
            names = (f"{stem}-{k:0{len(number)}}-of-{count}{suffix}" for k in range(int(count) + 1))
            shards = list(map(file.with_name, names))
            # Shards are numbered from 0 or from 1.
            expected = shards[:-1] if shards[0].exists() else shards[1:]
            for shard in expected:
                if not shard.is_file():
                    raise FileError(f"{shard}: no such file; the model has {int(count)} shards")
                complete.add(shard)
    return sorted(complete)


def _merge_files(
    files: Mapping[Path, Mapping[str, StoredTensor]], config: Config, rename: Rename | None
) -> Source:
    """Join several files' tensors into one source. No mHC tensor may be in two of them."""
    tensors = {name: tensor for held in files.values() for name, tensor in held.items()}
    names = known_names(tensors, rename)
    for name in names.values():
        first, *others = (file for file, held in files.items() if name in held)
        if others:
            raise FileError(f"{name} is in both {first} and {others[0]}; name one file")
    return Source(names, tensors.__getitem__, config, tensors)
