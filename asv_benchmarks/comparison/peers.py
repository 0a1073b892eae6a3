"""Every way in which NumPy, PyTorch and JAX are given to do a piece of work."""

import itertools

import numpy as np
from benchmarks import common, formulas

from comparison.works import by_layer

LIBRARIES = ["NumPy", "torch eager", "torch.compile", "jax.jit"]


def ways(library, work, grad, args):
    """For the name of each formulation, a function of no arguments for each pass."""
    make = {"NumPy": _numpy, "jax.jit": _jax}.get(library, _torch)
    inputs = _convert(library, [grad, *args])
    return {
        ", ".join(f"{key}={value}" for key, value in choice.items()): make(
            library, work, *inputs, deepseek_v4=work.dtype == "bfloat16", **choice
        )
        for choice in _choices(library, work)
    }


def _choices(library, work):
    """Those that are never a library's best are left out, to save compiling them."""
    few = work.tokens <= 32
    if library == "jax.jit":
        forms = ["matrices", "lines"] if few else ["entries", "lines"]
        axes = {"sinkhorn_form": forms, "loop": [True, False] if few else [True]}
    elif work.kind == "sinkhorn":  # torch.compile needs many minutes to compile "entries"
        axes = {"sinkhorn_form": ["matrices", "lines"] + ["entries"] * (library != "torch.compile")}
    else:
        axes = {"sinkhorn_form": ["matrices"]}
    if work.kind != "sinkhorn":
        axes["matmul"] = [True, False]
    if work.kind == "stack" and library in ("torch.compile", "jax.jit"):
        axes["cut"] = ["halves", "seams"] + ["whole"] * (library == "jax.jit")
        axes["sinkhorn_form"] = axes["sinkhorn_form"][:1]
    choices = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    # JAX needs too long to compile a whole stack with all its iterations unrolled.
    return [choice for choice in choices if choice.get("cut") != "whole" or choice["loop"]]


def _convert(library, arrays):
    if library == "NumPy":
        return arrays
    if library == "jax.jit":
        import jax

        return [jax.numpy.array(array) for array in arrays]
    import torch

    return [torch.tensor(a.astype(np.float32)).to(getattr(torch, a.dtype.name)) for a in arrays]


def _function(work, form, compiled=lambda function: function, cut="halves", barrier=None):
    """A stack writes each u, as a real sublayer needs: between compiled parts, or at a barrier.

    "seams" compiles one layer's second half together with the next one's first.
    """
    if work.kind != "stack":
        return compiled(getattr(form, work.kind))

    def expand(h):
        return form.xp.broadcast_to(h[:, None], (len(h), 4, h.shape[1]))

    def first(h, *params):
        return form.pre(expand(h), *params)

    def seam(x, y, post, res, *params):
        x = form.post(x, y, post, res)
        return x, form.pre(x, *params)

    def last(*args):
        return form.post(*args).sum(1)

    part = (lambda function: function) if cut == "whole" else compiled
    run_pre, run_sinkhorn, run_post, run_first, run_seam, run_last = map(
        part, (form.pre, form.sinkhorn, form.post, first, seam, last)
    )

    def sublayer(u, post, z_res):
        return (barrier(u) if cut == "whole" else u), post, run_sinkhorn(z_res)

    def stack(h, *flat):
        params, *later = by_layer(flat)
        x, mapped = expand(h), sublayer(*run_first(h, *params))
        for params in later:
            if cut == "halves":
                x = run_post(x, *mapped)
                mapped = run_pre(x, *params)
            else:
                x, mapped = run_seam(x, *mapped, *params)
            mapped = sublayer(*mapped)
        return run_last(x, *mapped)

    return compiled(stack) if cut == "whole" else stack


def _numpy(library, work, grad, *args, **options):
    function = _function(work, formulas.for_numpy(**options))
    return {"forward": lambda: function(*args)}


def _jax(library, work, grad, *args, cut="whole", **options):
    import jax

    form = formulas.for_jax(**options)
    function = _function(work, form, jax.jit, cut, jax.lax.optimization_barrier)

    def with_gradients(grad, *args):
        out, pullback = jax.vjp(function, *args)
        return out, pullback(grad)

    both = jax.jit(with_gradients) if cut == "whole" else with_gradients
    return {
        "forward": lambda: function(*args).block_until_ready(),
        "both": lambda: jax.block_until_ready(both(grad, *args)),
    }


def _torch(library, work, grad, *args, cut="halves", **options):
    import torch

    torch.set_num_threads(common.THREADS)
    torch._dynamo.config.recompile_limit = 64

    def compiled(function):
        return function if library == "torch eager" else torch.compile(function, dynamic=False)

    function = _function(work, formulas.for_torch(**options), compiled, cut)
    leaves = [tensor.detach().requires_grad_() for tensor in args]

    def both():
        out = function(*leaves)
        return out.detach(), torch.autograd.grad(out, leaves, grad)

    return {"forward": lambda: function(*args), "both": both}
