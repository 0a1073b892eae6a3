"""The package's own functions, with the verifier's signatures."""

import functools

import numpy as np

import mhc_np as m

WITHOUT_OWN_PORT = "split_sinkhorn_backward", "projection", "pre_from_projection"


def own_port(op, convention, backend, **options):
    k = {"convention": convention, "backend": backend}

    def pre_arguments(x, weight, bias, scale, previous_pre=None):
        return (x, m.LayerParams(weight, bias, scale)), k | {"previous_pre": previous_pre}

    def layer_pre(*inputs):
        args, keywords = pre_arguments(*inputs)
        u, h = m.layer_pre(*args, **keywords)
        logits = m.compute_logits(*args, **k)
        return {"u": u, "h_pre": h.pre, "h_post": h.post, "h_res": h.res, "logits": logits}

    def layer_pre_backward(grad_u, grad_post, grad_res, *inputs):
        args, keywords = pre_arguments(*inputs)
        grad_x, grads, *lagged = m.layer_pre_backward(
            (grad_u, (None, grad_post, grad_res)), *args, **keywords
        )
        return grad_x, *grads, *lagged

    def layer(x, y, *params):
        pre = layer_pre(x, *params)
        return pre["u"], m.layer_post(x, y, pre["h_post"], pre["h_res"], **k), pre["h_pre"]

    def layer_backward(grad_u, grad_x_next, x, y, *params):
        _, pullback = m.layer_vjp(x, params, lambda u: (y, lambda grad_y: (grad_u, grad_y)), **k)
        grad_x, grads, grad_y = pullback(grad_x_next)
        return grad_x, grad_y, *grads

    def split_sinkhorn(mixes, bias, scale):
        n = len(m.constrain(bias, **k).pre)
        scales = scale[np.minimum(np.arange(len(bias)) // n, 2)]
        return m.constrain(mixes.astype(bias.dtype) * scales + bias, **k)

    def post_pre(x, y, h_post, h_res, *params):
        x_next = m.layer_post(x, y, h_post, h_res, **k)
        pre = layer_pre(x_next, *params)
        return x_next, pre["u"], pre["h_post"], pre["h_res"], pre["h_pre"]

    def post_pre_backward(grad_x_next, grad_u, grad_post, grad_res, x, y, h_post, h_res, *params):
        x_next = m.layer_post(x, y, h_post, h_res, **k)
        grad_x, *grads = layer_pre_backward(grad_u, grad_post, grad_res, x_next, *params)
        return *m.layer_post_backward(grad_x_next + grad_x, x, y, h_post, h_res, **k), *grads

    def post_aggregate(x, y, h_post, h_res, h_pre):
        x_next = m.layer_post(x, y, h_post, h_res, **k)
        return x_next, m.aggregate(x_next, h_pre, backend=backend)

    def post_aggregate_backward(grad_x_next, grad_u, x, y, h_post, h_res, h_pre):
        x_next = m.layer_post(x, y, h_post, h_res, **k)
        grad_x, grad_pre = m.aggregate_backward(grad_u, x_next, h_pre, backend=backend)
        return *m.layer_post_backward(grad_x_next + grad_x, x, y, h_post, h_res, **k), grad_pre

    def head_backward(grad, x, *head):
        grad_x, grads = m.collapse_backward(grad, x, head, **k)
        return grad_x, *grads

    def gated_pre(x, *params):
        return m.relatives.gated_pre(x, params)

    def gated_pre_backward(grad_u, grad_post, x, *params):
        grad_x, grads = m.relatives.gated_pre_backward((grad_u, grad_post), x, params)
        return grad_x, *grads

    def tanh_pre(x, *params):
        u, h = m.relatives.tanh_pre(x, params)
        return u, h.post, h.res, h.pre

    def tanh_pre_backward(grad_u, grad_post, grad_res, x, *params):
        grad = grad_u, (None, grad_post, grad_res)
        grad_x, grads = m.relatives.tanh_pre_backward(grad, x, params)
        return grad_x, *grads

    if op.startswith("attend_history"):
        return functools.partial(getattr(m.relatives, op), **options)
    written_here = locals() | {"head": lambda x, *head: m.collapse(x, head, **k)}
    if op in written_here:
        return written_here[op]
    if op.startswith("project_"):
        keywords = options | ({"backend": backend} if "doubly" in op else {})
    else:
        keywords = {"backend": backend} if op.startswith("aggregate") else k
    return lambda *args: getattr(m, op)(*args, **keywords)
