"""The generated cases: every pair of classes, the sizes that a user names, and the seed."""

from itertools import combinations, product

import numpy as np
import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.verify.spec.cases import LAYOUTS, WAYS, Abilities, Selection, select_cases
from mhc_np.verify.spec.factors import BLENDS, TOKEN_CLASSES, WIDTH_CLASSES
from mhc_np.verify.spec.variant import intended
from support.ports import NumpyPort
from support.wrappers import where_size

V4 = CONVENTIONS["deepseek_v4"]
PORT = NumpyPort(V4)


def cases_of(op, **selection):
    variant = intended(op, V4, "bfloat16", None, ())
    return select_cases(variant, Selection(**selection), Abilities(True, LAYOUTS, WAYS))


def test_every_class_of_a_factor_meets_every_class_of_each_other():
    def class_of(size, classes):
        return next(sizes for sizes in classes if size in sizes)

    rows = [
        {
            "tokens": class_of(case.tokens, TOKEN_CLASSES),
            "width": class_of(case.width, WIDTH_CLASSES),
            "values": case.values,
            "layout": case.layout,
            "way": case.way,
            "upstream": case.upstream,
        }
        for case in cases_of("layer_pre_backward")
        if case.name[0].isdigit()
    ]
    assert {row["values"] for row in rows} > set(BLENDS)
    assert {row["upstream"] for row in rows} == {"", "grad_u", "grad_h_post", "grad_h_res"}
    for width in WIDTH_CLASSES[1:]:
        assert {row["tokens"] for row in rows if row["width"] == width} == set(TOKEN_CLASSES[:-1])
    usual = [row for row in rows if row["tokens"] != TOKEN_CLASSES[-1]]
    for one, other in combinations(rows[0], 2):
        pairs = {(row[one], row[other]) for row in usual}
        assert pairs == set(product(*map(set, zip(*pairs, strict=True)))), (one, other)


def test_the_seed_draws_other_sizes_and_values_and_is_stated():
    def seen(seed):
        calls = []

        def fn(z):
            calls.append((len(z), z.sum()))
            return PORT.sinkhorn(z)

        report = verify.check("sinkhorn", fn, convention=V4, cases=["mild"], seed=seed)
        assert (report.seed, f"(seed {seed})" in str(report)) == (seed, True)
        return calls

    assert seen(1) == seen(1) != seen(2)
    sizes = [{case.sizes for case in cases_of("aggregate", seed=seed)} for seed in (1, 2)]
    assert sizes[0] != sizes[1]


def test_every_pair_of_named_sizes_is_run():
    cases = cases_of("post_pre_backward", tokens=[4, 16384], widths=[4096])
    assert {(4, 4096), (16384, 4096)} == {(c.tokens, c.width) for c in cases if not c.skip}


def test_a_named_size_that_cannot_run_fails_the_report():
    how = {"tokens": [4, 2**20], "widths": [65536], "cases": ["tokens_4", f"tokens_{2**20}"]}
    report = verify.check("aggregate", PORT.aggregate, convention=V4, **how)
    assert [fault.name for fault in report.faults] == ["nothing_checked"]


@pytest.mark.slow
def test_a_bug_from_512_tokens_on_above_4096_channels_fails_with_no_arguments():
    fn = where_size(lambda tokens, n, width: tokens >= 512 and width > 4096)(PORT.aggregate)
    assert [f.name for f in verify.check("aggregate", fn, convention=V4).faults] == ["size"]


def test_the_copies_in_a_large_case_have_gradients_of_both_signs():
    seen = []

    def fn(grad, z):
        seen.append(grad[(z == z[0]).all((1, 2))])
        return {}

    verify.check("sinkhorn_backward", fn, convention=V4, cases=["tokens_4096"])
    assert set(np.sign(seen[0][:, 0, 0])) == {-1, 1}


@pytest.mark.parametrize("seed", range(3))
def test_long_calls_meet_wide_widths_that_fill_no_tile(seed):
    widths = {
        c.width for c in cases_of("layer_post", seed=seed) if c.tokens > 64 and c.width > 2048
    }
    assert {np.gcd(width, 512) for width in widths} >= {1, 64, 128, 512}


def test_a_history_gets_many_counts_of_states_unless_some_are_named():
    assert {case.n for case in cases_of("attend_history")} >= {1, 2, 4, 9, 33}
    assert {case.n for case in cases_of("attend_history", streams=[4, 40])} == {4, 40}
    assert {case.n for case in cases_of("attend_history", streams=(4,))} == {4}
    assert 33 in {case.n for case in cases_of("attend_history", level="quick") if not case.skip}
