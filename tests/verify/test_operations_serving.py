"""The signatures of serving engines: `post_aggregate`, and a first layer from (tokens, C)."""

from dataclasses import replace

import numpy as np
import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.reference.residuals import layout_of
from mhc_np.verify.spec.operations import OPERATIONS, has_tokens
from support import honest_port
from support.fused_port import FusedPort
from support.ports import F32, NumpyPort

V4 = CONVENTIONS["deepseek_v4"]
PORT = NumpyPort(V4)
BROADCAST = {"broadcast": True}
LEVELS = pytest.mark.parametrize(
    "level", ["quick", pytest.param("standard", marks=pytest.mark.slow)]
)


def check(op, fn, **how):
    how = {"convention": V4, "dtype": "bfloat16", "level": "quick", "strict": True} | how
    return verify.check(op, fn, **how)


def post_aggregate(bug=""):
    def fn(x, y, h_post, h_res, h_pre, norm_weight):
        x_next = PORT.layer_post(x, y, h_post, h_res)
        u = PORT.aggregate(x if bug == "old_streams" else x_next, h_pre).astype(F32)
        r = np.sqrt((u * u).mean(1, keepdims=True) + F32(1e-6 if bug == "eps" else 1e-5))
        return x_next, (u / r * norm_weight.astype(F32)).astype(x.dtype)

    return fn


@LEVELS
def test_post_aggregate_passes_with_the_output_norm(level):
    how = {"options": {"output_norm_eps": 1e-5}, "level": level}
    check("post_aggregate", post_aggregate(), **how).raise_if_failed()


@pytest.mark.parametrize(("bug", "name"), [("old_streams", "wiring"), ("eps", "output_norm")])
def test_its_bugs_are_named(bug, name):
    report = check("post_aggregate", post_aggregate(bug), options={"output_norm_eps": 1e-5})
    assert [fault.name for fault in report.faults] == [name], report


def test_its_backward_pass_is_the_chain_of_its_halves():
    def backward(grad_x_next, grad_u, x, y, h_post, h_res, h_pre):
        x_next = honest_port.layer_post(x, y, h_post, h_res)
        through_u, grad_pre = honest_port.aggregate_backward(grad_u, x_next, h_pre)
        grads = honest_port.layer_post_backward(grad_x_next + through_u, x, y, h_post, h_res)
        return *grads, grad_pre

    check("post_aggregate_backward", backward, dtype="float32").raise_if_failed()


def first_layer(bug=""):
    """Never forms the copies: it adds up the weight's blocks, as serving engines do."""

    def fn(x, weight, bias, scale):
        v, blocks = x.astype(F32), weight.reshape(len(weight), 4, -1)
        folded = blocks[:, 0] if bug == "first_block" else blocks.sum(1)
        squares = (v * v).mean(1, keepdims=True) / F32(4 if bug == "divisor" else 1)
        mixes = v @ folded.T / np.sqrt(squares + F32(V4.norm_eps))
        h_pre, h_post, h_res = PORT.split_sinkhorn(mixes, bias, scale)
        return (h_pre.sum(1, keepdims=True) * v).astype(x.dtype), h_post, h_res

    return fn


@LEVELS
def test_a_first_layer_passes(level):
    check("layer_pre", first_layer(), options=BROADCAST, level=level).raise_if_failed()


@pytest.mark.parametrize(("bug", "name"), [("first_block", "wiring"), ("divisor", "norm_divisor")])
@pytest.mark.slow
def test_a_first_layers_bugs_are_named(bug, name):
    report = check("layer_pre", first_layer(bug), options=BROADCAST)
    assert [fault.name for fault in report.faults] == [name], report


@pytest.mark.parametrize("op", ["aggregate", "layer", "projection", "pre_from_projection"])
def test_every_op_that_starts_a_layer_takes_one_stream(op):
    def fn(x, *others):
        return getattr(FusedPort(V4), op)(x[:, None].repeat(3, 1), *others)

    how = {"options": BROADCAST, "streams": [3], "cases": ["mild", "wide_logits", "broadcast"]}
    how["cases"] = how["cases"][:: 2 if op in ("aggregate", "projection") else 1]
    check(op, fn, **how).raise_if_failed()


@pytest.mark.slow
def test_the_gradient_of_the_one_stream_is_the_sum_over_its_copies():
    def backward(reduce):
        def fn(grad_u, grad_post, grad_res, x, *params):
            copies = x[:, None].repeat(4, 1)
            grad_x, *grads = honest_port.layer_pre_backward(
                grad_u, grad_post, grad_res, copies, *params
            )
            return reduce(grad_x.astype(F32), 1).astype(x.dtype), *grads

        return fn

    check("layer_pre_backward", backward(np.sum), options=BROADCAST).raise_if_failed()
    assert not check("layer_pre_backward", backward(np.mean), options=BROADCAST, cases=["mild"])


def test_a_dump_of_a_first_layer_is_read(run, tmp_path):
    rng = np.random.default_rng(0)
    x, weight, bias, scale = (rng.standard_normal(s, F32) for s in [(10, 8), (24, 32), 24, 3])
    u, post, comb = first_layer()(x, weight, bias, scale)
    tensors = {"x": x.reshape(2, 5, 8), "fn": weight, "base": bias, "scale": scale}
    np.savez(tmp_path / "dump.npz", **tensors, u=u, post=post, comb=comb)
    flags = "--op", "layer_pre", "--convention", "deepseek_v4"
    assert run("verify", tmp_path / "dump.npz", *flags, "--broadcast")[0] == 0
    assert run("verify", tmp_path / "dump.npz", *flags)[0] == 2


@pytest.mark.parametrize("op", ["layer_post", "post_pre", "head"])
def test_other_ops_refuse_the_option(op):
    with pytest.raises(ValueError, match=r"options: .*got 'broadcast'"):
        check(op, print, options=BROADCAST)


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(name, marks=[pytest.mark.slow] if op.is_backward else [])
        for name, op in OPERATIONS.items()
        if op.starts_a_layer
    ],
)
def test_a_broken_port_of_a_first_layer_gets_a_report(op):
    """Every finder of faults must cope with an x that has no stream axis."""
    first = replace(OPERATIONS[op], is_broadcast=True)

    def port(*arrays):
        tokens, width = arrays[first.inputs.index("x")].shape
        shapes = [
            (tokens,) * has_tokens(name) + first.trailing_shape(name, layout_of(4, V4), width, 0)
            for name in first.outputs
        ]
        return [np.full(shape, np.nan, "f4") for shape in shapes]

    report = check(op, port, options=BROADCAST, streams=[4], cases=["mild"])
    names = {fault.name for fault in report.faults}
    assert names
    assert not names & {"exception", "shape"}, report
