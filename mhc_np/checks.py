"""Checks of scalar options, with errors that say what came and what was expected."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

# The concrete types come first, because asking an abstract one is slow.
_INTEGERS, _NUMBERS = (int, Integral), (float, int, Real)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}: expected True or False, got {value!r}")
    return bool(value)


def check_integer(name: str, value: object, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name}: expected an integer, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name}: expected an integer of at least {minimum}, got {value}")
    return int(value)


def check_number(
    name: str, value: object, *, positive: bool = False, maximum: float = math.inf
) -> float:
    """Return `value` as a finite float from 0 to `maximum`. With `positive`, 0 is refused too."""
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name}: expected a number, got {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not (math.isfinite(number) and 0 <= number <= maximum) or (positive and number == 0):
        expected = "a finite number above 0" if positive else "a finite number of at least 0"
        if maximum < math.inf:
            expected = f"a number in {'(' if positive else '['}0, {maximum:g}]"
        raise ValueError(f"{name}: expected {expected}, got {value}")
    return number


def check_temperature(temperature: float) -> float:
    return check_number("temperature", temperature, positive=True)
