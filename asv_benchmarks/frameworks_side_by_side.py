"""Time a training step through mhc_np.frameworks beside the same formulas, compiled.

    python asv_benchmarks/frameworks_side_by_side.py torch
    python asv_benchmarks/frameworks_side_by_side.py jax --tokens 32 4096 --width 1024

The step is one layer around the identity, with the gradients of its streams and parameters. Every
form of the formulas must agree with mhc_np, and the fastest one is the rival.
"""

import argparse
import functools
import itertools
import statistics

import numpy as np
from benchmarks import common
from comparison import formulas

import mhc_np
from mhc_np.bench import clock

TARGETS = {(1024, 768): 1.5, (32, 768): 0.7}  # by tokens and width


def our_layer(library, x, params):
    u, h = library.layer_pre(x, params)
    return library.layer_post(x, u, h.post, h.res)


def forms(make, **choices):
    """The layer by the formulas, in each combination of the choices."""
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        name = " ".join(f"{key}={value}" for key, value in options.items())
        yield name, make(**options).layer


def torch_steps(x, params, grad):
    """Our steps and the rivals', by name. Each returns the new streams and the gradients."""
    import torch

    torch.set_num_threads(common.THREADS)
    torch.compiler.reset()
    x, *params = inputs = [torch.tensor(array, requires_grad=True) for array in (x, *params)]
    grad, compiled = torch.tensor(grad), functools.partial(torch.compile, dynamic=False)

    def step(layer):
        out = layer(x, params)
        return out.detach(), *torch.autograd.grad(out, inputs, grad)

    layer = functools.partial(our_layer, mhc_np.frameworks.torch)
    ours = {"eager": layer, "torch.compile": compiled(layer, fullgraph=True)}
    rivals = {name: compiled(f) for name, f in forms(formulas.for_torch, matmul=[True, False])}
    return [{k: functools.partial(step, f) for k, f in side.items()} for side in (ours, rivals)]


def jax_steps(x, params, grad):
    import jax

    inputs = jax.device_put((x, params, grad))

    def compiled(layer):
        @jax.jit
        def step(x, params, grad):
            out, pullback = jax.vjp(layer, x, params)
            return out, *jax.tree.leaves(pullback(grad))

        return lambda: jax.block_until_ready(step(*inputs))

    ours = {"jit": functools.partial(our_layer, mhc_np.frameworks.jax)}
    rivals = forms(formulas.for_jax, matmul=[True, False], normalising=["matrices", "entries"])
    return [{name: compiled(layer) for name, layer in side} for side in (ours.items(), rivals)]


def race(ours, rivals, rounds):
    """For each of our steps: its time, the fastest rival's name and time, and our lead."""
    steps = ours | rivals
    expected = [np.asarray(result) for result in next(iter(ours.values()))()]
    for name, step in steps.items():
        for got, want in zip(step(), expected, strict=True):
            if not np.linalg.norm(np.asarray(got) - want) <= 1e-3 * np.linalg.norm(want):
                raise SystemExit(f"{name} disagrees with mhc_np")
    samples = clock.time_in_turn(steps, rounds=rounds, seconds=0.1)
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    rival = min(rivals, key=seconds.get)
    for name in ours:
        lead = clock.median_ratio(samples[rival], samples[name])
        yield name, seconds[name], rival, seconds[rival], lead


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("framework", choices=["torch", "jax"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 1024])
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=7, help="turns of each side")
    args = parser.parse_args()
    mhc_np.set_backend("numba")
    mhc_np.set_num_threads(common.THREADS)
    make_steps = torch_steps if args.framework == "torch" else jax_steps
    for tokens in args.tokens:
        steps = make_steps(*common.layer_inputs(tokens, width=args.width))
        target = TARGETS.get((tokens, args.width))
        for name, ours, rival, theirs, lead in race(*steps, args.rounds):
            print(
                f"{tokens} tokens, {name}: {1e3 * ours:.3g} ms, the formulas ({rival}) "
                f"{1e3 * theirs:.3g} ms: {lead:.2f} times as fast"
                + (f", for a target of {target}" if target else ""),
                flush=True,
            )


if __name__ == "__main__":
    main()
