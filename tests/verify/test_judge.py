"""Just inside, and just outside, what the verifier allows."""

import ml_dtypes
import numpy as np
import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.verify import recording
from support.ports import NumpyPort


def aggregate_passes(x, h_pre, u, dtype):
    inputs = {"x": np.full((2, 1, 3), x, dtype), "h_pre": np.full((2, 1), h_pre, np.float32)}
    outputs = {"u": np.full((2, 3), u, dtype)}
    return verify.compare("aggregate", inputs, outputs, convention="plain").passed


def test_a_16_bit_output_must_be_the_nearest_value():
    spacing = 2.0**-7
    assert aggregate_passes(1, 1 + 0.49 * spacing, 1, ml_dtypes.bfloat16)
    assert not aggregate_passes(1, 1 + 0.51 * spacing, 1, ml_dtypes.bfloat16)


def test_infinity_is_right_only_for_an_overflow_of_its_sign():
    assert aggregate_passes(6e4, -2, -np.inf, np.float16)
    assert not aggregate_passes(6e4, -2, np.inf, np.float16)
    assert not aggregate_passes(6e4, 1, np.inf, np.float16)


@pytest.mark.parametrize(
    ("roundings", "declared", "passes"),
    [(24, [], False), (24, ["fast_math"], True), (48, ["fast_math"], False)],
)
def test_fast_math_allows_a_sigmoid_eight_times_its_four_roundings(roundings, declared, passes):
    zeros = np.zeros((2, 24), np.float32)
    inputs = {"mixes": zeros, "bias": zeros[0], "scale": zeros[0, :3]}
    outputs = {"h_post": np.full((2, 4), 1 + roundings * 2.0**-24, np.float32)}
    report = verify.compare(
        "split_sinkhorn", inputs, outputs, convention="plain", rounding=declared
    )
    assert report.passed == passes


@pytest.mark.parametrize("parity", [0, 1])
def test_a_leak_into_every_other_token_is_named(parity):
    def fn(x, h_pre):
        u = NumpyPort(CONVENTIONS["plain"]).aggregate(x, h_pre)
        u[parity::2] += np.roll(u, 1, 0)[parity::2]
        return u

    report = verify.check("aggregate", fn, convention="plain", cases=["mild"])
    assert [fault.name for fault in report.faults] == ["batch_dependent"]


@pytest.mark.parametrize(("spacings", "passes"), [(0.49, True), (0.51, False)])
def test_a_later_chunk_of_a_dump_has_the_same_limit(spacings, passes, monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_VALUES", 1)
    x, h_pre = np.ones((4, 1, 3), ml_dtypes.bfloat16), np.ones((4, 1), np.float32)
    h_pre[2] += spacings * 2.0**-7
    report = verify.compare(
        "aggregate", {"x": x, "h_pre": h_pre}, {"u": x[:, 0]}, convention="plain"
    )
    assert report.passed == passes


def test_truncation_doubles_what_16_bit_coefficients_are_allowed():
    inputs = {"x": np.ones((2, 1, 3), ml_dtypes.bfloat16), "h_pre": np.ones((2, 1), np.float32)}
    outputs = {"u": np.zeros((2, 3), ml_dtypes.bfloat16)}
    nearest, truncating = (
        verify.compare("aggregate", inputs, outputs, convention="plain", rounding=rounding).worst
        for rounding in (["coefficients"], ["coefficients", "truncate"])
    )
    assert truncating.allowed == pytest.approx(2 * nearest.allowed, rel=0.02)
