"""One run of `check`: the cases, the tests of calling, and then the diagnosis."""

from collections.abc import Sequence
from dataclasses import replace

from mhc_np.progress import Progress
from mhc_np.verify.diagnose import calling, conclusion
from mhc_np.verify.diagnose.conclusion import mark, skip
from mhc_np.verify.diagnose.evidence import Evidence
from mhc_np.verify.diagnose.experiments import Experiments
from mhc_np.verify.diagnose.positions import find_tail
from mhc_np.verify.judge.observation import Observation, failures_of
from mhc_np.verify.ports.port import Port, PortError
from mhc_np.verify.report import Fault, Report, in_words, list_cases
from mhc_np.verify.spec.cases import Case, is_combination, is_ordinary
from mhc_np.verify.spec.values import ORDINARY
from mhc_np.verify.spec.variant import Sizes

_MOST_ERRORS_SHOWN, _MOST_TYPES_SHOWN = 4, 2  # to keep a report short
# The placement of rounding is chosen after each of these, so that later cases are judged with it.
_EARLY_CASES = 4
_MOST_SIZES_RERUN = 3  # each costs a call of the port


class CheckRun:
    """Runs a port on its cases, and builds the report."""

    def __init__(self, port: Port, strict: bool, required: Sequence[str], seed: int) -> None:
        self.port, self.strict, self.required = port, strict, required
        self.report = replace(conclusion.new_report(port.variant), seed=seed)
        self.experiments = Experiments(port)
        # By their kind and by whether they are only warnings. Each comes with its case's name.
        self.errors: dict[tuple[str, bool], list[tuple[str, PortError]]] = {}
        self.call_faults: list[tuple[Fault, Observation]] = []  # from `calling`
        self._sizes_compared: set[Sizes] = set()

    @property
    def observations(self) -> list[Observation]:
        return list(self.experiments.cases)

    def run(self, cases: list[Case], control: Case | None = None) -> Report:
        """Run the cases, diagnose what fails, and return the finished report.

        The `control` case is run too, if none of the cases could show the port to be right.
        """
        report, port, waiting = self.report, self.port, list(cases)
        with Progress(f"checking {report.op}", len(waiting) + 1) as progress:
            try:
                while waiting:
                    self._run_case(waiting[0])
                    waiting.pop(0)
                    progress.advance()
                port.variant = conclusion.best_placement(port.variant, self.observations)
                self._rerun_sizes_on_ordinary_values()
                conclusion.explain(
                    report,
                    port.variant,
                    self._repeatable_observations(),
                    self.strict,
                    self.experiments,
                )
            except KeyboardInterrupt:
                self._note_interruption(waiting)
        if lacking := [case for case in cases if case.is_named and case.skip]:
            names = list_cases([case.name for case in lacking])
            message = f"a size that was asked for did not run, in {names}: {lacking[0].skip}"
            report.faults.append(Fault("nothing_checked", message))
        if "batch_invariant" in report.contract and not any(c.other_batch for c in cases):
            report.not_checked.append("batch_invariant in batches of another size")
        self._report_calls()
        selected = [o for o, case in self.experiments.cases.items() if case in cases]
        is_unproven = report.passed and not any(o.rows and o.passes(port.variant) for o in selected)
        controls = self._attempt(control) if control and is_unproven else []
        conclusion.finish(
            report, port.variant, selected, self.strict, self.required, controls=controls
        )
        return report

    def _attempt(self, case: Case) -> list[Observation]:
        """Run a case that is no part of the report. The list is empty if the port raises."""
        try:
            return [self.port.run(case)]
        except PortError:
            return []

    def _run_case(self, case: Case) -> None:
        """Make the plain call, and then the tests of the case's layout and way of calling."""
        port, report = self.port, self.report
        if case.skip:
            return skip(report, case.name, case.skip)
        try:
            observation = port.run(case)
            observation.summary(port.variant)  # now, so that Ctrl-C finds it done
            self.experiments.cases[observation] = case
            if len(self.experiments.cases) <= _EARLY_CASES:
                port.variant = conclusion.best_placement(port.variant, self.observations)
            # Where the plain call is wrong, no tolerance says how far another may be from it. So
            # only the cases of one factor, with their mild values, go on.
            is_informative = observation.passes(port.variant) or not is_combination(case.name)
            if (case.layout or case.way) and is_informative:
                self._call_in_other_ways(case, observation)
            if "batch_invariant" in port.variant.contract:
                self._call_in_another_batch(observation)
        except PortError as error:
            error.may_refuse = case.values.stress or case.tokens == 0
            self._note_error(error, case)

    def _call_in_other_ways(self, case: Case, baseline: Observation) -> None:
        for found in calling.Caller(self.experiments, baseline).problems():
            if isinstance(found, Fault):
                self.call_faults.append((found, baseline))
            elif not found.is_about_nan:
                self._note_error(found, case)
            elif case.name.startswith("nan_token"):  # an error is a right answer to NaN
                del self.experiments.cases[baseline]
                skip(self.report, case.name, "the port refuses NaN")

    def _call_in_another_batch(self, first: Observation) -> None:
        """Test the contract "batch_invariant", once for each size at which the port is right."""
        if first.sizes in self._sizes_compared or first not in self.experiments.cases:
            return
        if first.rows and first.passes(self.port.variant):
            self._sizes_compared.add(first.sizes)
            if fault := calling.find_batch_variance(self.experiments, first):
                self.call_faults.append((fault, first))

    def _note_error(self, error: PortError, case: Case) -> None:
        """Keep an error for the report. It is only a warning if the port may refuse such inputs."""
        lenient = error.may_refuse and not self.strict
        self.errors.setdefault((error.kind, lenient), []).append((case.name, error))
        mark(self.report, case.name, "warned" if lenient else "failed")

    def _rerun_sizes_on_ordinary_values(self) -> None:
        """Run the failing sizes on ordinary values, to tell whether sizes or values matter.

        That is not needed if a case fails that has ordinary values, or the first case's size.
        """
        variant, cases = self.port.variant, self.experiments.cases
        failing = [case for o, case in cases.items() if not (o.stress or o.passes(variant))]
        if any(
            is_ordinary(case.name) or case.sizes == cases[self.observations[0]].sizes
            for case in failing
        ):
            return
        for case in [case for case in failing if not case.sizes.is_huge][:_MOST_SIZES_RERUN]:
            name = f"size_{case.tokens}x{case.width}"
            plain = replace(case, name=name, values=ORDINARY, layout="", way="", upstream="")
            cases |= dict.fromkeys(self._attempt(plain), plain)

    def _repeatable_observations(self) -> list[Observation]:
        """Look for races and state, and return the observations that are fit for a diagnosis.

        If either is found, only those that pass are returned: no formula could explain the others.
        """
        variant, observations = self.port.variant, self.observations
        usual = [o for o in observations if o.rows and not o.stress]
        failures = failures_of(variant, usual)
        repeatable = [o for o in usual if not o.sizes.is_huge]
        failing = [o for o in usual if not o.passes(variant)]
        if failures and find_tail(Evidence(variant, usual, failures)):
            # What is never written differs from call to call, and that is no fault of its own.
            self.call_faults = [(fault, o) for fault, o in self.call_faults if o not in failing]
            return observations

        try:
            state = self._find_state(repeatable, [o for o in failing if o in repeatable])
        except PortError as error:
            state = None
            self._note_error(error, self.experiments.cases[(failing or usual)[0]])
        if state:
            self.call_faults.insert(0, state)
        if any(_is_a_race(fault) for fault, _ in self.call_faults):
            cause = "nondeterministic"  # any two calls may differ, which the other tests saw too
        elif state and failing and state[0].name == "state":
            cause = "state"
        else:
            return observations
        self.call_faults = [(fault, o) for fault, o in self.call_faults if fault.name == cause]
        return [o for o in observations if o.passes(variant)]

    def _find_state(
        self, usual: list[Observation], failing: list[Observation]
    ) -> tuple[Fault, Observation] | None:
        """Find a result that depends on earlier calls or varies, and the fault that this shows."""
        experiments = self.experiments
        for wrong in failing[:1]:
            if fault := calling.find_stale_input(experiments, wrong, usual[: usual.index(wrong)]):
                return fault, wrong
        small = [o for o in failing if not o.is_large] or failing
        for wrong in dict.fromkeys(small[:2] + small[-1:]):
            if fault := calling.find_variation(experiments, wrong):
                return fault, wrong
        has_varied = any(fault.name == "nondeterministic" for fault, _ in self.call_faults)
        if usual and not has_varied and experiments.differs(usual[0], experiments.rerun(usual[0])):
            message = "the result at the end of the check is not the first one"
            return Fault("state", message), usual[0]
        return None

    def _note_interruption(self, waiting: list[Case]) -> None:
        """After Ctrl-C, skip the cases that have not run, and describe the errors so far."""
        report, done = self.report, {o.case for o in self.observations}
        for case in waiting:
            if case.name not in done:
                skip(report, case.name, "interrupted")
        conclusion.describe_only(
            report, self.port.variant, [o for o in self.observations if not o.stress]
        )
        when = f"with {len(waiting)} cases to go" if waiting else "during the diagnosis"
        report.faults.append(Fault("interrupted", f"the check was stopped {when}"))

    def _report_calls(self) -> None:
        """Add what went wrong in calling the port: exceptions, strides, state, inputs and types."""
        port, report = self.port, self.report
        for lenient, faults in ((False, report.faults), (True, report.warnings)):
            groups = [errors for (_, key), errors in self.errors.items() if key == lenient]
            for errors in groups[:_MOST_ERRORS_SHOWN]:
                cases, (error, *_) = zip(*errors, strict=True)
                faults.append(
                    Fault(error.fault, f"{error}, in {list_cases([*cases])}", case=cases[0])
                )
            if others := [pair for errors in groups[_MOST_ERRORS_SHOWN:] for pair in errors]:
                names = list_cases([case for case, _ in others])
                faults.append(Fault(others[0][1].fault, f"other errors, in {names}"))

        found = [(fault, o.case) for fault, o in self.call_faults]
        for name, changed_in in port.mutated.items():
            found += [
                (Fault("mutates_input", f"{name} is changed by the call"), c) for c in changed_in
            ]
        for fault, first in found:
            if all(fault.name != other.name for other in report.faults):
                names = list_cases([case for other, case in found if other.name == fault.name])
                report.faults.append(Fault(fault.name, f"{fault.message}, in {names}", case=first))
        for case in {case for _, case in found if report.cases.get(case) != "skipped"}:
            mark(report, case, "failed")
        if port.other_types:
            types = [
                f"{name} is {type_name}, and not {port.variant.type_of(name)}"
                for name, type_name in port.other_types.items()
            ]
            report.warnings.append(Fault("dtype", in_words(types[:_MOST_TYPES_SHOWN])))


def _is_a_race(fault: Fault) -> bool:
    """Whether results vary from call to call by more than their last bits."""
    return fault.name == "nondeterministic" and not isinstance(fault, calling.LastBits)
