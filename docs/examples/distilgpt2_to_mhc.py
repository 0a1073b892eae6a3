"""Convert distilgpt2 to mHC, fine-tune its connections, save them, and verify a trace of real text.

    python docs/examples/distilgpt2_to_mhc.py distilgpt2-mhc
    mhc-np inspect distilgpt2-mhc --trace distilgpt2-mhc/trace.npz

It needs torch, transformers and safetensors, and downloads 350 MB once.
"""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import mhc_np
from mhc_np.frameworks import torch as mhc

MODEL, STREAMS, STEPS = "distilbert/distilgpt2", 4, 8
CONVENTION = mhc_np.Convention(exit="mean")
TRAINING_TEXT = (
    "A river that splits into four channels still carries the same water. Each channel takes some "
    "from its neighbours and gives some back, so that none runs dry and none floods its banks. "
    "Where they meet again, below the old mill, the miller measures what has come down."
)
TRACED_TEXT = (
    "The night train left at 11:42, six minutes late.\n\nBy dawn it had crossed two borders, and "
    'nobody in the last carriage had slept. "Is this Trieste?" asked the boy. It was not.'
)


class Connection(torch.nn.Module):
    """An mHC layer that starts as a plain residual connection, on streams that are all equal."""

    def __init__(self, width, index):
        super().__init__()
        weight, bias, scale = mhc_np.init_params(STREAMS, width, layer_index=index, rng=index)
        # With a scale of 0 the bias alone counts: h_post is 1, and h_pre and h_res's rows sum to 1.
        tensors = map(torch.tensor, (weight, bias, 0 * scale))
        self.fn, self.base, self.scale = map(torch.nn.Parameter, tensors)

    def forward(self, x, sublayer, record):
        u, h = mhc.layer_pre(x, (self.fn, self.base, self.scale), convention=CONVENTION)
        y = sublayer(u)
        record(x=x, u=u, y=y)
        return mhc.layer_post(x, y, h.post, h.res, convention=CONVENTION)


class HyperGPT2(torch.nn.Module):
    """GPT-2's frozen sublayers, joined by mHC. `trace` holds the tensors of the last call."""

    def __init__(self, gpt2):
        super().__init__()
        self.gpt2, width = gpt2.requires_grad_(False), gpt2.config.n_embd
        self.layers = torch.nn.ModuleList(
            torch.nn.ModuleDict(
                {"attn_hc": Connection(width, 2 * i), "ffn_hc": Connection(width, 2 * i + 1)}
            )
            for i in range(gpt2.config.n_layer)
        )

    def forward(self, ids):
        body = self.gpt2.transformer
        h = body.wte(ids) + body.wpe(torch.arange(ids.shape[1]))
        self.trace = {"input": h.requires_grad_()}
        x = h[:, :, None].repeat(1, 1, STREAMS, 1)
        for i, (block, layer) in enumerate(zip(body.h, self.layers, strict=True)):
            x = layer.attn_hc(x, lambda u, b=block: b.attn(b.ln_1(u))[0], self.recorder(2 * i))
            x = layer.ffn_hc(x, lambda u, b=block: b.mlp(b.ln_2(u)), self.recorder(2 * i + 1))
        out = mhc.collapse(x, convention=CONVENTION)
        self.trace |= {"exit.x": x, "exit.out": out}
        return self.gpt2.lm_head(body.ln_f(out))

    def recorder(self, k):
        return lambda **named: self.trace.update({f"layers.{k}.{n}": t for n, t in named.items()})


def loss_of(model, ids):
    return torch.nn.functional.cross_entropy(model(ids)[0, :-1], ids[0, 1:])


def trace_of(model, ids):
    """The tensors of one training step and their gradients, by the names of docs/traces.md."""
    loss, tensors = loss_of(model, ids), dict(model.trace)
    differentiated = {name: tensor for name, tensor in tensors.items() if name != "input"}
    for k, connection in enumerate(c for layer in model.layers for c in layer.values()):
        names = [f"layers.{k}.{part}" for part in ("weight", "bias", "scale")]
        differentiated |= zip(names, connection.parameters(), strict=True)
    grads = torch.autograd.grad(loss, list(differentiated.values()))
    for name, grad in zip(differentiated, grads, strict=True):
        tensors[".grad_".join(name.rsplit(".", 1))] = grad
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def run(folder):
    """Return how far the conversion moves the logits, the losses, and the verifier's report."""
    folder.mkdir(parents=True)
    gpt2 = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa").eval()
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), HyperGPT2(gpt2)
    training, traced = (torch.tensor([tokenizer.encode(t)]) for t in (TRAINING_TEXT, TRACED_TEXT))
    with torch.no_grad():
        change = (model(traced) - gpt2(traced).logits).abs().max().item()

    optimiser, losses = torch.optim.Adam(model.layers.parameters(), lr=0.01), []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = loss_of(model, training)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())

    save_file(model.layers.state_dict(prefix="layers."), folder / "model.safetensors")
    config = gpt2.config.to_dict() | {"mhc_convention": dataclasses.asdict(CONVENTION)}
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
    np.savez(folder / "trace.npz", **trace_of(model, traced))
    return change, losses, mhc_np.verify.check_model(folder / "trace.npz", folder, strict=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder, for the checkpoint and the trace")
    if (folder := parser.parse_args().folder).exists():
        parser.error(f"{folder} exists already")
    change, losses, report = run(folder)
    print(f"The conversion moved the logits by at most {change:.1g}.")
    print(f"{STEPS} steps took the loss from {losses[0]:.2f} to {losses[-1]:.2f}.")
    print(report)
    report.raise_if_failed()
