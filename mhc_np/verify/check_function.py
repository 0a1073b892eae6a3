"""`check`, `cases` and `identify`: verifying a function by calling it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mhc_np.arrays import Array
from mhc_np.checks import check_flag
from mhc_np.conventions import CONVENTIONS, ConventionLike
from mhc_np.printing import printable
from mhc_np.verify.diagnose.check_run import CheckRun
from mhc_np.verify.diagnose.conclusion import best_placement, required_outputs
from mhc_np.verify.files.saved_failures import keep_failures
from mhc_np.verify.files.vectors import settings_of
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.ports.port import Port, PortError
from mhc_np.verify.report import Report
from mhc_np.verify.spec.cases import Case, Selection, control_case, kind_of, select_cases
from mhc_np.verify.spec.steps import RESIDUAL, SINKHORN
from mhc_np.verify.spec.variant import intended

_RESIDUALS = "sinkhorn", "permutations", "identity"  # in the order in which `identify` tries them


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
    streams: Iterable[int] = (4,),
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
    strict : bool
        Count warnings as faults.
    level : {"quick", "standard", "thorough"}
        ``"quick"`` has a few small cases in at most five shapes, for interpreters and for ports
        that compile each shape. ``"thorough"`` adds real sizes in combination.
    parameter_dtype : str, optional
        The type in which `fn` gets weight, bias and scale, if not float32.
    require : sequence of str, or "all"
        The outputs that must be checked in every case.
    seed : int
        Another seed draws other values, and other sizes for the combinations.
    contract : sequence of str
        What `fn` need not do, or promises: ``"contiguous"``, ``"nonempty"``, ``"in_place"``,
        ``"implicit_gradient"`` or ``"batch_invariant"``. docs/verifying.md defines them.

    Returns
    -------
    Report
    """
    variant = intended(op, convention, dtype, options, rounding, parameter_dtype, contract)
    port = Port(fn, variant, framework, device, backward)
    required = required_outputs(variant, require, backward)
    selection = Selection(cases, streams, widths, tokens, level, seed)
    selected = select_cases(variant, selection, port.abilities)
    check_run = CheckRun(port, check_flag("strict", strict), required, int(seed))
    report = check_run.run(selected, control_case(selected))
    if not report.passed and isinstance(variant.convention.residual, str):
        settings = settings_of(variant, options, strict)
        report._failures = keep_failures(report, check_run.experiments, selected, settings)
    return report


def cases(op: str, **arguments: Any) -> list[str]:
    """The names of the cases that `check` would run with these keyword arguments.

    Give them to ``pytest.mark.parametrize``, and then each to `check` as ``cases=[name]``.
    """
    given = inspect.signature(check).bind(op, None, **arguments)
    given.apply_defaults()
    how = given.arguments
    declared = "convention", "dtype", "options", "rounding", "parameter_dtype", "contract"
    variant = intended(op, *(how[name] for name in declared))
    port = Port(lambda *_: {}, variant, how["framework"], how["device"], how["backward"])
    selection = Selection(*(how[name] for name in Selection._fields))
    # A size that the user named keeps its item, which fails if it cannot run.
    selected = select_cases(variant, selection, port.abilities)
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
    streams: Iterable[int] = (4,),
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
    selection = Selection(*map(_listed, (cases, streams, widths, tokens, level, seed)))
    rounding, require, contract = map(_listed, (rounding, require, contract))
    strict = check_flag("strict", strict)
    matches: list[str] = []
    seen: dict[object, Observation | PortError] = {}

    def agrees(port: Port, case: Case, required: list[str]) -> bool:
        """Whether the port passes the case. Conventions with the same inputs share one call."""
        variant = port.variant
        key = case, variant.op.inputs, variant.convention.residual
        if key not in seen:
            try:
                seen[key] = port.run(case)
            except PortError as error:
                seen[key] = error
        found = seen[key]
        if (
            isinstance(found, PortError)
            or not found.outputs
            or set(required) - found.outputs.keys()
        ):
            return False
        port.variant = best_placement(variant, [found])
        return found.passes(port.variant)

    def has_never_run() -> bool:
        return all(isinstance(result, PortError) for result in seen.values())

    for name in sorted(CONVENTIONS, key=lambda name: _RESIDUALS.index(CONVENTIONS[name].residual)):
        convention = CONVENTIONS[name]
        variant = intended(op, name, dtype, options, rounding, parameter_dtype, contract)
        if convention.residual != "sinkhorn" and (matches or variant.op.has(SINKHORN)):
            continue
        # A kernel would read past the end of parameters that have another size than it expects.
        # So they keep Sinkhorn's size, unless the port has refused that.
        if convention.residual != "sinkhorn" and variant.op.has(RESIDUAL) and not has_never_run():
            if convention.residual != "identity":
                continue
            variant = variant.changed({"residual": _IgnoresItsLogits()})
        port = Port(fn, variant, framework, device, backward)
        required = required_outputs(variant, require, backward)
        try:
            selected = select_cases(variant, selection, port.abilities)
        except ValueError:
            if convention.residual == "sinkhorn":
                raise
            continue  # this residual has no such case, or cannot take that many streams
        selected = [case for case in selected if _identifies(case, selection, strict)]
        if selected and all(agrees(port, case, required) for case in selected):
            matches.append(name)
    errors = [result for result in seen.values() if isinstance(result, PortError)]
    if errors and has_never_run():
        raise ValueError(
            f"fn: expected a port of {op} for framework={framework!r}, got one that never ran "
            f"({printable(str(errors[0]))})"
        ) from errors[0]
    return matches


class _IgnoresItsLogits:
    """The residual "identity", for a port that is given as many logits as Sinkhorn has."""

    def logit_count(self, n: int) -> int:
        return n * n

    def forward(self, z: Array, n: int) -> Array:
        return np.tile(np.eye(n, dtype=z.dtype), (len(z), 1, 1))

    def backward(self, grad: Array, z: Array, n: int) -> Array:
        return np.zeros_like(z)


def _identifies(case: Case, selection: Selection, strict: bool) -> bool:
    """Whether `identify` runs the case. By default it leaves out those of sizes and calling."""
    if case.skip or not case.tokens or (case.values.stress and not strict):
        return False
    return selection.cases is not None or case.values.name == kind_of(case.name)


def _listed(values: Any) -> Any:
    """Turn an iterator into a list, since it would run out after the first convention."""
    return list(values) if isinstance(values, Iterator) else values
