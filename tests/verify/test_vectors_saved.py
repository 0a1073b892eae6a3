"""One test item for each case, and failures that are saved and replayed with no port."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from mhc_np import CONVENTIONS, verify
from support import honest_port
from support.ports import NumpyPort, refusing
from support.wrappers import ignoring_strides, where_size

V4 = CONVENTIONS["deepseek_v4"]
PORT = NumpyPort(V4)
SHORT = NumpyPort(V4, iterations=19)


@pytest.mark.parametrize(
    "how", [{"level": "quick"}, {"widths": [8], "contract": ["contiguous"], "seed": 3}]
)
def test_the_cases_are_those_that_check_runs_and_each_passes_alone(how):
    how = {"convention": V4, "strict": True, **how}
    names = verify.cases("aggregate", **how)
    report = verify.check("aggregate", PORT.aggregate, **how)
    assert names == [name for name, status in report.cases.items() if status != "skipped"]
    for name in names:
        alone = verify.check("aggregate", PORT.aggregate, cases=[name], **how)
        assert (alone.passed, alone.cases) == (True, {name: "passed"}), alone


def test_a_stress_case_that_only_warns_passes_alone():
    def unshifted(z):
        return PORT.sinkhorn(np.log(np.exp(z)))

    report = verify.check("sinkhorn", unshifted, convention=V4, cases=["extreme_logits"])
    assert (report.passed, report.cases) == (True, {"extreme_logits": "warned"})


def test_cases_refuses_what_check_refuses():
    with pytest.raises(TypeError, match="width"):
        verify.cases("aggregate", convention=V4, width=[8])
    with pytest.raises(ValueError, match="contract"):
        verify.cases("aggregate", convention=V4, contract=["dense"])


def test_the_sizes_that_were_not_named_take_one_line():
    how = {"tokens": [4], "widths": [8], "level": "quick"}
    assert str(verify.check("aggregate", PORT.aggregate, convention=V4, **how)).count("skip") == 1


def replayed(run, folder, *flags):
    status, text = run("verify", folder, "--json", *flags)
    return status, json.loads(text)["reports"][0]


def half_of_grad_y(*inputs):
    grad_x, grad_y, *others = honest_port.layer_post_backward(*inputs)
    return grad_x, grad_y / 2, *others


FROM_33 = where_size(lambda tokens, n, width: tokens > 32)


@pytest.mark.parametrize(
    ("op", "fn", "how", "is_in_the_files"),
    [
        ("layer_pre", SHORT.layer_pre, {"dtype": "bfloat16"}, True),
        ("sinkhorn", SHORT.sinkhorn, {"tokens": [1]}, True),
        ("aggregate", FROM_33(PORT.aggregate), {"tokens": [4, 16, 64]}, True),
        ("layer_post_backward", half_of_grad_y, {}, True),
        ("aggregate", ignoring_strides(0)(PORT.aggregate), {}, False),
        ("aggregate", refusing(PORT.aggregate, 33), {}, False),
    ],
)
def test_a_saved_failure_fails_in_the_same_way(run, tmp_path, op, fn, how, is_in_the_files):
    report = verify.check(op, fn, convention=V4, level="quick", **how)
    assert 'report.save("failure")' in str(report)
    report.save(tmp_path / "failure")
    status, again = replayed(run, tmp_path / "failure")
    assert (status, again["faults"]) == (1, report.to_dict()["faults"])
    assert list(again["cases"]) == [report.faults[0].case]
    assert (again["worst"] is not None) == is_in_the_files
    assert any("only the port can" in note for note in again["notes"]) != is_in_the_files


def test_the_smallest_case_is_saved_with_the_ports_own_outputs(tmp_path):
    def wrong_tail(x, h_pre):
        u = PORT.aggregate(x, h_pre)
        u[40:] = 0
        return u

    how = {"tokens": [16, 64, 512], "widths": [8]}
    verify.check("aggregate", wrong_tail, convention=V4, **how).save(tmp_path)
    (case,) = (tmp_path / "aggregate").iterdir()
    with np.load(case / "inputs.npz") as inputs, np.load(case / "outputs.npz") as outputs:
        assert inputs["x"].shape == (64, 4, 8)
        np.testing.assert_array_equal(outputs["u"], wrong_tail(**inputs))


def test_new_outputs_or_settings_are_judged_afresh(run, tmp_path):
    verify.check("sinkhorn", SHORT.sinkhorn, convention=V4, level="quick").save(tmp_path)
    assert run("verify", tmp_path, "--iterations", 19)[0] == 0
    (case,) = (tmp_path / "sinkhorn").iterdir()
    with np.load(case / "inputs.npz") as inputs:
        np.savez(case / "outputs.npz", h_res=PORT.sinkhorn(inputs["logits"]))
    assert run("verify", tmp_path)[0] == 0


def test_saving_loses_no_file_and_a_pass_writes_none(tmp_path):
    how = {"convention": V4, "cases": ["wide_logits"]}
    verify.check("sinkhorn", PORT.sinkhorn, **how).save(tmp_path / "failure")
    assert not list(tmp_path.iterdir())
    report = verify.check("sinkhorn", SHORT.sinkhorn, **how)
    report.save(tmp_path)
    with pytest.raises(ValueError, match="is not empty"):
        report.save(tmp_path)
    pickle.loads(pickle.dumps(report)).save(tmp_path, overwrite=True)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="would be lost"):
        report.save(tmp_path, overwrite=True)


def test_a_report_of_compare_has_nothing_to_save(tmp_path):
    z = np.zeros((2, 4, 4), np.float32)
    with pytest.raises(ValueError, match="only a report of `check`"):
        verify.compare("sinkhorn", {"logits": z}, {"h_res": z}, convention=V4).save(tmp_path)


def test_a_stored_failure_of_version_3_still_fails_in_the_same_way(run):
    status, report = replayed(run, Path(__file__).parents[1] / "data" / "vectors-v3")
    assert (status, report["contract"]) == (1, ["nonempty"])
    assert [fault["name"] for fault in report["faults"]] == ["iterations"]
    assert report["worst"]["output"] == "h_res"
