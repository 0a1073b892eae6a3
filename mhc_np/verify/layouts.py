"""Tensors as people save them: under other names, and in other shapes."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mhc_np.arrays import Shape
from mhc_np.verify.operations import Operation, has_tokens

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
}
_ONLY_OUTPUT = "out output"


class Sizes(NamedTuple):
    tokens: int
    n: int
    width: int


def match_names(
    op: Operation, wanted: Collection[str], stored: Collection[str], mapping: Mapping[str, str]
) -> dict[str, str]:
    """From each wanted name that can be found to the name under which it is stored."""
    free = [name for name in stored if name not in mapping.values()]
    found = {}
    for name in wanted:
        if name in mapping:
            if mapping[name] not in stored:
                raise ValueError(
                    f"{name} is mapped to {mapping[name]}, which is not among: {_some(stored)}"
                )
            found[name] = mapping[name]
            continue
        prefix = "grad_" if name.startswith("grad_") else ""
        base = name.removeprefix(prefix)
        words = f"{base} {_ALIASES.get(base, '')}"
        words += f" {_ONLY_OUTPUT}" if (base,) == op.forward_outputs else ""
        candidates = [s for s in free if s.lower() in {prefix + word for word in words.split()}]
        if len(candidates) > 1:
            raise ValueError(
                f"{' and '.join(candidates)} could each be {name}; map {name} to one of them"
            )
        found.update({name: candidates[0]} if candidates else {})
    return found


def require(
    op: Operation, found: Collection[str], stored: Collection[str], needed: Collection[str] = ()
) -> None:
    """By default, all the inputs are needed."""
    if missing := [name for name in needed or op.inputs if name not in found]:
        raise ValueError(
            f"{op.name} needs {', '.join(missing)}, which is not among: {_some(stored)}; "
            "map it to the name that it has"
        )


def infer_sizes(op: Operation, shapes: Mapping[str, Shape]) -> Sizes:
    """The one reading of the first input with which every other shape agrees."""
    first = op.forward_inputs[0]
    readings = _readings(op, shapes)
    if not readings:
        layouts = {"x": "(..., n, C)", "mixes": "(..., n² + 2n)", "logits": "(..., n, n)"}
        layout = "(..., H)" if "simplex" in op.stages else layouts[first]
        raise ValueError(f"{first}: expected shape {layout}, got {shapes[first]}")
    complaints = {sizes: _complaints(op, shapes, sizes) for sizes in readings}
    fitting = [sizes for sizes in readings if not complaints[sizes]]
    if not fitting:
        raise ValueError(min(complaints.values(), key=len)[0])
    # A lone 4 × 4 is surely one matrix, but 16 × 16 may be sixteen flattened ones.
    if first == "logits" and len(fitting) > 1 and len(shapes[first]) == 2 and fitting[0].n > 4:
        one, many = ((sizes.tokens, sizes.n, sizes.n) for sizes in fitting)
        raise ValueError(f"logits: the shape {shapes[first]} may mean {one} or {many}; reshape it")
    return fitting[0]


def is_shared(op: Operation, name: str, shape: Shape, sizes: Sizes) -> bool:
    """Whether it holds one set of coefficients for all the tokens, as a static layer's does."""
    trailing = op.trailing_shape(name, sizes.n, sizes.width)
    is_coefficient = name in op.inputs and name.startswith(("h_", "previous_"))
    return is_coefficient and not op.is_backward and math.prod(shape) == math.prod(trailing)


def _readings(op: Operation, shapes: Mapping[str, Shape]) -> list[Sizes]:
    """With the axes apart first, and then joined."""
    shape = shapes[op.forward_inputs[0]]
    if not shape or shape[-1] == 0:
        return []
    last, size = shape[-1], math.prod(shape)
    if "simplex" in op.stages:
        return [Sizes(size // last, 1, last)]
    if "x" not in shapes:
        n = math.isqrt(last + 1) - 1 if "mixes" in shapes else math.isqrt(last)
        apart = (
            [Sizes(size // last**2, last, 1)]
            if "logits" in shapes and shape[-2:] == (last, last)
            else []
        )
        joined = n and last == (n * (n + 2) if "mixes" in shapes else n * n)
        return apart + ([Sizes(size // last, n, 1)] if joined else [])

    counts = [length for name, s in shapes.items() if name.startswith("h_") for length in s[:-3:-1]]
    if "bias" in shapes:
        m = math.prod(shapes["bias"])
        counts.insert(0, m if op.base == "head" else math.isqrt(m + 1) - 1)
    apart = (
        [Sizes(size // (last * shape[-2]), shape[-2], last)] if len(shape) > 1 and shape[-2] else []
    )
    return apart + [Sizes(size // last, n, last // n) for n in counts if n and last % n == 0]


def _complaints(op: Operation, shapes: Mapping[str, Shape], sizes: Sizes) -> list[str]:
    complaints, leading_of = [], {}
    first = op.forward_inputs[0]
    context = f"to go with {first} {shapes[first]}"
    for name, shape in shapes.items():
        trailing = op.trailing_shape(name, sizes.n, sizes.width)
        if not has_tokens(name):
            if essential(shape) != essential(trailing):
                hint = "; transpose it" if essential(shape) == trailing[::-1] else ""
                complaints.append(f"{name}: expected shape {trailing} {context}, got {shape}{hint}")
            continue
        leading = _leading(essential(shape), essential(trailing), sizes.tokens)
        if leading is not None:
            leading_of[name] = leading
        elif not is_shared(op, name, shape, sizes):
            complaints.append(
                f"{name}: expected shape {(sizes.tokens, *trailing)} {context}, got {shape}"
            )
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


def _leading(shape: Shape, trailing: Shape, tokens: int) -> Shape | None:
    for form in (trailing, essential((math.prod(trailing),))):
        leading = shape[: len(shape) - len(form)]
        if leading + form == shape and math.prod(leading) == tokens:
            return leading
    return None


def essential(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:12]) + (", ..." if len(names) > 12 else "") or "nothing"
