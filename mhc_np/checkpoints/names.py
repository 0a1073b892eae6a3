"""The names under which checkpoints store the mHC tensors."""

import re
from collections.abc import Collection
from typing import NamedTuple

from mhc_np.files.tensors import FileError

_PARTS = "fn", "base", "scale"  # our weight, bias and scale
_DRAFT_MODEL = re.compile(r"(^|\.)mtp\.")  # multi-token prediction, which is no part of the stack


class Spelling(NamedTuple):
    """A name, after any prefix. `mlp` is its word for a block's second sublayer."""

    template: str
    mlp: str = "ffn"

    def match(self, name: str) -> re.Match[str] | None:
        pattern = self.template.replace(".", r"\.").format(
            block=r"(?P<block>\d{1,6})",
            sublayer=f"(?:attn|{self.mlp})",
            part=f"(?:{'|'.join(_PARTS)})",
        )
        return re.fullmatch(rf"(?P<prefix>.*\.|){pattern}", name)


_LAYERS = [
    Spelling("layers.{block}.hc_{sublayer}_{part}"),  # DeepSeek
    Spelling("layers.{block}.{sublayer}_hc.{part}"),  # transformers and MLX
    Spelling("layers.{block}.hc_{sublayer}_layer.hc_pre.hc_{part}", "mlp"),  # Hy4 in SGLang
    Spelling("layers.{block}.hc_pre.hc_{sublayer}_layer.hc_{part}", "mlp"),  # Hy4 as it is saved
    Spelling("blk.{block}.hc_{sublayer}_{part}"),  # GGUF
    Spelling("blk.{block}.hc_{sublayer}_{part}.weight"),
]
_HEADS = [
    Spelling("hc_head_{part}"),  # DeepSeek, and Hy4 after a prefix that ends in hc_head.
    Spelling("hc_head.hc_{part}"),  # transformers
    Spelling("hc_head.{part}"),  # MLX
    Spelling("output_hc_{part}"),  # GGUF
    Spelling("output_hc_{part}.weight"),
]


def is_mhc(name: str) -> bool:
    if "hc" not in name or _DRAFT_MODEL.search(name):
        return False
    return any(spelling.match(name) for spelling in _LAYERS + _HEADS)


def layer_name(index: int) -> str:
    """Layers 0, 1, 2, ... in running order are 0.attn, 0.ffn, 1.attn, ..."""
    return f"{index // 2}.{'ffn' if index % 2 else 'attn'}"


def count_blocks(names: Collection[str]) -> int:
    matches = (spelling.match(name) for spelling in _LAYERS for name in names)
    return 1 + max((int(match["block"]) for match in matches if match), default=-1)


def layer_names(names: Collection[str], blocks: int | None) -> list[list[str]]:
    """Those of each layer's weight, bias and scale, in running order."""
    spelling = _spelling_of(names, _LAYERS)
    if spelling is None:
        raise FileError(
            "found no mHC tensors: expected names like layers.0.hc_attn_fn or layers.0.attn_hc.fn"
        )
    return [
        _require(spelling, names, str(block), sublayer)
        for block in range(blocks or count_blocks(names))
        for sublayer in ("attn", spelling.mlp)
    ]


def head_names(names: Collection[str]) -> list[str]:
    return _require(_spelling_of(names, _HEADS) or _HEADS[0], names)


def _spelling_of(names: Collection[str], known: list[Spelling]) -> Spelling | None:
    """The one that these names have, with their prefix."""
    found = sorted(
        {
            spelling._replace(template=match["prefix"] + spelling.template)
            for spelling in known
            for name in names
            if (match := spelling.match(name))
        }
    )
    if len(found) > 1:
        raise FileError(
            f"found the tensors of more than one model: {found[0].template} and {found[1].template}"
        )
    return found[0] if found else None


def _require(
    spelling: Spelling, present: Collection[str], block: str = "", sublayer: str = ""
) -> list[str]:
    # Not `format`: a prefix may hold braces.
    stem = spelling.template.replace("{block}", block).replace("{sublayer}", sublayer)
    wanted = [stem.replace("{part}", part) for part in _PARTS]
    for name in wanted:
        if name not in present:
            raise FileError(f"the tensor {name} is missing")
    return wanted
