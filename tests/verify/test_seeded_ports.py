"""A sample of the ports that docs/score_verifier.py scores."""

import pytest

from support.scoring import JUDGES


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("ports", JUDGES)
def test_a_seeded_port_gets_no_wrong_verdict(ports, seed):
    outcome, details = JUDGES[ports](seed)
    assert not outcome.isupper(), details
