"""Honest and faulty settings of the kernel-like port, each with the names that would be true."""

from typing import NamedTuple

import numpy as np

from support.kernel_port import Kernels


class KernelCase(NamedTuple):
    op: str
    make_port: object
    how: dict  # the keywords of `check`
    true_names: set  # none for an honest port


KERNEL_CASES = {}
V4, B16 = ("deepseek_v4", "bfloat16")
OUTPUT_NORM, NORM_WEIGHT, Y_BIAS = (
    {"output_norm_eps": 1e-05},
    {"norm_weight": True},
    {"y_bias": True},
)


def case(
    name, op, flags, expected, convention=V4, dtype="float32", beside="", where=None, **kwargs
):
    """Add a case. `flags`, `beside` and `expected` are words with spaces between them.

    The port always has the flags `beside`. It has `flags` only where `where(tokens, width)` holds.
    """

    def make_port():
        flagged, other = (
            getattr(Kernels(convention, words.split(), kwargs.get("options", {})), "op_" + op)
            for words in (f"{flags} {beside}", beside)
        )

        def port(*inputs):
            takes_path = where is None or where(len(inputs[0]), inputs[0].shape[-1])
            with np.errstate(all="ignore"):
                return (flagged if takes_path else other)(*inputs)

        return port

    how = {"convention": convention, "dtype": dtype, **kwargs}
    KERNEL_CASES[name] = KernelCase(op, make_port, how, set(expected.split()))


def honest(name, op, flags="", *args, **kwargs):
    case("ok_" + name, op, flags, "", *args, **kwargs)


def bug(flag, op, expected, *args, suffix="", **kwargs):
    prefix = "bwd_" if op.endswith("_backward") else "fwd_"
    case(prefix + flag + suffix, op, flag, expected, *args, **kwargs)


honest("sinkhorn_exp2", "sinkhorn", "exp2")
honest("sinkhorn_fast_math", "sinkhorn", "fast_math", "megatron", rounding=["fast_math"])
honest("sinkhorn_log_domain", "sinkhorn", "log_domain", "transformer_engine")
honest("sinkhorn_scaling_vectors", "sinkhorn", "scaling_vectors")
honest(
    "sinkhorn_bf16", "sinkhorn", "exp2", "paper", B16, streams=[3, 4, 8], rounding=["coefficients"]
)
honest("sinkhorn_backward_undo", "sinkhorn_backward", "undo_steps exp2")
honest("sinkhorn_backward_megatron", "sinkhorn_backward", "", "megatron")
honest("projection_split_k", "projection", "", V4, B16)
honest("projection_tf32x3", "projection", "tf32x3")
honest("pre_online_norm", "layer_pre", "online_norm exp2", "glm5")
honest("pre_tf32_fast", "layer_pre", "tf32 fast_math", V4, B16, rounding=["tf32", "fast_math"])
honest("pre_weight_hi_lo", "layer_pre", "bf16_hi_lo", V4, B16, rounding=["tf32"])
honest("pre_tanh_lag", "layer_pre", "tanh_sigmoid", "deepseek_v41", B16, rounding=["tanh_sigmoid"])
honest("pre_normalise_first", "layer_pre", "normalise_first", "liger", B16, rounding=["normalised"])
honest(
    "pre_staged_output_norm", "layer_pre", "u_staged_in_stream_type", V4, B16, options=OUTPUT_NORM
)
honest(
    "pre_llama_output_norm", "layer_pre", "llama_style_output_norm", V4, B16, options=OUTPUT_NORM
)
honest("head", "head", "exp2", V4, B16, options=OUTPUT_NORM)
honest("post_bias", "layer_post", "", "megatron", B16, options=Y_BIAS)
honest(
    "layer_bf16_coefficients",
    "layer",
    "coefficients_in_stream_type",
    V4,
    B16,
    rounding=["coefficients"],
)
honest("post_pre", "post_pre", "", V4, B16)
honest(
    "post_pre_seam",
    "post_pre",
    "projection_before_rounding tf32",
    V4,
    B16,
    rounding=["seam", "tf32"],
    options=OUTPUT_NORM,
)
honest("post_backward_tensor_cores", "layer_post_backward", "tensor_core_accumulator", V4, B16)
honest(
    "pre_backward_atomics",
    "layer_pre_backward",
    "atomics",
    "megatron_dev",
    rounding=["atomics"],
    options=NORM_WEIGHT,
)
honest(
    "pre_backward_tf32", "layer_pre_backward", "tf32", "transformer_engine", B16, rounding=["tf32"]
)
honest(
    "pre_backward_saved_u",
    "layer_pre_backward",
    "saved_u_in_stream_type",
    V4,
    B16,
    options=OUTPUT_NORM,
)
honest("layer_backward_autograd", "layer_backward", "autograd_adds_parts exp2", V4, B16)
honest("post_pre_backward", "post_pre_backward", "", V4, options=Y_BIAS | OUTPUT_NORM)
honest("post_pre_backward_autograd", "post_pre_backward", "autograd_adds_parts", V4, B16)
bug("no_last_half_step", "sinkhorn", "iterations order")
bug("one_shuffle_short", "sinkhorn", "unknown")
bug("max_starts_at_zero", "sinkhorn", "overflow")
bug("state_in_half", "sinkhorn", "low_precision")
bug("grid_y_limit", "sinkhorn", "size tail")
bug("reducer_lacks_8_splits", "layer_pre", "size wiring", V4, B16)
bug("bias_inside_scale", "layer_pre", "unknown")
bug("squares_in_bf16", "layer_pre", "low_precision", V4, B16)
bug(
    "squares_in_half",
    "layer_pre",
    "low_precision overflow",
    V4,
    B16,
    beside="tf32",
    rounding=["tf32"],
)
bug(
    "norm_weight_before_statistic",
    "layer_pre",
    "norm_weight",
    "transformer_engine",
    options=NORM_WEIGHT,
)
bug("in_place", "layer_post", "wiring unknown", V4, B16)
bug("projection_before_y", "post_pre", "wiring", V4, B16)
bug("softmax_output_has_eps", "sinkhorn_backward", "sinkhorn_eps")
bug("tape_off_by_one", "sinkhorn_backward", "unknown")
bug("post_slope_from_h_post", "layer_pre_backward", "unknown", V4, B16)
bug("recomputed_h_pre_lacks_eps", "layer_pre_backward", "pre_eps", V4, B16)
bug("scale_gradient_unnormalised", "layer_pre_backward", "unknown", V4, B16)
bug("norm_gradient_over_one_stream", "layer_pre_backward", "norm_gradient norm_divisor", V4, B16)
bug("gradient_operand_bf16", "layer_pre_backward", "low_precision", V4, B16)
bug("token_partials_bf16", "layer_pre_backward", "low_precision", V4, B16)
bug(
    "output_norm_gradient_lacks_mean",
    "layer_pre_backward",
    "output_norm norm_gradient",
    V4,
    B16,
    options=OUTPUT_NORM,
)
bug("grad_res_transposed", "layer_post_backward", "transposed", V4, B16)
bug("grad_res_from_x_next", "post_pre_backward", "wiring", V4, B16)
bug("coefficient_gradients_lack_projection", "post_pre_backward", "wiring", V4, B16)
PREFILL = {"suffix": "_in_prefill", "where": lambda tokens, width: tokens > 64}
VECTORISED = {"suffix": "_if_vectorised", "where": lambda tokens, width: width % 128 == 0}
REAL = {"widths": [4096]}
bug(
    "model_eps_in_norm",
    "layer_pre",
    "norm_eps size",
    V4,
    B16,
    beside="tf32",
    rounding=["tf32"],
    **PREFILL,
    **REAL,
)
bug("no_max", "sinkhorn", "overflow size", **PREFILL)
bug("assumes_contiguous", "layer_post", "strides", V4, B16, **PREFILL)
bug(
    "squares_in_half",
    "layer_pre",
    "overflow low_precision size",
    V4,
    B16,
    beside="tf32",
    rounding=["tf32"],
    **VECTORISED,
)
bug(
    "no_kernel_launched",
    "layer_post",
    "size",
    V4,
    B16,
    suffix="_at_32",
    where=lambda tokens, width: tokens == 32,
)
bug(
    "k_loop_skips_last_block",
    "layer_pre",
    "size wiring",
    V4,
    B16,
    suffix="_at_1",
    where=lambda tokens, width: tokens == 1,
)
MANY = {"suffix": "_from_2048", "where": lambda tokens, width: tokens >= 2048}
bug(
    "token_partials_bf16",
    "layer_pre_backward",
    "low_precision size",
    V4,
    B16,
    beside="tf32",
    rounding=["tf32"],
    **MANY,
)
bug("token_partials_bf16", "post_pre_backward", "low_precision", V4, B16, suffix="_fused")
SMALL_REAL = {"widths": [4096], "tokens": [16]}
bug(
    "norm_gradient_sign",
    "post_pre_backward",
    "norm_gradient unknown",
    V4,
    B16,
    suffix="_fused_real",
    options=OUTPUT_NORM,
    **SMALL_REAL,
)
bug(
    "k_loop_skips_last_block",
    "layer",
    "wiring size tail",
    V4,
    B16,
    suffix="_real",
    rounding=["coefficients", "logits", "tf32"],
    **SMALL_REAL,
)
bug("softmax_output_has_eps", "layer_pre_backward", "sinkhorn_eps", V4, B16, suffix="_pre")
bug("softmax_output_has_eps", "layer_backward", "sinkhorn_eps", V4, B16, suffix="_layer")
bug("tape_off_by_one", "post_pre_backward", "unknown", V4, B16, suffix="_fused")
honest("projection_tf32x3_nearest", "projection", "tf32x3_nearest")
honest("pre_tf32x3", "layer_pre", "tf32x3")
honest(
    "projection_tensor_cores", "projection", "tensor_core_projection", V4, B16, parameter_dtype=B16
)
honest("pre_tensor_cores", "layer_pre", "tensor_core_projection", V4, B16, parameter_dtype=B16)
honest(
    "post_packed_fma",
    "layer_post",
    "accumulator_in_stream_type",
    V4,
    B16,
    rounding=["coefficients"],
)
honest(
    "pre_backward_atomic_per_token", "layer_pre_backward", "atomic_per_token", rounding=["atomics"]
)
honest(
    "pre_backward_bf16_gemm",
    "layer_pre_backward",
    "gradient_operand_bf16",
    V4,
    B16,
    rounding=["logits"],
)
honest("pre_backward_separate_norm", "layer_pre_backward", "separate_norm_backward")
honest(
    "post_pre_backward_seam",
    "post_pre_backward",
    "projection_before_rounding",
    V4,
    B16,
    rounding=["seam"],
)
honest(
    "post_pre_backward_lag",
    "post_pre_backward",
    "fast_math",
    "deepseek_v41",
    B16,
    rounding=["fast_math"],
    options=NORM_WEIGHT,
)
