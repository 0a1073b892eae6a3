"""Which faults a user's own test would let through."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mhc_np.arrays import ArrayLike, as_float, quiet
from mhc_np.checks import check_number
from mhc_np.conventions import ConventionLike
from mhc_np.files.tensors import in_memory
from mhc_np.verify import layouts
from mhc_np.verify.comparing import Recording
from mhc_np.verify.knobs import LIMIT_ITERATIONS, Changes
from mhc_np.verify.model import values
from mhc_np.verify.operations import has_tokens
from mhc_np.verify.patterns import hazardous
from mhc_np.verify.variant import Variant, intended

_SMALLEST_TILE = 8


def audit(
    op: str,
    inputs: Mapping[str, ArrayLike],
    *,
    atol: float,
    rtol: float,
    convention: ConventionLike | None = None,
    options: Mapping[str, Any] | None = None,
) -> list[str]:
    """The names of the faults that a test with these inputs and tolerances would not notice.

    A fault is listed if some usual form of it passes ``allclose(got, want, rtol, atol)`` on every
    output. For a backward op, ``"zero_gradient"`` means that zeros would pass: the usual result
    of an upstream gradient of ones. Races, changed inputs and exceptions do not show in a test's
    inputs, so they are never listed.

    Parameters
    ----------
    op, convention, options
        As in `check`.
    inputs : dict of arrays
        As in `compare`.
    atol, rtol : float
    """
    atol, rtol = check_number("atol", atol), check_number("rtol", rtol)
    variant = intended(op, convention, "float32", options, ())
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs: expected a dict of arrays, got {type(inputs).__name__}")
    names = layouts.match_names(variant.op, variant.op.inputs, [str(name) for name in inputs], {})
    layouts.require(variant.op, names, inputs)
    tensors = {name: in_memory(key, as_float(key, inputs[key])) for name, key in names.items()}
    recording = Recording(variant, tensors, names, None)
    variant, (tokens, _, width), chunks = (
        recording.variant,
        recording.sizes,
        list(recording.chunks("")),
    )

    @quiet
    def outputs(changes: Changes) -> list[Any]:
        parts = [values(variant.changed(changes), c.inputs, variant.op.outputs) for c in chunks]
        return [
            np.concatenate([part[name] for part in parts])
            if has_tokens(name)
            else sum(part[name] for part in parts)
            for name in variant.op.outputs
        ]

    want = outputs({})

    @quiet
    def passes(got: list[Any]) -> bool:
        return all(np.allclose(a, b, rtol, atol) for a, b in zip(got, want, strict=True))

    per_token = [
        array for name, array in zip(variant.op.outputs, want, strict=True) if has_tokens(name)
    ]
    can_overflow = variant.op.stages & {"pre", "sinkhorn", "simplex"}
    structural = {
        "overflow": bool(can_overflow)
        and not any(hazardous(variant, chunk).any() for chunk in chunks),
        "tail": tokens % _SMALLEST_TILE == 0
        or (variant.op.has_width and width % _SMALLEST_TILE == 0),
        "strides": all(map(_is_contiguous, (inputs[key] for key in names.values()))),
        "batch_dependent": all(np.allclose(np.roll(a, 1, 0), a, rtol, atol) for a in per_token),
        "zero_gradient": variant.op.is_backward and passes([0.0] * len(want)),
    }
    slipping = [name for name, changes in _usual_faults(variant) if passes(outputs(changes))]
    return list(dict.fromkeys(slipping + [name for name, slips in structural.items() if slips]))


def _usual_faults(variant: Variant) -> Iterator[tuple[str, Changes]]:
    op, rules = variant.op, variant.convention
    if "residual" in op.stages:
        yield "transposed", {"transpose": not rules.transpose}
    elif "sinkhorn" in op.stages:
        yield "transposed", {"result_transposed": True}
    if "sinkhorn" in op.stages:
        yield "iterations", {"iterations": rules.iterations - 1 or 2}
        yield "order", {"first": "row" if rules.first == "column" else "column"}
        yield "sinkhorn_eps", {"eps": 0.0} if rules.eps else {"eps": 1e-6, "guard": "add"}
        if op.is_backward:
            yield "implicit_gradient", {"backward_iterations": LIMIT_ITERATIONS}
            yield "zero_gradient", {"backward_iterations": 0}
    if "pre" in op.stages:
        yield "pre_eps", {"pre_eps": 0.0 if rules.pre_eps else 1e-6}
    if "split" in op.stages:
        yield "post_scale", {"post_scale": rules.post_scale / 2}
        for field in ("mixes_order", "bias_order", "scale_order"):
            yield "split_order", {field: ("pre", "res", "post")}
    if "norm" in op.stages:
        yield "norm_eps", {"norm_eps": 1e-5 if rules.norm_eps == 1e-6 else 1e-6}
        yield "norm_divisor", {"square_factor": 4.0}
        yield "norm_divisor", {"summed_fraction": 0.5, "square_factor": 2.0}
    if "simplex" in op.stages and variant.method != "softmax":
        yield "softmax", {"method": "softmax"}
    yield "low_precision", {"rounded": ("h_pre", "h_post", "h_res", "weights", "logits")}
    if "pre" in op.stages:
        yield "low_precision", {"rounded": ("weight", "bias", "scale")}


def _is_contiguous(array: Any) -> bool:
    return (
        array.is_contiguous()
        if hasattr(array, "is_contiguous")
        else np.asarray(array).flags.c_contiguous
    )
