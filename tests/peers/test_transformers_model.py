"""Whole models, saved by transformers and run with our layers around their blocks."""

import numpy as np
import pytest

import mhc_np
from mhc_np.relatives import gated_pre
from support.compare import assert_close
from support.tiny_models import tiny_model

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("name", ["deepseek_v4", "hy4"])
def test_final_hidden_states_match(name, original_names, backend, tmp_path):
    import torch

    model = tiny_model(name)
    model.save_pretrained(tmp_path, max_shard_size="40KB", save_original_format=original_names)
    layers, head, convention = mhc_np.load_checkpoint(tmp_path)
    assert (len(layers), convention.pre_eps) == (6, 1e-3)

    # The blocks also take masks and positions, which are recorded from transformers' own run.
    tokens, body, keywords = torch.randint(50, (2, 9)), model.model, {}
    blocks = [
        pair
        for layer in body.layers
        for pair in [
            (layer.input_layernorm, layer.self_attn),
            (layer.post_attention_layernorm, layer.mlp),
        ]
    ]
    hooks = [
        block.register_forward_pre_hook(lambda b, _, kw: keywords.update({b: kw}), with_kwargs=True)
        for _, block in blocks
    ]
    want = body(tokens, use_cache=False).last_hidden_state
    for hook in hooks:
        hook.remove()

    def sublayer(norm, block):
        def f(u):
            others = {k: value for k, value in keywords[block].items() if k != "hidden_states"}
            y = block(norm(torch.from_numpy(u)), **others)
            return y[0] if isinstance(y, tuple) else y

        return f

    fs, h = [sublayer(*pair) for pair in blocks], body.embed_tokens(tokens)
    out = mhc_np.stack(h, layers, fs, head=head, convention=convention, backend=backend)
    assert_close(body.norm(torch.from_numpy(out)).numpy(), want.numpy(), 2e-6)

    named = mhc_np.load_checkpoint(model.state_dict(), convention=name)
    out = mhc_np.stack(h, named.layers, fs, head=named.head, convention=named.convention)
    with pytest.raises(AssertionError):  # so the config's eps values and count did matter
        assert_close(body.norm(torch.from_numpy(out)).numpy(), want.numpy(), 1e-4)


def test_qwen4_loads_and_its_final_hidden_states_match(tmp_path):
    import torch
    from transformers import Qwen4ExpTextConfig, Qwen4ExpTextModel

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "hc_lowrank": 6}
    sizes |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "hc_count": 3}
    torch.manual_seed(0)
    model = Qwen4ExpTextModel(Qwen4ExpTextConfig(**sizes, rms_norm_eps=1e-2)).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(0, 0.3)
    model.save_pretrained(tmp_path)
    layers, head, convention = mhc_np.load_checkpoint(tmp_path)

    tokens, ys = torch.randint(50, (2, 9)), []
    for block in model.layers:
        for sublayer in (block.linear_attn, block.mlp):
            sublayer.register_forward_hook(lambda _, __, y: ys.append(y.numpy()))
    want = model(tokens, use_cache=False).last_hidden_state.numpy()
    x = mhc_np.expand(model.embed_tokens(tokens).numpy(), 3)
    for params, y in zip(layers, ys, strict=True):
        _, h_post = gated_pre(x, params, convention.norm_eps)
        x = mhc_np.layer_post(x, y, h_post, np.eye(3))
    assert_close(gated_pre(x, head, convention.norm_eps)[0], want, 2e-6)
