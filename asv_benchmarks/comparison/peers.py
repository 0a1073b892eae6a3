"""Every way in which PyTorch and JAX are given to do a work."""

import itertools

import jax
import numpy as np
import torch
from benchmarks.common import leaves, map_leaves
from benchmarks.works import BOTH, FORWARD

from comparison import formulas

TORCH, COMPILED, JAX = "PyTorch", "torch.compile", "jax.jit"
_SINKHORNS = "sinkhorn", "constrain", "project_doubly_stochastic"
_LAYERS = "layer", "layer_pre", "layer_post_pre", "stack", "stack_streams"
_SIMPLEXES = "project_simplex", "project_identity_preserving"
_ONE_FORM = "compute_logits", "expand", "adapt_weight", "project_matrix_mixing", "gated_pre"
_PARTS_OF_A_STACK = "layer_pre", "layer_post_pre", "layer_post", "post_and_sum"


def ways(library, work, upstream, arguments):
    """For the name of each formulation, a function of no arguments for each pass."""
    convert, make = (jax.numpy.array, _jax) if library == JAX else (_tensor, _torch)
    inputs = map_leaves(convert, (upstream, arguments))
    name = "row_softmax" if work.variant == "softmax" else work.function
    choices = {} if work.variant == "softmax" else _choices(library, work)
    forms = [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]
    return {
        " ".join([library, *(f"{key}={value}" for key, value in form.items())]): make(
            library, name, *inputs, deepseek_v4=work.variant == "deepseek_v4", **form
        )
        for form in forms
    }


def on_host(array):
    return array.float().numpy() if torch.is_tensor(array) else np.asarray(array, np.float32)


def _choices(library, work):
    """The forms to try. Those that are never a library's best would only cost their compiling."""
    name, choices = work.function, {}
    if name in _SIMPLEXES:
        choices["threshold"] = ["sorting", "bisection"]
    elif name not in _SINKHORNS + _ONE_FORM:
        choices["matmul"] = [True, False]
    if name in _SINKHORNS or (name in _LAYERS and library == JAX):
        choices["normalising"] = _normalisings(library, work)
    if work.is_small and library == JAX and name in (*_SINKHORNS, "project_matrix_mixing"):
        choices["loop"] = [True, False]
    return choices


def _normalisings(library, work):
    if work.function in _LAYERS:
        tokens, n, _ = work.shape[-3:]
        return ["matrices"] if tokens <= 32 else ["entries" if n <= 4 else "vectors"]
    n = 4 if work.function == "constrain" else work.shape[-1]
    if work.is_small or work.shape[0] == 1:
        return ["matrices", "vectors"]
    if library == COMPILED:  # which needs many minutes for "entries"
        return ["matrices", "lines"]
    return ["lines", "entries"] if n <= 4 else ["matrices", "vectors"] + ["lines"] * (n < 16)


def _jax(library, name, upstream, arguments, **options):
    function = jax.jit(getattr(formulas.for_jax(**options), name))

    @jax.jit
    def with_gradients(upstream, arguments):
        out, pullback = jax.vjp(lambda *arguments: leaves(function(*arguments)), *arguments)
        return out, pullback(upstream)

    upstream = leaves(upstream)

    # All the results of a computation are ready together, and waiting for one costs least.
    def waited(result):
        first = result
        while isinstance(first, tuple | list):
            first = first[0]
        first.block_until_ready()
        return result

    return {
        FORWARD: lambda: waited(function(*arguments)),
        BOTH: lambda: waited(with_gradients(upstream, arguments)),
    }


def _tensor(array):
    return torch.tensor(array.astype(np.float32, copy=False)).to(getattr(torch, array.dtype.name))


def _torch(library, name, upstream, arguments, **options):
    form = formulas.for_torch(**options)
    if library == COMPILED:  # a stack from one sublayer to the next, so that each u is written
        for part in _PARTS_OF_A_STACK if name.startswith("stack") else [name]:
            setattr(form, part, torch.compile(getattr(form, part), dynamic=False))
    function = getattr(form, name)
    tracked = map_leaves(lambda tensor: tensor.detach().requires_grad_(), arguments)
    inputs, upstream = leaves(tracked), leaves(upstream)

    def both():
        out = leaves(function(*tracked))
        return [part.detach() for part in out], torch.autograd.grad(out, inputs, upstream)

    return {FORWARD: lambda: function(*arguments), BOTH: both}
