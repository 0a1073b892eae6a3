"""Time the GPU kernels beside PyTorch, eager and compiled, and beside a plain copy.

    python asv_benchmarks/gpu_side_by_side.py

Every library gets the same tensors, and is checked against PyTorch in float64 first. A time is that
of a batch of calls until the GPU is done, so it includes Python wherever Python is the slower side.
PyTorch runs each formulation, and keeps its best. All take turns, and the median round counts.

This script has never been run on a GPU.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from benchmarks import common
from comparison import formulas

import mhc_np
from mhc_np.bench import clock

LIBRARIES = ["mhc_np", "torch eager", "torch.compile"]
COPY = "a copy's bandwidth"
TARGETS = {
    "sinkhorn": (10, "torch eager"),
    "layer_post": (0.8, COPY),
    "layer_post_backward": (0.8, COPY),
    "layer": (1, "torch.compile"),
    "layer_and_backward": (1, "torch.compile"),
}
STREAMS = 4
# Shares of an array's largest entry. PyTorch's quickest forms round at every step to bfloat16.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-4}
OWN_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-6}


class Work(NamedTuple):
    """`ours` and `forms` take `args`. With a `grad`, they are to return the gradients too."""

    ours: Callable
    forms: list[Callable]
    args: list[torch.Tensor]
    grad: torch.Tensor | None = None
    backward_alone: bool = False


def mix(matmul, x, y, post, res):
    if matmul:
        return res.to(x.dtype) @ x + post.to(x.dtype)[:, :, None] * y[:, None]
    mixed = sum(res[:, :, j, None] * x[:, None, j] for j in range(STREAMS))
    return (mixed + post[:, :, None] * y[:, None]).to(x.dtype)


def widened_layer(form, x, weight, bias, scale):
    """All in the type of the parameters, which is what mhc_np does."""
    return form.layer(x.to(weight.dtype), (weight, bias, scale)).to(x.dtype)


def autocast_layer(form, x, *params):
    """With the products in bfloat16, on the tensor cores: less exact, and usual in training."""
    with torch.autocast(x.device.type, torch.bfloat16):
        return form.layer(x, params)


def make_work(tokens, width):
    torch.manual_seed(0)

    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(*shape).to(dtype).cuda()

    def layer_and_gradients(grad, x, *params):
        out, pullback = mhc_np.layer_vjp(x, params, common.identity_vjp)
        return out, pullback(grad)

    x, grad = normal(tokens, STREAMS, width), normal(tokens, STREAMS, width)
    logits = 2 * normal(tokens, STREAMS, STREAMS, dtype=torch.float32)
    post = 2 * normal(tokens, STREAMS, dtype=torch.float32).sigmoid()
    mixing = [x, normal(tokens, width), post, formulas.for_torch().sinkhorn(logits)]
    _, params, _ = common.layer_inputs(1, STREAMS, width)
    layer = [x, *(torch.from_numpy(array).cuda() for array in params)]
    mixes = [functools.partial(mix, matmul) for matmul in (False, True)]
    layers = [
        functools.partial(run, formulas.for_torch(matmul=matmul))
        for run in (widened_layer, autocast_layer)
        for matmul in (False, True)
    ]
    sinkhorns = [formulas.for_torch(normalising=way).sinkhorn for way in ("matrices", "lines")]
    return {
        "sinkhorn": Work(mhc_np.sinkhorn, sinkhorns, [logits]),
        "layer_post": Work(mhc_np.layer_post, mixes, mixing),
        "layer_post_backward": Work(mhc_np.layer_post_backward, mixes, mixing, grad, True),
        "layer": Work(lambda x, *params: mhc_np.layer(x, params, common.identity), layers, layer),
        "layer_and_backward": Work(layer_and_gradients, layers, layer, grad),
    }


def torch_call(work, form, args):
    """A function of no arguments that does the work by this form."""
    if work.grad is None:
        return lambda: form(*args)
    leaves, grad = [arg.detach().requires_grad_() for arg in args], work.grad.to(args[0].dtype)
    if work.backward_alone:
        out = form(*leaves)
        return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)

    def both():
        out = form(*leaves)
        return out.detach(), torch.autograd.grad(out, leaves, grad)

    return both


def checked_calls(name, work):
    """For each library, its ways to do the work, all of which give the right results."""
    upstream = [] if work.grad is None else [work.grad]
    compiled = [torch.compile(form, dynamic=False) for form in work.forms]
    calls = {
        "mhc_np": [functools.partial(work.ours, *upstream, *work.args)],
        "torch eager": [torch_call(work, form, work.args) for form in work.forms],
        "torch.compile": [torch_call(work, form, work.args) for form in compiled],
    }
    exact = common.leaves(torch_call(work, work.forms[0], [arg.double() for arg in work.args])())
    for library, functions in calls.items():
        tolerance = (OWN_TOLERANCES if library == "mhc_np" else TOLERANCES)[work.args[0].dtype]
        for function in functions:
            for got, want in zip(common.leaves(function()), exact, strict=True):
                tensor = got if torch.is_tensor(got) else torch.from_dlpack(got)
                error = ((tensor - want).abs().max() / want.abs().max()).item()
                if not error <= tolerance:
                    raise SystemExit(f"{name}: {library} is off by {error:.2g} of the largest")
    return calls


def measure(calls, rounds):
    """The seconds of each library's quickest way."""
    tasks = {f: clock.Task(f, torch.cuda.synchronize) for ways in calls.values() for f in ways}
    samples = clock.time_in_turn(tasks, rounds=rounds)
    return {name: min(statistics.median(samples[way]) for way in calls[name]) for name in calls}


def least_traffic(work):
    """In bytes, of `layer_post`: it reads each argument once, and writes each result once."""
    x, arguments = work.args[0].nbytes, sum(arg.nbytes for arg in work.args)
    return x + arguments if work.grad is None else x + 2 * arguments


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This needs an NVIDIA GPU, and a PyTorch that is built for CUDA.")
    torch._dynamo.config.recompile_limit = 64
    torch._functorch.config.donated_buffer = False  # so that a backward pass can run again

    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: {args.tokens:,} tokens, "
        f"n = {STREAMS}, C = {args.width}, bfloat16 streams."
    )
    works = make_work(args.tokens, args.width)
    x = works["layer"].args[0]
    copy = functools.partial(torch.empty_like(x).copy_, x)
    copy_rate = 2 * x.nbytes / measure({COPY: [copy]}, args.rounds)[COPY]
    print(f"Copying the streams: {copy_rate / 1e9:,.0f} GB/s, read and written.\n")

    print(f"| ms | {' | '.join(LIBRARIES)} | speed | target | met |")
    print("|---" * (len(LIBRARIES) + 4) + "|")
    for name in args.work:
        work, (target, rival) = works[name], TARGETS[name]
        seconds = measure(checked_calls(name, work), args.rounds)
        cells = " | ".join(f"{1e3 * seconds[library]:.3g}" for library in LIBRARIES)
        rivals = least_traffic(work) / copy_rate if rival == COPY else seconds[rival]
        speed = rivals / seconds["mhc_np"]
        met = "yes" if speed >= target else "no"
        print(f"| {name} | {cells} | {speed:.2f}× {rival} | {target}× | {met} |", flush=True)


if __name__ == "__main__":
    main()
