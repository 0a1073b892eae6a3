"""The finder that replays mistakes: it runs the search of `replay`, and words the faults."""

from collections.abc import Sequence

from mhc_np.verify.diagnose.evidence import Evidence, Finding
from mhc_np.verify.diagnose.forms import Mistake
from mhc_np.verify.diagnose.locate import locate
from mhc_np.verify.diagnose.replay import Mistakes, Replay, Search
from mhc_np.verify.diagnose.unknown import describe_unknown
from mhc_np.verify.judge.observation import Failure
from mhc_np.verify.report import Fault, in_words, plural
from mhc_np.verify.spec.edits import round_to
from mhc_np.verify.spec.variant import rounding_placements

_MOST_RIVALS_SHOWN = 2  # to keep a report short


def find_replay(evidence: Evidence) -> Finding | None:
    """Search for mistakes that reproduce the port, and make a fault of each."""
    search = Search(evidence)
    replay = search.run()
    if replay is None:
        return None
    rivals = list(search.rivals(replay))
    unmended = {failure.key for failure in replay.left}
    mended = evidence._replace(failures=[f for f in search.failures if f.key not in unmended])

    faults = []
    for mistake in sorted(replay.mistakes, key=list(search.forms).index):
        message = _words(search, mistake, replay.mistakes)
        message += (
            f"; of the sizes tried, only where {replay.size_condition}"
            if replay.size_condition
            else ""
        )
        alike = [mistake, *(rival for mistakes in rivals for rival in mistakes)]
        steps = {step for m in alike for step in m.steps.split() or locate(mended)}
        in_order = tuple(step for step in evidence.variant.op.step_names if step in steps)
        if mistake.name == "unknown" and replay.size_condition:
            faults.append(Fault("size", f"the port matches the reference if {message}", in_order))
        elif mistake.name == "unknown":
            match = f"The port matches the reference if {message}."
            faults.append(describe_unknown(mended, match, in_order))
        else:
            faults.append(Fault(mistake.name, message + _advice(search, mistake, replay), in_order))
    return Finding(faults, _rest(search, replay), _notes(search, replay, rivals))


def _rest(search: Search, replay: Replay) -> Evidence:
    """The evidence that the replay leaves unexplained.

    Wrong gradients are judged again: they may follow from a forward mistake, or have their own.
    """
    evidence, searched = search.evidence, {failure.key for failure in search.failures}
    gradients = [failure for failure in evidence.failures if failure.key not in searched]
    cases = dict.fromkeys(failure.observation for failure in gradients)
    rest = replay.left + _among(evidence.failures_under(replay.variant, cases), gradients)
    if (
        replay.size_condition
    ):  # on its other paths, the port is still to be held to the intended variant
        return evidence._replace(failures=_among(evidence.failures, rest))
    return evidence._replace(variant=replay.variant, failures=rest)


def _among(failures: Sequence[Failure], others: Sequence[Failure]) -> list[Failure]:
    """The failures whose observation and output are also those of one of the `others`."""
    keys = {failure.key for failure in others}
    return [failure for failure in failures if failure.key in keys]


def _words(search: Search, mistake: Mistake, mistakes: Mistakes) -> str:
    words = mistake.describe(mistakes[mistake], search.variant_with(mistakes), search.intended)
    by_autograd = search.of_gradients and not search.intended.op.is_backward
    if by_autograd and mistakes[mistake][-1].of == "tensor":
        return f"in the backward pass, {words}"
    return words


def _notes(search: Search, replay: Replay, rivals: list[Mistakes]) -> list[str]:
    """Notes on other conventions, and on other mistakes, that match the port as well."""
    notes = []
    conventions = search.other_conventions() if not replay.left else {}
    if names := [
        name for name, mistakes in conventions.items() if search.is_as_good(mistakes, replay)
    ]:
        notes.append(f"the port matches the {plural('convention', len(names))} {in_words(names)}")
    said = {_words(search, mistake, replay.mistakes) for mistake in replay.mistakes}
    others = {
        _words(search, mistake, mistakes): mistake.name
        for mistakes in rivals
        for mistake in mistakes
    }
    notes += [
        f"another explanation fits as well. {name}: {words}"
        for words, name in others.items()
        if words not in said
    ][:_MOST_RIVALS_SHOWN]
    return notes


def _advice(search: Search, mistake: Mistake, replay: Replay) -> str:
    """Words on how to declare a replayed rounding, if the port would then pass. Otherwise ""."""
    precision, edit = search.intended.precision, replay.mistakes[mistake][-1]
    is_typed = edit.action is round_to and edit.value not in (precision.dtype, "TF32")
    if is_typed and edit.sites[0].startswith("output.") and not precision.has_16_bits:
        return f"; if the streams are {edit.value}, give that as the dtype"
    suffix = f":{edit.value}" if is_typed else ""
    words = [word + suffix for word in mistake.declaration.split()]
    new = [word for word in words if word not in precision.rounding]
    others = search.variant_with(
        {m: form for m, form in replay.mistakes.items() if m is not mistake}
    )
    declared = others.changed({"rounding": precision.rounding | set(new)})
    if new and any(
        all(case.passes(declared.changed(placement)) for case in search.first_cases)
        for placement in rounding_placements(declared)
    ):
        return "; if that is meant, declare the rounding " + in_words([f'"{w}"' for w in new])
    return ""
