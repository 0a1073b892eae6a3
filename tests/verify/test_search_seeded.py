"""Seeded changes to a right port, and ports that imitate real kernels."""

import pytest

from support.scoring import JUDGES, judge_kernel

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ports", ["mutants", "paths", "variations"])
def test_a_seeded_port_gets_no_wrong_verdict(ports, seed):
    outcome, details = JUDGES[ports](seed)
    assert not outcome.isupper(), details


@pytest.mark.parametrize("name", ["ok_projection_tf32x3", "ok_projection_tensor_cores"])
def test_honest_tensor_cores_pass(name):
    outcome, details = judge_kernel(name)
    assert outcome == "passed", details


@pytest.mark.parametrize(
    "name",
    [
        "fwd_grid_y_limit",
        "fwd_reducer_lacks_8_splits",
        "fwd_squares_in_bf16",
        "fwd_model_eps_in_norm_in_prefill",
        "fwd_no_max_in_prefill",
        "fwd_assumes_contiguous_in_prefill",
        "fwd_squares_in_half_if_vectorised",
        "fwd_no_kernel_launched_at_32",
        "fwd_k_loop_skips_last_block_at_1",
        "bwd_recomputed_h_pre_lacks_eps",
        "bwd_softmax_output_has_eps_pre",
    ],
)
def test_a_bug_on_one_path_or_in_a_small_term_gets_a_true_name(name):
    outcome, details = judge_kernel(name)
    assert outcome == "named", details
    assert "tf32" not in details.partition("cases (seed 0)")[2]


def test_sums_that_are_rounded_only_from_2048_tokens_on_fail_with_no_false_name():
    outcome, details = judge_kernel("bwd_token_partials_bf16_from_2048")
    assert not outcome.isupper(), details
