"""What the records of mistakes are written with."""

from collections.abc import Callable
from itertools import product
from typing import Any

from mhc_np.verify.diagnose.records import Condition, Mistake
from mhc_np.verify.spec.steps import Step
from mhc_np.verify.spec.variant import Changes, Variant

MISTAKES: list[Mistake] = []
Describe = Callable[[Variant, Variant], str]

EPS_GRID = 0, 1e-20, 1e-16, 1e-12, 1e-10, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1
FACTOR_GRID = 0.01, 0.25, 0.5, 1, 2, 4, 100
COUNT_GRID = 1, 2, 3, 5, 8, 10, 15, 19, 20, 21, 30, 50, 100, 200


def mistake(name: str, applies: Condition, **fields: Any) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        MISTAKES.append(Mistake(name, describe, applies, **fields))
        return describe

    return register


def has(*wanted: Step) -> Condition:
    """Whether the op has all of these."""
    return lambda variant: all(map(variant.op.has, wanted))


def takes(tensor: str) -> Condition:
    return lambda variant: tensor in variant.op.forward_inputs


def each(**options: Any) -> tuple[Changes, ...]:
    return tuple(dict(zip(options, values, strict=True)) for values in product(*options.values()))


def runs_sinkhorn(variant: Variant) -> bool:
    return variant.runs_sinkhorn
