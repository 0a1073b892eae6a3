"""Models of transformers with three blocks, and mHC parameters as large as trained ones."""

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SIZES |= {"q_lora_rank": 8, "hc_eps": 1e-3, "rms_norm_eps": 1e-2}
LATENT = {"intermediate_size": 16, "kv_lora_rank": 8, "v_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"index_head_dim": 8, "index_n_heads": 2}
LATENT |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}


def tiny_model(name):
    import torch

    torch.manual_seed(0)
    model = {"deepseek_v4": deepseek_v4, "glm5": glm5, "hy4": hy4}[name]()
    model.eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        parameter.normal_(0, 2 if key.endswith(("base", "scale")) else 0.2)
    return model


def deepseek_v4():
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    config = DeepseekV4Config(
        **SIZES,
        head_dim=16,
        o_groups=2,
        o_lora_rank=8,
        layer_types=["sliding_attention"] * 3,
        mlp_layer_types=["moe"] * 3,
        partial_rotary_factor=0.25,
        hc_sinkhorn_iters=5,
    )
    return DeepseekV4ForCausalLM(config)


def glm5():
    from transformers import Glm5NextTextConfig, Glm5NextTextModel

    config = Glm5NextTextConfig(
        **SIZES, **LATENT, num_key_value_heads=4, linear_head_dim=8, linear_num_heads=2
    )
    return Glm5NextTextModel(config)


def hy4():
    from transformers import HYV4Config, HYV4ForCausalLM

    return HYV4ForCausalLM(HYV4Config(**SIZES, **LATENT, qk_rope_head_dim=4, hc_magnitude=1.5))
