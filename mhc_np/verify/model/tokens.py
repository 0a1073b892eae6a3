"""A trace's tensors, token by token: which tokens each has, and which call computed them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.files.tensors import StoredTensor
from mhc_np.verify.files.recording import as_float_tensor
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.model.trace import Trace, count_tokens

_TOKENS_AT_ONCE = 32  # few, so that a chunk is small at a real width


class Tokens:
    """Reads a trace's tensors by token, whichever shapes they were stored in.

    `leading` is the shape of the token axes, and `call` has each token's call, if that is known.
    """

    def __init__(self, trace: Trace, dtype: str, n: int, width: int) -> None:
        self.trace, self.dtype, self.n, self.width = trace, dtype, n, width
        first = self._stored(f"layers.{trace.layers[0]}.x")
        self.count = count_tokens(first, n * width)
        self.leading: Shape = first.shape[:-2]
        if math.prod(self.leading) != self.count:
            self.leading = (self.count,)
        self.call = self._integers("call") if "call" in trace else None
        if self.call is not None and len(self.call) != self.count:
            raise ValueError(
                f"call: expected a number for each of {self.count} tokens, got {len(self.call)}"
            )

    def tensor(self, name: str) -> StoredTensor:
        """The tensor with all tokens. Any that the exit lacks are filled in: see `present`."""
        tensor, positions = self._stored(name), self._positions(name)
        if positions is None:
            return tensor
        rows = tensor.read_all().reshape(len(positions), -1)
        each, row_of = rows.shape[1], np.full(self.count, -1)
        row_of[positions] = np.arange(len(positions))
        # A token that the exit leaves out has no gradient. Its other values need only be finite.
        filler = np.full((1, each), 0 if ".grad_" in name else 1, rows.dtype)
        rows = np.concatenate([rows, filler])  # last, where the -1 in `row_of` finds it

        def read(start: int, stop: int) -> Array:
            first = start // each
            values = rows[row_of[first : -(-stop // each)]].ravel()
            return values[start - first * each : stop - first * each]

        return replace(tensor, shape=(*self.leading, *self._shape(name)), read=read)

    def present(self, *names: str) -> Array:
        """A mask of the tokens that all of these tensors have."""
        mask = np.ones(self.count, bool)
        for positions in map(self._positions, names):
            if positions is not None:
                mask &= np.isin(np.arange(self.count), positions)
        return mask

    def rows(self, name: str, at: Array) -> Array:
        """Read the tokens at these positions."""
        tensor, shape = self.tensor(name), self._shape(name)
        each = math.prod(shape)
        if count_tokens(tensor, each) != self.count:
            raise ValueError(
                f"{tensor.origin}: expected {self.count} tokens like the first layer, got the "
                f"shape {tensor.shape}"
            )
        # Consecutive tokens are read at once.
        runs = [run for run in np.split(at, np.flatnonzero(np.diff(at) != 1) + 1) if len(run)]
        values = [tensor.read(int(run[0]) * each, int(run[-1] + 1) * each) for run in runs]
        return np.concatenate([np.empty(0), *values]).reshape(-1, *shape)

    def chunks(self, mask: Array | None = None) -> Iterator[Array]:
        """Yield the positions of the tokens in the mask, or of all, a few at a time."""
        positions = np.arange(self.count) if mask is None else np.flatnonzero(mask)
        for start in range(0, len(positions), _TOKENS_AT_ONCE):
            yield positions[start : start + _TOKENS_AT_ONCE]

    def finite(self, name: str) -> Array:
        """A mask of the tokens that hold no NaN and no infinity."""
        mask = np.ones(self.count, bool)
        for at in self.chunks():
            mask[at] = ~by_row(~np.isfinite(self.rows(name, at)))
        return mask

    def _shape(self, name: str) -> Shape:
        """The shape that one token has in this tensor."""
        n, tensor = self.n, name.rpartition(".")[2].removeprefix("grad_")
        streams = n, self.width
        shapes = {"x": streams, "x_next": streams, "h_pre": (n,), "h_post": (n,), "h_res": (n, n)}
        return shapes.get(tensor, (self.width,))

    def _stored(self, name: str) -> StoredTensor:
        """The trace's tensor as floats, with flattened streams given their two axes again."""
        tensor, shape = as_float_tensor(self.trace[name], self.dtype), self._shape(name)
        is_flat = shape == (self.n, self.width) and tensor.shape[-1:] == (math.prod(shape),)
        if is_flat and tensor.shape[-2:] != shape:
            return replace(tensor, shape=(*tensor.shape[:-1], *shape))
        return tensor

    def _positions(self, name: str) -> Array | None:
        """The positions of the tokens that a tensor has, or None if it has all.

        Engines compute the exit only for the tokens whose logits they need.
        """
        if not name.startswith("exit."):
            return None
        tensor = self._stored(name)
        count = count_tokens(tensor, math.prod(self._shape(name)))
        if "exit.positions" in self.trace:
            stated = self._integers("exit.positions")
            if len(np.unique(stated[(stated >= 0) & (stated < self.count)])) != len(stated):
                raise ValueError(
                    f"exit.positions: expected distinct tokens from 0 to {self.count - 1}, got "
                    f"{stated[:8].tolist()}"
                )
            if count == len(stated) > 0:
                return stated
        if count == self.count:
            return None
        # Guess by the count: the very last token, the last of each sequence, or of each call.
        positions = np.arange(self.count)
        lasts = [positions[-1:], positions.reshape(self.leading or 1)[..., -1:].ravel()]
        if self.call is not None:
            lasts.append(np.flatnonzero(np.diff(self.call, append=np.inf)))
        if "exit.positions" not in self.trace:
            for last in lasts:
                if len(last) == count:
                    return last
        raise ValueError(
            f"{tensor.origin}: expected {self.count} tokens like the first layer, or the last of "
            f"each sequence or call, or those of exit.positions; got the shape {tensor.shape}"
        )

    def _integers(self, name: str) -> Array:
        values = self.trace[name].read_all().ravel()
        if values.dtype.kind not in "iuf" or not (
            np.isfinite(values).all() and (values == np.rint(values)).all()
        ):
            raise ValueError(f"{name}: expected integers, got {values[:4].tolist()}")
        return values.astype(int)
