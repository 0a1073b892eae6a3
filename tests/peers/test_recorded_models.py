"""`record` and `check_model` on transformers' models, unchanged and with bugs planted in them."""

import contextlib

import pytest

import mhc_np
from mhc_np import verify
from support.tiny_models import tiny_model
from support.traced_model import CHECKPOINT, outcome

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def loaded(name, dtype, folder, as_held=True):
    import torch

    model = tiny_model(name)
    model.save_pretrained(folder)
    model = type(model).from_pretrained(folder, dtype=getattr(torch, dtype))
    if name == "glm5" and as_held:  # transformers casts GLM's mHC weight as it loads it
        model.save_pretrained(folder)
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
    assert (report.tokens, report.dtype, report.not_checked) == (21, dtype, ["gradients"])
    assert count_hooks(model) == hooks

    path = tmp_path / "traces" / "trace.safetensors"
    path.parent.mkdir()
    save_file(trace, path)
    verify.check_model(path, tmp_path, rounding=report.rounding).raise_if_failed()


@pytest.mark.parametrize(("name", "word"), [("deepseek_v4", "parameters"), ("glm5", "weight")])
def test_parameters_that_are_cast_fail_unless_that_is_declared(name, word, tmp_path):
    model = loaded(name, "bfloat16", tmp_path, as_held=False)
    trace = traced(model.bfloat16() if word == "parameters" else model)
    report = verify.check_model(trace, tmp_path)
    assert outcome(report) == (0, ["low_precision"]), report
    assert f'declare "{word}"' in report.faults[0].message
    verify.check_model(trace, tmp_path, rounding=[word]).raise_if_failed()


@pytest.mark.parametrize("name", ["deepseek_v4", "glm5", "hy4"])
def test_autocast_passes_and_the_report_says_what_it_allowed(name, tmp_path):
    import torch

    model = loaded(name, "float32", tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        trace = traced(model)
        swap_two_layers(model.base_model)
        swapped = traced(model)
    report = verify.check_model(trace, tmp_path, strict=True)
    report.raise_if_failed()
    assert ("logits:bfloat16" in report.title) == (name != "hy4")  # Hy4 turns autocast off
    verify.check_model(dict(trace), tmp_path, rounding=report.rounding).raise_if_failed()
    assert outcome(verify.check_model(swapped, tmp_path)) == (2, ["wrong_parameters"])


def test_hooks_are_removed_after_an_error_and_other_models_are_refused():
    import torch

    model = tiny_model("hy4")
    with pytest.raises(KeyError), verify.record(model):
        raise KeyError
    assert count_hooks(model) == 0
    with pytest.raises(ValueError, match="got Linear"), verify.record(torch.nn.Linear(2, 2)):
        pass


def test_a_model_that_has_already_run_compiled_is_recorded():
    import torch

    graphs = []

    def backend(graph, inputs):
        return lambda *args: graphs.append(graph) or graph(*args)

    class Connection(torch.nn.Module):
        def forward(self, x):
            return x.mean(-1), x[..., :4], x.mean(-2)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList([torch.nn.ModuleDict({"attn_hc": Connection()})])

        def forward(self, x):
            return self.layers[0].attn_hc(x)[-1]

    compiled, x = torch.compile(Model(), backend=backend), torch.randn(5, 4, 8)
    compiled(x)
    with verify.record(compiled) as trace:
        compiled(x)
    assert torch.equal(trace["layers.0.x"], x)
    compiled(x)
    assert graphs == graphs[:1] * 2  # the same compiled code runs again after the block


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


def feed_the_mean(giver, taker, through=lambda body: lambda u: u):
    """The module `taker` gets the mean of the streams that `giver` got, which still runs."""

    def plant(body):
        def replace(_, args, kwargs):
            mean = through(body)(seen[-1].mean(2))
            return ((mean,), kwargs) if args else (args, kwargs | {"hidden_states": mean})

        seen = []
        body.get_submodule(giver).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        body.get_submodule(taker).register_forward_pre_hook(replace, with_kwargs=True)

    return plant


def bypass(path, function):
    """The module is never called, and so runs no hook."""

    def plant(body):
        module = body.get_submodule(path)
        module.__class__ = type("Bypassed", (type(module),), {"__call__": staticmethod(function)})

    return plant


def reuse_the_attentions_coefficients(body):
    block, seen = body.layers[1], []
    change_result(block.attn_hc, lambda x, result: seen.append(result))
    change_result(block.ffn_hc, lambda x, result: (*seen[-1][:2], result[2]))


def exit_and_enter_again(body):
    def again(_, args):
        return (
            body.hc_head.forward(args[0]).unsqueeze(2).expand_as(args[0]).contiguous(),
            *args[1:],
        )

    body.layers[2].register_forward_pre_hook(again)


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
    ("deepseek_v4", feed_the_mean("layers.1.attn_hc", "layers.1.input_layernorm"), 2, "wiring"),
    (
        "hy4",
        feed_the_mean(
            "layers.1.attn_hc", "layers.1.self_attn", lambda b: b.layers[1].input_layernorm.forward
        ),
        2,
        "wiring",
    ),
    ("deepseek_v4", feed_the_mean("hc_head", "norm"), "exit", "head"),
    ("deepseek_v4", bypass("hc_head", lambda x: x.mean(2)), "exit", "head"),
    ("deepseek_v4", bypass("norm", lambda out: out), "exit", "output_norm"),
    ("glm5", bypass("layers.1.post_attention_layernorm", lambda u: u), 3, "output_norm"),
    ("deepseek_v4", reuse_the_attentions_coefficients, 3, "wiring"),
    ("deepseek_v4", exit_and_enter_again, 3, "wiring"),
]


@DTYPES
@pytest.mark.parametrize(("name", "plant", "layer", "fault"), BUGS)
def test_a_planted_bug_is_found_at_its_layer_and_named(name, plant, layer, fault, dtype, tmp_path):
    model = loaded(name, dtype, tmp_path)
    plant(model.base_model)
    report = verify.check_model(traced(model), tmp_path)
    assert (report.layer, [f.name for f in report.faults]) == (layer, [fault]), report


@DTYPES
def test_a_transpose_that_is_missing_only_in_decoding_is_named_with_its_calls(dtype, tmp_path):
    import torch

    model = loaded("deepseek_v4", dtype, tmp_path)
    for block in model.base_model.layers:
        for module in (block.attn_hc, block.ffn_hc):
            change_result(module, lambda x, r: (r[0], r[1].mT, r[2]) if x.shape[1] == 1 else r)
    with verify.record(model) as trace:
        model.generate(torch.randint(50, (1, 8)), max_new_tokens=4, min_new_tokens=4)
    (fault,) = verify.check_model(trace, tmp_path).faults
    assert fault.name == "transposed"
    assert "only in calls 1 to 3" in fault.message


def test_an_exit_for_the_last_token_of_each_sequence_passes(tmp_path):
    model = loaded("deepseek_v4", "float32", tmp_path)
    model.base_model.hc_head.register_forward_pre_hook(lambda _, args: args[0][:, -1:])
    report = verify.check_model(traced(model), tmp_path, strict=True)
    assert "covered: 21 tokens, and 3 at the exit" in str(report)


# A training step.


def trained(model, shapes=((2, 9),)):
    import torch

    with verify.record(model.requires_grad_(), backward=True) as trace:
        for shape in shapes:
            result = model(torch.randint(50, shape), use_cache=False)[0]
            (result.float() * torch.randn(result.shape)).sum().backward()
    return trace


@DTYPES
@pytest.mark.parametrize("name", ["deepseek_v4", "glm5", "hy4"])
def test_the_gradients_of_an_unchanged_model_pass(name, dtype, tmp_path):
    model = loaded(name, dtype, tmp_path)
    report = verify.check_model(trained(model), tmp_path, strict=True)
    assert (report.passed, report.not_checked) == (True, []), report


def test_gradients_pass_under_autocast(tmp_path):
    import torch

    model = loaded("deepseek_v4", "float32", tmp_path)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    report = verify.check_model(trained(model), tmp_path, strict=True)
    assert (report.passed, report.not_checked) == (True, []), report


@pytest.mark.parametrize("reentrant", [False, True])
def test_micro_batches_pass_but_reentrant_recomputation_hides_the_gradients(reentrant, tmp_path):
    model = loaded("deepseek_v4", "float32", tmp_path).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    trained(model)  # gradients that were there before do not count
    report = verify.check_model(trained(model, [(2, 5), (1, 3)]), tmp_path, strict=True)
    assert bool(report.not_checked) == reentrant, report
    assert [fault.name for fault in report.faults] == ["missing_output"] * reentrant, report


def test_gradients_that_are_summed_in_16_bits_over_several_calls_are_listed_as_unchecked(tmp_path):
    trace = trained(loaded("glm5", "bfloat16", tmp_path), [(2, 5), (1, 3)])
    report = verify.check_model(trace, tmp_path)
    assert (report.passed, report.not_checked) == (True, ["grad_weight of layers 0 to 5"]), report


def test_recording_leaves_the_parameters_gradients_as_they_are(tmp_path):
    import torch

    model, found = loaded("deepseek_v4", "float32", tmp_path).requires_grad_(), []
    for recording in (verify.record(model, backward=True), contextlib.nullcontext()):
        with recording:
            model(torch.arange(7)[None], use_cache=False).logits.square().sum().backward()
        found.append([p.grad for p in model.parameters()])
        model.zero_grad()
    torch.testing.assert_close(*found, rtol=0, atol=0)
    with pytest.raises(ValueError, match="a backward pass"), verify.record(model, backward=True):
        model(torch.arange(7)[None])


@DTYPES
@pytest.mark.parametrize(
    ("path", "detach", "layer", "fault"),
    [
        ("layers.1.attn_hc", lambda x, r: (r[0], r[1].detach(), r[2]), 2, "zero_gradient"),
        ("layers.1.ffn_hc", lambda x, r: (r[0], r[1], r[2].detach()), 3, "unknown"),
        ("layers.0", lambda x, x_next: x_next.detach(), 1, "zero_gradient"),
    ],
    ids=["h_res", "u", "x_next"],
)
def test_a_detached_tensor_fails(path, detach, layer, fault, dtype, tmp_path):
    model = loaded("deepseek_v4", dtype, tmp_path)
    change_result(model.base_model.get_submodule(path), detach)
    report = verify.check_model(trained(model), tmp_path)
    assert outcome(report) == (layer, [fault]), report


# NeMo Automodel keeps its blocks in a ModuleDict, and its mHC module returns all three h.


def like_nemo(checkpoint, blocks, read=lambda pre, x: (pre[..., None] * x).sum(-2)):
    import torch
    from torch import nn

    class Connection(nn.Module):
        def __init__(self, params):
            super().__init__()
            self.params = params

        def forward(self, x):
            _, mappings = mhc_np.layer_pre(x.numpy(), self.params, convention=checkpoint.convention)
            return tuple(map(torch.tensor, mappings))

    class Block(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.attn_hc, self.ffn_hc = map(Connection, checkpoint.layers[2 * index :][:2])
            self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(24), nn.RMSNorm(24)
            self.self_attn, self.mlp = nn.Linear(24, 24), nn.Linear(24, 24)

        def forward(self, x):
            for connection, norm, sublayer in (
                (self.attn_hc, self.input_layernorm, self.self_attn),
                (self.ffn_hc, self.post_attention_layernorm, self.mlp),
            ):
                pre, post, comb = connection(x)
                x = post[..., None] * sublayer(norm(read(pre, x)))[..., None, :] + comb.mT @ x
            return x

    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({str(index): Block(index) for index in blocks})
            self.embed_tokens = self.hc_head = self.norm = None

        def forward(self, x):
            for block in self.layers.values():
                x = block(x)
            return x

    model = Stage().requires_grad_(False)
    with verify.record(model) as trace:
        model(torch.randn(2, 5, 4, 24))
    return trace


def test_a_pipeline_stage_laid_out_like_nemos_is_recorded():
    trace = like_nemo(CHECKPOINT, [1, 2])
    report = verify.check_model(trace, CHECKPOINT)
    assert (report.passed, "layers.2.h_pre" in trace) == (True, True)
    assert report.not_checked == ["layers 0, 1 and the exit", "the entry", "gradients"]
    trace = like_nemo(CHECKPOINT, [1, 2], read=lambda pre, x: x.mean(-2))
    assert outcome(verify.check_model(trace, CHECKPOINT)) == (2, ["wiring"])
