"""`check`, `cases` and `identify`: verifying a function by calling it."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from mhc_np.arrays import Array
from mhc_np.checks import check_flag
from mhc_np.conventions import CONVENTIONS, ConventionLike
from mhc_np.printing import printable
from mhc_np.progress import Progress
from mhc_np.verify.calling import Caller, Varies, find_batch_variance, find_state
from mhc_np.verify.conclusion import OpRun, required_outputs
from mhc_np.verify.evidence import Evidence, describe_errors
from mhc_np.verify.fitting import best_placement
from mhc_np.verify.judge import Observation, failures_of
from mhc_np.verify.manifest import Request
from mhc_np.verify.patterns import find_tail
from mhc_np.verify.port import Port, PortError
from mhc_np.verify.report import Fault, Report, first_few, quoted
from mhc_np.verify.search import completed
from mhc_np.verify.spec.cases import ANY_STREAMS, Case, Selection, control_cases, select_cases
from mhc_np.verify.spec.factors import ORDINARY
from mhc_np.verify.spec.steps import RESIDUAL, SINKHORN
from mhc_np.verify.spec.variant import Sizes, intended
from mhc_np.verify.vectors import keep_failures

_RESIDUALS = "sinkhorn", "permutations", "identity"  # in the order in which `identify` tries them
_DECLARED = "op", "convention", "dtype", "options", "rounding", "parameter_dtype", "contract"
# The placement of rounding is chosen on so many cases, so that the later ones are judged with it.
_EARLY_CASES = 4
_MOST_ERRORS_SHOWN = 4  # to keep a report short
_MOST_SIZES_RERUN = 3  # each costs a call of the port


def check(
    op: str,
    fn: Callable[..., Any],
    *,
    convention: ConventionLike | None = None,
    dtype: Any = "float32",
    framework: str = "numpy",
    device: Any = None,
    backward: bool = False,
    options: Mapping[str, Any] | None = None,
    rounding: Iterable[str] = (),
    cases: Iterable[str] | None = None,
    streams: Iterable[int] = ANY_STREAMS,
    widths: Iterable[int] | None = None,
    strict: bool = False,
    tokens: Iterable[int] | None = None,
    level: str = "standard",
    parameter_dtype: Any = None,
    require: Iterable[str] | str = (),
    seed: int = 0,
    contract: Iterable[str] = (),
) -> Report:
    """Run a port on the test cases, and say what is wrong with it.

    After Ctrl-C it returns what it has found so far, as a report that does not pass.

    Parameters
    ----------
    op : str
        The operation that `fn` computes, such as ``"layer_pre"`` or ``"sinkhorn_backward"``.
    fn : callable
        Takes the op's inputs by position. Returns its outputs in order, or some in a dict.
    convention : str or Convention
        Required, except for the ``project_*`` ops and the relatives.
    dtype : {"float32", "bfloat16", "float16", "float64"}
        Of the streams, or of the logits where there are none.
    framework : {"numpy", "torch", "jax", "mlx"}
        Whose tensors `fn` gets, on `device`.
    backward : bool
        Also check the gradients that the framework's autograd gives.
    options : dict
        The op's own arguments, such as ``iterations`` or ``temperature``, and what the port fuses
        with it: ``norm_weight``, ``y_bias`` or ``output_norm_eps``.
    rounding : sequence of str
        What the port rounds on purpose, such as ``"tf32"`` or ``"output:fp8"``.
        docs/tolerances.md lists them.
    cases : sequence of str
        The names of the cases to run.
    streams, widths, tokens : sequences of int
        The values of n and C, and the token counts, that `fn` supports. Each is run, or the report
        does not pass. For the simplex projections, `widths` are the lengths of the last axis.
        For ``attend_history``, `streams` counts the states, which by default vary from 1 to 64.
    strict : bool
        Pass only if every output was checked, and nothing was warned of.
    level : {"quick", "standard", "thorough"}
        ``"quick"`` has a few small cases in at most five shapes, for interpreters and for ports
        that compile each shape. ``"thorough"`` adds real sizes in combination.
    parameter_dtype : str, optional
        The type in which `fn` gets weight, bias and scale, if not float32.
    require : sequence of str, or "all"
        The outputs that must be checked in every case. `strict` then needs no others.
    seed : int
        Another seed draws other values, and other sizes for the combinations.
    contract : sequence of str
        What `fn` need not do, or promises: ``"contiguous"``, ``"nonempty"``, ``"in_place"``,
        ``"implicit_gradient"`` or ``"batch_invariant"``. docs/verifying.md defines them.

    Returns
    -------
    Report
    """
    port, selection = _prepared(locals())
    required = required_outputs(port.variant, require, backward)
    selected = select_cases(port.variant, selection, port.abilities)
    run = _CheckRun(port, strict, required)
    run.is_partial, run.report.seed = cases is not None, int(seed)
    report = run.report_on(selected)
    if not report.passed and isinstance(port.variant.convention.residual, str):
        request = Request.of(port.variant, options, strict, [] if backward else required)
        report._failures = keep_failures(report, port, run.seen, selected, request)
    return report


def _prepared(how: Mapping[str, Any]) -> tuple[Port, Selection]:
    """Turn the arguments of `check` into the port, and the selection of its cases."""
    variant = intended(*(how[name] for name in _DECLARED))
    port = Port(how["fn"], variant, how["framework"], how["device"], how["backward"])
    return port, Selection(*(how[name] for name in Selection._fields))


class _CheckRun(OpRun):
    """Runs a port on its cases, with the tests of calling, and builds the report."""

    def __init__(self, port: Port, strict: bool, required: list[str]) -> None:
        super().__init__(port.variant, strict, required)
        self.port = port
        self.seen: list[Observation] = []
        self.errors: dict[str, list[tuple[Case, PortError]]] = defaultdict(list)  # by their kind
        self.call_faults: list[tuple[Fault, Case]] = []
        self._sizes_compared: set[Sizes] = set()

    def report_on(self, cases: list[Case]) -> Report:
        report, port, waiting = self.report, self.port, list(cases)
        with Progress(f"checking {report.op}", len(waiting) + 1) as progress:
            try:
                while waiting:
                    self._run_case(waiting[0])
                    waiting.pop(0)
                    progress.advance()
                port.variant = best_placement(port.variant, self.seen)
                self._find_causes()
            except KeyboardInterrupt:
                self._note_interruption(waiting)
        if lacking := [case for case in cases if case.is_named and case.skip]:
            message = f"a size that was asked for did not run, in {quoted(c.name for c in lacking)}"
            report.faults.append(Fault("nothing_checked", f"{message}: {lacking[0].skip}"))
        if any(case.other_batch for case in cases):
            report.not_checked = []  # "batch_invariant", which batches of another size have tested
        self._report_calls()
        self.judge_cases(port.variant, [o for o in self.seen if o.case in cases])
        if report.passed and not any(self.has_shown.values()):
            for control in self._attempt(control_cases(cases)):
                if control.passes(port.variant):
                    self.try_mistakes(port.variant, control)
        self.conclude()
        return report

    def _attempt(self, cases: Iterable[Case]) -> Iterator[Observation]:
        """Run cases that are no part of the report, but for those on which the port raises."""
        for case in cases:
            with contextlib.suppress(PortError):
                yield self.port.run(case)

    def _run_case(self, case: Case) -> None:
        """Make the plain call, and then the tests of the case's layout and way of calling."""
        port = self.port
        if case.skip:
            return self.skip(case.name, case.skip)
        try:
            self.seen.append(plain := port.run(case))
            if len(self.seen) <= _EARLY_CASES:
                port.variant = best_placement(port.variant, self.seen)
            # Where the plain call is wrong, no tolerance says how far another may be from it. So
            # only the cases of one factor, with their mild values, go on.
            is_right = plain.passes(port.variant)
            if (case.layout or case.way) and (is_right or not case.is_combination):
                self._call_in_other_ways(plain)
            is_new = is_right and plain.rows and case.sizes not in self._sizes_compared
            if "batch_invariant" in port.variant.contract and is_new and plain in self.seen:
                self._sizes_compared.add(case.sizes)
                self._note(find_batch_variance(port, plain), case)
        except PortError as error:
            error.may_refuse = case.values.stress or case.tokens == 0
            self._note(error, case)

    def _call_in_other_ways(self, plain: Observation) -> None:
        caller, case = Caller(self.port, plain), plain.case
        for problem in caller.strides():
            self._note(problem, case)
        try:
            for problem in getattr(caller, case.way)() if case.way else ():
                self._note(problem, case)
        except PortError as error:
            if case.way != "nan_token":  # an error is a right answer to NaN
                self._note(error, case)
            elif not case.is_combination:
                self.seen.remove(plain)
                self.skip(case.name, "the port refuses NaN")

    def _note(self, problem: Fault | PortError | None, case: Case) -> None:
        if isinstance(problem, PortError):
            self.errors[problem.kind].append((case, problem))
        elif problem:
            self.call_faults.append((problem, case))

    def _find_causes(self) -> None:
        """Look for races and state, and if results can be repeated, for the causes of errors."""
        port, variant = self.port, self.port.variant
        usual = [o for o in self.seen if o.rows and not o.case.values.stress]
        failing = [o.case for o in usual if not o.passes(variant)]
        # Run the failing sizes on ordinary values, to tell whether sizes or values matter.
        if not any(case.is_ordinary or case.sizes == usual[0].sizes for case in failing):
            ordinary = [_on_ordinary_values(case) for case in failing if not case.sizes.is_huge]
            usual += (again := list(self._attempt(ordinary[:_MOST_SIZES_RERUN])))
            self.seen += again
        evidence = Evidence(variant, usual, failures_of(variant, usual), port)
        if failing and find_tail(evidence):
            # What is never written differs from call to call, and that is no fault of its own.
            self.call_faults = [pair for pair in self.call_faults if pair[1] not in failing]
            return self.explain(evidence)
        try:
            if found := find_state(port, [o for o in usual if not o.sizes.is_huge]):
                self.call_faults.insert(0, (found[0], found[1].case))
        except PortError as error:
            self._note(error, usual[0].case)
        varying = [(fault, case) for fault, case in self.call_faults if isinstance(fault, Varies)]
        if not varying:
            return self.explain(evidence)
        # Any two calls may differ, which the other tests saw too.
        cause = "state" if "state" in [fault.name for fault, _ in varying] else "nondeterministic"
        own = [(fault, case) for fault, case in varying if fault.name == cause]
        self.call_faults = [(completed(f, evidence.failures) if failing else f, c) for f, c in own]

    def _note_interruption(self, waiting: list[Case]) -> None:
        """After Ctrl-C, skip the cases that have not run, and describe the errors so far."""
        report, variant = self.report, self.port.variant
        for case in waiting:
            if all(o.case != case for o in self.seen):
                self.skip(case.name, "interrupted")
        if failures := failures_of(variant, [o for o in self.seen if not o.case.values.stress]):
            report.faults.append(describe_errors(Evidence(variant, self.seen, failures)))
        when = f"with {len(waiting)} cases to go" if waiting else "during the diagnosis"
        report.faults.append(Fault("interrupted", f"the check was stopped {when}"))

    def _report_calls(self) -> None:
        """Add what went wrong in calling the port: exceptions, strides, state, inputs and types."""
        port, report = self.port, self.report
        groups = sorted(self.errors.values(), key=lambda group: all(e.may_refuse for _, e in group))
        for k, group in enumerate(groups):
            for case, error in group:
                self.mark(case.name, "warned" if error.may_refuse else "failed")
            case, error = min(group, key=lambda pair: pair[1].may_refuse)
            names = quoted(case.name for case, _ in group)
            fault = Fault(error.fault, f"{error}, in {names}", case=case.name)
            if k < _MOST_ERRORS_SHOWN:
                (report.warnings if error.may_refuse else report.faults).append(fault)

        found = [(fault, case.name) for fault, case in self.call_faults]
        for name, cases in port.mutated.items():
            found += [(Fault("mutates_input", f"{name} is changed by the call"), c) for c in cases]
        for fault, first in found:
            if all(fault.name != other.name for other in report.faults):
                names = quoted(case for other, case in found if other.name == fault.name)
                report.faults.append(Fault(fault.name, f"{fault.message}, in {names}", case=first))
            self.mark(first, "failed")
        others = port.other_types.items()
        types = [f"{name} is {own}, and not {port.variant.type_of(name)}" for name, own in others]
        report.warnings += [Fault("dtype", first_few(types, between="; "))] if types else []


def _on_ordinary_values(case: Case) -> Case:
    name = f"size_{case.tokens}x{case.width}"
    return replace(case, name=name, values=ORDINARY, layout="", way="", upstream="")


def cases(op: str, **arguments: Any) -> list[str]:
    """The names of the cases that `check` would run with these keyword arguments.

    Give them to ``pytest.mark.parametrize``, and then each to `check` as ``cases=[name]``.
    """
    given = inspect.signature(check).bind(op, print, **arguments)
    given.apply_defaults()
    port, selection = _prepared(given.arguments)
    # A size that the user named keeps its item, which fails if it cannot run.
    selected = select_cases(port.variant, selection, port.abilities)
    return [case.name for case in selected if case.is_named or not case.skip]


def identify(
    op: str,
    fn: Callable[..., Any],
    *,
    dtype: Any = "float32",
    framework: str = "numpy",
    device: Any = None,
    backward: bool = False,
    options: Mapping[str, Any] | None = None,
    rounding: Iterable[str] = (),
    cases: Iterable[str] | None = None,
    streams: Iterable[int] = ANY_STREAMS,
    widths: Iterable[int] | None = None,
    strict: bool = False,
    tokens: Iterable[int] | None = None,
    level: str = "standard",
    parameter_dtype: Any = None,
    require: Iterable[str] | str = (),
    seed: int = 0,
    contract: Iterable[str] = (),
) -> list[str]:
    """The names of the conventions whose values `fn` matches. The arguments are those of `check`.

    Several may match, since an op sees only some of a convention's fields. A match is no pass:
    `check` also tries large sizes and other ways of calling.
    """
    # An iterator would run out after the first convention.
    arguments = {k: list(v) if isinstance(v, Iterator) else v for k, v in dict(locals()).items()}
    strict, matches = check_flag("strict", strict), list[str]()
    seen: dict[object, Observation | PortError] = {}

    def agrees(port: Port, case: Case) -> bool:
        """Whether the port passes the case. Conventions with the same inputs share one call."""
        variant = port.variant
        required = required_outputs(variant, arguments["require"], backward)
        key = case, variant.op.inputs, variant.convention.residual
        try:
            found = seen[key] = seen.get(key) or port.run(case)
        except PortError as error:
            found = seen[key] = error
        if isinstance(found, PortError) or not found.outputs or {*required} - {*found.outputs}:
            return False
        port.variant = best_placement(variant, [found])
        return found.passes(port.variant)

    def has_never_run() -> bool:
        return all(isinstance(result, PortError) for result in seen.values())

    for name in sorted(CONVENTIONS, key=lambda name: _RESIDUALS.index(CONVENTIONS[name].residual)):
        port, selection = _prepared(arguments | {"convention": name})
        residual, steps = CONVENTIONS[name].residual, port.variant.op.steps
        if residual != "sinkhorn" and (matches or SINKHORN in steps):
            continue
        # A kernel would read past the end of parameters that have another size than it expects.
        # So they keep Sinkhorn's size, unless the port has refused that.
        if residual != "sinkhorn" and RESIDUAL in steps and not has_never_run():
            if residual != "identity":
                continue
            port.variant = port.variant.edited(residual=_IgnoresItsLogits())
        try:
            selected = select_cases(port.variant, selection, port.abilities)
        except ValueError:
            if residual == "sinkhorn":
                raise
            continue  # this residual has no such case, or cannot take that many streams
        # Unless cases are named, those of sizes and of calling are left out.
        selected = [c for c in selected if cases is not None or c.values.name == c.kind]
        selected = [c for c in selected if c.tokens and not c.skip]
        selected = [c for c in selected if strict or not c.values.stress]
        if selected and all(agrees(port, case) for case in selected):
            matches.append(name)
    if seen and has_never_run():
        first = cast(PortError, next(iter(seen.values())))
        expected = f"a port of {op} for framework={framework!r}"
        got = f"one that never ran ({printable(str(first))})"
        raise ValueError(f"fn: expected {expected}, got {got}") from first
    return matches


class _IgnoresItsLogits:
    """The residual "identity", for a port that is given as many logits as Sinkhorn has."""

    def logit_count(self, n: int) -> int:
        return n * n

    def forward(self, z: Array, n: int) -> Array:
        return np.tile(np.eye(n, dtype=z.dtype), (len(z), 1, 1))

    def backward(self, grad: Array, z: Array, n: int) -> Array:
        return np.zeros_like(z)
