"""The kinds of values that the cases have. `inputs` draws them."""

from collections.abc import Callable
from dataclasses import dataclass

from mhc_np.verify.spec.steps import LOGITS
from mhc_np.verify.spec.variant import Variant


def _always(variant: Variant) -> bool:
    return True


def _has_res_logits(variant: Variant) -> bool:
    return variant.has_res_logits


def _has_logits(variant: Variant) -> bool:
    return variant.has_res_logits or variant.op.is_simplex


def _has_gates(variant: Variant) -> bool:
    return variant.op.has(LOGITS)


def _has_weights(variant: Variant) -> bool:
    return variant.op.has(LOGITS) or "norm" in variant.op.step_names


def _has_gates_or_res_logits(variant: Variant) -> bool:
    return _has_gates(variant) or variant.has_res_logits


def _has_streams(variant: Variant) -> bool:
    return variant.op.has_streams


def _has_norm(variant: Variant) -> bool:
    return variant.op.has_norm or variant.output_norm_eps is not None


def _is_simplex(variant: Variant) -> bool:
    return variant.op.is_simplex


def _takes_coefficients(variant: Variant) -> bool:
    return not {"h_pre", "h_post", "previous_pre"}.isdisjoint(variant.op.forward_inputs)


@dataclass(frozen=True)
class Values:
    """A recipe for a case's inputs. `applies` says for which variants it is worth running."""

    name: str
    applies: Callable[[Variant], bool] = _always

    magnitudes: tuple[float, float] = (1, 1)  # of the first token and the last
    y_magnitude: float = 1
    gradients: tuple[float, float] = (1, 1)  # as `magnitudes`, for the upstream gradients
    every_magnitude: bool = False  # in place of those three, the tokens take magnitudes in turn
    apart: bool = False  # each channel is 0 in all but one of the streams and y

    projection: float = 1  # the deviation of weight @ (a token, flattened and normalised)
    deviation: float = 4  # of the res logits
    offset: float = 0  # of the res logits
    gates: tuple[float, float] = (-2, 2)  # the range of the gates' biases
    scale_signs: tuple[int, int, int] = (1, 1, 1)
    patterns: tuple[str, ...] = ()  # special structure, which `inputs` looks up by name

    stress: bool = False  # beyond what trained models produce


ORDINARY = Values("ordinary")

# Each of these has one thing unusual, so that it tells faults apart.
SINGLE = [
    Values("mild", deviation=0.5),
    Values("wide_logits", _has_logits, deviation=6, apart=True),
    Values("very_wide_logits", _has_logits, deviation=12),
    Values("trained_like", _has_gates_or_res_logits, patterns=("trained",), magnitudes=(0.1, 1e3)),
    Values("near_identity", _has_res_logits, patterns=("identity",), deviation=0.5),
    Values("bias_only", _has_weights, projection=1e-4, deviation=1),
    Values("low_column", _has_res_logits, patterns=("low_column",), apart=True),
    Values("low_row", _has_res_logits, patterns=("low_row",), apart=True),
    Values("small_gates", _has_gates, gates=(-19, -11), y_magnitude=1e3, apart=True),
    Values(
        "low_gates",
        _has_gates,
        gates=(-30, -21),
        patterns=("even_gates",),
        y_magnitude=1e3,
        apart=True,
    ),
    Values("high_gates", _has_gates, gates=(5, 30), patterns=("even_gates",), apart=True),
    Values("large_projection", _has_weights, projection=15, deviation=0.5, apart=True),
    Values("negative_scales", _has_gates, scale_signs=(-1, -1, -1)),
    Values("zero_scales", _has_gates, scale_signs=(0, 0, 0), patterns=("exact_bias",), apart=True),
    Values("offset_up", _has_logits, offset=100, deviation=2),
    Values("offset_down", _has_logits, offset=-100, deviation=2),
    Values("ties", _is_simplex, patterns=("ties",), deviation=1),
    Values("small_coefficients", _takes_coefficients, patterns=("small_coefficients",), apart=True),
    Values("signed_coefficients", _takes_coefficients, patterns=("signed_coefficients",)),
    Values("zero_token", _has_streams, patterns=("zero",)),
    Values("tiny_tokens", _has_streams, magnitudes=(1e-12, 1e-1), y_magnitude=0),
    Values("huge_tokens", _has_streams, magnitudes=(1e2, 2e4), y_magnitude=1e3),
    Values("beyond_float16", _has_streams, magnitudes=(3e4, 3e6), y_magnitude=1e5),
    Values("mixed_norms", _has_streams, magnitudes=(1e-3, 1e3), y_magnitude=1e-3),
]
GRADIENTS = [
    Values("small_gradients", gradients=(1e-9, 1e-5)),
    Values("large_gradients", gradients=(1e2, 1e6)),
]
STRESS = [
    Values("extreme_logits", _has_logits, deviation=100, stress=True),
    Values("masks", _has_logits, patterns=("masks",), stress=True),
    Values("saturated_gates", _has_gates, gates=(-100, 100), stress=True),
    Values("extreme_tokens", _has_norm, magnitudes=(1e8, 1e12), stress=True),
    Values("offset_1e8", _is_simplex, offset=1e8, deviation=100, stress=True),
]

# Each of these has many things unusual, so that few calls bring them all to every size.
BLENDS = [
    Values("mixed", every_magnitude=True, deviation=6),
    Values(
        "low",
        every_magnitude=True,
        apart=True,
        gates=(-19, -9),
        patterns=("even_gates", "low_column", "small_coefficients"),
    ),
    Values(
        "high",
        every_magnitude=True,
        gates=(1, 25),
        offset=100,
        deviation=2,
        patterns=("even_gates", "signed_coefficients"),
    ),
    Values("negative", every_magnitude=True, offset=-100, deviation=3, scale_signs=(-1, -1, -1)),
]
