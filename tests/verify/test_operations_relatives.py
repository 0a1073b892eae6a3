"""The relatives as ops of the verifier."""

import numpy as np
import pytest

from mhc_np import relatives, verify
from support.relative_ports import RelativePort

OPS = "gated_pre", "attend_history", "tanh_pre"


@pytest.mark.parametrize("level", ["quick", pytest.param("standard", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", OPS)
def test_an_honest_port_passes(op, dtype, level):
    fn = getattr(RelativePort(), op)
    verify.check(op, fn, dtype=dtype, level=level, strict=True).raise_if_failed()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.slow
def test_a_port_that_rounds_everything_must_say_so(op):
    fn, how = getattr(RelativePort(rounds=True), op), {"dtype": "bfloat16", "level": "quick"}
    declared = ["normalised", "logits", "coefficients"]
    verify.check(op, fn, rounding=declared, **how).raise_if_failed()
    assert not verify.check(op, fn, cases=["mild"], **how).passed


@pytest.mark.parametrize(
    ("op", "bug", "name", "step"),
    [
        ("gated_pre", "w_for_1_plus_w", "norm_weight", "norm"),
        ("gated_pre", "low_not_divided", "missing_division", "pre_gate"),
        ("gated_pre", "inject_not_divided", "missing_division", "post_gate"),
        ("gated_pre", "sum", "missing_division", "aggregate"),
        ("gated_pre", "one_norm", "norm_divisor", "norm"),
        ("gated_pre", "raw", "wiring", "aggregate"),
        ("gated_pre", "model_eps", "norm_eps", "norm"),
        ("attend_history", "no_weight", "norm_weight", "scores"),
        ("attend_history", "raw", "wiring", "scores"),
        ("attend_history", "scaled", "temperature", "scores"),
        ("attend_history", "mixes_normed", "wiring", "aggregate"),
        ("tanh_pre", "no_tanh", "unconstrained", "coefficients"),
        ("tanh_pre", "transposed", "transposed", "coefficients"),
        ("tanh_pre", "one_norm", "norm_divisor", "norm"),
    ],
)
def test_the_known_slips_are_named(op, bug, name, step):
    report = verify.check(op, getattr(RelativePort(bug), op), dtype="bfloat16", level="quick")
    assert [(fault.name, step in fault.steps) for fault in report.faults] == [(name, True)], report


def test_the_options_give_inklings_form():
    form = {"score_scale": 0.125, "mix_normed": True, "eps": 1e-5}

    def fn(history, query):
        return relatives.attend_history(history, query, **form)

    how = {"widths": [64], "level": "quick"}
    options = form | {"norm_weight": False}
    verify.check("attend_history", fn, options=options, **how).raise_if_failed()
    assert not verify.check("attend_history", fn, options={"norm_weight": False}, **how).passed


def test_a_dump_has_the_functions_own_shapes(rng):
    history, query = rng.standard_normal((3, 2, 5, 8)), rng.standard_normal(8)
    inputs = {"history": history, "query": query, "norm_weight": 1 + query**2}
    u = relatives.attend_history(**inputs)
    assert verify.compare("attend_history", inputs, {"u": u}).passed
    assert not verify.compare("attend_history", inputs, {"u": u[::-1]}).passed

    shapes = {"x": (6, 4, 8), "norm_weight": 32, "down": (5, 32), "up": (32, 5), "inject": (4, 32)}
    x, *params = arrays = [rng.standard_normal(shape) for shape in shapes.values()]
    outputs = dict(zip(("u", "h_post"), relatives.gated_pre(x, params), strict=True))
    assert verify.compare("gated_pre", dict(zip(shapes, arrays, strict=True)), outputs).passed


def test_vectors_have_the_states_first(run, tmp_path):
    cases = "--cases", "mild", "tokens_259"
    assert run("vectors", tmp_path, "--op", "attend_history", "--backward", *cases)[0] == 0
    for folder in tmp_path.glob("*/*/"):
        with np.load(folder / "inputs.npz") as inputs:
            results = getattr(relatives, folder.parent.name)(*inputs.values())
        names = ["grad_history", "grad_query", "grad_norm_weight"]
        outputs = dict(zip(names, results, strict=True)) if len(results) == 3 else {"u": results}
        np.savez(folder / "outputs.npz", **outputs)
    assert run("verify", tmp_path, "--strict")[0] == 0


def test_many_states_also_come_with_many_tokens_and_a_real_width():
    def keeps_eight(history, *rest):
        kept = history[:8] if min(history.shape[1:]) > 64 else history
        return RelativePort().attend_history(kept, *rest)

    assert not verify.check("attend_history", keeps_eight, cases=["states_9_wide"]).passed
