"""Time mhc_np beside NumPy, PyTorch and JAX, and beside the machine's own limits.

    python asv_benchmarks/side_by_side.py --plot docs/images/speed.png

Each peer runs in processes of its own, with huge pages and without, in two formulations, and keeps
its best. All are checked against the float64 reference first. Then they take turns, so that a
change in the machine's load falls on all alike.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from benchmarks import common, formulas

import mhc_np

LIBRARIES = ["mhc_np", "NumPy", "torch eager", "torch.compile", "jax.jit"]
WORK = {"Sinkhorn, 65,536 matrices": 0, "layer, 2,048 tokens": 2048, "layer, one token": 1}
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
IDLE = 0.25  # seconds for one library's threads to stop spinning


def arguments(tokens):
    if tokens == 0:
        return [2 * common.normal(65536, 4, 4)], common.normal(65536, 4, 4, seed=1)
    x, params, grad = common.layer_inputs(tokens)
    return [x, *params], grad


def ours(args, grad, backend="numba"):
    if len(args) == 1:
        forward, backward = common.passes("sinkhorn", grad, *args, backend=backend)
        return forward, lambda: (forward(), backward())
    x, params = args[0], mhc_np.LayerParams(*args[1:])

    def both():
        out, pullback = mhc_np.layer_vjp(x, params, common.identity_vjp, backend=backend)
        return out, pullback(grad)

    return lambda: mhc_np.layer(x, params, common.identity, backend=backend), both


def formula(xp, sigmoid, matmul, args):
    if len(args) == 1:
        return lambda z: formulas.sinkhorn(xp, z)
    return lambda *args: formulas.layer(xp, sigmoid, matmul, *args)


def peer(library, matmul, args, grad):
    """The forward pass, and for those with autograd, forward and backward."""
    if library == "NumPy":
        return [functools.partial(formula(np, lambda z: 1 / (1 + np.exp(-z)), matmul, args), *args)]
    if library == "jax.jit":
        import jax

        f = formula(jax.numpy, jax.nn.sigmoid, matmul, args)

        def both(grad, *args):
            out, pullback = jax.vjp(f, *args)
            return out, pullback(grad)

        forward, both, (grad, *args) = (
            jax.jit(f),
            jax.jit(both),
            map(jax.numpy.array, (grad, *args)),
        )
        return lambda: forward(*args).block_until_ready(), lambda: jax.block_until_ready(
            both(grad, *args)
        )

    import torch

    torch.set_num_threads(common.THREADS)
    f = formula(torch, torch.sigmoid, matmul, args)
    if library == "torch.compile":
        torch._dynamo.config.recompile_limit = 64
        f = torch.compile(f, dynamic=False)
    grad, *plain = map(torch.tensor, (grad, *args))
    leaves = [tensor.detach().requires_grad_() for tensor in plain]

    def both():
        out = f(*leaves)
        return out.detach(), torch.autograd.grad(out, leaves, grad)

    return lambda: f(*plain), both


def seconds_of(function, budget=0.25, summary=statistics.median):
    function()
    times, end = [], time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return summary(times)


def serve(connection, library, tokens):
    """Check the library's results, then time them whenever asked."""
    mhc_np.set_num_threads(common.THREADS)
    args, grad = arguments(tokens)
    want = ours([args[0].astype(np.float64), *args[1:]], grad, "numpy")[1]()
    forms = (
        [ours(args, grad)]
        if library == "mhc_np"
        else [peer(library, matmul, args, grad) for matmul in (True, False)[: 2 if tokens else 1]]
    )
    for function in (function for form in forms for function in form):
        for a, b in zip(common.leaves(function()), common.leaves(want), strict=False):
            if not np.abs(np.asarray(a) - b).max() <= 1e-4 * np.abs(b).max():
                raise SystemExit(f"{library} disagrees with the reference")
    del want
    connection.send("ready")
    while connection.recv():
        connection.send([[seconds_of(function) for function in form] for form in forms])


def measure(tokens, rounds):
    """For each library, the seconds of the forward pass, and of both."""
    context, workers = multiprocessing.get_context("spawn"), []
    for library in LIBRARIES:
        for settings in [{}] if library in ("mhc_np", "NumPy") else [{}, HUGE_PAGES]:
            for name in HUGE_PAGES:
                os.environ.pop(name, None)
            os.environ.update(settings)
            near, far = context.Pipe()
            context.Process(target=serve, args=(far, library, tokens)).start()
            far.close()
            near.recv()
            workers.append((library, near, []))
    for _ in range(rounds):
        for _, connection, samples in workers:
            time.sleep(IDLE)
            connection.send(True)
            samples.append(connection.recv())
    best = {}
    for library, connection, samples in workers:
        connection.send(False)
        seconds = np.median(samples, axis=0).min(0)
        best[library] = np.minimum(best.get(library, seconds), seconds)
    return best


def print_floors():
    """A step's floor is the larger of its traffic at the copy rate and its products at sgemm's."""
    mhc_np.set_num_threads(common.THREADS)
    x, square = common.normal(2048, 4, 4096), common.normal(2048, 2048)
    with ThreadPoolExecutor(common.THREADS) as pool:

        def copy():
            halves = (np.array_split(a, common.THREADS) for a in (np.empty_like(x), x))
            list(pool.map(np.copyto, *halves))

        rate = 2 * x.nbytes / seconds_of(copy, 2, min)
    flops = 2 * 2048**3 / seconds_of(lambda: square @ square, 2, min)
    print(f"\nCopying into a new array: {rate / 1e9:.1f} GB/s. sgemm: {flops / 1e9:.0f} GFLOP/s.\n")
    print("| step | pass | ms | floor | share of the floor's speed |\n|---|---|---|---|---|")
    # The least traffic in multiples of x, and the count of products with the weight.
    needs = {
        "compute_logits": [(1, 1), (2, 3)],
        "aggregate": [(1.25, 0), (2.25, 0)],
        "layer_pre": [(1.25, 1), (2.25, 3)],
        "layer_post": [(2.25, 0), (3.5, 0)],
        "layer": [(3.5, 1), (4.75, 2)],
    }
    time.sleep(IDLE)
    for name, pair in needs.items():
        functions = common.operation(name, backend="numba")
        for label, function, (traffic, products) in zip(
            ("forward", "backward"), functions, pair, strict=True
        ):
            floor = max(traffic * x.nbytes / rate, products * 2 * 24 * x.size / flops)
            seconds = seconds_of(function, 0.5)
            print(
                f"| `{name}` | {label} | {seconds * 1e3:.1f} | {floor * 1e3:.1f} "
                f"| {floor / seconds:.0%} |"
            )


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for row, label in enumerate(("forward", "forward and backward")):
        for column, (work, best) in enumerate(results.items()):
            axes = figure.add_subplot(2, len(results), row * len(results) + column + 1)
            times = {name: 1e3 * s[row] for name, s in reversed(best.items()) if row < len(s)}
            colours = ["C0" if name == "mhc_np" else "0.7" for name in times]
            axes.bar_label(axes.barh(list(times), list(times.values()), color=colours), fmt=" %.3g")
            axes.set(xlim=(0, 1.25 * max(times.values())), xticks=[], frame_on=False)
            axes.set_title(f"{work}\n{label}, ms", fontsize=10, loc="left")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX takes every core that it can see
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: common.THREADS])

    print(f"| ms | pass | {' | '.join(LIBRARIES)} | lead |\n|{'---|' * (len(LIBRARIES) + 3)}")
    results = {}
    for work, tokens in WORK.items():
        best = results[work] = measure(tokens, args.rounds)
        for row, label in enumerate(("forward", "both")):
            own, *others = (s[row] if row < len(s) else np.inf for s in best.values())
            cells = " | ".join(f"{1e3 * s:.3g}" if s < np.inf else "" for s in (own, *others))
            print(f"| {work} | {label} | {cells} | {min(others) / own:.2f}× |", flush=True)
    print_floors()
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
