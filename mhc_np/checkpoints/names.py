"""Sorts a checkpoint's tensor names into the layers and the head of the main or a draft model."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from mhc_np.checkpoints.spellings import (
    FINAL_NORMS,
    HEADS,
    LAYERS,
    SUBLAYER_NORMS,
    WRAPPERS,
    Spelling,
)
from mhc_np.files.tensors import FileError
from mhc_np.printing import printable

Rename = Callable[[str], str | None]
ModuleNames = dict[str, list[str]]  # for each parameter of a module, the names of its pieces

ALL_DRAFTS = "mtp"  # the `part` that means every block of the draft model
NO_KNOWN_NAMES = (
    "found no mHC tensors: expected names like layers.0.hc_attn_fn or layers.0.attn_hc.fn. "
    "load_checkpoint translates others with names="
)
# In these, (?<![^.]) matches at the start of a name or after a dot.
_DRAFT = re.compile(r"(?<![^.])mtp(?:[._]layers)?\.(?:(\d{1,6})\.)?")
_BLOCK = re.compile(r"(?<![^.])(?:layers|blk)\.(\d{1,6})\.")
_NUMBER = re.compile(r"(?<![^.])\d{1,6}(?=\.)")
_SPELLINGS_BY_SUFFIX = {
    suffix: [other for other in LAYERS + HEADS if suffix in other.suffixes]
    for spelling in LAYERS + HEADS
    for suffix in spelling.suffixes
}
_MOST_COMPONENTS = max(name.count(".") for name in _SPELLINGS_BY_SUFFIX) + 1


class TensorGroup(NamedTuple):
    """The mHC tensors of one block, or of one head. Their names are `prefix`, then the spelling."""

    prefix: str
    spelling: Spelling
    block: int | None
    part: str | None  # "mtp.K" in draft block K, "mtp" if all draft blocks share it, else None


class ModuleIndex:
    """Finds the tensors of each layer and head among plain `names`.

    `blocks` is the config's count. A block of that number or higher belongs to the draft model.
    """

    def __init__(self, names: Collection[str], blocks: int | None) -> None:
        self._names, self._blocks = names, blocks
        groups = list(filter(None, {_group_of(n, blocks, names): 0 for n in sorted(names)}))
        self._layers = [group for group in groups if group.spelling in LAYERS]
        self._heads = [group for group in groups if group.spelling in HEADS]

    def parts(self) -> list[str | None]:
        """The parts that have layers: None for the main model, then each draft block."""
        indices = {_draft_index(group) if group.part else -1 for group in self._layers}
        return [f"{ALL_DRAFTS}.{k}" if k >= 0 else None for k in sorted(indices)]

    def layers(self, part: str | None) -> list[ModuleNames]:
        """The names of each layer's tensors, in running order."""
        chosen = [group for group in self._layers if _is_in_part(group, part)]
        if not chosen:
            raise FileError(_nothing_found_message(part, list(filter(None, self.parts()))))
        by_index: dict[int, TensorGroup] = {}
        for group in chosen:
            index = _draft_index(group) if part == ALL_DRAFTS else group.block or 0
            _check_same_model(by_index.setdefault(index, group), group)
            if _pattern(group) != _pattern(chosen[0]):
                _check_same_model(chosen[0], group)

        last, layers = max(by_index), []
        for index in range(self._blocks if self._blocks and not part else last + 1):
            group = by_index.get(index) or _renumbered(by_index[last], index - last)
            layers += [self._module(group, sublayer) for sublayer in group.spelling.sublayers]
        return layers

    def head(self, part: str | None) -> ModuleNames | None:
        """The names of the head's tensors, or None if it has none. Draft blocks may share one."""
        if part == ALL_DRAFTS:  # the whole draft model ends in its last block's head
            part = self.parts()[-1]
        chosen = [group for group in self._heads if group.part == part]
        if part and not chosen:
            chosen = [group for group in self._heads if group.part == ALL_DRAFTS]
        for group in chosen:
            _check_same_model(chosen[0], group)
        return self._module(chosen[0], "") if chosen else None

    def _module(self, group: TensorGroup, sublayer: str) -> ModuleNames:
        """The names of one module's tensors. Raises if any of them is missing."""
        start = group.prefix + group.spelling.stem.format(sublayer)
        wanted = {
            parameter: [start + ending for ending in endings]
            for parameter, endings in group.spelling.endings.items()
        }
        for name in pieces_of(wanted):
            if name not in self._names:
                raise FileError(f"the tensor {name} is missing")
        return wanted


def pieces_of(module: ModuleNames) -> list[str]:
    return [name for pieces in module.values() for name in pieces]


def stem_of(module: ModuleNames) -> str:
    """How the name of any tensor in this module begins, even of one that we do not know."""
    pieces = pieces_of(module)
    shared, group = os.path.commonprefix(pieces), _group_of(pieces[0])  # noqa: RUF071  (no paths)
    return shared[: shared.rindex(".") + 1] if group and "." in group.spelling.stem else shared


def layer_name(index: int) -> str:
    """The name of a layer in reports: 0.attn, 0.ffn, 1.attn, ... for the indices 0, 1, 2, ..."""
    return f"{index // 2}.{'ffn' if index % 2 else 'attn'}"


def known_names(stored: Iterable[str], rename: Rename | None) -> dict[str, str]:
    """Pick out the mHC tensors: a map from each one's plain name to its name in the file."""
    known: dict[str, str] = {}
    for plain, name in plain_names(stored, rename):
        if _group_of(plain) and known.setdefault(plain, name) != name:
            raise FileError(f"the tensors {known[plain]} and {name} both stand for {plain}")
    return known


def plain_names(stored: Iterable[str], rename: Rename | None) -> Iterator[tuple[str, str]]:
    """Yield (plain name, stored name) for each tensor that `rename` does not skip."""
    for name in stored:
        renamed = name if rename is None else rename(name)
        if renamed is None:
            continue
        if not isinstance(renamed, str):
            raise TypeError(f"names: expected a name or None for {name!r}, got {renamed!r}")
        components = printable(renamed).removesuffix(".weight").split(".")
        yield ".".join(word for word in components if word not in WRAPPERS), name


def norm_names(layer: ModuleNames, at_exit: bool, is_draft: bool) -> list[str]:
    """The names under which to look for the weight of the norm before this layer's sublayer.

    With `at_exit`, they are those of the final norm after this layer instead.
    """
    name = pieces_of(layer)[0]
    group = _group_of(name)
    if group is None:
        return []
    if at_exit:  # a draft block has its own final norm, and the main model's is outside its blocks
        prefix = group.prefix if is_draft else _BLOCK.split(group.prefix)[0]
        return [prefix + norm for norm in FINAL_NORMS]
    first = group.prefix + group.spelling.stem.format(group.spelling.sublayers[0])
    return [group.prefix + norm for norm in SUBLAYER_NORMS[not name.startswith(first)]]


def count_blocks(names: Collection[str]) -> int:
    """The number of blocks that are numbered as the main model's, up to the last with mHC."""
    groups = filter(None, map(_group_of, names))
    return 1 + max((g.block for g in groups if g.block is not None and not g.part), default=-1)


def check_part(part: object) -> None:
    if part is not None and not (isinstance(part, str) and re.fullmatch(r"mtp(\.\d+)?", part)):
        error = ValueError if isinstance(part, str) else TypeError
        raise error(f"part: expected 'mtp', or 'mtp.K' for draft block K, got {part!r}")


def _group_of(
    name: str, blocks: int | None = None, others: Collection[str] = ()
) -> TensorGroup | None:
    """The group of the tensor with this plain name, or None if it is not an mHC tensor.

    Of the spellings that share the name, it gets the one that explains the most `others`.
    """
    components = name.split(".")
    candidates = (".".join(components[-count:]) for count in range(_MOST_COMPONENTS, 0, -1))
    suffix = next(filter(_SPELLINGS_BY_SUFFIX.__contains__, candidates), None)
    if suffix is None:
        return None
    prefix = name.removesuffix(suffix)
    spelling = max(
        _SPELLINGS_BY_SUFFIX[suffix], key=lambda s: sum(prefix + n in others for n in s.suffixes)
    )
    draft = _DRAFT.search(prefix)
    numbers = _BLOCK.findall(prefix, draft.end() if draft else 0)
    block = int(numbers[-1]) if numbers else None
    if draft:
        part = f"{ALL_DRAFTS}.{int(draft[1])}" if draft[1] else ALL_DRAFTS
        return TensorGroup(prefix, spelling, block, part)
    if block is None:
        return TensorGroup(prefix, spelling, None, None) if spelling in HEADS else None
    if blocks and block >= blocks:
        return TensorGroup(prefix, spelling, None, f"{ALL_DRAFTS}.{block - blocks}")
    return TensorGroup(prefix, spelling, block, None)


def _is_in_part(group: TensorGroup, part: str | None) -> bool:
    if group.part is None or part is None:
        return group.part == part
    return part in (ALL_DRAFTS, f"{ALL_DRAFTS}.{_draft_index(group)}")


def _draft_index(group: TensorGroup) -> int:
    return int(str(group.part).partition(".")[2] or 0)


def _pattern(group: TensorGroup) -> tuple[str, Spelling]:
    """A group's prefix without its numbers, and its spelling. All blocks of a model share these."""
    return _NUMBER.sub("", group.prefix), group.spelling


def _renumbered(group: TensorGroup, distance: int) -> TensorGroup:
    """The group `distance` blocks after this one, so that an error can name a missing block."""
    *_, number = _NUMBER.finditer(group.prefix)
    before, after = group.prefix[: number.start()], group.prefix[number.end() :]
    return group._replace(prefix=f"{before}{int(number[0]) + distance}{after}")


def _check_same_model(first: TensorGroup, second: TensorGroup) -> None:
    if first != second:
        one, other = (g.prefix + g.spelling.stem.format("*") + "*" for g in (first, second))
        raise FileError(
            f"found the tensors of more than one model: {one} and {other}. Skip one with names="
        )


def _nothing_found_message(part: str | None, drafts: list[str]) -> str:
    if drafts:
        asked = f"the part {part}" if part else "the main model"
        return f"found no mHC tensors of {asked}, but some of the parts {', '.join(drafts)}"
    if part:
        return f"found no mHC tensors of the part {part}, or of any draft model"
    return NO_KNOWN_NAMES
