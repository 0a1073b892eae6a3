"""Sorting a checkpoint's tensor names into layers and a head, of the model or of a draft model."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from mhc_np.checkpoints.spellings import HEADS, LAYERS, WRAPPERS, Spelling
from mhc_np.files.tensors import FileError, printable

Rename = Callable[[str], str | None]
ModuleNames = dict[str, list[str]]  # for each parameter of a layer or a head, those of its pieces

ALL_DRAFTS = "mtp"  # multi-token prediction
_DRAFT = re.compile(r"(?<![^.])mtp(?:[._]layers)?\.(?:(\d{1,6})\.)?")
_BLOCK = re.compile(r"(?<![^.])(?:layers|blk)\.(\d{1,6})\.")
_NUMBER = re.compile(r"(?<![^.])\d{1,6}(?=\.)")
_BY_LAST_PARTS = {
    spelling.stem.format(sublayer) + ending: spelling
    for spelling in LAYERS + HEADS
    for sublayer in spelling.sublayers
    for endings in spelling.endings.values()
    for ending in endings
}
_MOST_PARTS = max(name.count(".") for name in _BY_LAST_PARTS) + 1


class Owner(NamedTuple):
    """A block, or whatever holds a head. `prefix` is all that comes before the spelling."""

    prefix: str
    spelling: Spelling
    block: int | None
    part: str | None  # "mtp.K" in a draft block, "mtp" in what all of those share, and else None


def layer_name(index: int) -> str:
    """Layers 0, 1, 2, ... in running order are 0.attn, 0.ffn, 1.attn, ..."""
    return f"{index // 2}.{'ffn' if index % 2 else 'attn'}"


def known_names(stored: Iterable[str], rename: Rename | None) -> dict[str, str]:
    """Pick out the mHC tensors: a map from each one's plain name to its name in the file."""
    known: dict[str, str] = {}
    for name in stored:
        renamed = name if rename is None else rename(name)
        if renamed is None:
            continue
        if not isinstance(renamed, str):
            raise TypeError(f"names: expected a name or None for {name!r}, got {renamed!r}")
        parts = printable(renamed).removesuffix(".weight").split(".")
        plain = ".".join(part for part in parts if part not in WRAPPERS)
        if _owner_of(plain, None) and known.setdefault(plain, name) != name:
            raise FileError(f"the tensors {known[plain]} and {name} both stand for {plain}")
    return known


def count_blocks(names: Collection[str]) -> int:
    owners = _owners(names, None, LAYERS)
    return 1 + max((owner.block or 0 for owner in owners if not owner.part), default=-1)


def layer_names(names: Collection[str], blocks: int | None, part: str | None) -> list[ModuleNames]:
    """The names of each layer's tensors, in running order. `blocks` is the config's count."""
    owners = _owners(names, blocks, LAYERS)
    chosen = [owner for owner in owners if _is_in(owner, part)]
    if not chosen:
        raise FileError(_nothing_found(part, {owner.part for owner in owners if owner.part}))
    by_index: dict[int, Owner] = {}
    for owner in chosen:
        index = _draft_index(owner) if part == ALL_DRAFTS else owner.block or 0
        _check_is_one(by_index.setdefault(index, owner), owner)
        if _pattern(owner) != _pattern(chosen[0]):
            _check_is_one(chosen[0], owner)

    last = max(by_index)
    layers = []
    for index in range(blocks if blocks and not part else last + 1):
        owner = by_index.get(index) or _moved(by_index[last], index - last)
        layers += [_require(names, owner, sublayer) for sublayer in owner.spelling.sublayers]
    return layers


def head_names(names: Collection[str], blocks: int | None, part: str | None) -> ModuleNames | None:
    """The names of the head's tensors, if there is one. Draft blocks may share theirs."""
    owners = _owners(names, blocks, HEADS)
    if part == ALL_DRAFTS:  # they end in the head of the last
        drafts = [owner for owner in _owners(names, blocks, LAYERS) if owner.part]
        part = max(drafts, key=_draft_index).part
    chosen = [owner for owner in owners if owner.part == part]
    if part and not chosen:
        chosen = [owner for owner in owners if owner.part == ALL_DRAFTS]
    for owner in chosen:
        _check_is_one(chosen[0], owner)
    return _require(names, chosen[0], "") if chosen else None


def check_part(part: object) -> None:
    if part is not None and not (isinstance(part, str) and re.fullmatch(r"mtp(\.\d+)?", part)):
        error = ValueError if isinstance(part, str) else TypeError
        raise error(f"part: expected 'mtp', or 'mtp.K' for draft block K, got {part!r}")


def _owners(names: Collection[str], blocks: int | None, kind: list[Spelling]) -> list[Owner]:
    owners = dict.fromkeys(_owner_of(name, blocks) for name in sorted(names))
    return [owner for owner in owners if owner and owner.spelling in kind]


def _owner_of(name: str, blocks: int | None) -> Owner | None:
    parts = name.split(".")
    candidates = (".".join(parts[-count:]) for count in range(_MOST_PARTS, 0, -1))
    last = next(filter(_BY_LAST_PARTS.__contains__, candidates), None)
    if last is None:
        return None
    prefix, spelling = name.removesuffix(last), _BY_LAST_PARTS[last]
    draft = _DRAFT.search(prefix)
    numbers = _BLOCK.findall(prefix, draft.end() if draft else 0)
    block = int(numbers[-1]) if numbers else None
    if draft:
        part = f"{ALL_DRAFTS}.{int(draft[1])}" if draft[1] else ALL_DRAFTS
        return Owner(prefix, spelling, block, part)
    if block is None:
        return Owner(prefix, spelling, None, None) if spelling in HEADS else None
    if blocks and block >= blocks:
        return Owner(prefix, spelling, None, f"{ALL_DRAFTS}.{block - blocks}")
    return Owner(prefix, spelling, block, None)


def _is_in(owner: Owner, part: str | None) -> bool:
    if owner.part is None or part is None:
        return owner.part == part
    return part in (ALL_DRAFTS, f"{ALL_DRAFTS}.{_draft_index(owner)}")


def _draft_index(owner: Owner) -> int:
    return int(str(owner.part).partition(".")[2] or 0)


def _pattern(owner: Owner) -> tuple[str, Spelling]:
    """What all the blocks of one model have in common."""
    return _NUMBER.sub("", owner.prefix), owner.spelling


def _moved(owner: Owner, distance: int) -> Owner:
    """The block that far from this one, so that a missing block can be named."""
    *_, number = _NUMBER.finditer(owner.prefix)
    before, after = owner.prefix[: number.start()], owner.prefix[number.end() :]
    return owner._replace(prefix=f"{before}{int(number[0]) + distance}{after}")


def _check_is_one(first: Owner, second: Owner) -> None:
    if first != second:
        one, other = (o.prefix + o.spelling.stem.format("*") + "*" for o in (first, second))
        raise FileError(f"found the tensors of more than one model: {one} and {other}")


def _require(present: Collection[str], owner: Owner, sublayer: str) -> ModuleNames:
    start = owner.prefix + owner.spelling.stem.format(sublayer)
    wanted = {
        parameter: [start + ending for ending in endings]
        for parameter, endings in owner.spelling.endings.items()
    }
    for pieces in wanted.values():
        for name in pieces:
            if name not in present:
                raise FileError(f"the tensor {name} is missing")
    return wanted


def _nothing_found(part: str | None, drafts: set[str]) -> str:
    if drafts:
        asked = f"the part {part}" if part else "the main model"
        return f"found no mHC tensors of {asked}, but some of the parts {', '.join(sorted(drafts))}"
    if part:
        return f"found no mHC tensors of the part {part}, or of any draft model"
    return (
        "found no mHC tensors: expected names like layers.0.hc_attn_fn or layers.0.attn_hc.fn. "
        "load_checkpoint translates others with names="
    )
