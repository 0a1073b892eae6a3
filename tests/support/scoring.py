"""Judging the verifier's verdicts on seeded ports. An outcome in capitals is a wrong verdict."""

from mhc_np import verify
from support.blind_bugs import BUGS
from support.kernel_cases import KERNEL_CASES
from support.mutants import mutant, path_mutant
from support.variations import variation

BLIND_BUGS = {bug.name: bug for bug in BUGS}
_STEPS_OF_ALL_OPS = {"norm", "aggregate"}
# A mutant never rounds, and only one kind of them has state.
_NEVER_TRUE = {"low_precision", "strides", "mutates_input"}
_OF_STATE = {"state", "nondeterministic"}


def outcome_for(found, report):
    names = {fault.name for fault in report.faults}
    depends_on_size = found.kind in ("size", "state") or found.path != "True"
    if report.passed:
        return "ESCAPED"
    if found.steps and any(f.steps and not {*f.steps} & {*found.steps} for f in report.faults):
        return "WRONG STEP"
    if (
        names & _NEVER_TRUE
        or (names & _OF_STATE and found.kind != "state")
        or (names & {"size", "tail"} and not depends_on_size)
    ):
        return "FALSE NAME"
    return _how_much_is_said(report)


def _how_much_is_said(report):
    if any(fault.name != "unknown" for fault in report.faults):
        return "named"
    return "in two steps" if all(0 < len(f.steps) <= 2 for f in report.faults) else "unknown"


def _judge(found, seed):
    how = {"convention": "deepseek_v4", "dtype": found.dtype, "seed": seed}
    report = verify.check(found.op, found.port(), **how)
    return outcome_for(found, report), f"{found.change}, in the step {found.steps}\n{report}"


def judge_mutant(seed):
    return _judge(mutant(seed), seed)


def judge_path_mutant(seed):
    return _judge(path_mutant(seed), seed)


def judge_variation(seed):
    found = variation(seed)
    how = {"convention": found.convention, "dtype": found.dtype, "rounding": found.rounding}
    report = verify.check(found.op, found.port(), seed=seed, **how)
    return "passed" if report.passed else "FALSE ALARM", f"{list(found.changes.values())}\n{report}"


def judge_kernel(name, seed=0):
    op, make_port, how, true_names = KERNEL_CASES[name]
    report = verify.check(op, make_port(), seed=seed, **how)
    if not true_names:
        outcome = "passed" if report.passed else "FALSE ALARM"
    elif {fault.name for fault in report.faults} - true_names - {"unknown"}:
        outcome = "FALSE NAME"
    else:
        outcome = "ESCAPED" if report.passed else _how_much_is_said(report)
    return outcome, f"{name}\n{report}"


def judge_blind_bug(name):
    bug = BLIND_BUGS[name]
    report = verify.check(bug.op, bug.port, convention=bug.convention)
    # The relatives have steps of their own, for those that the bugs call the logits or the gates.
    where = {*bug.where, *(("coefficients", "scores") if {*bug.where} - _STEPS_OF_ALL_OPS else ())}
    steps = [fault.steps for fault in report.faults]
    if report.passed:
        outcome = "ESCAPED"
    elif any(own and where.isdisjoint(own) for own in steps):
        outcome = "WRONG STEP"
    else:
        outcome = _how_much_is_said(report)
    return outcome, f"{bug.what} It is in {bug.where}; reported: {steps}\n{report}"


JUDGES = {"mutants": judge_mutant, "paths": judge_path_mutant, "variations": judge_variation}
