"""Inputs and measures that the benchmarks share."""

import abc
import statistics
import time
import tracemalloc

import numpy as np

import mhc_np

BACKENDS = ["numpy", "numba"]
THREADS = 2
MOST_ROUNDS = 21  # of two functions that are timed in turn


def normal(*shape, dtype="float32", seed=0):
    """Large arrays repeat a block of numbers, which is quicker than drawing them all."""
    if dtype == "bfloat16":
        import ml_dtypes

        dtype = ml_dtypes.bfloat16
    count = int(np.prod(shape))
    block = np.random.default_rng(seed).standard_normal(min(count, 1_000_003), np.float32)
    return np.resize(block.astype(dtype), shape)


def layer_inputs(tokens, n=4, width=4096, dtype="float32", convention="plain"):
    """x, parameters that give logits of deviation 2 or so, and an upstream gradient."""
    wide = "float64" if dtype == "float64" else "float32"
    params = mhc_np.init_params(n, width, rng=0, dtype=wide, convention=convention)
    params = params._replace(scale=np.full_like(params.scale, 2))
    x, grad = (normal(tokens, n, width, dtype=dtype, seed=seed) for seed in (1, 2))
    return x, params, grad


def stack_inputs(tokens, depth, width=4096):
    """h, layers like that of `layer_inputs`, and an upstream gradient."""
    layers = [mhc_np.init_params(4, width, rng=seed) for seed in range(depth)]
    layers = [params._replace(scale=np.full_like(params.scale, 2)) for params in layers]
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
    head = mhc_np.HeadParams(params.weight[:n], params.bias[:n], params.scale[:1])
    upstream, *args = {
        "compute_logits": (logits, x, params),
        "constrain": (h, logits),
        "aggregate": (y, x, h.pre),
        "layer_pre": ((y, h), x, params),
        "layer_post": (grad, x, y, h.post, h.res),
        "layer_post_pre": ((grad, y, h), x, y, h.post, h.res, params),
        "collapse": (y, x, head),
    }[name]
    if name == "collapse":
        options["convention"] = "deepseek_v4"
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


def seconds_of(function, budget=0.25):
    """The median of the calls that fit into `budget` seconds, or the time of one longer call."""
    times, end = [], time.perf_counter() + budget
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def ratio_in_turn(first, second, rounds=MOST_ROUNDS, budget=0.0):
    """The time of `first` over that of `second`. They take turns, so the machine's load cancels."""
    first(), second()
    turns = range(min(rounds, MOST_ROUNDS))
    return statistics.median(seconds_of(first, budget) / seconds_of(second, budget) for _ in turns)


def leaves(tree):
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def peak_bytes(function):
    """The most that is allocated during a call, and the size of what it returns."""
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
