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

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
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
    if path.suffix == ".gguf" and not path.is_dir():
        return _open_gguf(_with_all_shards([path]), rename)
    opener = _Opener(path if path.is_dir() else path.parent, resources, rename)
    return opener.whole_folder() if path.is_dir() else opener.named_file(path)


class _Opener:
    """Opens the model in a folder. It never chooses between files that may hold different ones."""

    def __init__(
        self, folder: Path, resources: contextlib.ExitStack, rename: Rename | None
    ) -> None:
        self.folder, self.rename, self.index = folder, rename, folder / _INDEX
        self.open = functools.cache(lambda file: open_tensors(file, resources))
        self.weight_map = functools.cache(_weight_map)

    def named_file(self, path: Path) -> Source:
        if path.name.endswith(".index.json"):
            return self._indexed(path)
        # A shard alone would look like a model with fewer layers.
        may_be_shard = path.suffix == ".safetensors" and path.name != _SINGLE_FILE
        if may_be_shard and path.name in self._listed():
            return self._indexed(self.index)
        return self._merged(_with_all_shards([path]))

    def whole_folder(self) -> Source:
        # A folder may hold more than the model: a trace, say, in another format.
        opened, listed = {}, self._listed()
        if self.index.is_file():
            opened[self.index] = self._indexed_or_single()
        for suffix in ("npz",) if opened else ("safetensors", "npz"):
            if files := [file for file in self._files(suffix) if file.name not in listed]:
                opened[files[0]] = self._merged(_with_all_shards(files))
        holders = [file for file, source in opened.items() if source.names]
        if len(holders) > 1:
            raise _ambiguous(*holders)
        # A converter leaves its GGUF file beside the model, which config.json still describes.
        if not holders and (files := self._files("gguf")):
            return _open_gguf(_with_all_shards(files), self.rename)
        if not opened:
            raise FileError(f"{self.folder}: holds no .safetensors, .npz or .gguf file")
        return opened[(holders or list(opened))[0]]

    def _indexed_or_single(self) -> Source:
        """Open the shards of the index, or model.safetensors if they are gone.

        If both are there, transformers takes the single file and vLLM takes the shards.
        """
        single, shards = self.folder / _SINGLE_FILE, self._mhc_shards(self.index)
        if single in shards or not single.exists() or not self._merged([single]).names:
            return self._indexed(self.index)
        if any(shard.exists() for shard in shards):
            raise _ambiguous(single, f"the shards of {self.index}")
        return self._merged([single])

    def _indexed(self, index: Path) -> Source:
        """Open the shards that an index lists. One that is absent matters only if it is read."""
        file_names = self.weight_map(index)
        # The shards have the last word, as in transformers: an index may be out of date.
        held = self._merged([shard for shard in self._mhc_shards(index) if shard.exists()])

        def fetch(name: str) -> StoredTensor:
            if name in held.all_names:
                return held.fetch(name)
            file = path_named_in(index, file_names[name], follow_links=True)
            if name not in self.open(file):
                raise FileError(f"{file}: lacks {name}, which the index puts there")
            return self.open(file)[name]

        all_names = dict.fromkeys([*file_names, *held.all_names])
        return Source(known_names(all_names, self.rename), fetch, held.config, all_names)

    def _listed(self) -> list[Any]:
        """The names of the files in the folder's index, if it has one."""
        return list(self.weight_map(self.index).values()) if self.index.is_file() else []

    def _mhc_shards(self, index: Path) -> list[Path]:
        file_names = self.weight_map(index)
        listed = (file_names[name] for name in known_names(file_names, self.rename).values())
        # Links are followed, because a model hub's cache is made of them.
        return sorted({path_named_in(index, name, follow_links=True) for name in listed})

    def _merged(self, files: list[Path]) -> Source:
        tensors = {file: self.open(file) for file in files}
        return _merge_files(tensors, Config.from_json(self.folder / "config.json"), self.rename)

    def _files(self, suffix: str) -> list[Path]:
        files = self.folder.glob(f"*.{suffix}")
        return sorted(file for file in files if not file.name.startswith("."))


def _weight_map(index: Path) -> dict[str, Any]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise FileError(f"{index}: expected a weight_map from tensor names to files")
    return {printable(name): file for name, file in weight_map.items()}


def _ambiguous(one: object, other: object) -> FileError:
    return FileError(f"mHC tensors are in both {one} and {other}; name one file")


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


def _open_gguf(files: list[Path], rename: Rename | None) -> Source:
    """Open the one GGUF model among `files` that has mHC tensors, with all of its shards."""
    opened = {file: open_gguf(file) for file in files}
    # Only a model's first shard has its metadata. Its folder may hold other files, such as mmproj.
    holders = [file for file in files if known_names(opened[file].tensors, rename)]
    shards = _with_all_shards(holders[:1] or files[:1])
    if others := [file for file in holders if file not in shards]:
        raise _ambiguous(shards[0], others[0])
    metadata = opened[shards[0]].metadata
    if (count := metadata.get("split.count") or len(shards)) != len(shards):
        raise FileError(
            f"{shards[0]}: is one of {count} shards, but found {len(shards)}. Their names must end "
            f"as in -00001-of-{count:0>5}.gguf"
        )
    stored = [name for file in shards for name in opened[file].tensors]
    config = Config.from_gguf(shards[0], metadata, stored)
    source = _merge_files({file: opened[file].tensors for file in shards}, config, rename)

    # Some converters count a draft model's blocks in block_count, and others do not. Such a block
    # comes last, and has "nextn" tensors or no mHC ones.
    blocks, drafts = config.blocks(), config.values.get("nextn_predict_layers")
    if blocks and isinstance(drafts, int):
        for block in range(max(blocks - drafts, 1), blocks):
            has_nextn = any(name.startswith(f"blk.{block}.nextn.") for name in stored)
            if has_nextn or block >= count_blocks(source.names):
                config.values["num_hidden_layers"] = block
                break
    return source


def _with_all_shards(files: list[Path]) -> list[Path]:
    """Add the other shards of each file's set, and raise if one is missing."""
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
