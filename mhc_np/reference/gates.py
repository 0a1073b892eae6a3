"""The two gates (Eq. 8): how much of each stream is read, and how much is written to each."""

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.reference import Step


def pre_gate(z_pre: Array, convention: Convention) -> Array:
    return sigmoid(z_pre) + convention.pre_eps


def pre_gate_backward(grad: Array, z_pre: Array, convention: Convention) -> Array:
    return grad * sigmoid_slope(z_pre)


def post_gate(z_post: Array, convention: Convention) -> Array:
    return convention.post_scale * sigmoid(z_post) + convention.post_eps


def post_gate_backward(grad: Array, z_post: Array, convention: Convention) -> Array:
    return grad * convention.post_scale * sigmoid_slope(z_post)


def sigmoid(z: Array) -> Array:
    """1 / (1 + exp(−z)). It is NaN for +inf, which is not a valid logit."""
    small = np.where(z == np.inf, np.nan, np.exp(-np.abs(z)))  # never overflows
    return np.where(z >= 0, 1, small) / (1 + small)


def sigmoid_slope(z: Array) -> Array:
    """The derivative of `sigmoid`."""
    small = np.where(z == np.inf, np.nan, np.exp(-np.abs(z)))
    return (1 / (1 + small)) * (small / (1 + small))  # s·(1 − s) would round to 0 for large z


PRE_GATE = Step(("z_pre",), "h_pre", pre_gate, pre_gate_backward)
POST_GATE = Step(("z_post",), "h_post", post_gate, post_gate_backward)
