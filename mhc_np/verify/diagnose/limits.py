"""The mistake `clamp`: a port that limits some tensor, or flushes its small values to 0."""

from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.diagnose.fitting import Misfit, search_numbers
from mhc_np.verify.diagnose.records import Mistake
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.report import in_words
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.evaluation import values
from mhc_np.verify.spec.operations import gradients_of, has_channels, is_gradient
from mhc_np.verify.spec.variant import Changes, Variant

_ON_LOGITS, _ON_STREAMS = ("clamp", "cap", "floor"), ("clamp", "flush")
_ON_COEFFICIENTS = "flush", "cut-off", "floor", "cap"
_WORDS = {"z_pre": "the pre logits", "z_post": "the post logits", "z_res": "the res logits"}
# A limit must touch each wrong token. These are tried, as multiples of the one that just does.
_TIGHTER, _LARGER = (0.97, 0.7, 0.4, 0.1), (1.03, 3, 30, 1e3)
_REFINED = 3  # of the best trials
_ROUND_DIGITS = 1, 5, 2, 3, 4, 6, 8, 1.5, 2.5, 1.2, 1.6, 7, 9  # the likeliest first
_LIMITS_OF_TYPES = 65504.0, 65536.0, 2.0**-14, 2.0**-24, 448.0, 127.0, 88.0, 87.0, 64.0, 32.0


def _choices(variant: Variant) -> list[Changes]:
    op = variant.op
    made = {name for step in op.steps for name in step.makes} | set(op.forward_inputs)
    gates = [
        f"z_{part}" for part in ("pre", "post") if f"h_{part}" in made and op.has(steps.LOGITS)
    ]
    res = ["z_res"] if variant.has_res_logits else []
    coefficients: list[str] = [
        name for name in ("h_pre", "previous_pre", "h_post", "h_res", "weights") if name in made
    ]
    streams: list[str] = [name for name in ("x", "y") if name in made]
    results: list[str] = [name for name in ("u", "x_next") if name in made]
    logits = [res, gates, gates + res, *([name] for name in gates)]
    logits += [["mixes"]] if "mixes" in made else [["logits"]] if op.is_simplex else []
    upstream = list(gradients_of(op.forward_outputs))
    outgoing = [
        name
        for name in gradients_of(op.forward_inputs)
        if has_channels(name) or name == "grad_logits"
    ]
    groups: list[tuple[list[list[str]], tuple[str, ...]]] = [
        (logits, _ON_LOGITS),
        ([coefficients, *([name] for name in coefficients)], _ON_COEFFICIENTS),
        ([streams, results, *([name] for name in streams + results)], _ON_STREAMS),
        ([upstream, [name for name in upstream if has_channels(name)], outgoing], _ON_STREAMS),
    ]
    found = [(tuple(names), kind) for lists, kinds in groups for names in lists for kind in kinds]
    return [{"limited": names, "limit_kind": kind} for names, kind in dict.fromkeys(found) if names]


def _usual(variant: Variant) -> list[Changes]:
    forms = []
    if variant.has_res_logits and not variant.convention.res_clamp:
        forms.append({"limited": ("z_res",), "limit": 30.0})
    if variant.op.has(steps.PRE_GATE) and not variant.convention.gate_clamp:
        forms.append({"limited": ("z_pre",), "limit": 10.0})
    if variant.op.has_streams and variant.precision.dtype != "float16":
        forms.append({"limited": ("x",), "limit": 65504.0})
    return list(forms)


def _describe(found: Variant, intended: Variant) -> str:
    tensors = in_words([_WORDS.get(name, name) for name in found.limited])
    return {
        "clamp": f"the port clamps {tensors} to ±{found.limit:g}",
        "cap": f"the port limits {tensors} to at most {found.limit:g}",
        "floor": f"the port raises {tensors} to at least {found.limit:g}",
        "cut-off": f"the port takes {tensors} for 0 below {found.limit:g}, and where negative",
        "flush": f"the port flushes {tensors} to 0 below {found.limit:g}",
    }[found.limit_kind]


LIMIT = Mistake("clamp", _describe, choices=_choices, tuned="limit", usual=_usual)


@quiet
def fit_limit(misfit: Misfit, intended: Variant) -> Changes:
    """The tokens that are wrong bound the limit, so a few trials for each tensor are enough."""
    unlimited = misfit.current.changed({"limited": ()})
    wrong = _wrong_rows(unlimited, misfit.evidence)
    has_gradients = any(map(is_gradient, misfit.evidence[0].outputs))
    choices = [
        choice
        for choice in _choices(intended)
        # If autograd's gradients are wrong and the forward pass is right, only they are limited.
        if is_gradient(choice["limited"][0]) == has_gradients or intended.op.is_backward
    ]
    names = {name for choice in choices for name in choice["limited"]}
    tensors = [{**values(unlimited, o.inputs, names), **_upstream(o)} for o, _ in wrong]

    trials = []
    for choice in choices:
        rows = [
            np.concatenate([found[name][rows].reshape(rows.sum(), -1) for name in present], axis=1)
            for found, (_, rows) in zip(tensors, wrong, strict=True)
            if (present := [name for name in choice["limited"] if name in found])
        ]
        limits = _trial_limits(choice["limit_kind"], rows) if rows else []
        trials += (
            [min(({**choice, "limit": limit} for limit in limits), key=misfit)] if limits else []
        )
    best = sorted(trials, key=misfit)[:_REFINED]
    return min(
        (_refined(misfit, trial) for trial in best if misfit(trial) < misfit({})),
        key=misfit,
        default={},
    )


def _wrong_rows(
    variant: Variant, evidence: Sequence[Observation]
) -> list[tuple[Observation, Array]]:
    found = []
    for observation in evidence:
        failures = [
            f for f in observation.summary(variant).failures if len(f.wrong) == observation.rows
        ]
        if failures:
            found.append((observation, np.any([by_row(f.wrong) for f in failures], axis=0)))
    return found


def _upstream(observation: Observation) -> dict[str, Array]:
    return {name: array for name, array in observation.inputs.items() if is_gradient(name)}


def _trial_limits(kind: str, rows: list[Array]) -> list[float]:
    if kind in ("clamp", "cap"):
        edge = min((np.abs(a) if kind == "clamp" else a).max(1).min() for a in rows)
        return [edge * factor for factor in _TIGHTER] if 0 < edge < np.inf else []
    sizes = [np.abs(a) for a in rows] if kind == "flush" else rows
    if kind != "floor":
        sizes = [np.where(a == 0, np.inf, a) for a in sizes]
    edge = max(a.min(1).max() for a in sizes)
    if not np.isfinite(edge):
        return []
    return [edge * factor for factor in (_LARGER if edge > 0 else (*_TIGHTER, 0))]


def _refined(misfit: Misfit, trial: Changes) -> Changes:
    """Many limits may fit alike, and then the roundest is the likeliest."""
    sign, size = float(np.sign(trial["limit"])) or 1.0, abs(float(trial["limit"]))

    def score(limit: float) -> float:
        return misfit({**trial, "limit": sign * limit})

    reach = 4 if trial["limit_kind"] in ("clamp", "cap") or sign < 0 else 30
    decades = [10.0**k for k in range(-20, 20) if size / reach / 10 < 10.0**k < size * reach]
    likely = [float(f"{digits * decade:g}") for digits in _ROUND_DIGITS for decade in decades]
    likely = [
        limit for limit in (*likely, *_LIMITS_OF_TYPES) if size / reach <= limit <= size * reach
    ]
    best = min([*likely, size], key=score)
    return {**trial, "limit": sign * search_numbers(score, best / 1.5, best, best * 1.5)}
