"""Calling the port again with one thing changed: the tests of strides, state and races.

Each test takes the result of a plain call, its baseline, and gets the same result in another way.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from mhc_np.arrays import quiet
from mhc_np.verify.bounds.formats import FORMATS
from mhc_np.verify.frameworks import ARRANGEMENTS, Arrangement
from mhc_np.verify.judge import Observation, are_equal
from mhc_np.verify.port import Call, Port, PortError, Tensors
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.evaluation import Inputs
from mhc_np.verify.spec.inputs import make_inputs, token_order
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Variant

Problems = Iterator[Fault | PortError]
_REPEATS = 3  # of one call, in which a varying result should show
_MOST_EARLIER_CALLS = 12  # whose parameters are tried as stale ones, since each costs a reference
# The tolerances are for the right formula. A wrong one rounds in proportion to its own terms, which
# may cancel, so it is allowed this many roundings of a token's largest value.
_OWN_ROUNDINGS = 1000


class Varies(Fault):
    """A fault by which one call gives results so different that no formula explains them."""


@quiet
def rerun(port: Port, first: Observation, inputs: Inputs | None = None) -> Observation:
    """Run an observation's case again, with some `inputs` replaced."""
    given, variant = {**first.inputs, **(inputs or {})}, port.variant
    rounded = {
        name: FORMATS[variant.type_of(name)].round(given.get(name, drawn))
        for name, drawn in make_inputs(first.case, variant).items()
    }
    return port.run(first.case, rounded)


def attempt(port: Port, first: Observation, inputs: Inputs | None = None) -> Observation | None:
    """Like `rerun`, but return None if the call is huge, lacks tokens, or makes the port raise."""
    if not first.sizes.is_huge and first.rows == first.case.rows:
        with contextlib.suppress(PortError):
            return rerun(port, first, inputs)
    return None


def in_batches(port: Port, first: Observation, tokens: int) -> Observation | None:
    """Run the same distinct tokens again, with `tokens` in each call."""
    return attempt(port, replace(first, case=first.case.with_rows(first.rows, tokens)))


@quiet
def differ(variant: Variant, first: Observation, second: Observation) -> bool:
    """Whether two results for the same inputs are further apart than rounding can put them."""
    if not _changed_outputs(first, second):
        return False
    if first.passes(variant):
        return not second.passes(variant)
    for name, (got, expected, _) in first.judge(variant).items():
        sizes = np.where(np.isfinite(got), np.abs(got), 0)
        largest = sizes.max(tuple(range(1, got.ndim)), keepdims=True, initial=0)
        slack = 2 * expected.allowed + _OWN_ROUNDINGS * variant.precision.unit * largest
        slack = np.maximum(slack, FORMATS[variant.type_of(name)].spacing(got))
        other = second.outputs.get(name, got)
        if (np.abs(got - other) > slack).any() or (np.isfinite(got) != np.isfinite(other)).any():
            return True
    return False


def _changed_outputs(first: Observation, second: Observation) -> list[str]:
    """Those of the outputs that both observations have which are not exactly equal."""
    return [n for n, a in first.outputs.items() if not are_equal(a, second.outputs.get(n, a))]


class Caller:
    """Runs the tests of one case's layout and way of calling.

    If the port takes the layout well, the way of calling is tested in that layout too. Each way is
    the method of its name.
    """

    def __init__(self, port: Port, plain: Observation) -> None:
        case = plain.case
        self.port, self.case = port, case.with_rows(min(case.rows, case.tokens), case.tokens)
        self.baseline = plain if self.case == case else port.run(self.case)  # of one call
        self.inputs = make_inputs(self.case, port.variant)
        self.arrangement: Arrangement | None = None

    def strides(self) -> Problems:
        """Try each arrangement of the case's layout, on all inputs at once.

        Each input is then arranged alone if that failed, to find which matters. In the layout's own
        case that is always done, since two mistakes may cancel.
        """
        is_harmless = True
        for _, self.arrangement, words in (a for a in ARRANGEMENTS if a[0] == self.case.layout):
            wrong, names = [], [""]
            for name in names:
                try:
                    wrong += [name] * self._differs(self._tensors(self.inputs, only=name))
                except PortError as error:
                    error.may_refuse, is_harmless = True, False
                    yield error
                if not name and (wrong or not self.case.is_combination):
                    names += self.port.argument_names()
            if wrong:
                is_harmless, which = False, " or ".join(filter(None, wrong)) or "every input"
                yield Fault("strides", f"the result is different when {which} is {words}")
        self.arrangement = self.arrangement if is_harmless else None

    def repeat(self) -> Problems:
        """Test that the same call gives the same result again, also after another call."""
        if fault := _find_variation(self.port, self.baseline):
            yield fault
        elif self.arrangement or not self.case.is_combination:
            self.port.finish(self._start(self._other_inputs()))
            if self._differs():
                yield _why_it_varies(self.port, self.baseline)

    def held_results(self) -> Problems:
        """Test that a later call leaves the results of an earlier one alone."""
        before = self.port.observe(held := self._start(self.inputs))
        self.port.finish(self._start(self._other_inputs()))
        if changed := _changed_outputs(before, self.port.observe(held)):
            earlier = f"the {in_words(changed)} that an earlier one returned"
            yield Fault("state", f"a later call overwrites {earlier}: the port reuses a buffer")

    def interleaved(self) -> Problems:
        """Test two forward passes and then their backward passes, the later first."""
        first = self._start(self.inputs)
        self.port.finish(self._start(self._other_inputs()))
        result = self.port.observe(first)
        gradients = [*filter(is_gradient, result.outputs)]
        if differ(self.port.variant, self.baseline.part(gradients), result.part(gradients)):
            when = "when another forward pass runs before the backward pass"
            yield Fault("state", f"the gradients are different {when}: the two share a workspace")

    def reused_tensors(self) -> Problems:
        """Test the same tensors with new values, as in training, and then `_same_parameters`."""
        call = self._start(self._other_inputs())
        self.port.finish(call)
        for name, values in self._tensors(self.inputs).items():
            if self.case.layout == "broadcast" and has_tokens(name):
                call.tensors[name] = values  # such a view cannot be written to
            else:
                self.port.framework.overwrite(call.tensors[name], values)
        if self._differs(call.tensors):
            when = "when the same tensors come again with new values in them"
            yield Fault("state", f"the result is different {when}, as after an optimiser's step")
        yield from self._same_parameters()

    def autograd_modes(self) -> Problems:
        """Test that the result is the same under no_grad, and with inputs that need gradients."""
        if self._differs(mode="no_grad"):
            yield Fault("state", "the result is different under no_grad")
        yield from self._same_parameters("no_grad")
        with contextlib.suppress(PortError):  # a port for inference may refuse such inputs
            if self._differs(mode="requires_grad"):
                yield Fault("state", "the result is different when its inputs require gradients")

    def nan_token(self) -> Problems:
        """Test that a token of NaN leaves the others alone. Its own result may be anything."""
        is_good = np.arange(self.baseline.rows) != self.baseline.rows // 3
        tokens = filter(has_tokens, self.inputs)
        spoilt = {name: np.where(is_good, self.inputs[name].T, np.nan).T for name in tokens}
        result = self.port.observe(self._start({**self.inputs, **spoilt}))
        parts = (o.part(o.outputs, is_good) for o in (self.baseline, result))
        if is_good.any() and differ(self.port.variant, *parts):
            yield Fault("batch_dependent", "one token of NaN changes the results of other tokens")

    def _same_parameters(self, mode: str = "") -> Problems:
        """Test the same parameter tensors with new tokens, as in serving."""
        other = {name: a for name, a in self._other_inputs().items() if has_tokens(name)}
        self.port.finish(call := self._start({**self.inputs, **other}, mode))
        tokens = {name: t for name, t in self._tensors(self.inputs).items() if name in other}
        if self._differs(call.tensors | tokens, mode):
            when = "when the same parameter tensors come again"
            yield Fault("state", f"the result is different {when}" + f" under {mode}" * bool(mode))

    def _other_inputs(self) -> Inputs:
        return make_inputs(self.case, self.port.variant, "another")

    def _tensors(self, inputs: Inputs, only: str = "") -> Tensors:
        """Make a call's tensors. All get the present arrangement, or `only` the one named."""
        tensors, framework = self.port.tensors(inputs, token_order(self.case)), self.port.framework
        if self.arrangement:
            tensors |= {n: self.arrangement(framework, tensors[n]) for n in only.split() or tensors}
        return tensors

    def _start(self, inputs: Inputs, mode: str = "") -> Call:
        return self.port.start(self.case, inputs, self._tensors(inputs), mode)

    def _differs(self, tensors: Tensors | None = None, mode: str = "") -> bool:
        """Call the port on the baseline's values, and say whether the result differs."""
        tensors, baseline = tensors or self._tensors(self.inputs), self.baseline
        result = self.port.observe(self.port.start(self.case, self.inputs, tensors, mode))
        if baseline.outputs.keys() - result.outputs.keys():
            baseline = baseline.part(result.outputs)
        return differ(self.port.variant, baseline, result)


def find_batch_variance(port: Port, first: Observation) -> Fault | None:
    """Find last bits that depend on a token's place in the batch, or on the batch's size."""
    tokens, other = first.case.tokens, first.case.other_batch
    changed, where = list(first.varying), f"at different places in a batch of {tokens}"
    second = in_batches(port, first, other) if other and not changed else None
    if second and second.passes(port.variant):  # or else the cases of that size report it
        second = second.part([*filter(has_tokens, second.outputs)])
        where = f"in batches of {tokens} and of {other}"
        # The port may only have warmed up since the first call.
        changed = _changed_outputs(first, second) and _changed_outputs(rerun(port, first), second)
    if not changed:
        return None
    message = f"the same token gets other last bits of {in_words(changed)} {where}"
    return Fault("batch_dependent", f'{message}, against the contract "batch_invariant"')


def find_state(port: Port, usual: list[Observation]) -> tuple[Fault, Observation] | None:
    """After all cases, find a result that varies, or depends on earlier calls."""
    failing = [o for o in usual if not o.passes(port.variant)]
    if failing and (fault := _find_stale(port.variant, failing[0], usual)):
        return fault, failing[0]
    small = [o for o in failing if not o.is_large] or failing
    for wrong in dict.fromkeys(small[:2] + small[-1:]):
        if fault := _find_variation(port, wrong):
            return fault, wrong
    if usual and differ(port.variant, usual[0], rerun(port, usual[0])):
        kind = Varies if failing else Fault  # it accounts for the failures, if there are any
        return kind("state", "the result at the end of the check is not the first one"), usual[0]
    return None


def _find_variation(port: Port, first: Observation) -> Fault | None:
    """Repeat a call, and name the fault if its result varies.

    The last bits may change once, as they do when a port warms up or loads faster kernels.
    """
    settled, repeats_left = first, 1 if first.is_large else _REPEATS
    while repeats_left:
        again, repeats_left = rerun(port, first), repeats_left - 1
        if differ(port.variant, first, again):
            return _why_it_varies(port, first)
        if "atomics" not in port.variant.precision.rounding and _changed_outputs(settled, again):
            if settled is not first:
                advice = 'but only by rounding; if that is meant, declare "atomics"'
                return Fault("nondeterministic", f"the same call gives different results, {advice}")
            settled, repeats_left = again, _REPEATS
    return None


def _why_it_varies(port: Port, first: Observation) -> Varies:
    """Tell state from a race: does a result depend on the inputs of earlier calls?

    It does if it is the same twice after one other call and different after another, or if a call
    with inputs of NaN makes the next one's result NaN.
    """

    def after(inputs: Inputs) -> Observation:
        attempt(port, first, inputs)
        return rerun(port, first)

    draws = [make_inputs(first.case, port.variant, draw) for draw in ("one", "another", "one")]
    once, other, twice = map(after, draws)
    if differ(port.variant, once, other) and not differ(port.variant, once, twice):
        return Varies("state", "a call's result depends on the inputs of the call before it")
    spoilt = after({name: np.nan * array for name, array in draws[0].items()}).outputs
    if any((np.isfinite(a) & np.isnan(spoilt.get(n, a))).any() for n, a in twice.outputs.items()):
        cause = "as in a workspace that is never zeroed"
        return Varies("state", f"the values of one call stay in the results of later ones, {cause}")
    return Varies("nondeterministic", "the same call gives different results")


def _find_stale(variant: Variant, wrong: Observation, seen: list[Observation]) -> Fault | None:
    """Find an input of an earlier call for which the wrong result would be right."""
    inputs = variant.op.inputs
    parameters = [name for name in inputs if not has_tokens(name)]
    alike = [o for o in seen[: seen.index(wrong)] if o.sizes[1:] == wrong.sizes[1:]]
    suspects = [*product(alike[:1] + alike[-1:], [*zip(inputs), parameters, inputs])]
    suspects += product(alike[-_MOST_EARLIER_CALLS:-1], [["weight"], parameters])
    for other, names in suspects:
        shapes = {name: wrong.inputs[name].shape for name in names if name in wrong.inputs}
        stale = {name: a for name, a in other.inputs.items() if a.shape == shapes.get(name)}
        if stale and replace(wrong, inputs={**wrong.inputs, **stale}).passes(variant):
            kept = f"the port has kept the {in_words([*stale])} of an earlier call"
            return Varies("state", f"{kept}, and gives the right result for that")
    return None
