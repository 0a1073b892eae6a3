"""Sinkhorn for any size and any logits: the reference's algorithm, one matrix at a time.

It runs on the matrices that have a nonzero entry in `redo`. `matrices` and `divisors` are scratch
arrays of float64. `matrices` holds two n × n matrices, or three for the backward pass. `divisors`
has a row of n for each step that must be kept (the first, or all for the backward pass), and two
more to work in.
"""

import math

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import is_set
from mhc_np.kernels.sinkhorn.rules import Rules
from mhc_np.reference.float_range import LARGEST_EXPONENT


@Kernel
def forward(
    out: Array,
    redo: Array,
    matrices: Array,
    divisors: Array,
    z: Array,
    offset: int,
    rules: Rules,
    halt: Array,
) -> None:
    """Write each marked matrix's result to its row of `out`."""
    log_p, n = matrices[0], matrices.shape[1]
    for t in range(len(z)):
        if redo[0, t]:
            defined = _iterate(log_p, matrices[1], divisors, z[t, offset:], rules, halt)
            for i in range(n):
                for j in range(n):
                    out[t, _entry(i, j, n, rules)] = math.exp(log_p[i, j]) if defined else math.nan


@Kernel
def backward(
    out: Array,
    redo: Array,
    matrices: Array,
    divisors: Array,
    grad: Array,
    z: Array,
    offset: int,
    rules: Rules,
    halt: Array,
) -> None:
    """Write each marked matrix's gradient: iterate again, and then go back step by step."""
    log_p, shifted, g, n = matrices[0], matrices[1], matrices[2], matrices.shape[1]
    sums, logs = divisors[-1], divisors[-2]
    for t in range(len(z)):
        if not redo[0, t]:
            continue
        defined = _iterate(log_p, shifted, divisors, z[t, offset:], rules, halt)
        for i in range(n):
            for j in range(n):
                g[i, j] = grad[t, _entry(i, j, n, rules)] * math.exp(log_p[i, j])

        for step in range(2 * rules.iterations - 1, 0, -1):
            if is_set(halt):
                return
            for line in range(n):
                sums[line], logs[line] = 0.0, math.log(divisors[step, line])
            for i in range(n):
                for j in range(n):
                    sums[j if step % 2 else i] += g[i, j]
            for i in range(n):
                for j in range(n):
                    line = j if step % 2 else i
                    if divisors[step, line] > rules.floor:
                        g[i, j] -= math.exp(log_p[i, j]) * sums[line]
                    log_p[i, j] += logs[line]

        for i in range(n):
            _first_normalisation_backward(g[i], shifted[i], divisors[0, i], rules)
            if rules.shifts_rows:
                _shift_backward(g[i : i + 1], shifted[i : i + 1])
        if rules.shifts_matrix:
            _shift_backward(g, shifted)
        for i in range(n):
            for j in range(n):
                out[t, offset + _entry(i, j, n, rules)] = g[i, j] if defined else math.nan


@helper
def _iterate(
    log_p: Array, shifted: Array, divisors: Array, z: Array, rules: Rules, halt: Array
) -> bool:
    """Run Sinkhorn on one matrix, filling `log_p`, `shifted` and `divisors`.

    Returns False if the result has NaN, or if `halt` was set.
    """
    n = len(log_p)
    _first_normalisation(log_p, shifted, divisors, z, rules)
    logs = divisors[-1]
    for step in range(1, 2 * rules.iterations):
        if is_set(halt):
            return False
        sums = divisors[min(step, len(divisors) - 2)]
        for line in range(n):
            sums[line] = 0.0
        for i in range(n):
            for j in range(n):
                sums[j if step % 2 else i] += math.exp(log_p[i, j])
        for line in range(n):
            sums[line] = _guarded(sums[line], rules.add, rules.floor)
            logs[line] = math.log(sums[line])
        for i in range(n):
            for j in range(n):
                log_p[i, j] -= logs[j if step % 2 else i]

    defined = True
    for i in range(n):
        for j in range(n):
            defined &= not math.isnan(log_p[i, j])
    return defined


@helper
def _first_normalisation(
    log_p: Array, shifted: Array, divisors: Array, z: Array, rules: Rules
) -> None:
    """Shift the logits into `shifted`, and write the log of the normalised rows to `log_p`."""
    n = len(log_p)
    tops, logs = divisors[-2], divisors[-1]
    highest = -math.inf
    for i in range(n):
        tops[i] = -math.inf
        for j in range(n):
            tops[i] = max(tops[i], z[_entry(i, j, n, rules)])
        highest = max(highest, tops[i])
    for i in range(n):
        total = 0.0
        for j in range(n):
            logit = z[_entry(i, j, n, rules)]
            log_p[i, j] = shifted[i, j] = _shifted(logit, tops[i], highest, rules)
            total += math.exp(shifted[i, j])
        divisors[0, i] = _guarded(total, rules.first_add, rules.first_floor)
        logs[i] = math.log(divisors[0, i])

    if rules.entry_eps == 0 and rules.add == 0 and rules.floor == 0:
        for j in range(n):
            _shift_column(log_p, j, tops, z, rules)
    for i in range(n):
        for j in range(n):
            log_p[i, j] -= logs[i]
            if rules.entry_eps > 0:
                log_p[i, j] = math.log(math.exp(log_p[i, j]) + rules.entry_eps)


@helper
def _shifted(logit: float, row_max: float, matrix_max: float, rules: Rules) -> float:
    """Shift one logit as the rules say. With no shift, a row is only kept from overflowing."""
    if rules.shifts_rows:
        return logit - row_max
    if rules.shifts_matrix:
        return logit - matrix_max
    return logit - row_max + LARGEST_EXPONENT if row_max > LARGEST_EXPONENT else logit


@helper
def _shift_column(log_p: Array, j: int, tops: Array, z: Array, rules: Rules) -> None:
    """Write column j of the reference's `shift_rows_then_columns` to `log_p`."""
    n = len(log_p)
    rough = exact = -math.inf
    for i in range(n):
        rough = max(rough, z[_entry(i, j, n, rules)] * 0.5 - tops[i] * 0.5)
    for i in range(n):
        half, top = z[_entry(i, j, n, rules)] * 0.5, tops[i] * 0.5
        rounded = half - top
        subtracted = half - rounded
        lost = (half - (rounded + subtracted)) + (subtracted - top)
        log_p[i, j] = (rounded - rough) + (lost if math.isfinite(rounded) else 0.0)
        exact = max(exact, log_p[i, j])
    for i in range(n):
        log_p[i, j] = 2 * (log_p[i, j] - exact)


@helper
def _first_normalisation_backward(g: Array, shifted: Array, divisor: float, rules: Rules) -> None:
    """Take one row's gradient back through the added eps and the division, in place."""
    total = 0.0
    for j in range(len(g)):
        if rules.entry_eps > 0:
            p = math.exp(shifted[j]) / divisor
            g[j] *= p / (p + rules.entry_eps)
        total += g[j]
    for j in range(len(g)):
        if divisor > rules.first_floor:
            g[j] -= math.exp(shifted[j]) / divisor * total


@helper
def _shift_backward(g: Array, shifted: Array) -> None:
    """Take g back through the subtraction of these rows' one maximum. Ties share its gradient."""
    rows, n = g.shape
    total = maxima = 0.0
    for i in range(rows):
        for j in range(n):
            total += g[i, j]
            maxima += shifted[i, j] == 0
    for i in range(rows):
        for j in range(n):
            g[i, j] -= (shifted[i, j] == 0) / maxima * total


@helper
def _guarded(total: float, add: float, floor: float) -> float:
    """The divisor for a row or a column whose sum is `total`."""
    return floor if total < floor else total + add  # keeps NaN, which max would not


@helper
def _entry(i: int, j: int, n: int, rules: Rules) -> int:
    """The index of entry (i, j) in a flat matrix, which is transposed if columns go first."""
    return j * n + i if rules.columns_first else i * n + j
