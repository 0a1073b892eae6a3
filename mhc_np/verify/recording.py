"""Reading the stored inputs and outputs of one op, with the names and shapes that people use."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, Shape, as_float, quiet
from mhc_np.files.tensors import StoredTensor, in_memory, widen_bfloat16
from mhc_np.progress import Progress
from mhc_np.reference.residuals import layouts_with
from mhc_np.verify.bounds.formats import FORMATS, HALF_TYPES
from mhc_np.verify.judge import Observation, observe_repeated, row_any, take_rows
from mhc_np.verify.manifest import some_of
from mhc_np.verify.report import in_words
from mhc_np.verify.spec.cases import USUAL_STREAMS, Case
from mhc_np.verify.spec.inputs import Order
from mhc_np.verify.spec.operations import (
    EXTRA_INPUTS,
    SPLIT_K,
    STATES_FIRST,
    Operation,
    has_tokens,
    is_gradient,
    squeezed,
)
from mhc_np.verify.spec.variant import Sizes, Variant, type_name

Names = Collection[str]

CHUNK_VALUES = 2**19  # of the streams, that are read and judged at a time
_COST_OF_A_LOGIT = 8  # in such values, because each res logit is probed
_LARGEST_ABSENT_TOKEN = 2**22  # values; with no tokens, no data bounds the sizes in a header
_ALIASES = {
    "x": "hidden_states hidden_streams streams residual",
    "y": "f_out sublayer_output",
    "weight": "fn hc_fn phi",
    "bias": "base hc_base",
    "scale": "hc_scale alpha",
    "h_pre": "pre pre_mix",
    "h_post": "post post_mix",
    "h_res": "comb comb_mix res res_mix",
    "u": "layer_input collapsed",
    "x_next": "new_residual",
    "logits": "z",
    "previous_pre": "prev_pre",
    "dots": "gemm_out_mul",
    "squares": "sqrsum gemm_out_sqrsum",
}
_ONLY_OUTPUT = "out output"  # further aliases, if the op has just one output


class Recording:
    """The stored tensors of one call of an op, under the op's own names. They are read on demand.

    The sizes come from their shapes. The variant takes its types from them too, unless `dtype` is
    given. `tokens` has the positions of those that are to be judged.
    """

    def __init__(self, variant: Variant, tensors: Mapping[str, StoredTensor], dtype: Any) -> None:
        op, dtype = variant.op, None if dtype is None else type_name(dtype)
        self.tensors = {n: _tokens_first(n, as_float_tensor(t, dtype)) for n, t in tensors.items()}
        first = self.tensors[op.forward_inputs[0]]
        variant = variant.edited(dtype=dtype or first.type_name)
        if "down" in tensors and len(tensors["down"].shape) == 2:
            variant = variant.edited(rank=tensors["down"].shape[0])
        if "bias" in tensors and self.tensors["bias"].type_name in HALF_TYPES:
            stated = variant.precision.parameter_dtype  # which their gradients have too
            variant = variant.edited(parameter_dtype=stated or self.tensors["bias"].type_name)
        self.variant = variant.placed()
        self.sizes = _infer_sizes(variant, {name: t.shape for name, t in self.tensors.items()})
        tokens, n, width = self.sizes
        if tokens == 0 and n * max(n, width) > _LARGEST_ABSENT_TOKEN:
            raise ValueError(f"{first.origin}: expected some tokens, got the shape {first.shape}")
        self.case, self.tokens = Case.recorded("dump", self.sizes), np.arange(tokens)
        self.outputs = [name for name in op.all_outputs if name in tensors]
        # The inputs in which NaN or infinity makes a token padding.
        self.telling = [name for name in op.forward_inputs if has_tokens(name)]
        probed = variant.layout(n).res.stop - variant.layout(n).res.start
        cost = n * width + _COST_OF_A_LOGIT * probed * variant.has_res_logits
        self.chunk_size = max(CHUNK_VALUES // cost, 1)

    def chunks(self) -> Iterator[Observation]:
        """Read the call a few tokens at a time. A long one shows its progress."""
        with Progress(f"checking {self.case.name}") as progress:
            for start in range(0, max(len(self.tokens), 1), self.chunk_size):
                yield self.read(self.tokens[start : start + self.chunk_size])
                progress.show(start, len(self.tokens))

    def read(self, at: Array) -> Observation:
        """Read the tokens at these positions, and leave out those that are padding."""
        inputs, outputs = self._arrays(at)
        is_kept = np.ones(len(at), bool)
        for name in self.telling:
            is_mask = (inputs[name] == -np.inf) & (name in ("logits", "mixes"))
            is_kept &= ~row_any(~(np.isfinite(inputs[name]) | is_mask))
        rows = slice(None) if is_kept.all() else is_kept
        return Observation(self.case, take_rows(inputs, rows), take_rows(outputs, rows), at[rows])

    def whole(self, name: str, stress: bool) -> Observation:
        """Read the call as one observation, of the case with that name.

        If at most half its tokens are distinct, as in the large vectors, each is kept only once.
        """
        (inputs, outputs), case = self._arrays(self.tokens), Case.recorded(name, self.sizes, stress)
        firsts, order = _distinct_tokens(inputs)
        if 2 * len(firsts) > case.tokens or not case.tokens:
            return Observation(case, inputs, outputs, self.tokens)
        return observe_repeated(self.variant, case, take_rows(inputs, firsts), outputs, order)

    def _arrays(self, at: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        inputs = {name: self._array(name, at) for name in self.variant.op.inputs}
        return inputs, {name: self._array(name, at) for name in self.outputs}

    @quiet
    def _array(self, name: str, at: Array) -> Array:
        """Read these tokens, or a whole parameter, in float64.

        Coefficients that all tokens share are repeated, and split-K parts are summed.
        """
        tensor, shape = self.tensors[name], self.variant.shape_of(name, self.sizes)
        if not has_tokens(name):
            return tensor.read_all().astype(np.float64).reshape(shape)
        if _is_shared(self.variant, name, tensor.shape, self.sizes):
            return read_tokens(tensor, np.arange(1), shape[1:]).repeat(len(at), 0)
        parts = range(tensor.size // math.prod(shape) if len(at) else 1)
        values = (read_tokens(tensor, at + k * shape[0], shape[1:]) for k in parts)
        return functools.reduce(np.add, values)


def read_tokens(tensor: StoredTensor, at: Array, shape: Shape) -> Array:
    """Read the tokens at these positions in float64, where each has this shape."""
    each = math.prod(shape)
    runs = [run for run in np.split(at, np.flatnonzero(np.diff(at) != 1) + 1) if len(run)]
    values = [tensor.read(int(run[0]) * each, int(run[-1] + 1) * each) for run in runs]
    return np.concatenate([np.empty(0), *values]).reshape(len(at), *shape)


def _tokens_first(name: str, tensor: StoredTensor) -> StoredTensor:
    """Move the states of a history behind its tokens. Other tensors stay as they are."""
    if name not in STATES_FIRST or len(tensor.shape) < 2:
        return tensor
    states = np.moveaxis(tensor.read_all(), 0, -2)
    return replace(in_memory(tensor.origin, states), type_name=tensor.type_name)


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
        advice = "which may be the bits of bfloat16 or of float16; give one of those as the dtype"
        raise ValueError(f"{tensor.origin}: holds {tensor.type_name}, {advice}")

    def read(start: int, stop: int) -> Array:
        bits = tensor.read(start, stop)
        return widen_bfloat16(bits) if dtype == "bfloat16" else bits.view(np.float16)

    return replace(tensor, type_name=dtype, read=read)


def as_stored(name: str, array: ArrayLike) -> StoredTensor:
    """Wrap an array as a stored tensor. 16-bit integers stay, as they may be the bits of floats."""
    is_bits = isinstance(array, np.ndarray) and array.dtype.name in ("uint16", "int16")
    return in_memory(name, array if is_bits else as_float(name, array))


# Names.


def names_in(label: str, arrays: Any) -> list[str]:
    """Check that the argument `label` is a dict, and return its keys."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"{label}: expected a dict of arrays, got {type(arrays).__name__}")
    return [str(name) for name in arrays]


def match_names(
    op: Operation, wanted: Names, stored: Names, mapping: Mapping[str, str]
) -> dict[str, str]:
    """Map each wanted name to the one under which it is stored, and leave out those not found.

    The user's `mapping` comes first. Otherwise the name itself or an alias matches, in upper or
    lower case.
    """
    free, found = [name for name in stored if name not in mapping.values()], dict[str, str]()
    for name in wanted:
        base = name.removeprefix("grad_")
        words = f"{base} {_ALIASES.get(base, '')} {_ONLY_OUTPUT * ((base,) == op.forward_outputs)}"
        aliases = {name.removesuffix(base) + word for word in words.split()}
        keys = [mapping[name]] if name in mapping else [s for s in free if s.lower() in aliases]
        if len(keys) > 1:
            raise ValueError(f"{in_words(keys)} could each be {name}; map {name} to one of them")
        if keys and keys[0] not in stored:
            raise ValueError(f"{name} is mapped to {keys[0]}, but there is only {some_of(stored)}")
        found |= {name: keys[0]} if keys else {}
    return found


def require_names(op: Operation, found: Names, stored: Names, needed: Names = ()) -> None:
    """Raise unless all the `needed` tensors were found. By default those are the op's inputs."""
    if missing := ", ".join(name for name in needed or op.inputs if name not in found):
        among = f"which is not among: {some_of(stored)}"
        raise ValueError(f"{op.name} needs {missing}, {among}; map it to the name that it has")


def refuse_undeclared_inputs(op: Operation, stored: Collection[str]) -> None:
    """Raise if there is a tensor, such as y_bias, whose option was not given.

    The port may well have used it, and would be judged without it.
    """
    for option in set(op.options) - set(op.own_options):
        name, _ = EXTRA_INPUTS.get(option, (option, None))
        if name in stored and name not in op.inputs:
            raise ValueError(f"there is a tensor {name}: give the option {option}, or leave it out")


# Shapes.


def _infer_sizes(variant: Variant, shapes: Mapping[str, Shape]) -> Sizes:
    """The sizes with which all the shapes agree. Raises if there are none, or it is unclear."""
    first = variant.op.forward_inputs[0]
    candidates = _candidate_sizes(variant, shapes)
    if not candidates:
        example = variant.shape_of(first, Sizes(16, USUAL_STREAMS, 64))
        example = (example[1], example[0], example[2]) if first in STATES_FIRST else example
        raise ValueError(f"{first}: expected a shape like {example}, got {shapes[first]}")
    complaints = {sizes: _complaints(variant, shapes, sizes) for sizes in candidates}
    fitting = [sizes for sizes in candidates if not complaints[sizes]]
    if not fitting:
        raise ValueError(min(complaints.values(), key=len)[0])
    # A lone 4 × 4 is surely one matrix, but 16 × 16 may be sixteen flattened ones.
    is_matrix = first == "logits" and len(shapes[first]) == 2
    if is_matrix and len(fitting) > 1 and fitting[0].n > USUAL_STREAMS:
        one, many = ((sizes.tokens, sizes.n, sizes.n) for sizes in fitting)
        raise ValueError(f"logits: the shape {shapes[first]} may mean {one} or {many}; reshape it")
    return fitting[0]


def _is_shared(variant: Variant, name: str, shape: Shape, sizes: Sizes) -> bool:
    """Whether the tensor has one set of coefficients for all tokens, as in a static layer."""
    op, trailing = variant.op, variant.shape_of(name, sizes)[1:]
    is_coefficient = name in op.inputs and name.startswith(("h_", "previous_"))
    return is_coefficient and not op.is_backward and math.prod(shape) == math.prod(trailing)


def _candidate_sizes(variant: Variant, shapes: Mapping[str, Shape]) -> list[Sizes]:
    """The sizes that the first input's shape could mean.

    Those with a separate axis for the streams come before those in which two axes are joined.
    """
    shape = shapes[variant.op.forward_inputs[0]]
    if not shape or shape[-1] == 0:
        return []
    last, size = shape[-1], math.prod(shape)
    if variant.op.is_simplex:
        return [Sizes(size // last, 1, last)]
    if "mixes" in shapes:
        return [Sizes(size // last, n, 1) for n in _streams_for(last, variant)]
    if not variant.op.has_streams:
        apart = [Sizes(size // last**2, last, 1)] if shape[-2:] == (last, last) else []
        n = math.isqrt(last)
        return apart + ([Sizes(size // last, n, 1)] if n * n == last else [])

    counts = [length for name, s in shapes.items() if name.startswith("h_") for length in s[:-3:-1]]
    if "bias" in shapes:
        counts = _streams_for(math.prod(shapes["bias"]), variant) + counts
    elif shapes.get("weight"):
        counts = _streams_for(shapes["weight"][0], variant)
    if variant.op.is_broadcast:
        return [Sizes(size // last, n, last) for n in counts if n]
    has_streams_axis = len(shape) > 1 and shape[-2] > 0
    apart = [Sizes(size // (last * shape[-2]), shape[-2], last)] if has_streams_axis else []
    return apart + [Sizes(size // last, n, last // n) for n in counts if n and last % n == 0]


def _streams_for(logits: int, variant: Variant) -> list[int]:
    """The values of n that give this many logits."""
    if variant.op.is_head:
        return [logits]
    return [layout.n for layout in layouts_with(logits, variant.convention)]


def _complaints(variant: Variant, shapes: Mapping[str, Shape], sizes: Sizes) -> list[str]:
    """Say what is wrong with each shape that does not agree with these sizes."""
    try:
        variant.layout(sizes.n)
    except ValueError as error:
        return [str(error)] * len(shapes)  # many, so that these sizes rank last
    complaints, leading_of = [], {}
    first = variant.op.forward_inputs[0]
    context = f"to go with {first} {shapes[first]}"
    for name, shape in shapes.items():
        expected = variant.shape_of(name, sizes)
        if not has_tokens(name):
            if squeezed(shape) != squeezed(expected):
                hint = "; transpose it" if squeezed(shape) == expected[::-1] else ""
                complaints.append(f"{name}: expected shape {expected} {context}, got {shape}{hint}")
            continue
        trailing = squeezed(expected[1:])
        leading = _leading_axes(squeezed(shape), trailing, sizes.tokens)
        if leading is None and name in SPLIT_K and 0 not in shape[:1]:
            leading = _leading_axes(squeezed(shape[1:]), trailing, sizes.tokens)
        if leading is not None:
            leading_of[name] = leading
        elif not _is_shared(variant, name, shape, sizes):
            complaints.append(f"{name}: expected shape {expected} {context}, got {shape}")
    several = [(name, leading) for name, leading in leading_of.items() if len(leading) > 1]
    complaints += [
        f"{name} has the leading axes {leading} and {several[0][0]} has {several[0][1]}: "
        "their tokens may be in different orders"
        for name, leading in several
        if leading != several[0][1] and len(leading) == len(several[0][1])
    ]
    if complaints and "x" in shapes and len(shapes["x"]) > 2 and shapes["x"][-1] < shapes["x"][-2]:
        complaints[0] += "; if the streams are on the last axis, swap the last two"
    return complaints


def _leading_axes(shape: Shape, trailing: Shape, tokens: int) -> Shape | None:
    """The token axes of `shape`, if it ends in `trailing` or in that flattened. Otherwise None."""
    for form in (trailing, squeezed((math.prod(trailing),))):
        leading = shape[: len(shape) - len(form)]
        if leading + form == shape and math.prod(leading) == tokens:
            return leading
    return None
