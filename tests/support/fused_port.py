"""The fused ops as inference engines run them, with switches. It must not import mhc_np."""

import numpy as np

from support.ports import F32, NumpyPort


class FusedPort(NumpyPort):
    """`rounds` names the places at which it rounds to the streams' type."""

    def __init__(self, convention, bug="", rounds=(), output_eps=1e-5, parts=1):
        super().__init__(convention, bug, rounds=rounds, output_eps=output_eps, parts=parts)

    def held(self, place, array, like):
        return array.astype(like.dtype).astype(F32) if place in self.rounds else array

    def projection(self, x, weight, norm_weight=None):
        v = x.astype(F32).reshape(len(x), weight.shape[1])
        gain = (
            np.ones_like(weight[0]) if norm_weight is None or self.bug == "no_gain" else norm_weight
        )
        pieces = np.array_split(np.arange(v.shape[1]), self.parts)
        if self.bug == "lost_part":
            pieces = [np.arange(v.shape[1])[np.arange(v.shape[1]) + 0.5 < 0.75 * v.shape[1]]]
        dots = np.array([(v * gain)[:, k] @ weight[:, k].T for k in pieces])
        return dots, np.array([(v[:, k] ** 2).sum(1) for k in pieces])

    def second_half(self, x, like, dots, squares, bias, scale, output_weight):
        r = np.sqrt(squares[:, None] / F32(x.shape[1] * x.shape[2]) + F32(self.norm_eps))
        h_pre, h_post, h_res = self.split_sinkhorn(dots / r, bias, scale, x.shape[1])
        u = (h_pre[:, None] @ x.astype(F32))[:, 0]
        if output_weight is not None and self.bug != "no_output_norm":
            squares = self.held("statistic", u, like) ** 2
            mean = squares.sum(1) if self.bug == "sum_for_mean" else squares.mean(1)
            u = self.held("product", u, like) / np.sqrt(mean + F32(self.output_eps))[:, None]
            u = self.held("normed", u, like) * (
                1 if self.bug == "no_output_gain" else output_weight.astype(F32)
            )
        return u.astype(like.dtype), h_post, h_res

    def pre_from_projection(self, x, dots, squares, bias, scale, output_weight=None):
        return self.second_half(x, x, dots, squares, bias, scale, output_weight)

    def post_pre(self, x, y, h_post, h_res, weight, bias, scale, *extras):
        """With no extra inputs, with the output norm's weight, or with all three."""
        norm_weight, y_bias, output_weight = (None,) * (3 - len(extras)) + extras
        y = y.astype(F32) + (0 if y_bias is None or self.bug == "no_y_bias" else y_bias)
        exact = self.layer_post(x.astype(F32), y, h_post, h_res)
        stored = x_next = exact.astype(x.dtype)
        projected = x if self.bug == "old_streams" else exact if "late" in self.rounds else stored
        dots, squares = (parts.sum(0) for parts in self.projection(projected, weight, norm_weight))
        read = x if self.bug == "old_streams" else exact if "later" in self.rounds else stored
        return x_next, *self.second_half(read, x, dots, squares, bias, scale, output_weight)
