"""Each error names the argument, what was expected and what came."""
# ruff: noqa: E501  (the table reads best with one case to a line)

import re

import numpy as np
import pytest

import mhc_np as m
from support.table import Inputs, tanh_vjp

_inputs = Inputs()
X, Y, P, Z = _inputs.x(), _inputs.y(), _inputs.params(), _inputs.logits(4, 4)
H = _inputs.coefficients(4)


def pull(f_vjp, grad=X):
    return m.layer_vjp(X, P, f_vjp)[1](grad)


CASES = [
    (lambda: m.sinkhorn(np.ones((2, 3))), ValueError, "logits", "square", "(2, 3)"),
    (lambda: m.sinkhorn(np.ones(3)), ValueError, "logits", "(..., n, n)", "(3,)"),
    (lambda: m.sinkhorn(np.ones((0, 0))), ValueError, "logits", "n >= 1", "(0, 0)"),
    (lambda: m.sinkhorn([[1, 2], [3]]), ValueError, "logits", "rectangular", "list"),
    (lambda: m.sinkhorn(Z + 0j), TypeError, "logits", "float32", "complex128"),
    (lambda: m.sinkhorn(Z > 0), TypeError, "logits", "float32", "bool"),
    (lambda: m.sinkhorn("text"), TypeError, "logits", "float32", "str"),
    (lambda: m.sinkhorn(None), TypeError, "logits", "array", "None"),
    (lambda: m.sinkhorn(np.ma.array(Z)), TypeError, "logits", "plain array", "masked"),
    (lambda: m.sinkhorn(Z, 0), ValueError, "iterations", "at least 1", "0"),
    (lambda: m.sinkhorn(Z, 2.0), TypeError, "iterations", "integer", "2.0"),
    (lambda: m.sinkhorn(Z, True), TypeError, "iterations", "integer", "True"),
    (lambda: m.sinkhorn(Z, convention="v4"), ValueError, "convention", "deepseek_v4", "'v4'"),
    (lambda: m.sinkhorn(Z, convention=None), TypeError, "convention", "Convention", "None"),
    (lambda: m.sinkhorn(Z, backend="gpu"), ValueError, "backend", "'numba'", "'gpu'"),
    (lambda: m.sinkhorn(Z, backend=None), TypeError, "backend", "'auto'", "None"),
    (lambda: m.sinkhorn_backward(Z[0], Z), ValueError, "grad", "(3, 4, 4)", "(4, 4)"),
    (lambda: m.constrain(np.ones(16)), ValueError, "logits", "n² + 2n", "(16,)"),
    (lambda: m.constrain(1.0), ValueError, "logits", "n² + 2n", "()"),
    (lambda: m.constrain_backward(H, np.ones(24)), TypeError, "grad", "(pre, post, res)", "ndarray"),
    (lambda: m.constrain_backward((H, H, H), np.ones((3, 24))), ValueError, "grad.res", "4, 4)", "4)"),
    (lambda: m.compute_logits(Y[0], P), ValueError, "x", "(..., n, C)", "(5,)"),
    (lambda: m.compute_logits(X[..., :0], P), ValueError, "x", "C >= 1", "(3, 4, 0)"),
    (lambda: m.compute_logits(X, P._asdict()), TypeError, "params", "(weight, bias", "dict"),
    (lambda: m.compute_logits(X, P[:2]), TypeError, "params", "(weight, bias", "2 items"),
    (lambda: m.compute_logits(X[:, :3], P), ValueError, "params.bias", "(15,)", "(24,)"),
    (lambda: m.layer_pre(X, (P.weight.T, *P[1:])), ValueError, "params.weight", "(24, 20)", "(20, 24)"),
    (lambda: m.layer_pre(X, (*P[:2], 0.01)), ValueError, "params.scale", "(3,)", "()"),
    (lambda: m.layer_pre(X, (*P[:2], None)), TypeError, "params.scale", "array", "None"),
    (lambda: m.layer_pre(X, (None, *P[1:])), TypeError, "params.weight", "array", "None"),
    (lambda: m.compute_logits_backward(H, X, P), ValueError, "grad", "(3, 24)", "(3, 4)"),
    (lambda: m.aggregate(X, H[:, :1]), ValueError, "h_pre", "(3, 4)", "(3, 1)"),
    (lambda: m.aggregate(X, H[:2]), ValueError, "h_pre", "broadcast", "(2, 4)"),
    (lambda: m.aggregate(X[0], H), ValueError, "h_pre", "(4,)", "(3, 4)"),
    (lambda: m.aggregate_backward(X, X, H), ValueError, "grad", "(3, 5)", "(3, 4, 5)"),
    (lambda: m.layer_post(X, Y[0], H, Z), ValueError, "y", "(3, 5)", "(5,)"),
    (lambda: m.layer_post(X, Y, H[..., None], Z), ValueError, "h_post", "(3, 4)", "(3, 4, 1)"),
    (lambda: m.layer_post(X, Y, H, H), ValueError, "h_res", "(3, 4, 4)", "(3, 4)"),
    (lambda: m.layer_post_backward(Y, X, Y, H, Z), ValueError, "grad", "(3, 4, 5)", "(3, 5)"),
    (lambda: m.layer_pre_backward(Y, X, P), TypeError, "grad", "(grad_u, grad_m", "ndarray"),
    (lambda: m.layer_pre(X, P, previous_pre=H), ValueError, "previous_pre", "no pre_lag", "ndarray"),
    (lambda: m.layer_pre(X, P, convention="deepseek_v41"), ValueError, "previous_pre", "h_pre", "None"),
    (lambda: m.layer(X, P, abs, convention="deepseek_v41"), ValueError, "convention", "lag", "stack"),
    (lambda: m.layer_vjp(X, P, tanh_vjp, convention="deepseek_v41"), ValueError, "convention", "lag", "stack"),
    (lambda: m.layer(X, P, Y), TypeError, "f", "function", "ndarray"),
    (lambda: m.layer(X, P, lambda u: u[:, :2]), ValueError, "f(u)", "(3, 5)", "(3, 2)"),
    (lambda: pull(np.tanh), TypeError, "f_vjp(u)", "(y, f_pullback)", "ndarray"),
    (lambda: pull(lambda u: (u, None)), TypeError, "f_vjp(u)[1]", "function", "None"),
    (lambda: pull(lambda u: (u, abs)), TypeError, "the pullback of f_vjp", "(grad_u, a", "ndarray"),
    (lambda: pull(lambda u: (u, lambda g: (g.T, 0))), ValueError, "grad_u of f_vjp", "(3, 5)", "(5, 3)"),
    (lambda: pull(tanh_vjp, Y), ValueError, "grad_x_next", "(3, 4, 5)", "(3, 5)"),
    (lambda: m.Convention(first="rows"), ValueError, "first", "'row'", "'rows'"),
    (lambda: m.Convention(eps=-1), ValueError, "eps", "at least 0", "-1"),
    (lambda: m.Convention(norm_eps=np.nan), ValueError, "norm_eps", "finite", "nan"),
    (lambda: m.Convention(pre_eps="1e-6"), TypeError, "pre_eps", "number", "'1e-6'"),
    (lambda: m.Convention(transpose="no"), TypeError, "transpose", "True or False", "'no'"),
    (lambda: m.LayerParams.static(H, H, Z), ValueError, "pre", "(n,)", "(3, 4)"),
    (lambda: m.LayerParams.static(H[0], H[0], Z), ValueError, "res", "(4, 4)", "(3, 4, 4)"),
    (lambda: m.init_params(0, 8), ValueError, "n", "at least 1", "0"),
    (lambda: m.init_params(4, 8.0), TypeError, "width", "integer", "8.0"),
    (lambda: m.init_params(4, 8, dtype=int), TypeError, "dtype", "float", "int64"),
    (lambda: m.init_params(4, 8, rng="seed"), TypeError, "rng", "Generator", "'seed'"),
    (lambda: m.set_num_threads(0), ValueError, "k", "at least 1", "0"),
    (lambda: m.project_simplex(H, 0), ValueError, "temperature", "above 0", "0"),
    (lambda: m.project_simplex(H, np.inf), ValueError, "temperature", "finite", "inf"),
    (lambda: m.project_simplex(H, method="clamp"), ValueError, "method", "'softmax'", "'clamp'"),
    (lambda: m.project_simplex(H[:, :0]), ValueError, "logits", "H >= 1", "(3, 0)"),
    (lambda: m.project_simplex_backward(H[0], H), ValueError, "grad", "(3, 4)", "(4,)"),
    (lambda: m.project_identity_preserving(H, 1.5), ValueError, "epsilon", "[0, 1]", "1.5"),
    (lambda: m.project_identity_preserving(H, -0.1), ValueError, "epsilon", "[0, 1]", "-0.1"),
    (lambda: m.project_identity_preserving(H, 0.1, -1), ValueError, "temperature", "above 0", "-1"),
    (lambda: m.project_doubly_stochastic(H), ValueError, "logits", "square", "(3, 4)"),
    (lambda: m.project_doubly_stochastic(Z.T), ValueError, "logits", "square", "(4, 4, 3); for logits of shape (C, C, H), use project_matrix_mixing"),
    (lambda: m.project_birkhoff_backward(Z.T, Z.T), ValueError, "logits", "square", "project_matrix_mixing"),
    (lambda: m.project_doubly_stochastic(Z, 0), ValueError, "iterations", "at least 1", "0"),
    (lambda: m.project_doubly_stochastic(Z, None), TypeError, "iterations", "integer", "None"),
    (lambda: m.project_matrix_mixing(Z), ValueError, "logits", "(C, C, H)", "(3, 4, 4)"),
    (lambda: m.project_matrix_mixing(np.ones((2, 2, 0))), ValueError, "logits", "H >= 1", "(2, 2, 0)"),
    (lambda: m.mix_history([Y, Y[:2]], [1, 1]), ValueError, "history[1]", "(3, 5)", "(2, 5)"),
    (lambda: m.mix_history([], []), ValueError, "history", "at least one", "none"),
    (lambda: m.mix_history(1.0, [1]), ValueError, "history", "sequence", "()"),
    (lambda: m.mix_history([Y, Y], H), ValueError, "weights", "(2,), or (..., 2) after the first axes of the states' shape (3, 5)", "(3, 4)"),
    (lambda: m.mix_history([Y], np.ones((5, 1))), ValueError, "weights", "first axes", "(5, 1)"),
    (lambda: m.mix_history([Y], 1.0), ValueError, "weights", "(1,)", "()"),
    (lambda: m.mix_history_matrix([Y], Z), ValueError, "weights", "(5, 5, 1)", "(3, 4, 4)"),
    (lambda: m.mix_history_matrix([Y[:, :0]], Z), ValueError, "history", "C >= 1", "(3, 0)"),
    (lambda: m.history_skip(Y, [H], [0]), ValueError, "history[0]", "that of x", "(3, 4)"),
    (lambda: m.history_skip(Y, [Y], H.T), ValueError, "logits", "(H,)", "(4, 3)"),
    (lambda: m.history_skip(Y, [], [0], constraint="sum"), ValueError, "constraint", "'identity'", "'sum'"),
    (lambda: m.history_skip(Y, [], [0], temperature=0), ValueError, "temperature", "above 0", "0"),
    (lambda: m.history_skip(Y, [], Z.T, constraint="matrix"), ValueError, "logits", "(C, C, H)", "(4, 4, 3)"),
    (lambda: m.history_skip(H, [], Z.T, constraint="matrix", method="softmax"), ValueError, "method", "None", "'softmax'"),
    (lambda: m.history_skip(H, [], Z.T, constraint="matrix", iterations=0), ValueError, "iterations", "at least 1", "0"),
    (lambda: m.expand(Y, 0), ValueError, "n", "at least 1", "0"),
    (lambda: m.expand(1.0, 4), ValueError, "h", "(..., C)", "()"),
    (lambda: m.collapse(X, convention="deepseek_v4"), ValueError, "head", "HeadParams", "None"),
    (lambda: m.collapse(X, _inputs.head()), ValueError, "head", "'sum'", "HeadParams"),
    (lambda: m.collapse(X, P, convention="deepseek_v4"), ValueError, "head.weight", "(4, 20)", "(24, 20)"),
    (lambda: m.collapse(X, convention="deepseek_v41"), ValueError, "convention", "'sum'", "aggregate"),
    (lambda: m.stack(Y, [], []), ValueError, "layers", "at least one", "none"),
    (lambda: m.stack(Y, P, [abs]), TypeError, "layers", "list of LayerParams", "LayerParams"),
    (lambda: m.stack(Y, [P], abs), TypeError, "fs", "list of functions", "function"),
    (lambda: m.stack(Y, [P, P], [abs]), ValueError, "fs", "2, one for each layer", "1"),
    (lambda: m.stack(Y, [P, m.init_params(4, 6)], [abs] * 2), ValueError, "layers[1].weight", "20)", "24)"),
    (lambda: m.stack(Y, [P, P], [abs, np.transpose]), ValueError, "fs[1](u)", "(3, 5)", "(5, 3)"),
    (lambda: m.stack_vjp(Y, [P], [tanh_vjp], recompute=0), ValueError, "recompute", "at least 1", "0"),
    (lambda: m.stack_vjp(Y, [P], [tanh_vjp], recompute="all"), ValueError, "recompute", "'auto'", "'all'"),
]  # fmt: skip


@pytest.mark.parametrize(("call", "error", "name", "expected", "got"), CASES)
def test_bad_input_is_named(call, error, name, expected, got):
    name, expected, got = map(re.escape, (name, expected, got))
    with pytest.raises(error, match=f"^{name}: expected .*{expected}.* got .*{got}"):
        call()
