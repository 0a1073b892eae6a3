"""``mhc-np demo``: one layer of DeepSeek-V4's size on the kernels, checked and timed."""

import argparse
import time
import timeit
from typing import Any

import numpy as np

import mhc_np
from mhc_np import LayerParams
from mhc_np.arrays import Array
from mhc_np.checks import check_integer
from mhc_np.ops.backends import select_backend

STREAMS, WIDTH, CONVENTION = 4, 4096, "deepseek_v4"
TOLERANCE = 1e-5  # float32 rounding leaves about 1e-6
_BLAS_SPIN = 0.3  # seconds to wait before timing: BLAS threads spin for a while after a call
# The step of the central difference: small beside the inputs, and far above float64's rounding.
_RELATIVE_STEP = 1e-7
RESULTS = "x_next", "grad_x", "grad_weight", "grad_bias", "grad_scale"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="run, check and time one layer",
        description="Run a layer of DeepSeek-V4's size forward and backward on the Numba kernels, "
        "or without Numba on the reference, check it and time it. Exits 1 if a check fails.",
    )
    parser.add_argument("--tokens", type=int, default=1024, help="default: %(default)s")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    tokens = check_integer("--tokens", args.tokens, minimum=1)
    rng = np.random.default_rng(0)
    x, grad = rng.standard_normal((2, tokens, STREAMS, WIDTH), np.float32)
    logits = STREAMS * (STREAMS + 2)
    params = LayerParams(
        0.02 * rng.standard_normal((logits, STREAMS * WIDTH), np.float32),
        2 * rng.standard_normal(logits, np.float32),
        np.array([0.5, 0.2, 1.0], np.float32),
    )
    print(f"One {CONVENTION} layer: {tokens} tokens, {STREAMS} streams of width {WIDTH}, float32.")
    backend = _choose_backend()
    got = _forward_and_backward(x, params, grad, backend)

    _print_matrix(mhc_np.layer_pre(x, params, convention=CONVENTION, backend=backend)[1].res[0])

    print("\nDistance from the float64 reference, relative to the largest entry:")
    want = _forward_and_backward(x.astype(np.float64), params, grad, "numpy")
    passed = [
        _report(name, np.abs(a - b).max() / np.abs(b).max())
        for name, a, b in zip(RESULTS, got, want, strict=True)
    ]
    print("\nThe gradients against central differences along a random direction:")
    passed.append(_report("all inputs", _gradient_error(x, params, grad, got[1:], rng)))

    reference = _seconds(x, params, grad, "numpy")
    print(f"\nForward and backward: NumPy reference {reference * 1e3:.1f} ms.")
    if backend == "numba":
        kernels, threads = _seconds(x, params, grad, backend), mhc_np.get_num_threads()
        speed_up = f"Speed-up: {reference / kernels:.1f}x."
        print(f"Kernels {kernels * 1e3:.1f} ms (threads: {threads}). {speed_up}")
    print("All checks passed." if all(passed) else "A check FAILED.")
    return 0 if all(passed) else 1


def _choose_backend() -> str:
    """Choose the kernels, unless they are switched off or cannot load, and say which runs."""
    if mhc_np.get_backend() == "numpy":
        print("On the NumPy reference, as MHC_NP_BACKEND or set_backend asks.")
        return "numpy"
    try:
        select_backend("numba", np.empty(0), wants_kernels=True)
    except ImportError as error:
        print(f"On the NumPy reference, since the kernels cannot run: {error}")
        return "numpy"
    print("Compiling the kernels, or loading them if they are cached.", flush=True)
    return "numba"


def _forward_and_backward(x: Array, params: LayerParams, grad: Array, backend: str) -> list[Any]:
    """Run one layer around an identity sublayer, and return the arrays that `RESULTS` names."""

    def identity_vjp(u: Array) -> Any:
        return u, lambda grad_y: (grad_y, None)

    x_next, pullback = mhc_np.layer_vjp(
        x, params, identity_vjp, convention=CONVENTION, backend=backend
    )
    grad_x, grad_params, _ = pullback(grad)
    return [x_next, grad_x, *grad_params]


def _gradient_error(
    x: Array, params: LayerParams, grad: Array, gradients: list[Array], rng: np.random.Generator
) -> float:
    """The relative error of the gradients' slope in a random direction, by a central difference."""
    inputs: list[Any] = [x, *params]
    # Scaled so that each input contributes about equally to the slope.
    directions = [rng.standard_normal(g.shape) / np.linalg.norm(g) for g in gradients]

    def loss(step: float) -> float:
        streams, *moved = (a + step * d for a, d in zip(inputs, directions, strict=True))
        x_next = mhc_np.layer(
            streams, LayerParams(*moved), lambda u: u, convention=CONVENTION, backend="numpy"
        )
        return float(np.vdot(x_next, grad))

    # The directions were divided by these norms, so no entry moves by much more than this share.
    step = _RELATIVE_STEP * min(float(np.linalg.norm(g)) for g in gradients)
    slopes = [np.vdot(g, d) for g, d in zip(gradients, directions, strict=True)]
    numerical = (loss(step) - loss(-step)) / (2 * step)
    return abs(sum(slopes) - numerical) / sum(map(abs, slopes))


def _seconds(x: Array, params: LayerParams, grad: Array, backend: str) -> float:
    time.sleep(_BLAS_SPIN)
    return min(timeit.repeat(lambda: _forward_and_backward(x, params, grad, backend), number=1))


def _print_matrix(h_res: Array) -> None:
    def line(values: Array) -> str:
        return "".join(f"{value:8.4f}" for value in values)

    print("\nh_res of the first token. Twenty iterations need not bring its rows to 1.")
    for row in h_res:
        print(f"{line(row)}  | sum {row.sum():.4f}")
    print(f"{line(h_res.sum(0))}  column sums")


def _report(name: str, error: float) -> bool:
    """Print one error, and return True if it is within `TOLERANCE`."""
    passed = bool(error <= TOLERANCE)
    print(f"  {name:12} {error:.1e}  {'ok' if passed else f'FAILED: the limit is {TOLERANCE}'}")
    return passed
