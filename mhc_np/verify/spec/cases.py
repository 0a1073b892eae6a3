"""The named test cases. Changing what any of them generates needs a new `CASES_VERSION`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mhc_np.checks import check_choice, check_integer
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.spec.steps import LOGITS, NORM, PROJECTION
from mhc_np.verify.spec.variant import Sizes, Variant, as_list

CASES_VERSION = 2
LEVELS = "quick", "standard", "thorough"

MOST_STREAMS = 32
MOST_TOKENS = 2**20
MOST_VALUES_IN_A_TOKEN = 2**18  # n·C
_MOST_VALUES = {"quick": 2**27, "standard": 2**27, "thorough": 2**29}  # of the streams, in one call
_MOST_BYTES = 1.2e9  # of a call's arguments and results, below the level "thorough"
_QUICK_SHAPES = 5
# A larger case repeats a pool of distinct tokens, so that its reference stays cheap.
_POOL, _WIDE_POOL = 17, 8
_ALL_DISTINCT = 129  # the one large count that has no pool, so that rare values come up
_WIDE_TOKEN = 2**12  # values


def _always(variant: Variant) -> bool:
    return True


def _has_res_logits(variant: Variant) -> bool:
    return variant.has_res_logits


def _has_logits(variant: Variant) -> bool:
    return variant.has_res_logits or variant.op.is_simplex


def _has_gates(variant: Variant) -> bool:
    return variant.op.has(LOGITS)


def _has_gates_or_res_logits(variant: Variant) -> bool:
    return _has_gates(variant) or variant.has_res_logits


def _has_streams(variant: Variant) -> bool:
    return variant.op.has_streams


def _has_norm(variant: Variant) -> bool:
    return variant.op.has(NORM, PROJECTION) or variant.output_norm_eps is not None


def _has_width(variant: Variant) -> bool:
    return variant.op.has_width


def _is_simplex(variant: Variant) -> bool:
    return variant.op.is_simplex


def _takes_coefficients(variant: Variant) -> bool:
    return not {"h_pre", "h_post", "previous_pre"}.isdisjoint(variant.op.forward_inputs)


@dataclass(frozen=True)
class Case:
    name: str
    applies: Callable[[Variant], bool] = _always
    tokens: int = 16  # in one call
    n: int = 4
    width: int = 32
    distinct: int = 0  # tokens, if that is another number than `tokens`

    magnitudes: tuple[float, float] = (1, 1)  # of the first token and the last
    y_magnitude: float = 1
    gradients: tuple[float, float] = (1, 1)  # the same for the upstream gradients
    projection: float = 1  # the deviation of weight @ v / r
    deviation: float = 4  # of the res logits
    offset: float = 0  # of the res logits
    gates: tuple[float, float] = (-2, 2)  # the range of the gates' biases
    scale_signs: tuple[int, int, int] = (1, 1, 1)
    pattern: str = ""
    apart: bool = False  # each channel is 0 in all but one of the streams and y

    needs_gradients: bool = False
    needs_function: bool = False  # it tests a way of calling, which files cannot show
    stress: bool = False
    skip: str = ""  # why it cannot run

    @property
    def kind(self) -> str:
        return kind_of(self.name)

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.tokens, self.n, self.width)

    @property
    def rows(self) -> int:
        """How many distinct tokens it has."""
        return self.distinct or self.tokens


_VALUES = [
    Case("mild", deviation=0.5),
    Case("wide_logits", _has_logits, deviation=6, apart=True),
    Case("very_wide_logits", _has_logits, deviation=12),
    Case("trained_like", _has_gates_or_res_logits, pattern="trained", magnitudes=(0.1, 1e3)),
    Case("near_identity", _has_res_logits, pattern="identity", deviation=0.5),
    Case("bias_only", _has_gates, projection=1e-4, deviation=1),
    Case("low_column", _has_res_logits, pattern="low_column", apart=True),
    Case("low_row", _has_res_logits, pattern="low_row", apart=True),
    Case("small_gates", _has_gates, gates=(-19, -11), y_magnitude=1e3, apart=True),
    Case(
        "low_gates", _has_gates, gates=(-30, -21), pattern="even_gates", y_magnitude=1e3, apart=True
    ),
    Case("high_gates", _has_gates, gates=(5, 30), pattern="even_gates", apart=True),
    Case("large_projection", _has_gates, projection=15, deviation=0.5, apart=True),
    Case("negative_scales", _has_gates, scale_signs=(-1, -1, -1)),
    Case("zero_scales", _has_gates, scale_signs=(0, 0, 0), pattern="exact_bias", apart=True),
    Case("offset_up", _has_logits, offset=100, deviation=2),
    Case("offset_down", _has_logits, offset=-100, deviation=2),
    Case("ties", _is_simplex, pattern="ties", deviation=1),
    Case("small_coefficients", _takes_coefficients, pattern="small_coefficients", apart=True),
    Case("signed_coefficients", _takes_coefficients, pattern="signed_coefficients"),
    Case("zero_token", _has_streams, pattern="zero"),
    Case("tiny_tokens", _has_streams, magnitudes=(1e-12, 1e-1), y_magnitude=0),
    Case("huge_tokens", _has_streams, magnitudes=(1e2, 2e4), y_magnitude=1e3),
    Case("beyond_float16", _has_streams, magnitudes=(3e4, 3e6), y_magnitude=1e5),
    Case("mixed_norms", _has_streams, magnitudes=(1e-3, 1e3), y_magnitude=1e-3),
    Case("small_gradients", gradients=(1e-9, 1e-5), needs_gradients=True),
    Case("large_gradients", gradients=(1e2, 1e6), needs_gradients=True),
]
# Each range between two counts at which kernels switch paths has a whole number of tiles, and a
# ragged one.
_COUNTS = 0, 1, 2, 3, 8, 16, 31, 33, 63, 65, 128, 129, 256, 259, 512, 1024, 1031, 2048, 2055
_LARGE_COUNTS = 4096, 4101, 4608
_COUNTS_AT_A_REAL_WIDTH = (
    0,
    1,
    2,
    3,
    8,
    16,
    33,
    65,
    128,
    129,
    256,
    259,
    1024,
    1031,
    2048,
    2055,
    4101,
)
_WIDTHS = 1, 7, 65, 128, 256, 257, 1024, 4096, 4103, 5120, 7168
_REAL_SIZES = (259, 4096), (64, 7168)
_THOROUGH_SIZES = (
    *((tokens, 32) for tokens in (8192, 8199, 16384, 16385)),
    *((33, width) for width in (2048, 2560, 8192, 16384, 16385)),
    *((tokens, 4096) for tokens in (1, 2, 8, 256, 1024, 2048, 4097)),
    (2049, 5120),
    (1, 7168),
    (4096, 7168),
    (1031, 16385),
    (16385, 1024),
)
_CALLING = [
    Case("views", needs_function=True),
    Case("permuted", needs_function=True),
    Case("strided", needs_function=True),
    Case("broadcast", _has_streams, pattern="copies", needs_function=True),
    Case("repeat", tokens=64, needs_function=True),
    Case("held_results", needs_function=True),
    Case("interleaved", needs_function=True, needs_gradients=True),
    Case("reused_tensors", needs_function=True),
    Case("autograd_modes", needs_function=True),
    Case("nan_token", needs_function=True),
]
_STRESS = [
    Case("extreme_logits", _has_logits, deviation=100, stress=True),
    Case("masks", _has_logits, pattern="masks", stress=True),
    Case("saturated_gates", _has_gates, gates=(-100, 100), stress=True),
    Case("extreme_tokens", _has_norm, magnitudes=(1e8, 1e12), stress=True),
    Case("offset_1e8", _is_simplex, offset=1e8, deviation=100, stress=True),
]
_QUICK = [
    "mild",
    "wide_logits",
    "very_wide_logits",
    "low_column",
    "small_gates",
    "high_gates",
    "negative_scales",
    "offset_up",
    "small_coefficients",
    "tiny_tokens",
    "tokens_1",
    "tokens_16",
    "tokens_33",
    "width_65",
    "width_256",
    "permuted",
    "held_results",
]


class Selection(NamedTuple):
    """The arguments of `check` that choose the cases, not yet checked."""

    cases: Iterable[str] | None = None
    streams: Iterable[int] = (4,)
    widths: Iterable[int] | None = None
    tokens: Iterable[int] | None = None
    level: str = "standard"


def select_cases(variant: Variant, selection: Selection, with_gradients: bool) -> list[Case]:
    """The op's cases, for each n. Those of an n other than 4 have names like mild-n8."""
    op, level = variant.op, check_choice("level", selection.level, LEVELS)
    streams = _sizes("streams", selection.streams, 1, MOST_STREAMS) or []
    widths = _sizes("widths", selection.widths, 1, MOST_VALUES_IN_A_TOKEN // max(streams))
    counts = _sizes("tokens", selection.tokens, 0, MOST_TOKENS)
    cases = []
    for n in [4] if op.is_simplex else streams:
        variant.layout(n)  # which refuses an n that the residual cannot take
        # Naming a case is enough to run it, at any level up to "standard".
        own_level = "standard" if level == "quick" and selection.cases is not None else level
        for case in _all_cases(variant, n, widths if op.has_width else None, counts, own_level):
            if case.applies(variant) and (with_gradients or not case.needs_gradients):
                case = replace(case, name=case.name if n == 4 else f"{case.name}-n{n}")
                skip = case.skip or _obstacle(case, variant, level, with_gradients)
                cases.append(replace(case, skip=skip))
    if selection.cases is None:
        return _with_few_shapes(cases) if level == "quick" else cases
    known = dict.fromkeys(name for case in cases for name in (case.kind, case.name))
    wanted = {check_choice("cases", name, known) for name in as_list("cases", selection.cases)}
    return [case for case in cases if {case.name, case.kind} & wanted]


def kind_of(name: str) -> str:
    return name.partition("-")[0]


def is_size_case(name: str) -> bool:
    """These all have values of one ordinary kind, so that only their sizes tell them apart."""
    return name.startswith(("tokens_", "width_", "size_"))


def _all_cases(
    variant: Variant, n: int, widths: list[int] | None, counts: list[int] | None, level: str
) -> list[Case]:
    usual_width = _nearest(widths, Case.width)
    usual_counts: tuple[int, ...] = _COUNTS + _LARGE_COUNTS
    if n * usual_width >= _WIDE_TOKEN and level != "thorough":
        usual_counts = _COUNTS_AT_A_REAL_WIDTH
    by_count = [Case(f"tokens_{t}", tokens=t) for t in sorted({*usual_counts, *(counts or ())})]
    by_width = [
        Case(f"width_{c}", _has_width, 4, width=c) for c in sorted({*_WIDTHS, *(widths or ())})
    ]
    sizes = (
        [(t, c) for c in widths for t in (67, 1024) if c != usual_width]
        if widths
        else [*_REAL_SIZES]
    )
    if level == "thorough":
        sizes += _THOROUGH_SIZES if not widths else [(t, c) for c in widths for t in (4097, 16385)]
    if not variant.op.has_streams:
        sizes = [(t, c) for t, c in sizes if c == Case.width]
    nearest = dict.fromkeys((_nearest(counts, t), c) for t, c in sizes)
    by_size = [Case(f"size_{t}x{c}", tokens=t, width=c) for t, c in nearest]

    cases = [*_VALUES, *by_count, *by_width, *by_size, *_CALLING, *_STRESS]
    if level == "quick":
        named = [f"width_{c}" for c in widths or ()] + [f"tokens_{t}" for t in counts or ()]
        cases = [case for case in cases if case.name in _QUICK + named]
    return [_fitted(replace(case, n=n), widths, counts) for case in cases]


def _fitted(case: Case, widths: list[int] | None, counts: list[int] | None) -> Case:
    """At the nearest sizes that the port supports, and with a pool of tokens if it is large."""
    if case.name.startswith("width_") and widths and case.width not in widths:
        return replace(case, skip="not among the widths")
    if case.name.startswith("tokens_") and counts and case.tokens not in counts:
        return replace(case, skip="not among the token counts")
    width = _nearest(widths, case.width)
    tokens = case.tokens if case.name.startswith("tokens_") else _nearest(counts, case.tokens)
    distinct = case.tokens if case.tokens == _ALL_DISTINCT else min(case.tokens, _POOL)
    if case.n * width >= _WIDE_TOKEN:
        distinct = min(distinct, _WIDE_POOL)
    if is_size_case(case.name) or case.needs_function:
        distinct = min(distinct, tokens)
    return replace(case, tokens=tokens, width=width, distinct=0 if distinct == tokens else distinct)


def _with_few_shapes(cases: list[Case]) -> list[Case]:
    """The usual shape of each n comes first, since most cases have it."""
    runnable = sorted((c for c in cases if not c.skip), key=lambda case: is_size_case(case.name))
    shapes = list(dict.fromkeys(case.sizes for case in runnable))[:_QUICK_SHAPES]
    reason = f'the level "quick" has at most {_QUICK_SHAPES} shapes'
    return [c if c.skip or c.sizes in shapes else replace(c, skip=reason) for c in cases]


def _obstacle(case: Case, variant: Variant, level: str, with_gradients: bool) -> str:
    dtype = variant.precision.dtype
    reach = (abs(case.offset) + 6 * case.deviation) * variant.temperature
    if reach > FORMATS[dtype].largest or (case.kind == "beyond_float16" and dtype == "float16"):
        return f"beyond the range of {dtype}"
    if case.pattern == "masks" and not (variant.runs_sinkhorn or variant.op.is_simplex):
        return "only Sinkhorn and the simplex are checked with masks"
    layout = variant.layout(case.n)
    in_a_token = max(case.n * case.width if variant.op.has_streams else case.width, layout.logits)
    in_the_weight = layout.logits * case.n * case.width if variant.op.has(PROJECTION) else 0
    if max(case.tokens * in_a_token, 16 * in_the_weight) > _MOST_VALUES[level] or (
        level != "thorough" and _bytes_of_a_call(case, variant, with_gradients) > _MOST_BYTES
    ):
        return f'too large for the memory of the level "{level}"'
    return ""


def _bytes_of_a_call(case: Case, variant: Variant, with_gradients: bool) -> int:
    op = variant.op
    values = sum(math.prod(variant.shape_of(name, case.sizes)) for name in op.inputs + op.outputs)
    by_autograd = with_gradients and not op.is_backward
    bits = int(variant.precision.dtype[-2:])
    return values * bits // 8 * (2 if by_autograd else 1)


def _nearest(supported: list[int] | None, size: int) -> int:
    positive = [candidate for candidate in supported or () if candidate > 0]
    return min(positive, key=lambda candidate: abs(candidate - size), default=size)


def _sizes(name: str, values: Any, least: int, most: int) -> list[int] | None:
    if values is None and name != "streams":
        return None
    sizes = [check_integer(name, value, minimum=least) for value in as_list(name, values)]
    if not any(sizes):
        raise ValueError(f"{name}: expected at least one size above 0, got {sizes}")
    if max(sizes) > most:
        raise ValueError(f"{name}: expected at most {most}, the verifier's limit, got {max(sizes)}")
    return list(dict.fromkeys(sizes))
