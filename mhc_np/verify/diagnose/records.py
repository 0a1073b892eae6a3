"""The two kinds of record that describe a fault, for the diagnosis, for `audit` and for tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mhc_np.arrays import Array
from mhc_np.verify.diagnose.experiments import Experiments
from mhc_np.verify.judge.observation import Failure, Observation
from mhc_np.verify.spec.variant import Changes, Variant

Condition = Callable[[Variant], bool]
Choices = Sequence[Changes] | Callable[[Variant], Sequence[Changes]]


def always(variant: Variant) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Mistake:
    """A fault that can be replayed, by changing fields of the variant.

    It is any of `choices`, with the field `tuned` at any value in the range of `grid`. Its `usual`
    forms, by default all the choices, are those that `audit` tries and that the tests plant.
    """

    name: str
    describe: Callable[[Variant, Variant], str]  # from the variant found and the one intended
    applies: Condition = always
    choices: Choices = ({},)
    tuned: str = ""
    grid: tuple[float, ...] = ()
    usual: Choices | None = None
    gradient_only: bool = False

    def choices_for(self, intended: Variant) -> Sequence[Changes]:
        return self.choices(intended) if callable(self.choices) else self.choices

    def usual_forms(self, intended: Variant) -> list[Variant]:
        usual = self.choices if self.usual is None else self.usual
        forms = [intended.changed(c) for c in (usual(intended) if callable(usual) else usual)]
        return [form for form in forms if form != intended]

    def fields(self, intended: Variant) -> list[str]:
        names = [name for choice in self.choices_for(intended) for name in choice]
        return list(dict.fromkeys([*names, self.tuned] if self.tuned else names))

    def is_made(self, found: Variant, intended: Variant) -> bool:
        """Records that share a field have other values for it in their choices."""
        fields, choices = self.fields(intended), self.choices_for(intended)
        if all(found.get(name) == intended.get(name) for name in fields):
            return False
        return any(c.get(fields[0], found.get(fields[0])) == found.get(fields[0]) for c in choices)


class Scene(NamedTuple):
    """What is known when a symptom is looked for. There are no `experiments` on files."""

    variant: Variant
    observations: Sequence[Observation]
    failures: Sequence[Failure]  # those that are still to be explained
    experiments: Experiments | None


class OwnTest(NamedTuple):
    """A user's test, as `audit` sees it."""

    variant: Variant
    chunks: Sequence[Observation]
    expected: Mapping[str, Array]
    results_of: Callable[[Variant], Mapping[str, Array]]  # on its inputs
    accepts: Callable[[Mapping[str, Any]], bool]  # these outputs
    has_views: bool


@dataclass(frozen=True, eq=False)
class Symptom:
    """A fault that no one formula replays. It is known by where the errors lie, or by a test.

    `find` gives a message if the fault accounts for all of the scene's failures. It is None for a
    fault that running the cases finds by itself. `slips_through` is None for one that cannot show
    in a test's inputs, whatever they are.
    """

    name: str
    find: Callable[[Scene], str | None] | None = None
    slips_through: Callable[[OwnTest], bool] | None = None
    is_certain: bool = False  # so that there is no need to try formulas first
