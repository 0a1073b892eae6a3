"""The verifier on PyTorch, JAX and other people's code."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from mhc_np import CONVENTIONS, verify
from support.autograd_port import AutogradPort
from support.ports import FEW_SIZES, ONE_SIZE

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
OPS = ["sinkhorn", "split_sinkhorn", "layer_pre", "aggregate", "layer_post", "layer", "head"]


@pytest.mark.parametrize(("style", "dtype"), [(0, "float32"), (1, "bfloat16")])
@pytest.mark.parametrize(
    ("op", "convention", "sizes"),
    [(op, "deepseek_v4", FEW_SIZES) for op in OPS if op != "layer"]
    + [("layer", "deepseek_v4", {})]  # which has every step
    + [("layer", c, ONE_SIZE) for c in CONVENTIONS if c != "deepseek_v4"]
    + [("sinkhorn", "plain", {})],
)
def test_torch_ports_pass(op, convention, sizes, style, dtype):
    import torch

    fn = getattr(AutogradPort(torch, CONVENTIONS[convention], style), op)
    how = {"dtype": dtype, "framework": "torch", "backward": True, **sizes}
    verify.check(op, fn, convention=convention, **how).raise_if_failed()


@DTYPES
@pytest.mark.parametrize(
    ("op", "convention", "style"),
    [("layer", "deepseek_v4", 1), ("layer_pre", "plain", 0), ("sinkhorn", "paper", 1)],
)
def test_jax_ports_pass(op, convention, style, dtype):
    import jax

    fn = jax.jit(getattr(AutogradPort(jax.numpy, CONVENTIONS[convention], style), op))
    report = verify.check(
        op, fn, convention=convention, dtype=dtype, framework="jax", backward=True, level="quick"
    )
    report.raise_if_failed()
    assert report.skipped == {"permuted": "the framework has no views"}


def test_a_jax_port_passes_the_standard_level():
    import jax

    fn = jax.jit(AutogradPort(jax.numpy, CONVENTIONS["deepseek_v4"], 0).layer_post)
    how = {"dtype": "bfloat16", "framework": "jax", "backward": True}
    verify.check("layer_post", fn, convention="deepseek_v4", **how).raise_if_failed()


def run_module(kind, norm_eps, names, x, *params):
    import torch

    sizes = {"hc_mult": x.shape[1], "hidden_size": x.shape[2]}
    module = kind(
        SimpleNamespace(**sizes, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=norm_eps)
    )
    return torch.func.functional_call(module, dict(zip(names, params, strict=True)), x[None])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("convention", ["deepseek_v4", "glm5"])
def test_transformers_layers_pass_and_are_identified(convention, dtype):
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection
    from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextHyperConnection

    kind, eps = (
        (Glm5NextTextHyperConnection, 1e-5)
        if convention == "glm5"
        else (DeepseekV4HyperConnection, 1e-6)
    )

    def layer_pre(*args):
        post, comb, collapsed = run_module(kind, eps, ("fn", "base", "scale"), *args)
        return collapsed[0], post[0], comb[0]

    def layer(x, y, *params):  # transformers' decoder layers mix in the streams' type
        u, post, comb = layer_pre(x, *params)
        return u, post.to(x.dtype)[..., None] * y[:, None] + comb.to(x.dtype).mT @ x

    how = {"dtype": dtype, "framework": "torch"} | FEW_SIZES
    verify.check(
        "layer_pre", layer_pre, convention=convention, backward=True, **how
    ).raise_if_failed()
    how["rounding"] = ["coefficients"]
    verify.check("layer", layer, convention=convention, backward=True, **how).raise_if_failed()
    assert verify.identify("layer", layer, **how) == [convention]


@DTYPES
def test_transformers_head_passes(dtype):
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperHead

    def head(*args):
        return run_module(DeepseekV4HyperHead, 1e-6, ("hc_fn", "hc_base", "hc_scale"), *args)[0]

    report = verify.check(
        "head", head, convention="deepseek_v4", dtype=dtype, framework="torch", backward=True
    )
    report.raise_if_failed()


def test_entmax_passes_and_the_mhc_package_is_softmax():
    from entmax import sparsemax
    from mhc import constraints

    how = {"framework": "torch", "backward": True}
    verify.check("project_simplex", sparsemax, strict=True, **how).raise_if_failed()
    for op in ("project_simplex", "project_identity_preserving"):
        assert [f.name for f in verify.check(op, getattr(constraints, op), **how).faults] == [
            "softmax"
        ]
        verify.check(
            op, getattr(constraints, op), options={"method": "softmax"}, **how
        ).raise_if_failed()
    (fault,) = verify.check(
        "project_doubly_stochastic", constraints.project_doubly_stochastic, **how
    ).faults
    assert "guard='add' (not 'none'), eps=1e-09" in fault.message


@DTYPES
@pytest.mark.parametrize(
    "fault", ["zero_gradient", "implicit_gradient", "iterations", "norm_gradient"]
)
def test_faults_of_the_backward_pass_alone(fault, dtype):
    from dataclasses import replace

    import torch

    rules = CONVENTIONS["deepseek_v4"]

    class Faulty(AutogradPort):
        def sinkhorn(self, z):
            count = {"implicit_gradient": 600, "iterations": 8}.get(fault, 20)
            other = AutogradPort(torch, replace(rules, iterations=count), 0).sinkhorn(z)
            return super().sinkhorn(z).detach() + (other - other.detach()) * (
                fault != "zero_gradient"
            )

        def logits(self, x, weight, inside):
            v = x.float().flatten(1)
            r = (v.square().mean(-1, keepdim=True) + 1e-6).sqrt()
            return v @ weight.T / (r.detach() if fault == "norm_gradient" else r)

    fn = Faulty(torch, rules, 0).layer_pre
    how = {"dtype": dtype, "framework": "torch", "backward": True}
    how |= {"level": "quick"} if fault == "implicit_gradient" else FEW_SIZES  # 600 steps are slow
    report = verify.check("layer_pre", fn, convention=rules, **how)
    assert [f.name for f in report.faults] == [fault], report


def test_a_port_without_autograd_is_told_so():
    def raw(x, h_pre):
        return (h_pre[..., None] * x).sum(1).detach()

    report = verify.check("aggregate", raw, convention="plain", framework="torch", backward=True)
    assert not report.passed
    assert "no output is attached to autograd" in str(report)


def torch_port(convention="deepseek_v4"):
    import torch

    return AutogradPort(torch, CONVENTIONS[convention], 0)


def faults_of(op, fn, convention="deepseek_v4", **how):
    report = verify.check(op, fn, convention=convention, framework="torch", widths=[8], **how)
    return [fault.name for fault in report.faults]


def test_a_fast_path_that_is_wrong_only_without_autograd_is_state():
    import torch

    def fn(x, h_pre):
        return torch_port().aggregate(x, h_pre if torch.is_grad_enabled() else h_pre.flip(1))

    assert faults_of("aggregate", fn, backward=True) == ["state"]


def custom_aggregate(saved_by, read_upstream):
    import torch

    class Aggregate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, h_pre):
            saved_by(ctx).kept = x.detach(), h_pre.detach()
            return torch_port().aggregate(x, h_pre)

        @staticmethod
        def backward(ctx, grad):
            (x, h_pre), grad = saved_by(ctx).kept, read_upstream(grad)
            return h_pre[..., None] * grad[:, None], (x * grad[:, None]).sum(-1)

    return Aggregate.apply


def test_a_workspace_that_two_forward_passes_share_is_state():
    shared = SimpleNamespace()
    fn = custom_aggregate(lambda ctx: shared, lambda grad: grad)
    assert faults_of("aggregate", fn, backward=True) == ["state"]


def test_a_backward_pass_that_ignores_the_strides_of_its_upstream_gradient():
    def as_if_contiguous(grad):
        fits = grad.untyped_storage().nbytes() >= 4 * (grad.storage_offset() + grad.numel())
        return grad.as_strided(grad.shape, (grad.shape[1], 1)) if fits else grad

    fn = custom_aggregate(lambda ctx: ctx, as_if_contiguous)
    assert faults_of("aggregate", fn, backward=True) == ["strides"]


@pytest.mark.parametrize("convention", ["deepseek_v4", "deepseek_v41"])
def test_h_pre_gets_an_upstream_gradient(convention):
    port = torch_port(convention)

    def returning(change):
        def fn(x, weight, bias, scale, *lag):
            h_pre, *_ = port.split_sinkhorn(port.logits(x, weight, True), bias, scale)
            return *port.layer_pre(x, weight, bias, scale, *lag), change(h_pre)

        return faults_of("layer_pre", fn, convention, backward=True, level="quick")

    assert returning(lambda h_pre: h_pre) == []
    assert returning(lambda h_pre: h_pre.detach() + 0 * h_pre) == ["unknown"]


def test_the_example_of_an_adapter():
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/adapters.py"))
    example["check"]("transformers", level="quick").raise_if_failed()
