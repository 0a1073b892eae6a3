"""The cases on which a port is run, and which of them suit a given op and port.

A case takes one class of each of six factors: the token count, the width, the values, the layout in
memory, the way of calling, and which upstream gradients are nonzero. The first cases vary one
factor at a time. The combinations after them cover every pair of classes.

Changing what any case generates needs a new `CASES_VERSION`.
"""

import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mhc_np.checks import check_choice, check_integer
from mhc_np.verify.bounds.formats import FORMATS
from mhc_np.verify.spec.factors import (
    BLENDS,
    BUDGETS,
    GRADIENTS,
    ORDINARY,
    SINGLE,
    STRESS,
    TOKEN_CLASSES,
    WIDTH_CLASSES,
    Values,
    combine,
    exactly,
)
from mhc_np.verify.spec.operations import gradients_of
from mhc_np.verify.spec.steps import MIX_STATES, PROJECTION
from mhc_np.verify.spec.variant import HUGE, Sizes, Variant, as_list

CASES_VERSION = 4
LEVELS = "quick", "standard", "thorough"
LAYOUTS = "views", "permuted", "strided", "broadcast"
WAYS = "repeat", "held_results", "interleaved", "reused_tensors", "autograd_modes", "nan_token"
BY_CONTRACT = "left out by the contract"
_NOT_NAMED = "not among the sizes that were named"

USUAL_STREAMS = 4  # as in the released models. Cases with another n have it in their names.
# The default of `streams`. With this very tuple, a history gets other counts of states too.
ANY_STREAMS = (USUAL_STREAMS,)
MOST_STREAMS, _MOST_STATES = 32, 128
MOST_TOKENS = 2**20
MOST_VALUES_IN_A_TOKEN = 2**18  # n·C
_MOST_IN_A_WEIGHT = 2**25  # the reference holds several of these in float64
_SHARE_OF_MEMORY = 0.75  # for a call's tensors, which leaves some for the port's own work
# A size that the user did not name is kept within these values and bytes.
_USUAL_LIMITS = {"quick": (HUGE, 1.2e9), "standard": (HUGE, 1.2e9), "thorough": (2**29, math.inf)}

# Token counts. Each range between two counts at which kernels switch paths has a whole number
# of tiles, and a ragged one.
_COUNTS = [0, 1, 2, 3, 4, 8, 16, 31, 32, 33, 63, 64, 65, 128, 129, 256, 259, 512, 1024, 1031]
_COUNTS += [2048, 2055, 4096, 4101, 4608]
_COUNTS_AT_NARROW_WIDTHS_ONLY = 31, 63, 512, 4096, 4608
_WIDTHS = 1, 2, 7, 8, 16, 64, 65, 128, 256, 257, 512, 1024, 2048, 4096, 4103, 5120, 7168
_REAL_SIZES = (259, 4096), (64, 7168), (131, 2688), (67, 4103)
_STATES = 33, 1, 2, 3, 5, 8, 9, 16, 17, 32, 64  # of a history
_LARGE_HISTORIES = Sizes(131, 9, 7168), Sizes(67, 33, 1024), Sizes(1, 17, 4096)
_THOROUGH_SIZES = (
    *((tokens, 32) for tokens in (8192, 8199, 16384, 16385)),
    *((33, width) for width in (2048, 2560, 8192, 16384, 16385)),
    *((tokens, 4096) for tokens in (1, 2, 8, 256, 1024, 2048, 4097)),
    *((2049, 5120), (1, 7168), (4096, 7168), (1031, 16385), (16385, 1024)),
)
_QUICK_SHAPES = 5  # few, because some ports compile each shape
_QUICK = """mild wide_logits very_wide_logits low_column small_gates high_gates negative_scales
    offset_up small_coefficients tiny_tokens small_gradients tokens_1 tokens_16 tokens_33 width_65
    width_256 states_33 permuted held_results""".split()  # noqa: SIM905

# A larger case repeats a pool of distinct tokens, so that its reference stays cheap.
_POOL, _SMALL_POOL = 17, 8
_ALL_DISTINCT = 129  # the one large count that has no pool, so that rare values come up
_WIDE_TOKEN = 2**12  # values; such a token gets the small pool, and fewer token counts
_WIDTH_CASE_TOKENS, _REPEAT_CASE_TOKENS = 4, 64
# At each further width that the user names: a ragged and a whole count, and larger for "thorough".
_COUNTS_AT_NAMED_WIDTHS, _THOROUGH_COUNTS_AT_NAMED_WIDTHS = (67, 1024), (4097, 16385)
_LARGEST_DRAW = 6  # standard deviations, which a normal draw all but never exceeds
# The gradient of Sinkhorn's limit is sharp only where Sinkhorn converges, as at this deviation.
_CONVERGING_DEVIATION = 0.5


@dataclass(frozen=True)
class Case:
    """One test of a port, whose arrays `make_inputs` draws. Or a call that was recorded."""

    name: str
    values: Values = ORDINARY
    tokens: int = 16  # in one call
    width: int = 32
    layout: str = ""  # one of LAYOUTS; if empty, contiguous
    way: str = ""  # of calling: one of WAYS; if empty, a single plain call
    upstream: str = ""  # the only upstream gradient that is not 0; if empty, none is 0
    n: int = USUAL_STREAMS
    seed: int = 0
    distinct: int = 0  # how many different tokens it has; 0 if that is `tokens`
    is_named: bool = False  # the user asked for this size, so the report cannot pass without it
    other_batch: int = 0  # the smallest other token count that the port supports, if it has one
    is_combination: bool = False  # it varies several factors at once
    skip: str = ""  # why it cannot run

    @classmethod
    def recorded(cls, name: str, sizes: Sizes, stress: bool = False) -> "Case":
        """The case of a call in files, which say no more of it than its name and its sizes."""
        combination = re.match(r"\d+x\d+_([a-z]+)", name)
        kind = combination[1] if combination else name.partition("-")[0]
        is_ordinary = kind.startswith(("ordinary", "tokens_", "width_", "size_", "states_"))
        values = ORDINARY if is_ordinary else Values(kind, stress=stress)
        tokens, n, width = sizes
        return cls(name, values, tokens, width, n=n, is_combination=bool(combination))

    @property
    def kind(self) -> str:
        """Its name without its n: "mild" for "mild-n8"."""
        return self.name.partition("-")[0]

    @property
    def is_ordinary(self) -> bool:
        return self.values.name == ORDINARY.name

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.tokens, self.n, self.width)

    @property
    def rows(self) -> int:
        """How many distinct tokens it has."""
        return self.distinct or self.tokens

    def with_rows(self, rows: int, tokens: int) -> "Case":
        """The same case with `rows` distinct tokens, and `tokens` in each call."""
        return replace(self, tokens=tokens, distinct=0 if rows == tokens else rows)


class Selection(NamedTuple):
    """The arguments of `check` that choose the cases, not yet checked."""

    cases: Iterable[str] | None = None
    streams: Iterable[int] = ANY_STREAMS
    widths: Iterable[int] | None = None
    tokens: Iterable[int] | None = None
    level: str = "standard"
    seed: int = 0


class Abilities(NamedTuple):
    """Which kinds of cases a port can be given. The defaults suit vectors in files."""

    gradients: bool = False
    layouts: tuple[str, ...] = ()
    ways: tuple[str, ...] = ()
    refusals: Mapping[str, str] = {}  # from a layout or a way to why its case is skipped
    memory: float = 2**33  # bytes, on the port's device


def select_cases(variant: Variant, selection: Selection, abilities: Abilities) -> list[Case]:
    """Check the selection, and list the op's cases for each n.

    A case that cannot run is listed too, with its reason in `skip`. For an n other than 4 the names
    are like mild-n8.
    """
    level = check_choice("level", selection.level, LEVELS)
    seed = check_integer("seed", selection.seed, minimum=0)
    is_history = variant.op.has(MIX_STATES)
    most = _MOST_STATES if is_history else MOST_STREAMS
    streams = _checked_sizes("streams", selection.streams, 1, most) or []
    states = _STATES if is_history and selection.streams is ANY_STREAMS else ()
    widths = _checked_sizes("widths", selection.widths, 1, MOST_VALUES_IN_A_TOKEN // max(streams))
    counts = _checked_sizes("tokens", selection.tokens, 0, MOST_TOKENS)
    if level == "quick" and selection.cases is not None:
        level = "standard"  # naming a case is enough to run it
    cases = []
    if variant.op.is_simplex:  # it has no streams, so one n is enough
        streams = [USUAL_STREAMS]
    for n in streams:
        variant.layout(n)  # which refuses an n that the residual cannot take
        own_widths = widths if variant.op.has_width else None
        cases += _Plan(variant, abilities, n, own_widths, counts, states, level, seed).cases()
    if selection.cases is None:
        return _with_few_shapes(cases) if level == "quick" else cases
    known = dict.fromkeys(name for case in cases for name in (case.kind, case.name))
    wanted = {check_choice("cases", name, known) for name in as_list("cases", selection.cases)}
    return [case for case in cases if {case.name, case.kind} & wanted]


def control_cases(cases: list[Case]) -> list[Case]:
    """A mild case at the size of the first that runs, if any does. A right port passes it.

    A report passes only if some mistake could have shown. This case sees to that if the user chose
    only cases that cannot, such as zero tokens or a stress case.
    """
    runnable = [case for case in cases if not (case.skip or case.sizes.is_huge)][:1]
    counts = [(case, case.tokens or case.other_batch) for case in runnable]
    return [replace(c, values=SINGLE[0]).with_rows(min(t, _SMALL_POOL), t) for c, t in counts]


class _Plan(NamedTuple):
    """Builds the cases for one n. `widths` and `counts` are the sizes that the user named."""

    variant: Variant
    abilities: Abilities
    n: int
    widths: list[int] | None
    counts: list[int] | None
    states: Sequence[int]
    level: str
    seed: int

    def cases(self) -> list[Case]:
        cases = [*self._value_cases(), *self._size_cases(), *self._calling_cases()]
        if self.level == "quick":
            cases = [case for case in cases if case.name in _QUICK or case.is_named]
        else:
            cases += [Case(v.name, v) for v in STRESS if v.applies(self.variant)]
            cases += self._combinations()
        return list({case.name: case for case in map(self._fitted_to_port, cases)}.values())

    def _value_cases(self) -> list[Case]:
        kinds = SINGLE + (GRADIENTS if self.abilities.gradients else [])
        cases = [Case(values.name, values) for values in kinds if values.applies(self.variant)]
        return cases + [Case(f"only_{name}", upstream=name) for name in self._upstream()]

    def _size_cases(self) -> Iterator[Case]:
        """Cases of ordinary values: at each count of states or tokens, each width, real sizes."""
        op, widths, counts = self.variant.op, self.widths or [], self.counts or []
        yield from (Case(f"states_{count}", n=count) for count in self.states)
        for t, n, c in _LARGE_HISTORIES if self.states else ():
            yield Case(f"states_{n}_wide", tokens=t, width=c, n=n)
        usual_width, usual_counts = _nearest(widths, Case.width), set(_COUNTS)
        if self.n * usual_width >= _WIDE_TOKEN and self.level != "thorough":
            usual_counts -= set(_COUNTS_AT_NARROW_WIDTHS_ONLY)
        for t in sorted({*usual_counts, *counts}):
            skip = _NOT_NAMED if counts and t not in counts else ""
            yield Case(f"tokens_{t}", tokens=t, is_named=t in counts, skip=skip)
        if op.has_width:
            for c in sorted({*_WIDTHS, *widths}):
                name, is_named = f"width_{c}", c in widths
                skip = _NOT_NAMED if widths and not is_named else ""
                yield Case(name, tokens=_WIDTH_CASE_TOKENS, width=c, is_named=is_named, skip=skip)

        sizes = [(t, c) for c in widths for t in _COUNTS_AT_NAMED_WIDTHS if c != usual_width]
        sizes += [] if widths else _REAL_SIZES
        if self.level == "thorough":
            named = [(t, c) for c in widths for t in _THOROUGH_COUNTS_AT_NAMED_WIDTHS]
            sizes += named or _THOROUGH_SIZES
        for t, c in sizes:
            if op.has_streams or c == Case.width:
                yield Case(f"size_{_nearest(counts, t)}x{c}", tokens=t, width=c)

    def _calling_cases(self) -> Iterator[Case]:
        """One case for each layout in memory, and one for each way of calling."""
        for layout in self.abilities.layouts:
            if layout != "broadcast" or self.variant.op.has_streams:
                yield Case(layout, layout=layout)
        for way in self.abilities.ways:
            yield Case(way, tokens=_REPEAT_CASE_TOKENS if way == "repeat" else Case.tokens, way=way)

    def _upstream(self) -> tuple[str, ...]:
        """The upstream gradients that get a case in which all the others are 0."""
        op = self.variant.op
        names = gradients_of(op.forward_outputs) + op.late_gradients
        return names if self.abilities.gradients and len(names) > 1 else ()

    def _combinations(self) -> list[Case]:
        """The cases that vary all factors at once, from the smallest to the largest."""
        op = self.variant.op
        tokens = _as_classes(self.counts) or TOKEN_CLASSES
        # The rows of a simplex are never as long as a model is wide.
        without_streams = WIDTH_CLASSES[:2] if op.has_width else WIDTH_CLASSES[:1]
        usual_widths = WIDTH_CLASSES if op.has_streams else without_streams
        widths = _as_classes(self.widths) or usual_widths
        calls = [c for c in self._calling_cases() if c.name not in self.abilities.refusals]
        blends = [v for v in BLENDS if not _is_beyond_its_type(v, self.variant)]
        factors = (
            tokens,
            widths,
            (*blends, ORDINARY),
            ("", *(case.layout for case in calls if case.layout)),
            ("", *(case.way for case in calls if case.way)),
            ("", *self._upstream()),
        )
        cases, rng = [], np.random.RandomState()
        for k, row in enumerate(combine(factors, self.n, BUDGETS[self.level])):
            token_class, width_class, values, layout, way, upstream = row
            rng.seed(zlib.crc32(f"{self.seed}/{self.n}/{k}".encode()))
            t, c = (sizes[rng.randint(len(sizes))] for sizes in (token_class, width_class))
            words = [f"{t}x{c if op.has_width else self.n}", values.name, layout, way]
            name = "_".join(filter(None, [*words, upstream and f"only_{upstream}"]))
            case = Case(name, values, t, c, layout, way, upstream, is_combination=True)
            cases.append(replace(case, is_named=bool(self.counts)))
        return sorted(cases, key=lambda case: case.tokens * case.width)

    def _fitted_to_port(self, case: Case) -> Case:
        """Move the case to the nearest sizes that the port supports, and fill in the rest.

        A large case gets a pool of distinct tokens, and one that cannot run gets its reason.
        """
        if self.n != USUAL_STREAMS:
            case = replace(case, name=f"{case.name}-n{self.n}", n=self.n)
        case = replace(case, seed=self.seed)
        if case.skip:
            return case
        width = _nearest(self.widths, case.width)
        tokens = case.tokens and _nearest(self.counts, case.tokens)
        pool = _ALL_DISTINCT if case.tokens == _ALL_DISTINCT else _POOL
        if case.n * width >= _WIDE_TOKEN or case.values.every_magnitude:
            pool = _SMALL_POOL
        # Unusual values differ from token to token, so a port for few tokens gets several calls.
        rows = min(pool, tokens if case.values is ORDINARY else max(case.tokens, _SMALL_POOL))
        case = replace(case, width=width).with_rows(rows, tokens)
        if case.values in (ORDINARY, *GRADIENTS) and "implicit_gradient" in self.variant.contract:
            case = replace(case, values=replace(case.values, deviation=_CONVERGING_DEVIATION))
        other = min(set(self.counts or (1, 2)) - {0, tokens}, default=0)
        return replace(case, other_batch=other, skip=self._reason_to_skip(case))

    def _reason_to_skip(self, case: Case) -> str:
        """Why the case cannot run, or "" if it can."""
        variant, op = self.variant, self.variant.op
        if reason := self.abilities.refusals.get(case.layout or case.way):
            return reason
        if not case.tokens and "nonempty" in variant.contract:
            return BY_CONTRACT
        if _is_beyond_its_type(case.values, variant):
            return f"beyond the range of {variant.precision.dtype}"
        if "masks" in case.values.patterns and not (variant.runs_sinkhorn or op.is_simplex):
            return "only Sinkhorn and the simplex are checked with masks"
        logits = variant.layout(case.n).logits
        in_a_token = max(case.n * case.width if op.has_streams else case.width, logits)
        if op.has(PROJECTION) and logits * case.n * case.width > _MOST_IN_A_WEIGHT:
            return f"too large: the verifier takes weights of up to {_MOST_IN_A_WEIGHT:,} values"
        in_a_call = sum(math.prod(variant.shape_of(t, case.sizes)) for t in op.inputs + op.outputs)
        by_autograd = self.abilities.gradients and not op.is_backward
        size = in_a_call * variant.precision.item_size * (1 + by_autograd)
        most_values, most_bytes = _USUAL_LIMITS[self.level]
        if not case.is_named and (case.tokens * in_a_token > most_values or size > most_bytes):
            return f'too large for the memory of the level "{self.level}"'
        if size > (room := _SHARE_OF_MEMORY * self.abilities.memory):
            return f"too large: it takes {size / 1e9:.1f} GB, and {room / 1e9:.1f} are allowed"
        return ""


def _as_classes(sizes: list[int] | None) -> tuple[range, ...]:
    """Make each size that the user named, except 0, a class of its own."""
    return tuple(exactly(size) for size in sizes or () if size)


def _is_beyond_its_type(values: Values, variant: Variant) -> bool:
    """Whether such values would overflow the port's type."""
    dtype = variant.precision.dtype
    reach = (abs(values.offset) + _LARGEST_DRAW * values.deviation) * variant.temperature
    return reach > FORMATS[dtype].largest or (values.name, dtype) == ("beyond_float16", "float16")


def _with_few_shapes(cases: list[Case]) -> list[Case]:
    """Skip cases until few shapes are left, for the level "quick".

    The usual shape of each n stays, and so does every size that the user named.
    """
    runnable = [case for case in cases if not case.skip]
    needed = {c.sizes for c in runnable if c.is_named or not c.is_ordinary}
    others = dict.fromkeys(case.sizes for case in runnable if case.sizes not in needed)
    shapes = needed | set(list(others)[: max(_QUICK_SHAPES - len(needed), 0)])
    reason = f'the level "quick" has at most {_QUICK_SHAPES} shapes'
    return [c if c.skip or c.sizes in shapes else replace(c, skip=reason) for c in cases]


def _nearest(supported: list[int] | None, size: int) -> int:
    """The supported size above 0 that is nearest to `size`. With none given, `size` itself."""
    positive = [candidate for candidate in supported or () if candidate > 0]
    return min(positive, key=lambda candidate: abs(candidate - size), default=size)


def _checked_sizes(name: str, values: Any, least: int, most: int) -> list[int] | None:
    """Check a list of sizes from the user. None stands for any, except for `streams`."""
    if values is None and name != "streams":
        return None
    sizes = [check_integer(name, value, minimum=least) for value in as_list(name, values)]
    if not any(sizes):
        raise ValueError(f"{name}: expected at least one size above 0, got {sizes}")
    if max(sizes) > most:
        raise ValueError(f"{name}: expected at most {most}, the verifier's limit, got {max(sizes)}")
    return list(dict.fromkeys(sizes))
