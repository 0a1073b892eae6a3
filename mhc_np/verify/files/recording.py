"""Reading the stored inputs and outputs of one op as observations."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_float, quiet
from mhc_np.files.tensors import StoredTensor, in_memory, widen_bfloat16
from mhc_np.verify.bounds.precision import FORMATS, HALF_TYPES
from mhc_np.verify.files import shapes
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.judge.repeated_tokens import observe_repeated, without_signs
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.spec.inputs import Order
from mhc_np.verify.spec.operations import SPLIT_K, STATES_FIRST, has_tokens, is_gradient
from mhc_np.verify.spec.variant import Variant, rounding_placements, type_name

CHUNK_VALUES = 2**19  # of the streams, that are read and judged at a time
_COST_OF_A_LOGIT = 8  # in such values, because each res logit is probed
_LARGEST_ABSENT_TOKEN = 2**22  # values; with no tokens, no data bounds the sizes in a header


class Recording:
    """The stored tensors of one call of an op, which are read on demand.

    `tensors` are under the op's own names, and `stored_as` gives those that they came with. The
    sizes come from their shapes. The variant takes its types from them too, unless `dtype` is
    given.
    """

    def __init__(
        self,
        variant: Variant,
        tensors: Mapping[str, StoredTensor],
        stored_as: Mapping[str, str],
        dtype: Any,
    ) -> None:
        op, dtype = variant.op, None if dtype is None else type_name(dtype)
        self.tensors = {
            name: _tokens_first(name, as_float_tensor(t, dtype)) for name, t in tensors.items()
        }
        if "down" in tensors and len(tensors["down"].shape) == 2:
            variant = variant.changed({"rank": tensors["down"].shape[0]})
        self.stored_as = stored_as
        first = self.tensors[op.forward_inputs[0]]
        self.variant = variant.changed({"dtype": dtype or first.type_name})
        if "bias" in tensors and variant.precision.parameter_dtype is None:
            stored_type = self.tensors["bias"].type_name
            if stored_type in HALF_TYPES:  # and so their gradients are too
                self.variant = self.variant.changed({"parameter_dtype": stored_type})
        self.variant = self.variant.changed(rounding_placements(self.variant)[0])

        given_shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        self.sizes = shapes.infer_sizes(variant, given_shapes)
        tokens, n, width = self.sizes
        if tokens == 0 and n * max(n, width) > _LARGEST_ABSENT_TOKEN:
            raise ValueError(f"{first.origin}: expected some tokens, got the shape {first.shape}")
        self.outputs = [name for name in op.all_outputs if name in tensors]
        # For the report: each tensor that was found under another name or shape.
        self.read_as = [
            f"{stored_as[name]} {shape} as {name} {variant.shape_of(name, self.sizes)}"
            for name, shape in given_shapes.items()
            if stored_as[name] != name or shape != variant.shape_of(name, self.sizes)
        ]
        res = variant.layout(n).res
        probed = res.stop - res.start if variant.has_res_logits else 0
        self._step = max(CHUNK_VALUES // (n * width + _COST_OF_A_LOGIT * probed), 1)
        self.chunk_count = max(-(-tokens // self._step), 1)
        self.fits_in_a_chunk = self.chunk_count == 1

    def chunks(self, case: str) -> Iterator[Observation]:
        """Read the call a few tokens at a time, and leave out those that are padding."""
        for start in range(0, self.chunk_count * self._step, self._step):
            stop = min(start + self._step, self.sizes.tokens)
            inputs, outputs = self._arrays(start, stop)
            kept = np.flatnonzero(~_is_padding(inputs, stop - start))
            if len(kept) < stop - start:
                inputs, outputs = (
                    {name: a[kept] if has_tokens(name) else a for name, a in arrays.items()}
                    for arrays in (inputs, outputs)
                )
            yield Observation(case, inputs, outputs, self.sizes, start + kept)

    def whole(self, case: str, stress: bool) -> Observation:
        """Read the call as one observation.

        If at most half its tokens are distinct, as in the large vectors, each is kept only once.
        """
        tokens = self.sizes.tokens
        inputs, outputs = self._arrays(0, tokens)
        firsts, order = _distinct_tokens(inputs)
        if 2 * len(firsts) > tokens or not tokens:
            return Observation(case, inputs, outputs, self.sizes, np.arange(tokens), stress)
        inputs = {
            n: without_signs(n, a, order, firsts) if has_tokens(n) else a for n, a in inputs.items()
        }
        observation = observe_repeated(self.variant, case, inputs, outputs, self.sizes, order)
        observation.stress = stress
        return observation

    def _arrays(self, start: int, stop: int) -> tuple[dict[str, Array], dict[str, Array]]:
        inputs = {name: self._read(name, start, stop) for name in self.variant.op.inputs}
        return inputs, {name: self._read(name, start, stop) for name in self.outputs}

    @quiet
    def _read(self, name: str, start: int, stop: int) -> Array:
        """Read the tokens from `start` to `stop`, or a whole parameter, in float64.

        Coefficients that all tokens share are repeated, and split-K parts are summed.
        """
        tensor = self.tensors[name]
        shape = self.variant.shape_of(name, self.sizes._replace(tokens=stop - start))
        if not has_tokens(name):
            return tensor.read_all().astype(np.float64).reshape(shape)
        if shapes.is_shared(self.variant, name, tensor.shape, self.sizes):
            return np.broadcast_to(tensor.read_all().astype(np.float64).reshape(shape[1:]), shape)
        each = math.prod(shape[1:])
        whole = self.sizes.tokens * each
        offsets = range(0, tensor.size, whole) if name in SPLIT_K and whole else [0]
        parts = [
            tensor.read(at + start * each, at + stop * each).astype(np.float64) for at in offsets
        ]
        return sum(parts[1:], parts[0]).reshape(shape)


def _tokens_first(name: str, tensor: StoredTensor) -> StoredTensor:
    """Move the states of a history behind its tokens. Other tensors stay as they are."""
    if name not in STATES_FIRST or len(tensor.shape) < 2:
        return tensor
    states = np.moveaxis(tensor.read_all(), 0, -2)
    return replace(in_memory(tensor.origin, states), type_name=tensor.type_name)


def _is_padding(inputs: Mapping[str, Array], rows: int) -> Array:
    """A mask of the tokens whose inputs hold NaN or infinity.

    Logits of −inf do not count, since they are masks. Nor do upstream gradients.
    """
    padding = np.zeros(rows, bool)
    for name, array in inputs.items():
        if has_tokens(name) and not is_gradient(name) and rows:
            is_mask = (array == -np.inf) & (name in ("logits", "mixes"))
            padding |= by_row(~(np.isfinite(array) | is_mask))
    return padding


def _distinct_tokens(inputs: Mapping[str, Array]) -> tuple[Array, Order]:
    """Find the distinct tokens. Return where each first comes, and the order of their copies.

    A token whose upstream gradients are all negated counts as a copy, with the sign −1.
    """
    per_token = {name: array for name, array in inputs.items() if has_tokens(name)}
    known: dict[bytes, tuple[int, int]] = {}
    firsts: list[int] = []

    def key(token: int, sign: int) -> bytes:
        parts = (a[token] * (sign if is_gradient(name) else 1) for name, a in per_token.items())
        return b"".join((part + 0.0).tobytes() for part in parts)  # which turns −0 into 0

    found = []
    for token in range(len(next(iter(per_token.values())))):
        if (own := key(token, 1)) not in known:
            known |= {key(token, -1): (len(firsts), -1)} | {own: (len(firsts), 1)}
            firsts.append(token)
        found.append(known[own])
    rows, signs = np.array(found, int).reshape(-1, 2).T
    return np.array(firsts, int), Order(rows, 1.0 * signs)


def as_float_tensor(tensor: StoredTensor, dtype: str | None) -> StoredTensor:
    """Check that a tensor holds floats. 16-bit integers are read as the bits of `dtype`."""
    if tensor.type_name in FORMATS:
        return tensor
    if tensor.type_name not in ("uint16", "int16"):
        raise ValueError(f"{tensor.origin}: expected {', '.join(FORMATS)}, got {tensor.type_name}")
    if dtype not in HALF_TYPES:
        raise ValueError(
            f"{tensor.origin}: holds {tensor.type_name}, which may be the bits of bfloat16 or of "
            "float16; give one of those as the dtype"
        )

    def read(start: int, stop: int) -> Array:
        bits = tensor.read(start, stop)
        return widen_bfloat16(bits) if dtype == "bfloat16" else bits.view(np.float16)

    return replace(tensor, type_name=dtype, read=read)


def as_stored(name: str, array: ArrayLike) -> StoredTensor:
    """Wrap an array as a stored tensor. 16-bit integers stay, as they may be the bits of floats."""
    is_bits = isinstance(array, np.ndarray) and array.dtype.name in ("uint16", "int16")
    return in_memory(name, array if is_bits else as_float(name, array))
