"""The cases that vary how a port is called, and the faults that they isolate.

Each starts from a plain call, its `baseline`, and then gets the same result in another way.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mhc_np.arrays import quiet
from mhc_np.verify.diagnose.experiments import Experiments, have_the_same_values
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.ports.arrangements import ARRANGEMENTS
from mhc_np.verify.ports.port import Call, Port, PortError
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.inputs import make_inputs, token_order
from mhc_np.verify.spec.operations import has_tokens, is_gradient

# What a test finds: a fault, or an exception that a port may fairly raise when it is called so.
Findings = Iterator[Fault | PortError]
_REPEATS = 3
_MOST_EARLIER_CALLS = 12


def obstacle(case: Case, port: Port) -> str:
    """Why the framework cannot run this case, if it cannot."""
    framework = port.framework
    if case.kind in ARRANGEMENTS and not framework.has_views:
        return "the framework has no views"
    if case.kind == "reused_tensors" and not framework.has_views:
        return "the framework's tensors cannot be changed"
    return ""


def applies(case: Case, port: Port) -> bool:
    if case.kind == "autograd_modes":
        return bool(port.framework.modes)
    return case.kind != "interleaved" or port.backward


def run_test(experiments: Experiments, baseline: Observation) -> Findings:
    case = experiments.cases[baseline]
    test = _other_strides if case.kind in ARRANGEMENTS else _TESTS[case.kind]
    try:
        yield from test(experiments, case, baseline)
    except PortError as error:
        yield error


def find_variation(experiments: Experiments, first: Observation) -> Fault | None:
    """Whether the same call gives another result, and whether other calls are the reason.

    The last bits may change once, as they do when a port warms up or loads faster kernels.
    """
    exactly = "atomics" not in experiments.port.variant.precision.rounding
    settled, repeats_left = first, _REPEATS
    while repeats_left:
        again, repeats_left = experiments.rerun(first), repeats_left - 1
        if experiments.differs(first, again):
            if _follows_the_previous_call(experiments, first):
                message = "a call's result depends on the inputs of the call before it"
                return Fault("state", f'{message}, in "{first.case}"')
            return Fault(
                "nondeterministic", f'the same call gives different results, in "{first.case}"'
            )
        if exactly and not have_the_same_values(settled, again):
            if settled is first:
                settled, repeats_left = again, _REPEATS
                continue
            return Fault(
                "nondeterministic",
                f'the same call gives different results, in "{first.case}"; only by rounding, so '
                'if that is meant, declare "atomics"',
            )
    return None


def find_stale_input(
    experiments: Experiments, wrong: Observation, earlier: Sequence[Observation]
) -> Fault | None:
    """Whether the result is the right one for an input of an earlier call."""
    variant = experiments.port.variant
    parameters = [name for name in variant.op.inputs if not has_tokens(name)]
    groups = [[name] for name in variant.op.inputs] + [parameters, list(variant.op.inputs)]
    alike = [o for o in earlier if o.sizes[1:] == wrong.sizes[1:] and o is not wrong]
    for other in dict.fromkeys(alike[:1] + alike[::-1][:_MOST_EARLIER_CALLS]):
        for names in groups if other in (alike[0], alike[-1]) else [["weight"], parameters]:
            stale = {
                name: other.inputs[name]
                for name in names
                if name in wrong.inputs and other.inputs[name].shape == wrong.inputs[name].shape
            }
            if stale and replace(wrong, inputs={**wrong.inputs, **stale}).passes(variant):
                return Fault(
                    "state",
                    f'the result in "{wrong.case}" is the right one for the {in_words([*stale])} '
                    "of an earlier call: the port has kept that",
                )
    return None


def _other_strides(experiments: Experiments, case: Case, baseline: Observation) -> Findings:
    """All inputs at once, and then each alone: mistakes may cancel, and exceptions hide them."""
    port, order = experiments.port, token_order(case)
    inputs = make_inputs(case, port.variant)
    for words, arrange in ARRANGEMENTS[case.kind].items():

        def arranged(name: str, arrange: Callable[..., object] = arrange) -> object:
            array = inputs[name] if order is None or not has_tokens(name) else inputs[name][order]
            with port.framework.context():
                return arrange(port.framework, array, port.variant.type_of(name))

        names = [name for name in port.argument_names() if arranged(name) is not None]
        wrong = []
        for group in [names] + [[name] for name in names if len(names) > 1]:
            tensors = port.tensors(inputs, order) | {name: arranged(name) for name in group}
            try:
                if experiments.differs(baseline, port.observe(port.start(case, inputs, tensors))):
                    wrong.append(group)
            except PortError as error:
                yield error
        if wrong:
            alone = [group[0] for group in wrong if len(group) == 1]
            which = " or ".join(alone) or "every input"
            yield Fault("strides", f"the result is different when {which} is {words}")


def _repeat(experiments: Experiments, case: Case, baseline: Observation) -> Findings:
    if fault := find_variation(experiments, baseline):
        yield fault
    elif _follows_the_previous_call(experiments, baseline):
        yield Fault("state", "a call's result depends on the inputs of the call before it")


def _held_results(experiments: Experiments, case: Case, baseline: Observation) -> Findings:
    port = experiments.port
    held = _start(port, case)
    before = port.observe(held)
    port.finish(_start(port, case, "another"))
    after = port.observe(held)
    changed = [
        name
        for name, array in before.outputs.items()
        if not np.array_equal(array, after.outputs[name], equal_nan=True)
    ]
    if changed:
        yield Fault(
            "state",
            f"a later call overwrites the {in_words(changed)} that an earlier one returned: "
            "the port reuses a buffer",
        )


def _interleaved(experiments: Experiments, case: Case, baseline: Observation) -> Findings:
    """As in any network: two forward passes, and then their backward passes, the later first."""
    port = experiments.port
    first, second = _start(port, case), _start(port, case, "another")
    port.finish(second)
    result = port.observe(first)
    gradients = [name for name in result.outputs if is_gradient(name)]
    if experiments.differs(baseline.part(gradients), result.part(gradients)):
        yield Fault(
            "state",
            "the gradients are different when another forward pass runs before the backward pass: "
            "the two share a workspace",
        )


def _reused_tensors(experiments: Experiments, case: Case, baseline: Observation) -> Findings:
    """The same parameters again, as in inference; then changed in place, as in training."""
    port, order = experiments.port, token_order(case)
    first, other = make_inputs(case, port.variant), make_inputs(case, port.variant, "another")
    tensors = port.tensors(first, order)
    port.finish(port.start(case, first, tensors))

    new_tokens = {name: (other if has_tokens(name) else first)[name] for name in first}
    fresh = port.tensors(new_tokens, order)
    reused = {name: (fresh if has_tokens(name) else tensors)[name] for name in tensors}
    again = port.observe(port.start(case, new_tokens, reused))
    if experiments.differs(port.run(case, new_tokens), again):
        yield Fault("state", "the result is different when the same parameter tensors come again")
        return

    for name, values in port.tensors(other, order).items():
        port.framework.overwrite(reused[name], values)
    changed = port.observe(port.start(case, other, reused))
    if experiments.differs(port.run(case, other), changed):
        yield Fault(
            "state",
            "the result is different when the same tensors come again with new values in them, "
            "as after an optimiser's step: the port has kept something of the old ones",
        )


def _autograd_modes(experiments: Experiments, case: Case, baseline: Observation) -> Findings:
    port = experiments.port
    forward = baseline.part([name for name in baseline.outputs if not is_gradient(name)])
    for mode in port.framework.modes:
        try:
            result = port.observe(_start(port, case, mode=mode))
        except PortError as error:
            if mode == "no_grad":  # a port for inference may refuse inputs that require a gradient
                yield error
            continue
        if experiments.differs(forward if forward.outputs else baseline, result):
            when = "under no_grad" if mode == "no_grad" else "when its inputs require gradients"
            yield Fault("state", f"the result is different {when}")


@quiet
def _nan_token(experiments: Experiments, case: Case, baseline: Observation) -> Findings:
    """What the NaN token itself gives is up to the port."""
    is_good = np.arange(baseline.rows) != baseline.rows // 3
    inputs = {
        name: np.where(is_good, array.T, np.nan).T if has_tokens(name) else array
        for name, array in baseline.inputs.items()
    }
    result = experiments.rerun(baseline, inputs)
    if experiments.differs(
        baseline.part(baseline.outputs, is_good), result.part(result.outputs, is_good)
    ):
        yield Fault("batch_dependent", "one token of NaN changes the results of other tokens")


def _start(port: Port, case: Case, draw: str = "", mode: str = "") -> Call:
    inputs = make_inputs(case, port.variant, draw)
    return port.start(case, inputs, port.tensors(inputs, token_order(case)), mode)


def _follows_the_previous_call(experiments: Experiments, first: Observation) -> bool:
    """Whether it is the same after the same other call, and different after a different one."""
    port, case = experiments.port, experiments.cases[first]

    def after(draw: str) -> Observation:
        port.run(case, make_inputs(case, port.variant, draw))
        return experiments.rerun(first)

    once, other, twice = after("one"), after("another"), after("one")
    return experiments.differs(once, other) and not experiments.differs(once, twice)


_TESTS: dict[str, Callable[[Experiments, Case, Observation], Findings]] = {
    "repeat": _repeat,
    "held_results": _held_results,
    "interleaved": _interleaved,
    "reused_tensors": _reused_tensors,
    "autograd_modes": _autograd_modes,
    "nan_token": _nan_token,
}
