"""`TracedOp`: one op of a traced model, with the port's own inputs and outputs for it."""

import copy
from collections.abc import Iterator, Mapping

import numpy as np

from mhc_np.arrays import Array
from mhc_np.files.tensors import StoredTensor
from mhc_np.verify.files.recording import Recording
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Variant


class TracedOp(Recording):
    """A recording of an op of layer k, or of the exit if k is the model's depth."""

    def __init__(self, k: int, variant: Variant, tensors: Mapping[str, StoredTensor]) -> None:
        super().__init__(
            variant, tensors, {name: name for name in tensors}, variant.precision.dtype
        )
        self.k = k
        self.kept: Array | None = None  # a mask of the tokens, unless all are judged

    @property
    def sums(self) -> list[str]:
        """The outputs that are sums over the tokens."""
        return [name for name in self.outputs if not has_tokens(name)]

    def only(self, tokens: Array | None) -> "TracedOp":
        """The op on just the tokens of a mask. If that leaves any out, the sums go too."""
        if tokens is None or tokens.all():
            return self
        part = copy.copy(self)
        part.kept = tokens if self.kept is None else tokens & self.kept
        part.outputs = [name for name in self.outputs if has_tokens(name)]
        return part

    def under(self, variant: Variant) -> "TracedOp":
        """The same tensors, to be judged against another variant."""
        other = copy.copy(self)
        other.variant = variant
        return other

    def chunks(self, case: str) -> Iterator[Observation]:
        for chunk in super().chunks(case):
            if self.kept is None:
                yield chunk
            else:
                yield chunk.part(chunk.outputs, np.flatnonzero(self.kept[chunk.positions]))
