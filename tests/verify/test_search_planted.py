"""Every fault is caught, and called by its name and no other."""

import pytest

from mhc_np import CONVENTIONS, verify
from support.faulty import PLANTED
from support.ports import FEW_SIZES, ONE_SIZE, NumpyPort, racing, refusing

V4 = CONVENTIONS["deepseek_v4"]


def names(faults):
    return sorted(fault.name for fault in faults)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planted", "dtype"),
    [(planted, "float32") for planted in PLANTED] + [(p, "bfloat16") for p in PLANTED[::3]],
    ids=lambda value: getattr(value, "id", value),
)
def test_planted_fault_is_named(planted, dtype):
    how = {"convention": planted.convention, "dtype": dtype, "strict": planted.strict}
    if not planted.needs_sizes:
        how |= FEW_SIZES if dtype == "float32" else ONE_SIZE
    report = verify.check(planted.op, planted.port(), **how)
    assert names(report.faults) == sorted(planted.faults.split()), report
    assert planted.number in " ".join(fault.message for fault in report.faults)
    assert len(str(report).splitlines()) <= 15


@pytest.mark.parametrize(
    ("op", "fn", "name"),
    [
        ("project_simplex", NumpyPort(V4, "unshifted").project_simplex, "overflow"),
        ("sinkhorn", NumpyPort(CONVENTIONS["plain"]).sinkhorn, "overflow"),
        ("aggregate", refusing(NumpyPort(V4).aggregate, [0]), "raised"),
        (
            "aggregate",
            lambda x, h: x.ravel().base.shape and NumpyPort(V4).aggregate(x, h),
            "raised",
        ),
    ],
)
def test_stress_cases_zero_tokens_and_views_warn_unless_strict(op, fn, name):
    how = {"convention": "plain", **ONE_SIZE, "tokens": [0, 16]}
    lenient, strict = (verify.check(op, fn, strict=s, **how) for s in (False, True))
    assert (lenient.passed, names(lenient.warnings)) == (True, [name])
    assert "warned" in lenient.cases.values()
    assert names(strict.faults) == [name]


def test_atomics_may_change_the_last_bits_and_no_more():
    def check(size, rounding):
        fn = racing(NumpyPort(V4).aggregate, size)
        return verify.check("aggregate", fn, convention=V4, rounding=rounding, **FEW_SIZES)

    assert '"atomics"' in check(1.2e-7, []).faults[0].message
    assert check(1.2e-7, ["atomics"]).passed
    assert names(check(0.1, ["atomics"]).faults) == ["nondeterministic"]


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("widths", [None, [4096]])
@pytest.mark.slow
def test_one_part_in_ten_thousand_is_caught_in_any_float32_output(position, widths):
    def fn(*args):
        outputs = list(NumpyPort(V4).layer_pre(*args))
        outputs[position][..., 0] *= 1.0001
        return outputs

    report = verify.check(
        "layer_pre", fn, convention=V4, widths=widths, cases=["mild", "bias_only"]
    )
    (fault,) = report.faults
    assert fault.name == "unknown"
    assert "index 0 of axis" in fault.message
    assert report.worst.output == ("u", "h_post", "h_res")[position]


def test_nan_never_passes():
    report = verify.check("sinkhorn", lambda z: z * float("nan"), convention=V4, level="quick")
    assert names(report.faults) == ["unknown"]
    assert "NaN" in report.faults[0].message


def test_a_nan_that_comes_only_on_a_second_call_is_a_race():
    calls = []

    def fn(x, h_pre):
        u = NumpyPort(V4).aggregate(x, h_pre)
        if calls:
            u[0, 0] = float("nan")
        calls.append(x)
        return u

    report = verify.check("aggregate", fn, convention=V4, cases=["repeat"])
    assert names(report.faults) == ["nondeterministic"]


def test_a_case_that_fails_on_views_stays_failed_when_copies_pass():
    fn = NumpyPort(V4, "strides").layer_post
    report = verify.check("layer_post", fn, convention=V4, cases=["mild", "views"])
    assert report.cases == {"mild": "passed", "views": "failed"}
