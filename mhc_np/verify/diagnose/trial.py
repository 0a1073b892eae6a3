"""One run of `check`: the cases, the tests of calling, and then the diagnosis."""

from collections.abc import Sequence

from mhc_np.progress import Progress
from mhc_np.verify.diagnose import calling, conclusion
from mhc_np.verify.diagnose.conclusion import mark, skip
from mhc_np.verify.diagnose.experiments import Experiments
from mhc_np.verify.diagnose.places import find_tail
from mhc_np.verify.diagnose.records import Scene
from mhc_np.verify.diagnose.unknown import describe_unknown
from mhc_np.verify.judge.observation import Observation, failures_of
from mhc_np.verify.ports.arrangements import ARRANGEMENTS
from mhc_np.verify.ports.port import Port, PortError
from mhc_np.verify.report import Fault, Report, in_words, list_cases
from mhc_np.verify.spec.cases import Case

_MOST_ERRORS_SHOWN = 4
_CASES_TO_CHOOSE_A_READING = 4


class Trial:
    def __init__(self, port: Port, strict: bool, required: Sequence[str]) -> None:
        self.port, self.strict, self.required = port, strict, required
        self.report = conclusion.new_report(port.variant)
        self.experiments = Experiments(port)
        self.errors: dict[tuple[str, bool], list[tuple[str, PortError]]] = {}
        self.findings: list[tuple[Fault, Observation]] = []  # of the tests of calling
        self._is_explained_by_state = False

    @property
    def observations(self) -> list[Observation]:
        return list(self.experiments.cases)

    def run(self, cases: list[Case]) -> Report:
        report, waiting = self.report, [c for c in cases if calling.applies(c, self.port)]
        with Progress(f"checking {report.op}", len(waiting) + 1) as progress:
            try:
                while waiting:
                    self._run_case(waiting[0])
                    waiting.pop(0)
                    progress.advance()
                self.port.variant = conclusion.best_reading(self.port.variant, self.observations)
                trusted = self._trusted()
                conclusion.explain(
                    report, self.port.variant, trusted, self.strict, self.experiments
                )
            except KeyboardInterrupt:
                self._note_interruption(waiting)
        self._finish()
        return report

    def _run_case(self, case: Case) -> None:
        port, report = self.port, self.report
        if reason := case.skip or calling.obstacle(case, port):
            return skip(report, case.name, reason)
        try:
            observation = port.run(case)
        except PortError as error:
            return self._note_error(error, case, is_fair=case.stress or case.tokens == 0)
        observation.summary(port.variant)  # now, so that Ctrl-C finds it done
        self.experiments.cases[observation] = case
        if len(self.experiments.cases) <= _CASES_TO_CHOOSE_A_READING:
            port.variant = conclusion.best_reading(port.variant, self.observations)
        for found in calling.run_test(self.experiments, observation) if case.needs_function else ():
            if isinstance(found, Fault):
                self.findings.append((found, observation))
            elif case.kind == "nan_token" and observation.passes(port.variant):
                del self.experiments.cases[observation]  # an error is a right answer to NaN
                skip(report, case.name, "the port refuses NaN")
            else:
                self._note_error(found, case, is_fair=case.kind in (*ARRANGEMENTS, "nan_token"))

    def _note_error(self, error: PortError, case: Case, is_fair: bool) -> None:
        """A port may fairly refuse some inputs. That is only a warning."""
        lenient = is_fair and not self.strict
        self.errors.setdefault((error.kind, lenient), []).append((case.name, error))
        mark(self.report, case.name, "warned" if lenient else "failed")

    def _trusted(self) -> list[Observation]:
        """Those that a formula could explain, once races and state are ruled out."""
        variant, observations = self.port.variant, self.observations
        usual = [o for o in observations if o.rows and not o.stress]
        failures = failures_of(variant, usual)
        failing = list(dict.fromkeys(failure.observation for failure in failures))
        if failures and find_tail(Scene(variant, usual, failures, None)):
            # What is never written differs from call to call, and that is no fault of its own.
            self.findings = [(fault, o) for fault, o in self.findings if o not in failing]
            return observations

        try:
            self._look_for_state(usual, [o for o in usual if o in failing])
        except PortError as error:
            self._note_error(error, self.experiments.cases[(failing or usual)[0]], is_fair=False)
        unsteady = [
            fault
            for fault, _ in self.findings
            if fault.name in ("state", "nondeterministic")
            and "only by rounding" not in fault.message
        ]
        if any(fault.name == "nondeterministic" for fault in unsteady):
            # Any two calls may then differ, which explains what the other tests saw.
            self.findings = [(f, o) for f, o in self.findings if f.name == "nondeterministic"]
        elif unsteady and failing and self._is_explained_by_state:
            self.findings = [(f, o) for f, o in self.findings if f.name == "state"]
        else:
            return observations
        return [o for o in observations if o.passes(variant)]

    def _look_for_state(self, usual: list[Observation], failing: list[Observation]) -> None:
        experiments = self.experiments
        for wrong in failing[:1]:
            if fault := calling.find_stale_input(experiments, wrong, usual[: usual.index(wrong)]):
                self.findings, self._is_explained_by_state = [(fault, wrong)], True
                return
        for wrong in dict.fromkeys(failing[:2] + failing[-1:]):
            if fault := calling.find_variation(experiments, wrong):
                self.findings.append((fault, wrong))
                self._is_explained_by_state = True
                return
        has_varied = any(fault.name == "nondeterministic" for fault, _ in self.findings)
        if usual and not has_varied and experiments.differs(usual[0], experiments.rerun(usual[0])):
            message = (
                f'"{usual[0].case}" gives another result at the end of the check than at first'
            )
            self.findings.append((Fault("state", message), usual[0]))
            self._is_explained_by_state = True

    def _note_interruption(self, waiting: list[Case]) -> None:
        report, done = self.report, {o.case for o in self.observations}
        for case in waiting:
            if case.name not in done:
                skip(report, case.name, "interrupted")
        failures = failures_of(self.port.variant, [o for o in self.observations if not o.stress])
        report.faults += [describe_unknown(failures, was_searched=False)] if failures else []
        when = f"with {len(waiting)} cases to go" if waiting else "during the diagnosis"
        report.faults.append(Fault("interrupted", f"the check was stopped {when}"))

    def _finish(self) -> None:
        port, report, observations = self.port, self.report, self.observations
        conclusion.judge_cases(report, port.variant, observations, self.strict)
        self._report_errors()
        said = {fault.name for fault in report.faults}
        for fault, observation in self.findings:
            mark(report, observation.case, "failed")
            if fault.name not in said:
                report.faults.append(fault)
                said.add(fault.name)
        for name, cases in port.mutated.items():
            report.faults.append(
                Fault("mutates_input", f"{name} is changed by the call, in {list_cases(cases)}")
            )
            for case in cases:
                if report.cases.get(case) != "skipped":
                    mark(report, case, "failed")
        if port.other_types:
            types = [
                f"{name} is {type_name}, and not {port.variant.type_of(name)}"
                for name, type_name in port.other_types.items()
            ]
            report.warnings.append(Fault("dtype", in_words(types[:2])))

        given = [
            (o.case, o.outputs)
            for o in observations
            if o.rows and len(o.positions) <= o.sizes.tokens
        ]
        conclusion.note_missing_outputs(report, port.variant, given, self.required)
        if self.strict:
            report.faults += report.warnings
            report.warnings = []
        conclusion.refuse_an_empty_pass(report, port.variant, observations)

    def _report_errors(self) -> None:
        for lenient, faults in ((False, self.report.faults), (True, self.report.warnings)):
            groups = [
                errors for (_, is_lenient), errors in self.errors.items() if is_lenient == lenient
            ]
            for errors in groups[:_MOST_ERRORS_SHOWN]:
                cases, (error, *_) = zip(*errors, strict=True)
                faults.append(Fault(error.fault, f"{error}, in {list_cases([*cases])}"))
            if others := groups[_MOST_ERRORS_SHOWN:]:
                cases = tuple(case for errors in others for case, _ in errors)
                faults.append(
                    Fault(others[0][0][1].fault, f"other errors, in {list_cases([*cases])}")
                )
