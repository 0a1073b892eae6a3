"""A sample of the ports that docs/score_verifier.py scores."""

import pytest

from mhc_np import verify
from support.mutants import mutant
from support.variations import variation


def seeds(quick, all_):
    return [*range(quick), *(pytest.param(s, marks=pytest.mark.slow) for s in range(quick, all_))]


@pytest.mark.parametrize("seed", seeds(1, 30))
def test_a_mutant_fails_and_is_not_blamed_on_rounding(seed):
    found = mutant(seed)
    report = verify.check(found.op, found.port(), convention="deepseek_v4", dtype=found.dtype)
    assert not report.passed, found.change
    assert "low_precision" not in [fault.name for fault in report.faults], found.change


@pytest.mark.parametrize("seed", [*seeds(1, 30), 51])
def test_an_honest_variation_passes(seed):
    found = variation(seed)
    how = {"convention": found.convention, "dtype": found.dtype, "rounding": found.rounding}
    verify.check(found.op, found.port(), **how).raise_if_failed()
