"""float32 ports of the relatives, with switches for their known slips. No mhc_np here."""

import numpy as np

F32 = np.float32


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


class RelativePort:
    """With `rounds`, every tensor on the way is held in the streams' type, as in transformers."""

    def __init__(self, bug="", rounds=False):
        self.bug, self.rounds = bug, rounds

    def held(self, array, like):
        return array.astype(like.dtype).astype(F32) if self.rounds else array

    def normed(self, x):
        axes = (1, 2) if self.bug == "one_norm" else 2
        eps = 1e-5 if self.bug == "model_eps" else 1e-6
        wide = x.astype(F32)
        return self.held(wide / np.sqrt((wide * wide).mean(axes, keepdims=True) + eps), x)

    def gated_pre(self, x, norm_weight, down, up, inject):
        tokens, n, width = x.shape
        gain = norm_weight if self.bug == "w_for_1_plus_w" else 1 + norm_weight
        v = self.held(self.normed(x).reshape(tokens, n * width) * gain, x)
        z_low = self.held(v @ down.T, x) / (1 if self.bug == "low_not_divided" else n)
        low = self.held(z_low * sigmoid(z_low), x)
        gates = self.held(sigmoid(self.held(low @ up.T, x)), x).reshape(x.shape)
        gated = self.held(gates * (x.astype(F32) if self.bug == "raw" else v.reshape(x.shape)), x)
        u = gated.sum(1) if self.bug == "sum" else gated.mean(1)
        z_post = self.held(v @ inject.T, x) / (1 if self.bug == "inject_not_divided" else n)
        return u.astype(x.dtype), self.held(2 * sigmoid(z_post), x)

    def attend_history(self, history, query, norm_weight):
        states = history.swapaxes(0, 1)
        normed, raw = self.normed(states), states.astype(F32)
        direction = query if self.bug == "no_weight" else query * norm_weight
        scores = self.held((raw if self.bug == "raw" else normed) @ direction, history)
        if self.bug == "scaled":
            scores = scores / F32(np.sqrt(len(query)))
        p = np.exp(scores - scores.max(1, keepdims=True))
        p = self.held(p / p.sum(1, keepdims=True), history)
        u = (p[:, :, None] * (normed if self.bug == "mixes_normed" else raw)).sum(1)
        return u.astype(history.dtype)

    def tanh_pre(self, x, weight, bias, scale):
        z = self.held(weight @ self.normed(x).mT, x)
        t = self.held(z if self.bug == "no_tanh" else np.tanh(z), x)
        h = self.held(scale[np.minimum(np.arange(len(bias)), 2), None] * t + bias, x)
        u = (h[:, 0, :, None] * x.astype(F32)).sum(1)
        return u.astype(x.dtype), h[:, 1], h[:, 2:].mT if self.bug == "transposed" else h[:, 2:]
