"""Inputs and measures that the benchmarks share."""

import abc
import sys
import tracemalloc

import numpy as np

import mhc_np

BACKENDS = ["numpy", "numba"]
THREADS = 2
MOST_ROUNDS = 21  # of two functions that are timed in turn


def normal(*shape, dtype="float32", seed=0, deviation=1):
    """Large arrays repeat a block of numbers, which is quicker than drawing them all."""
    if dtype == "bfloat16":
        import ml_dtypes

        dtype = ml_dtypes.bfloat16
    count = int(np.prod(shape))
    block = np.random.default_rng(seed).standard_normal(min(count, 1_000_003), np.float32)
    return np.resize((deviation * block).astype(dtype), shape)


def layer_params(n, width, seed=0, **options):
    """Parameters that give logits of deviation 2 or so."""
    params = mhc_np.init_params(n, width, rng=seed, **options)
    return params._replace(scale=np.full_like(params.scale, 2))


def layer_inputs(tokens, n=4, width=4096, dtype="float32", convention="plain"):
    """x, parameters and an upstream gradient."""
    wide = "float64" if dtype == "float64" else "float32"
    x, grad = (normal(tokens, n, width, dtype=dtype, seed=seed) for seed in (1, 2))
    return x, layer_params(n, width, dtype=wide, convention=convention), grad


def stack_inputs(tokens, depth, width=4096):
    """h, layers and an upstream gradient."""
    layers = [layer_params(4, width, seed) for seed in range(depth)]
    return normal(tokens, width, seed=1), layers, normal(tokens, width, seed=2)


def identity(u):
    return u


def identity_vjp(u):
    return u, lambda grad_y: (grad_y, None)


def operation(name, tokens=2048, n=4, width=4096, dtype="float32", **options):
    """Functions of no arguments for the forward and the backward pass of a step of the layer."""
    x, params, grad = layer_inputs(tokens, n, width, dtype, options.get("convention", "plain"))
    if name == "layer":
        _, pullback = mhc_np.layer_vjp(x, params, identity_vjp, **options)
        return lambda: mhc_np.layer(x, params, identity, **options), lambda: pullback(grad)
    y, logits = grad[:, 0].copy(), 2 * normal(tokens, n * (n + 2), dtype=params.bias.dtype)
    h = mhc_np.constrain(logits, backend="numpy")
    upstream, *args = {
        "compute_logits": (logits, x, params),
        "aggregate": (y, x, h.pre),
        "layer_pre": ((y, h), x, params),
        "layer_post": (grad, x, y, h.post, h.res),
    }[name]
    return passes(name, upstream, *args, **options)


def passes(name, upstream, *args, **options):
    forward, backward = getattr(mhc_np, name), getattr(mhc_np, f"{name}_backward")
    return lambda: forward(*args, **options), lambda: backward(upstream, *args, **options)


class Timed:
    """asv's settings for every benchmark that it times: one sample from each of eight processes.

    Samples from one process share the machine's load of that moment, so asv would take a change of
    load for a change of speed. `asv continuous` alternates the rounds between the two commits, and
    with this many samples it reports only a difference that a rank test confirms.
    """

    rounds, repeat, sample_time = 8, 1, 0.1


class Passes(Timed, abc.ABC):
    @abc.abstractmethod
    def make(self, *params):
        """The forward and the backward pass, as functions of no arguments."""

    def setup(self, *params):
        mhc_np.set_num_threads(THREADS)
        self.forward, self.backward = self.make(*params)
        self.forward()  # compiling is measured elsewhere
        self.backward()

    def time_forward(self, *params):
        self.forward()

    def time_backward(self, *params):
        self.backward()


def ratio_in_turn(first, second, rounds=MOST_ROUNDS):
    """The time of `first` over that of `second`. They take turns, so the machine's load cancels."""
    from mhc_np.bench import clock  # here, so that asv can still time commits that lack it

    samples = clock.time_in_turn({1: first, 2: second}, rounds=min(rounds, MOST_ROUNDS))
    return clock.median_ratio(samples[1], samples[2])


def map_leaves(function, tree):
    """Apply `function` to each array in nested tuples and lists."""
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(map_leaves(function, branch) for branch in tree)
    return None if tree is None else function(tree)


def leaves(tree):
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def peak_bytes(function):
    """The most that is allocated during a call, and the size of what it returns."""
    # The reuse of spare memory would not count. Some commits that asv may time keep none.
    buffers = sys.modules.get("mhc_np.kernels.cpu.runtime.buffers")
    getattr(buffers, "free_spare_memory", lambda: None)()
    tracemalloc.start()
    try:
        results = leaves(function())
        return tracemalloc.get_traced_memory()[1], sum(array.nbytes for array in results)
    finally:
        tracemalloc.stop()


def with_unit(unit):
    def decorate(function):
        function.unit = unit
        return function

    return decorate
