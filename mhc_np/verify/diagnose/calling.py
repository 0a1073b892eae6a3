"""Tests for the faults that depend on how a port is called: strides, state and races.

Each test takes the result of a plain call, its baseline, and gets the same result in another way:
with the case's layout in memory, or by its way of calling. `_WAYS` lists the ways.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.diagnose.experiments import Experiments, have_the_same_values
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.ports.arrangements import ARRANGEMENTS, Arrangement
from mhc_np.verify.ports.port import Call, PortError, Tensors
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.inputs import make_inputs, token_order
from mhc_np.verify.spec.operations import has_tokens, is_gradient

Problems = Iterator[Fault | PortError]
_REPEATS = 3  # of one call, in which a varying result should show
_MOST_EARLIER_CALLS = 12  # whose inputs are tried as the stale ones, since each costs a reference
_DEPENDS_ON_PREVIOUS_CALL = "a call's result depends on the inputs of the call before it"


class LastBits(Fault):
    """The fault `nondeterministic`, where results vary from call to call only by rounding."""


class Caller:
    """Runs the tests of one case's layout and way of calling.

    If the port takes the layout well, the way of calling is tested in that layout too.
    """

    def __init__(self, experiments: Experiments, baseline: Observation) -> None:
        self.experiments, self.port = experiments, experiments.port
        case = experiments.cases[baseline]
        self.case = case.with_rows(min(case.rows, case.tokens), case.tokens)  # one call
        self.baseline = baseline if self.case == case else self.port.run(self.case)
        self.arrangement: Arrangement | None = None

    def problems(self) -> Problems:
        """Run the tests. Yield the faults found, and the errors that the port raises."""
        if self.case.layout:
            yield from self._other_strides()
        try:
            if self.case.way:
                yield from _WAYS[self.case.way](self)
        except PortError as error:
            error.is_about_nan = self.case.way == "nan_token"
            yield error

    def inputs(self, draw: str = "") -> Mapping[str, Array]:
        return make_inputs(self.case, self.port.variant, draw)

    def tensors(self, inputs: Mapping[str, Array], only: str = "") -> Tensors:
        """Make a call's tensors. All get the present arrangement, or `only` the one named."""
        tensors = self.port.tensors(inputs, token_order(self.case))
        if self.arrangement is None:
            return tensors
        with self.port.framework.context():
            names = [only] if only else list(tensors)
            for name in names:
                arranged = self.arrangement(self.port.framework, tensors[name])
                tensors[name] = tensors[name] if arranged is None else arranged
        return tensors

    def start(
        self, inputs: Mapping[str, Array], tensors: Tensors | None = None, mode: str = ""
    ) -> Call:
        return self.port.start(self.case, inputs, tensors or self.tensors(inputs), mode)

    def differs_from_baseline(self, call: Call) -> bool:
        """Finish the call, and say whether its result differs by more than rounding."""
        result = self.port.observe(call)
        shared = self.baseline.outputs.keys() & result.outputs.keys()
        is_whole = len(shared) == len(self.baseline.outputs)  # then its verdicts are at hand
        baseline = self.baseline if is_whole else self.baseline.part(shared)
        return self.experiments.differs(baseline, result)

    def _other_strides(self) -> Problems:
        """Try each arrangement of the case's layout, on all inputs at once.

        Each input is then arranged alone if that failed, to find which matters. In the layout's own
        case that is always done, since two mistakes may cancel.
        """
        inputs, is_harmless = self.inputs(), True
        for words, arrangement in ARRANGEMENTS[self.case.layout].items():
            self.arrangement, wrong, names = arrangement, [], [""]
            for name in names:
                try:
                    if self.differs_from_baseline(self.start(inputs, self.tensors(inputs, name))):
                        wrong.append(name)
                except PortError as error:
                    error.may_refuse, is_harmless = True, False
                    yield error
                if not name and (wrong or self.case.name.startswith(self.case.layout)):
                    names += self.port.argument_names()
            if wrong:
                is_harmless, which = False, " or ".join(filter(None, wrong)) or "every input"
                yield Fault("strides", f"the result is different when {which} is {words}")
        self.arrangement = self.arrangement if is_harmless else None


def find_variation(
    experiments: Experiments, first: Observation, repeats: int = _REPEATS
) -> Fault | None:
    """Repeat a call, and name the fault if its result varies.

    The fault is `state` if the call before decides the result, and otherwise `nondeterministic`.
    The last bits may change once, as they do when a port warms up or loads faster kernels.
    """
    exactly = "atomics" not in experiments.port.variant.precision.rounding
    settled, repeats_left, message = first, repeats, "the same call gives different results"
    while repeats_left:
        again, repeats_left = experiments.rerun(first), repeats_left - 1
        if experiments.differs(first, again):
            if _follows_the_previous_call(experiments, first):
                return Fault("state", _DEPENDS_ON_PREVIOUS_CALL)
            return Fault("nondeterministic", message)
        if exactly and not have_the_same_values(settled, again):
            if settled is not first:
                advice = 'but only by rounding; if that is meant, declare "atomics"'
                return LastBits("nondeterministic", f"{message}, {advice}")
            settled, repeats_left = again, _REPEATS
    return None


def find_batch_variance(experiments: Experiments, first: Observation) -> Fault | None:
    """Find last bits that depend on a token's place in the batch, or on the batch's size."""
    tokens, other = first.sizes.tokens, experiments.cases[first].other_batch
    if first.varying:
        where = f"at different places in a batch of {tokens}"
        return _batch_variance_fault([*first.varying], where)
    second = experiments.in_batches(first, other) if other else None
    if second is None or not second.passes(experiments.port.variant):
        return None  # the cases of that size report it
    names = [name for name in first.outputs if has_tokens(name)]
    if not have_the_same_values(first.part(names), second):
        first = experiments.rerun(first)  # the port may only have warmed up since
    changed = [name for name in names if not have_the_same_values(first.part([name]), second)]
    return (
        _batch_variance_fault(changed, f"in batches of {tokens} and of {other}")
        if changed
        else None
    )


def _batch_variance_fault(outputs: list[str], where: str) -> Fault:
    differ = f"the same token gets other last bits of {in_words(outputs)} {where}"
    return Fault("batch_dependent", f'{differ}, against the contract "batch_invariant"')


def find_stale_input(
    experiments: Experiments, wrong: Observation, earlier: Sequence[Observation]
) -> Fault | None:
    """Find an input of an earlier call for which the wrong result would be right."""
    variant = experiments.port.variant
    parameters = [name for name in variant.op.inputs if not has_tokens(name)]
    groups = [[name] for name in variant.op.inputs] + [parameters, list(variant.op.inputs)]
    alike = [o for o in earlier if o.sizes[1:] == wrong.sizes[1:] and o is not wrong]
    for other in dict.fromkeys(alike[:1] + alike[::-1][:_MOST_EARLIER_CALLS]):
        is_first_or_latest = other in (alike[0], alike[-1])
        suspects = groups if is_first_or_latest else [["weight"], parameters]
        for names in suspects:
            stale = {
                name: other.inputs[name]
                for name in names
                if name in wrong.inputs and other.inputs[name].shape == wrong.inputs[name].shape
            }
            if stale and replace(wrong, inputs={**wrong.inputs, **stale}).passes(variant):
                kept = f"the port has kept the {in_words([*stale])} of an earlier call"
                return Fault("state", f"{kept}, and gives the right result for that")
    return None


def _repeat(caller: Caller) -> Problems:
    """Test that the same call gives the same result again."""
    experiments, baseline = caller.experiments, caller.baseline
    probe = Experiments(caller.port)
    probe.cases[baseline] = caller.case
    if caller.arrangement and caller.differs_from_baseline(caller.start(caller.inputs())):
        yield Fault("nondeterministic", "the same call gives different results")
    elif fault := find_variation(probe, baseline, 1 if baseline.is_large else _REPEATS):
        yield fault
    elif caller.case.name.startswith("repeat") and _follows_the_previous_call(
        experiments, baseline
    ):
        yield Fault("state", _DEPENDS_ON_PREVIOUS_CALL)


def _held_results(caller: Caller) -> Problems:
    """Test that a later call leaves the results of an earlier one alone."""
    port, held = caller.port, caller.start(caller.inputs())
    before = port.observe(held)
    port.finish(caller.start(caller.inputs("another")))
    after = port.observe(held)
    if changed := [n for n in before.outputs if not have_the_same_values(before.part([n]), after)]:
        overwrites = f"a later call overwrites the {in_words(changed)} that an earlier one returned"
        yield Fault("state", f"{overwrites}: the port reuses a buffer")


def _interleaved(caller: Caller) -> Problems:
    """Test two forward passes and then their backward passes, the later first, as in a network."""
    first, second = caller.start(caller.inputs()), caller.start(caller.inputs("another"))
    caller.port.finish(second)
    result = caller.port.observe(first)
    gradients = [name for name in result.outputs if is_gradient(name)]
    if caller.experiments.differs(caller.baseline.part(gradients), result.part(gradients)):
        when = "when another forward pass runs before the backward pass"
        yield Fault("state", f"the gradients are different {when}: the two share a workspace")


def _reused_tensors(caller: Caller) -> Problems:
    """Test the same tensors with new values, as in training, and then `_same_parameters`."""
    port, inputs, other = caller.port, caller.inputs(), caller.inputs("another")
    tensors = caller.tensors(other)
    port.finish(caller.start(other, tensors))
    for name, values in caller.tensors(inputs).items():
        if caller.case.layout == "broadcast" and has_tokens(name):
            tensors[name] = values  # such a view cannot be written to
        else:
            port.framework.overwrite(tensors[name], values)
    if caller.differs_from_baseline(caller.start(inputs, tensors)):
        when = (
            "when the same tensors come again with new values in them, as after an optimiser's step"
        )
        yield Fault(
            "state", f"the result is different {when}: the port has kept something of the old ones"
        )
    else:
        yield from _same_parameters(caller, mode="")


def _same_parameters(caller: Caller, mode: str) -> Problems:
    """Test the same parameter tensors with new tokens, as in serving."""
    inputs, other = caller.inputs(), caller.inputs("another")
    earlier = {name: (other if has_tokens(name) else inputs)[name] for name in inputs}
    tensors = caller.tensors(earlier)
    caller.port.finish(caller.start(earlier, tensors, mode))
    tensors |= {name: new for name, new in caller.tensors(inputs).items() if has_tokens(name)}
    if caller.differs_from_baseline(caller.start(inputs, tensors, mode)):
        under = f" under {mode}" if mode else ""
        yield Fault(
            "state", f"the result is different when the same parameter tensors come again{under}"
        )


def _autograd_modes(caller: Caller) -> Problems:
    """Test that the result is the same under no_grad, and with inputs that require gradients."""
    if caller.differs_from_baseline(caller.start(caller.inputs(), mode="no_grad")):
        yield Fault("state", "the result is different under no_grad")
    else:
        yield from _same_parameters(caller, mode="no_grad")
    try:
        if caller.differs_from_baseline(caller.start(caller.inputs(), mode="requires_grad")):
            yield Fault("state", "the result is different when its inputs require gradients")
    except PortError:
        pass  # a port for inference may refuse inputs that require a gradient


@quiet
def _nan_token(caller: Caller) -> Problems:
    """Test that a token of NaN leaves the other tokens alone. Its own result may be anything."""
    baseline = caller.baseline
    is_good = np.arange(baseline.rows) != baseline.rows // 3
    inputs = {
        name: np.where(is_good, array.T, np.nan).T if has_tokens(name) else array
        for name, array in caller.inputs().items()
    }
    result = caller.port.observe(caller.start(inputs))
    parts = (o.part(o.outputs, is_good) for o in (baseline, result))
    if is_good.any() and caller.experiments.differs(*parts):
        yield Fault("batch_dependent", "one token of NaN changes the results of other tokens")


def _follows_the_previous_call(experiments: Experiments, first: Observation) -> bool:
    """Whether a call's result is decided by the call before it.

    It must be the same twice after one other call, and different after another.
    """
    port, case = experiments.port, experiments.cases[first]

    def after(draw: str) -> Observation:
        port.run(case, make_inputs(case, port.variant, draw))
        return experiments.rerun(first)

    once, other, twice = after("one"), after("another"), after("one")
    return experiments.differs(once, other) and not experiments.differs(once, twice)


_WAYS: dict[str, Callable[[Caller], Problems]] = {
    "repeat": _repeat,
    "held_results": _held_results,
    "interleaved": _interleaved,
    "reused_tensors": _reused_tensors,
    "autograd_modes": _autograd_modes,
    "nan_token": _nan_token,
}
