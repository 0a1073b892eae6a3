"""Sinkhorn for the small matrices that `sinkhorn_lanes` could not hold, also one to a SIMD lane.

Only the lanes with a 1 in `redo` are written. The steps are those of `kernels.sinkhorn.wide`.
"""

from typing import Any

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lanes, load, store
from mhc_np.kernels.cpu.tile.shuffles import lane_sum, load_matrices, store_matrices
from mhc_np.kernels.cpu.tile.workspace import carve
from mhc_np.kernels.sinkhorn.rules import Rules
from mhc_np.kernels.sinkhorn.steps import orient, total
from mhc_np.kernels.sinkhorn.wide import normalise, normalise_backward, start, start_backward, value
from mhc_np.kernels.tile.arithmetic import Tile, if_above


@Kernel
def forward(out: Array, redo: Array, z: Array, offset: int, n: int, rules: Rules) -> None:
    """Write each marked matrix's result to its row of `out`."""
    for t in range(0, len(z), lanes(z)):
        wanted = load(redo, (0, t), len(z) - t, 1, 1)
        if lane_sum(wanted)[0]:
            m, e, nan = _iterate(orient(load_matrices(z, (t, offset), n), rules), None, rules)
            result = orient(value(m, e) + nan, rules)
            store_matrices(out, (t, 0), if_above(wanted, 0, result, load_matrices(out, (t, 0), n)))


@Kernel
def backward(
    out: Array,
    redo: Array,
    scratch: Array,
    grad: Array,
    z: Array,
    offset: int,
    n: int,
    rules: Rules,
) -> None:
    """Write each marked matrix's gradient. `scratch` holds 2·iterations·n vectors."""
    divisors, _ = carve(scratch, z, 2 * rules.iterations, n)
    for t in range(0, len(z), lanes(z)):
        wanted = load(redo, (0, t), len(z) - t, 1, 1)
        if not lane_sum(wanted)[0]:
            continue
        logits = orient(load_matrices(z, (t, offset), n), rules)
        m, e, nan = _iterate(logits, divisors, rules)
        # g is the gradient of the iterate's logarithm. The iterate is m · 2^e.
        g = orient(load_matrices(grad, (t, 0), n), rules) * value(m, e) + nan
        for step in range(2 * rules.iterations - 1, 0, -1):
            g, m, e = normalise_backward(
                g.T, m.T, e.T, load(divisors, (step, 0), n * lanes(z), 1, n).T, rules
            )
        result = orient(start_backward(g.T, logits, rules), rules)
        kept = load_matrices(out, (t, offset), n)
        store_matrices(out, (t, offset), if_above(wanted, 0, result, kept))


@helper
def _iterate(logits: Tile, divisors: Any, rules: Rules) -> tuple[Tile, Tile, Tile]:
    """Run Sinkhorn on one vector of matrices. Each step's divisors go to `divisors`, if given.

    Returns the result's mantissas and exponents, and a tile that is NaN for an undefined matrix and
    0 for the others.
    """
    m, e, nan = start(logits, rules)
    for step in range(1, 2 * rules.iterations):  # each works on the transpose of the one before
        m, e, nan, divisor = normalise(m.T, e.T, nan, rules)
        if divisors is not None:
            store(divisors, (step, 0), divisors.shape[1], divisor.T)
    return m.T, e.T, total(nan)
