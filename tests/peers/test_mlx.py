"""The framework "mlx", and mlx-lm's DeepSeek-V4.1."""

import numpy as np
import pytest

import mhc_np
from mhc_np import verify

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def mlx_layer(x, y, weight, bias, scale, previous_pre):
    from mlx_lm.models import deepseek_v41 as v41

    module = v41.HyperConnection(v41.ModelArgs(hidden_size=1, hc_mult=x.shape[1]))
    module.update({"fn": weight, "base": bias, "scale": scale})
    pre, post, res = module(x[None])
    u, x_next = v41._collapse(x[None], previous_pre[None]), v41._expand(y[None], x[None], post, res)
    return u[0], x_next[0], pre[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layer_passes_forward_and_backward(dtype):
    how = {"dtype": dtype, "framework": "mlx", "level": "quick", "require": "all"}
    report = verify.check("layer", mlx_layer, convention="deepseek_v41", backward=True, **how)
    report.raise_if_failed()


def test_a_fault_in_the_backward_pass_is_named_and_an_absent_device_refused():
    import mlx.core as mx

    def detached(x, h_pre):
        return (mx.stop_gradient(h_pre)[..., None] * x).sum(1)

    how = {"convention": "plain", "framework": "mlx", "level": "quick"}
    assert verify.check("aggregate", detached, **how)
    assert "grad_h_pre" in str(verify.check("aggregate", detached, backward=True, **how))
    with pytest.raises(ValueError, match="device: expected"):
        verify.check("aggregate", detached, device="tpu", **how)


def test_the_whole_model_passes_against_its_checkpoint(monkeypatch):
    """In float32, since on a CPU its sublayers take no other type."""
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_unflatten
    from mlx_lm.models import deepseek_v41 as v41

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "q_lora_rank": 8, "qk_rope_head_dim": 4, "o_groups": 2}
    sizes |= {"o_lora_rank": 8, "moe_intermediate_size": 16, "n_routed_experts": 4}
    model = v41.Model(v41.ModelArgs(**sizes, num_experts_per_tok=2, compress_ratios=(0, 0, 0)))
    mx.random.seed(0)
    weights = {
        name: mx.random.normal(array.shape) * (0.2 if array.ndim > 1 else 1)
        for name, array in tree_flatten(model.parameters())
    }
    kept = {name: np.array(array) for name, array in weights.items() if "_hc." in name}
    model.update(tree_unflatten(list(weights.items())))

    collapsed, expanded = [], []
    for name, calls in (("_collapse", collapsed), ("_expand", expanded)):
        monkeypatch.setattr(v41, name, recording(getattr(v41, name), calls))
    model(mx.random.randint(0, 50, (2, 7)))
    trace = {"exit.x": collapsed[-1][0], "exit.out": collapsed[-1][-1]}
    for k, (y, x, *_) in enumerate(expanded):
        trace |= {f"layers.{k}.x": x, f"layers.{k}.y": y, f"layers.{k}.u": collapsed[k][-1]}

    checkpoint = mhc_np.load_checkpoint(kept, convention="deepseek_v41")
    report = verify.check_model(trace, checkpoint)
    report.raise_if_failed()
    assert [stage.status for stage in report.stages] == ["passed"] * 7


def recording(function, calls):
    def wrapper(*args):
        calls.append((*args, function(*args)))
        return calls[-1][-1]

    return wrapper
