"""What a mistake is, and the shorthands in which `mistakes` writes its table.

A mistake has one or more forms. Each form is a tuple of edits that makes the reference faulty in
that way.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from mhc_np.verify.diagnose.words import site_words
from mhc_np.verify.spec import edits as do
from mhc_np.verify.spec.edits import Action, Edit
from mhc_np.verify.spec.evaluation import sites_of
from mhc_np.verify.spec.variant import Variant

Form = tuple[Edit, ...]  # one way to make a mistake
Words = Callable[[Form, Variant, Variant], str]  # from the form, the variant found and the intended

# Grids of values, from which a mistake's number is fitted.
EPS = 0, 1e-20, 1e-12, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1
FACTORS = -1, 0.25, 0.5, 1, 2, 4
COUNTS = 1, 2, 3, 5, 8, 10, 15, 19, 20, 21, 30, 50, 100, 200
LIMITS = (np.nan,)  # stands for a grid that comes from the tensor's own values


@dataclass(frozen=True, eq=False)
class Mistake:
    """A fault that can be replayed, by editing the reference in any one of `forms`.

    Attributes
    ----------
    name
        The fault's name in a report.
    steps
        The steps in which a port could make it, parted by spaces. The op must have the first. With
        none, they are located afresh for each port.
    words
        The message: a function, or a format string with `value`, `sites`, and the variants `found`
        and `right`.
    grid
        If there is one, the value of a form's last edit is a number, fitted from these points.
    usual
        With a grid, the numbers that are tried where none is fitted, as in `audit`.
    applies
        Whether a port of the variant could make it.
    declaration
        The roundings, parted by spaces, that make it honest if they are declared.
    """

    name: str
    steps: str
    words: str | Words
    forms: Sequence[Form] | Callable[[Variant], Sequence[Form]]
    grid: Sequence[float] = ()
    usual: Sequence[float] | Callable[[Variant], Sequence[float]] = ()
    applies: Callable[[Variant], bool] = lambda variant: True
    declaration: str = ""

    def describe(self, form: Form, found: Variant, right: Variant) -> str:
        """The message for this form. `found` is the variant with it, `right` the one without."""
        if callable(self.words):
            return self.words(form, found, right)
        sites = site_words(form[-1].sites, form[-1].of)
        return self.words.format(value=form[-1].value, sites=sites, found=found, right=right)

    def usual_forms(self, intended: Variant) -> list[Form]:
        """The forms to try when no number can be fitted, without those that change nothing."""
        forms = forms_of(self, intended)
        values = self.usual(intended) if callable(self.usual) else self.usual
        forms = [tuned(forms[0], value) for value in values] if self.grid else forms
        return [form for form in forms if intended.edited(form) != intended]


def tuned(form: Form, value: float) -> Form:
    """The form with this number as the value of its last edit."""
    return (*form[:-1], form[-1]._replace(value=value))


@functools.lru_cache(maxsize=1024)
def forms_of(mistake: Mistake, variant: Variant) -> list[Form]:
    """The mistake's forms, each cut down to the sites that this variant has."""
    steps, sites = mistake.steps.split(), sites_of(variant)
    if (steps and steps[0] not in variant.op.step_names) or not mistake.applies(variant):
        return []

    def within(edit: Edit) -> Edit:
        if edit.action is do.setting:
            return edit
        is_possible = edit.action is not do.swap or edit.value in sites
        return edit._replace(sites=tuple(s for s in edit.sites if s in sites and is_possible))

    forms = mistake.forms(variant) if callable(mistake.forms) else mistake.forms
    cut = (tuple(map(within, form)) for form in forms)
    return list(dict.fromkeys(form for form in cut if all(edit.sites for edit in form)))


# Shorthands for the forms in the tables of mistakes.


def edit(action: Action, sites: str, *values: Any, of: Any = "tensor") -> list[Form]:
    """A form of one edit for each value, at each group of sites.

    In `sites`, spaces part the sites of a group, and commas part the groups.
    """
    groups = [tuple(group.split()) for group in sites.split(",")]
    return [(Edit(action, group, v, of),) for group in groups for v in values or [None]]


def settings(**choices: Iterable[Any]) -> list[Form]:
    """A form for each combination of the fields' values."""
    edits = ([Edit(do.setting, (name,), v) for v in values] for name, values in choices.items())
    return list(product(*edits))


def both(first: Sequence[Form], second: Sequence[Form]) -> list[Form]:
    """Each form of the first list, joined with each of the second."""
    return [one + other for one, other in product(first, second)]


FITTED = (1,)  # the values of a setting whose number is still to be fitted
