"""The layer in plain loops over 60-digit numbers. It must not import mhc_np.

`rules` is any object with a convention's fields.
"""

import operator
import pickle
from itertools import permutations

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 60


def remembered(function):
    """The oracle is slow, and each backend asks it the same questions."""
    answers = {}

    def ask(*args):
        question = pickle.dumps(args)
        if question not in answers:
            answers[question] = function(*args)
        return answers[question].copy()

    return ask


def exact(array):
    return np.frompyfunc(lambda value: mp.mpf(float(value)), 1, 1)(array)


def rounded(values):
    return np.array(values, dtype=object).astype(np.float64)


def transposed(rows):
    return [list(column) for column in zip(*rows, strict=True)]


def normalise_rows(rows, guard, eps):
    guarded = {"none": lambda total, eps: total, "add": operator.add, "max": max}[guard]
    divisors = [guarded(mp.fsum(row), eps) for row in rows]
    return [[entry / d for entry in row] for row, d in zip(rows, divisors, strict=True)]


def clamped(values, limit):
    return [v if limit is None else mp.mpf(max(-limit, min(v, limit))) for v in values]


def birkhoff(z):
    """Newton's method on the factors of the rows and the columns, from Sinkhorn's."""
    n = len(z)
    logs = mp.matrix(2 * n, 1)

    def entries(logs):
        return [[mp.exp(z[i][j] + logs[i] + logs[n + j]) for j in range(n)] for i in range(n)]

    def objective(logs):
        return sum(map(sum, entries(logs))) - sum(logs)

    for i in range(n):
        logs[i] = -max(z[i])
    for _ in range(1000):
        p, hessian = entries(logs), mp.zeros(2 * n)
        sums = [*map(sum, p), *map(sum, transposed(p))]
        if max(abs(total - 1) for total in sums) < 1e-28:
            return p
        for k, total in enumerate(sums):
            hessian[k, k] = total + mp.mpf(10) ** -45
        for i, j in np.ndindex(n, n):
            hessian[i, n + j] = hessian[n + j, i] = p[i][j]
        step = mp.lu_solve(hessian, mp.matrix([1 - total for total in sums]))
        step /= max(1, max(map(abs, step)) / 5)
        while objective(logs + step) > objective(logs) + 1e-55:
            step /= 2
        logs += step
    raise AssertionError("no convergence")


def residual(z, n, rules):
    """From a list of res logits."""
    z = clamped(z, rules.res_clamp)
    if not isinstance(rules.residual, str):
        return exact(rules.residual.forward(rounded([z]), n)[0])
    if rules.residual == "identity":
        return [[mp.mpf(i == j) for j in range(n)] for i in range(n)]
    if rules.residual == "permutations":
        weights = dict(zip(sorted(permutations(range(n))), map(mp.exp, z), strict=True))
        total = sum(weights.values())
        return [
            [sum(w for p, w in weights.items() if p[i] == j) / total for j in range(n)]
            for i in range(n)
        ]
    rows = [z[i * n : (i + 1) * n] for i in range(n)]
    if rules.residual == "birkhoff":
        return birkhoff(rows)
    return rows if rules.residual == "unconstrained" else sinkhorn(rows, rules)


def sinkhorn(z, rules):
    z = [clamped(row, rules.res_clamp) for row in z]
    rows = z if rules.first == "row" else transposed(z)
    shifts = {"matrix_shift": max(map(max, rows)), "exp": 0}
    p = [[mp.exp(entry - shifts.get(rules.start, max(row))) for entry in row] for row in rows]
    for iteration in range(rules.iterations):
        if iteration == 0 and rules.start == "softmax":
            p = [[entry + rules.eps for entry in row] for row in normalise_rows(p, "none", 0)]
        else:
            p = normalise_rows(p, rules.guard, rules.eps)
        p = transposed(normalise_rows(transposed(p), rules.guard, rules.eps))
    return p if rules.first == "row" else transposed(p)


def sinkhorn_gradient(grad, z, rules):
    """By central differences, with a step far too small to leave an error in a float."""
    result, step = np.zeros(z.shape), mp.mpf(10) ** -25
    for index in zip(*np.nonzero(np.isfinite(z)), strict=True):
        losses = []
        for sign in (1, -1):
            moved = exact(z)
            moved[index] += sign * step
            losses.append((np.array(sinkhorn(moved, rules)) * exact(grad)).sum())
        result[index] = (losses[0] - losses[1]) / (2 * step)
    return result


def sigmoid(z):
    return 1 / (1 + mp.exp(-z))


def dot(a, b):
    return sum(left * right for left, right in zip(a, b, strict=True))


def logits(x, weight, bias, scale, rules):
    if weight is None:
        return list(bias)
    n, v = len(x), [value for stream in x for value in stream]
    mean_square = dot(v, v) / len(v)
    if rules.norm_eps_inside:
        r = mp.sqrt(mean_square + rules.norm_eps)
    else:
        r = mp.sqrt(mean_square) + rules.norm_eps
    parts = [0] * n + [1] * n + [2] * (len(bias) - 2 * n)
    return [scale[part] * dot(weight[k], v) / r + bias[k] for k, part in enumerate(parts)]


def token(x, weight, bias, scale, f, rules):
    """Every value of the layer, for one token."""
    n, z = len(x), logits(x, weight, bias, scale, rules)
    gates = [sigmoid(logit) for logit in clamped(z[: 2 * n], rules.gate_clamp)]
    h_pre = [gate + rules.pre_eps for gate in gates[:n]]
    h_post = [rules.post_scale * gate + rules.post_eps for gate in gates[n:]]
    h_res = residual(z[2 * n :], n, rules)
    applied = transposed(h_res) if rules.transpose else h_res
    channels = transposed(x)
    u = [dot(h_pre, channel) for channel in channels]
    x_next = [
        [dot(applied[i], channel) + h_post[i] * f(u[c]) for c, channel in enumerate(channels)]
        for i in range(n)
    ]
    values = {"z": z, "h_pre": h_pre, "h_post": h_post, "h_res": h_res, "u": u, "x_next": x_next}
    return {name: rounded(value) for name, value in values.items()}
