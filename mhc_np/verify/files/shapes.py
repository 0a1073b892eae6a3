"""Inferring the sizes of a call from the shapes in which people save its tensors."""

import math
from collections.abc import Mapping

from mhc_np.arrays import Shape
from mhc_np.reference.residuals import layouts_with
from mhc_np.verify.spec.cases import USUAL_STREAMS
from mhc_np.verify.spec.operations import SPLIT_K, has_tokens, squeezed
from mhc_np.verify.spec.variant import Sizes, Variant


def infer_sizes(variant: Variant, shapes: Mapping[str, Shape]) -> Sizes:
    """The sizes with which all the shapes agree. Raises if there are none, or it is unclear."""
    first = variant.op.forward_inputs[0]
    candidates = _candidate_sizes(variant, shapes)
    if not candidates:
        layouts = {
            "x": "(..., C)" if variant.op.is_broadcast else "(..., n, C)",
            "history": "(H, ..., C)",
            "mixes": "(..., m)",
            "logits": "(..., n, n)",
        }
        layout = "(..., H)" if variant.op.is_simplex else layouts[first]
        raise ValueError(f"{first}: expected shape {layout}, got {shapes[first]}")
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


def is_shared(variant: Variant, name: str, shape: Shape, sizes: Sizes) -> bool:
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
        elif not is_shared(variant, name, shape, sizes):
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
