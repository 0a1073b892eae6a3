"""Finding a checkpoint's mHC tensors: in a mapping, a file or a folder of shards."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mhc_np.arrays import as_float
from mhc_np.checkpoints.config import Config
from mhc_np.checkpoints.names import count_blocks, is_mhc
from mhc_np.files.documents import path_named_in, read_json_object
from mhc_np.files.gguf import open_gguf
from mhc_np.files.tensors import FileError, StoredTensor, in_memory, open_tensors

_INDEX = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)")  # model-00001-of-00046.safetensors


class Source(NamedTuple):
    """`names` are those of the mHC tensors, which `fetch` opens."""

    names: set[str]
    fetch: Callable[[str], StoredTensor]
    config: Config


def open_source(source: Any, resources: contextlib.ExitStack) -> Source:
    if isinstance(source, Mapping):
        names = {name for name in source if isinstance(name, str) and is_mhc(name)}
        return Source(names, lambda name: in_memory(name, as_float(name, source[name])), Config())
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source: expected a path or a mapping, got {type(source).__name__}")

    path = Path(source)
    config_path = (path if path.is_dir() else path.parent) / "config.json"
    index = path if path.name.endswith(".index.json") else path / _INDEX
    if index.is_file() or index == path:
        return _open_index(index, Config.from_json(config_path), resources)
    files = _with_all_shards(_files_in(path) if path.is_dir() else [path])
    if files[0].suffix == ".gguf":
        return _open_gguf(files)
    tensors = _merged({file: open_tensors(file, resources) for file in files})
    return Source(set(tensors), tensors.__getitem__, Config.from_json(config_path))


def _open_index(index: Path, config: Config, resources: contextlib.ExitStack) -> Source:
    """A shard is opened only if it holds a tensor that is asked for."""
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise FileError(f"{index}: expected a weight_map from tensor names to files")
    # A model hub's cache is made of links.
    where = {
        name: path_named_in(index, weight_map[name], follow_links=True)
        for name in filter(is_mhc, weight_map)
    }
    shards: dict[Path, dict[str, StoredTensor]] = {}

    def fetch(name: str) -> StoredTensor:
        file = where[name]
        if file not in shards:
            shards[file] = open_tensors(file, resources)
        if name not in shards[file]:
            raise FileError(f"{file}: lacks {name}, which the index puts there")
        return shards[file][name]

    return Source(set(where), fetch, config)


def _open_gguf(files: list[Path]) -> Source:
    opened = {file: open_gguf(file) for file in files}
    tensors = _merged({file: gguf.tensors for file, gguf in opened.items()})
    metadata = opened[files[0]].metadata
    config = Config.from_gguf(files[0], metadata)

    # Some converters count a draft model's blocks in block_count, and others do not. Such a block
    # comes last, and has "nextn" tensors or no mHC ones.
    blocks = config.blocks()
    drafts = metadata.get(f"{metadata.get('general.architecture')}.nextn_predict_layers")
    if blocks and isinstance(drafts, int):
        stored = [name for gguf in opened.values() for name in gguf.tensors]
        for block in range(max(blocks - drafts, 1), blocks):
            has_nextn = any(name.startswith(f"blk.{block}.nextn.") for name in stored)
            if has_nextn or block >= count_blocks(tensors):
                config.values["num_hidden_layers"] = block
                break
    return Source(set(tensors), tensors.__getitem__, config)


def _files_in(folder: Path) -> list[Path]:
    for pattern in ("*.safetensors", "*.npz", "*.gguf"):
        if files := sorted(f for f in folder.glob(pattern) if not f.name.startswith(".")):
            return files
    raise FileError(f"{folder}: holds no .safetensors, .npz or .gguf file")


def _with_all_shards(files: list[Path]) -> list[Path]:
    """One shard stands for all of its set, since alone it would pass for a shorter model."""
    complete = set(files)
    for file in files:
        if match := _SHARD_NAME.fullmatch(file.name):
            stem, number, count, suffix = match.groups()
            names = (f"{stem}-{k:0{len(number)}}-of-{count}{suffix}" for k in range(int(count) + 1))
            shards = list(map(file.with_name, names))
            for shard in shards[:-1] if shards[0].exists() else shards[1:]:  # from 0, or from 1
                if not shard.is_file():
                    raise FileError(f"{shard}: no such file; the model has {int(count)} shards")
                complete.add(shard)
    return sorted(complete)


def _merged(files: Mapping[Path, Mapping[str, StoredTensor]]) -> dict[str, StoredTensor]:
    where: dict[str, Path] = {}
    for file, tensors in files.items():
        for name in filter(is_mhc, tensors):
            if where.setdefault(name, file) != file:
                raise FileError(f"{name} is in both {where[name]} and {file}; name one file")
    return {name: files[file][name] for name, file in where.items()}
