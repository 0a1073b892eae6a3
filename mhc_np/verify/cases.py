"""The named test cases. Changing what any of them generates needs a new `CASES_VERSION`."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.checks import check_choice, check_integer
from mhc_np.verify.operations import gradients_of, has_tokens
from mhc_np.verify.precision import FORMATS
from mhc_np.verify.variant import Variant, as_list

CASES_VERSION = 1


@dataclass(frozen=True)
class Case:
    name: str
    needs: str = ""  # stages, of which the operation must have one
    tokens: int = 16
    n: int = 4
    width: int = 32
    magnitudes: tuple[float, float] = (1, 1)  # of the first token and the last
    y_magnitude: float = 1
    projection: float = 1  # the deviation of weight @ v / r
    deviation: float = 4  # of the res logits
    offset: float = 0  # of the res logits
    gates: tuple[float, float] = (-2, 2)  # the range of the gates' biases
    pattern: str = ""
    apart: bool = False  # each channel is 0 in all but one of the streams and y
    stress: bool = False
    skip: str = ""  # why it cannot run


_LOGITS = "sinkhorn simplex"
_CASES = [
    Case("mild", deviation=0.5),
    Case("wide_logits", _LOGITS, deviation=6, apart=True),
    Case("very_wide_logits", _LOGITS, deviation=12),
    Case("trained_like", "pre sinkhorn", pattern="trained", magnitudes=(0.1, 1e3)),
    Case("near_identity", "sinkhorn", pattern="identity", deviation=0.5),
    Case("bias_only", "pre", projection=1e-4, deviation=1),
    Case("low_column", "sinkhorn", pattern="low_column", apart=True),
    Case("low_row", "sinkhorn", pattern="low_row", apart=True),
    Case("small_gates", "pre", gates=(-19, -11), y_magnitude=1e3, apart=True),
    Case("offset_up", _LOGITS, offset=100, deviation=2),
    Case("offset_down", _LOGITS, offset=-100, deviation=2),
    Case("ties", "simplex", pattern="ties", deviation=1),
    Case("zero_token", "mixing", pattern="zero"),
    Case("tiny_tokens", "norm", magnitudes=(1e-12, 1e-1), y_magnitude=0),
    Case("huge_tokens", "mixing", magnitudes=(1e2, 2e4), y_magnitude=1e3),
    Case("mixed_norms", "mixing", magnitudes=(1e-3, 1e3)),
    *(Case(f"tokens_{count}", tokens=count) for count in (0, 1, 3, 31, 33, 63, 65, 129)),
    *(Case(f"width_{width}", "mixing simplex", 4, width=width) for width in (1, 7, 65, 256, 257)),
    Case("width_4096", "mixing", tokens=4, width=4096),
    Case("views"),
    Case("repeat", tokens=64),
    Case("extreme_logits", _LOGITS, deviation=100, stress=True),
    Case("masks", _LOGITS, pattern="masks", stress=True),
    Case("saturated_gates", "pre", gates=(-100, 100), stress=True),
    Case("extreme_tokens", "norm", magnitudes=(1e8, 1e12), stress=True),
    Case("offset_1e8", "simplex", offset=1e8, deviation=100, stress=True),
]


def select_cases(
    variant: Variant,
    names: Iterable[str] | None,
    streams: Iterable[int],
    widths: Iterable[int] | None,
) -> list[Case]:
    """The operation's cases, for each n. Those of an n other than 4 have names like mild-n8."""
    op = variant.op
    cases = [case for case in _CASES if not case.needs or op.stages & set(case.needs.split())]
    if widths is not None and op.has_width:
        cases = _with_widths(cases, _sizes("widths", widths))
    cases = [
        replace(case, n=n, name=case.name if n == 4 else f"{case.name}-n{n}")
        for n in ([4] if "simplex" in op.stages else _sizes("streams", streams))
        for case in cases
    ]
    if names is not None:
        known = dict.fromkeys(name for case in cases for name in (kind_of(case.name), case.name))
        wanted = {check_choice("cases", name, known) for name in as_list("cases", names)}
        cases = [case for case in cases if {case.name, kind_of(case.name)} & wanted]
    return [replace(case, skip=case.skip or _obstacle(case, variant)) for case in cases]


def kind_of(name: str) -> str:
    return name.partition("-")[0]


@quiet
def make_inputs(case: Case, variant: Variant) -> dict[str, Array]:
    """The forward's inputs and an upstream gradient for each output: rounded, and in float64."""
    op, inputs = variant.op, {}
    for name in op.forward_inputs + gradients_of(op.forward_outputs):
        shape = op.trailing_shape(name, case.n, case.width)
        # The legacy generator is the one whose numbers NumPy promises never to change.
        rng = np.random.RandomState(zlib.crc32(f"{case.name}/{name}".encode()))
        values = rng.standard_normal((case.tokens, *shape) if has_tokens(name) else shape)
        inputs[name] = FORMATS[variant.type_of(name)].round(
            _shaped(name, values, case, variant, rng)
        )
    return inputs


def _shaped(name: str, normal: Array, case: Case, variant: Variant, rng: Any) -> Array:
    n = case.n
    if name in ("x", "y"):
        return _streams(name, normal, case, variant)
    if name in ("weight", "mixes"):
        return normal * case.projection / (np.sqrt(n * case.width) if name == "weight" else 1)
    if name == "scale":
        scales = (
            [2.1, 0.02, 0.25] if case.pattern == "trained" else [0.7, 0.4, 0.6 * case.deviation]
        )
        return np.array(scales[: len(normal)]) * (1 + 0.01 * normal)
    if name == "bias":
        gates = rng.uniform(*case.gates, 2 * n)
        if case.pattern == "trained":
            gates[n:] = rng.uniform(-10, -2, n)
        res = _logits(0.8 * rng.standard_normal((n, n)), case, rng)
        return np.concatenate([gates, res.ravel()])[: len(normal)]
    if name == "logits" and "simplex" in variant.op.stages:
        return (
            _logits(normal * np.geomspace(0.02, 1, case.tokens)[:, None], case, rng)
            * variant.temperature
        )
    if name == "logits":
        return _logits(normal, case, rng) * variant.temperature
    if name in ("h_pre", "previous_pre", "h_post", "h_res"):
        return (2 if name == "h_post" else 1) / (1 + np.exp(-2 * normal))
    return normal


def _streams(name: str, normal: Array, case: Case, variant: Variant) -> Array:
    limits = (1e-4, 2e3) if variant.precision.dtype == "float16" else (0, np.inf)
    sizes = np.clip(np.geomspace(*case.magnitudes, case.tokens), *limits)[:, None]
    if case.pattern == "zero":
        sizes[::4] = 0
    # With `apart`, each coefficient shows alone in some channel, however small it is.
    owner = np.arange(case.width) % (case.n + 1)
    apart = case.apart and case.width > case.n
    if name == "y":
        return normal * case.y_magnitude * (owner == case.n if apart else 1)
    return normal * sizes[:, None] * (owner == np.arange(case.n)[:, None] if apart else 1)


def _logits(normal: Array, case: Case, rng: Any) -> Array:
    z = case.deviation * normal + case.offset
    if case.pattern == "trained":
        z = rng.uniform(-30, 10, z.shape)
    elif case.pattern == "identity":
        z -= 8 * (1 - np.eye(case.n))
    elif case.pattern == "low_column":
        z[..., :, -1] -= 22
    elif case.pattern == "low_row":
        z[..., -1, :] -= 22
    elif case.pattern == "ties":
        z = np.round(4 * z) / 4
    elif case.pattern == "masks":
        kept = np.eye(z.shape[-2], z.shape[-1], dtype=bool) | (np.arange(z.shape[-1]) == 0)
        z[(rng.uniform(size=z.shape) < 0.3) & ~kept] = -np.inf
    return z


def _with_widths(cases: list[Case], widths: list[int]) -> list[Case]:
    def restricted(case: Case) -> Case:
        if not case.name.startswith("width_"):
            return replace(case, width=min(widths, key=lambda width: abs(width - case.width)))
        return case if case.width in widths else replace(case, skip="not among the widths")

    names = {case.name for case in cases}
    added = [Case(f"width_{w}", tokens=4, width=w) for w in widths if f"width_{w}" not in names]
    return [*map(restricted, cases), *added]


def _obstacle(case: Case, variant: Variant) -> str:
    if (abs(case.offset) + 6 * case.deviation) * variant.temperature > FORMATS[
        variant.precision.dtype
    ].largest:
        return f"beyond the range of {variant.precision.dtype}"
    if case.pattern == "masks" and variant.convention.residual == "unconstrained":
        return "an unconstrained matrix has no masks"
    return ""


def _sizes(name: str, values: Iterable[int]) -> list[int]:
    sizes = [check_integer(name, value, minimum=1) for value in as_list(name, values)]
    if not sizes:
        raise ValueError(f"{name}: expected at least one size, got none")
    return list(dict.fromkeys(sizes))
