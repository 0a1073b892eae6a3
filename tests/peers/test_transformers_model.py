"""Whole models, saved by transformers and run with our layers around their blocks."""

import pytest

import mhc_np
from support.compare import assert_close

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def deepseek_v4():
    import torch
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "moe_intermediate_size": 16, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 8}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 3}
    config = DeepseekV4Config(
        **sizes,
        layer_types=["sliding_attention"] * 3,
        mlp_layer_types=["moe"] * 3,
        partial_rotary_factor=0.25,
        hc_sinkhorn_iters=5,
        hc_eps=1e-3,
        rms_norm_eps=1e-2,
    )
    model = DeepseekV4ForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(0, 2 if name.endswith(("base", "scale")) else 0.2)
    return model


@pytest.fixture(scope="module")
def hy4():
    import torch
    from transformers import HYV4Config, HYV4ForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 8}
    sizes |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "index_head_dim": 8, "index_n_heads": 2}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    tokens = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = HYV4Config(**sizes, **tokens, hc_magnitude=1.5, hc_eps=1e-3, rms_norm_eps=1e-2)
    model = HYV4ForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(0, 2 if name.endswith(("base", "scale")) else 0.2)
    return model


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("name", ["deepseek_v4", "hy4"])
def test_final_hidden_states_match(name, original_names, backend, tmp_path, request):
    import torch

    model = request.getfixturevalue(name)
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
