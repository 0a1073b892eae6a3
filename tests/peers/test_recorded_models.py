"""`record` and `check_model` on transformers' models, unchanged and with bugs planted in them."""

import pytest

from mhc_np import verify
from support.tiny_models import tiny_model

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def loaded(name, dtype, folder):
    import torch

    model = tiny_model(name)
    model.save_pretrained(folder)
    model = type(model).from_pretrained(folder, dtype=getattr(torch, dtype))
    return model.requires_grad_(False)


def traced(model):
    import torch

    with verify.record(model) as trace:
        for shape in ((2, 9), (1, 3)):
            model(torch.randint(50, shape), use_cache=False)
    return trace


def count_hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@DTYPES
@pytest.mark.parametrize("name", ["deepseek_v4", "glm5", "hy4"])
def test_an_unchanged_model_passes(name, dtype, tmp_path):
    from safetensors.torch import save_file

    model = loaded(name, dtype, tmp_path)
    traced(model)  # transformers adds hooks of its own at the first call
    hooks, trace = count_hooks(model), traced(model)
    report = verify.check_model(trace, tmp_path)
    report.raise_if_failed()
    assert (report.tokens, report.dtype, report.not_checked) == (21, dtype, [])
    assert count_hooks(model) == hooks

    path = tmp_path / "traces" / "trace.safetensors"
    path.parent.mkdir()
    save_file(trace, path)
    verify.check_model(path, tmp_path, rounding=report.rounding).raise_if_failed()


def test_a_model_that_is_cast_as_a_whole_passes(tmp_path):
    verify.check_model(
        traced(loaded("deepseek_v4", "float32", tmp_path).bfloat16()), tmp_path
    ).raise_if_failed()


def test_hooks_are_removed_after_an_error_and_other_models_are_refused():
    import torch

    model = tiny_model("hy4")
    with pytest.raises(KeyError), verify.record(model):
        raise KeyError
    assert count_hooks(model) == 0
    with pytest.raises(ValueError, match="got Linear"), verify.record(torch.nn.Linear(2, 2)):
        pass


def change_result(module, change):
    module.register_forward_hook(lambda _, args, result: change(args[0], result))


def swap_two_layers(body):
    block = body.layers[1]
    block.attn_hc, block.ffn_hc = block.ffn_hc, block.attn_hc


def share_a_module(body):
    body.layers[2].attn_hc = body.layers[0].ffn_hc


def share_a_block(body):
    body.layers[2] = body.layers[1]


def leave_unloaded(body):
    body.layers[2].attn_hc.base.zero_()
    body.layers[2].attn_hc.scale.fill_(1)


def put_streams_last(body):
    weight = body.layers[0].ffn_hc.fn
    weight.copy_(weight.view(len(weight), -1, 4).mT.flatten(1).clone())


def transpose_h_res(body):
    for block in body.layers:
        for module in (block.attn_hc, block.ffn_hc):
            change_result(module, lambda x, r: (r[0], r[1].mT, r[2]))


def run_a_block_twice(body):
    block, forward = body.layers[1], body.layers[1].forward
    block.forward = lambda x, **others: forward(forward(x, **others), **others)


def skip_a_block(body):
    body.layers[1].forward = lambda x, **others: x


def lose_a_post_step(body):
    seen = []
    body.layers[1].ffn_hc.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    change_result(body.layers[1], lambda x, result: seen[-1])


def enter_one_stream(body):
    def only_first(_, args):
        return (args[0] * args[0].new_tensor([1, 0, 0, 0])[:, None], *args[1:])

    body.layers[0].register_forward_pre_hook(only_first)


def setting(k, name, value):
    return lambda body: setattr(body.layers[k // 2].get_submodule(CONNECTIONS[k % 2]), name, value)


CONNECTIONS = "attn_hc", "ffn_hc"
BUGS = [
    ("deepseek_v4", swap_two_layers, 2, "wrong_parameters"),
    ("glm5", swap_two_layers, 2, "wrong_parameters"),
    ("hy4", share_a_module, 4, "wrong_parameters"),
    ("deepseek_v4", share_a_block, 4, "wrong_parameters"),
    ("hy4", leave_unloaded, 4, "missing_parameter"),
    ("glm5", lambda body: body.layers[0].ffn_hc.fn.zero_(), 1, "missing_parameter"),
    ("hy4", lambda body: body.hc_head.hc_fn.zero_(), "exit", "missing_parameter"),
    ("deepseek_v4", put_streams_last, 1, "weight_layout"),
    ("deepseek_v4", transpose_h_res, 0, "transposed"),
    ("deepseek_v4", setting(3, "hc_sinkhorn_iters", 2), 3, "iterations"),
    ("hy4", setting(2, "hc_post_magnitude", 2.0), 2, "post_scale"),
    ("deepseek_v4", lambda b: change_result(b.hc_head, lambda x, _: x.mean(2)), "exit", "head"),
    ("glm5", lambda b: change_result(b.hc_head, lambda x, _: x.sum(2)), "exit", "head"),
    ("deepseek_v4", run_a_block_twice, 3, "wiring"),
    ("deepseek_v4", skip_a_block, 2, "wiring"),
    ("deepseek_v4", lose_a_post_step, 3, "wiring"),
    ("glm5", enter_one_stream, 0, "wiring"),
]


@DTYPES
@pytest.mark.parametrize(("name", "plant", "layer", "fault"), BUGS)
def test_a_planted_bug_is_found_at_its_layer_and_named(name, plant, layer, fault, dtype, tmp_path):
    model = loaded(name, dtype, tmp_path)
    plant(model.base_model)
    report = verify.check_model(traced(model), tmp_path)
    assert (report.layer, [f.name for f in report.faults]) == (layer, [fault]), report
