"""Train a character-level language model with plain residuals, Hyper-Connections, and mHC.

    python docs/examples/train_char_lm.py --plot training.png

The text is Python's own help topics. The model needs NumPy and mhc_np; the plot, matplotlib.
"""

import argparse
import importlib.util
import sys
import time
from pydoc_data.topics import topics

import numpy as np

import mhc_np
from mhc_np import diagnostics, relatives

SUBLAYERS, STREAMS, WIDTH, HIDDEN = 24, 4, 48, 64
BATCH, LENGTH = 12, 32
BACKEND = "numba"  # "auto" would run calls this small in NumPy, which is slow for so many
RULES = {  # add a Convention to train another constraint, your own included
    "residual": None,
    "HC": "original",
    "mHC": mhc_np.Convention(exit="mean"),
}


def rms_norm(u):
    r = np.sqrt((u * u).mean(-1, keepdims=True) + 1e-6)
    v = u / r
    return v, lambda grad: (grad - v * (grad * v).mean(-1, keepdims=True)) / r


def linear(x, weight):
    rows = x.reshape(-1, len(weight))

    def pullback(grad):
        grad = grad.reshape(len(rows), -1)
        return (grad @ weight.T).reshape(x.shape), rows.T @ grad

    return (rows @ weight).reshape(*x.shape[:-1], -1), pullback


def sublayer(weights, distance):
    """An MLP on each character and the one `distance` before it, in the form of an f_vjp."""

    def f_vjp(u):
        v, norm_back = rms_norm(u)
        earlier = np.zeros_like(v)
        earlier[:, distance:] = v[:, :-distance]
        hidden, in_back = linear(np.concatenate([v, earlier], -1), weights[0])
        y, out_back = linear(np.maximum(hidden, 0), weights[1])

        def pullback(grad_y):
            grad_hidden, grad_out = out_back(grad_y)
            grad_pair, grad_in = in_back(grad_hidden * (hidden > 0))
            grad_v = grad_pair[..., :WIDTH].copy()
            grad_v[:, :-distance] += grad_pair[:, distance:, WIDTH:]
            return norm_back(grad_v), [grad_in, grad_out]

        return y, pullback

    return f_vjp


def residual_vjp(h, f_vjps):
    """The plain network, h + f(h), with the interface of `stack_vjp`."""
    pullbacks = []
    for f_vjp in f_vjps:
        y, f_pullback = f_vjp(h)
        h = h + y
        pullbacks.append(f_pullback)

    def pullback(grad):
        grads = []
        for f_pullback in reversed(pullbacks):
            grad_u, grad_weights = f_pullback(grad)
            grad = grad + grad_u
            grads.insert(0, grad_weights)
        return grad, [], grads, None

    return h, pullback


def original_params(index):
    """Hyper-Connections start as a plain network, whose layers read the streams in turn."""
    identity = np.eye(STREAMS, dtype=np.float32)
    bias = np.vstack([identity[index % STREAMS], np.ones(STREAMS, np.float32), identity])
    weight, scale = np.zeros((STREAMS + 2, WIDTH), np.float32), np.full(3, 0.01, np.float32)
    return relatives.TanhParams(weight, bias, scale)


def original_vjp(h, layers, f_vjps):
    """A stack of the original Hyper-Connections: the results of `stack_vjp`, and each h_res."""
    x, saved = mhc_np.expand(h, STREAMS), []
    for params, f_vjp in zip(layers, f_vjps, strict=True):
        u, mappings = relatives.tanh_pre(x, params)
        y, f_pullback = f_vjp(u)
        saved.append((x, params, y, mappings, f_pullback))
        x = mhc_np.layer_post(x, y, mappings.post, mappings.res, backend=BACKEND)

    def pullback(grad):
        grad_x, grad_layers, grads = mhc_np.expand(grad / STREAMS, STREAMS), [], []
        for x, params, y, mappings, f_pullback in reversed(saved):
            grad_x, grad_y, grad_post, grad_res = mhc_np.layer_post_backward(
                grad_x, x, y, mappings.post, mappings.res, backend=BACKEND
            )
            grad_u, grad_weights = f_pullback(grad_y)
            grad_mappings = None, grad_post, grad_res
            more, grad_params = relatives.tanh_pre_backward((grad_u, grad_mappings), x, params)
            grad_x += more
            grad_layers.insert(0, grad_params)
            grads.insert(0, grad_weights)
        return grad_x.sum(-2), grad_layers, grads, None

    return x.mean(-2), pullback, [mappings.res for *_, mappings, _ in saved]


class Model:
    def __init__(self, rules, vocabulary, seed):
        rng = np.random.default_rng(seed)

        def matrix(rows, columns, deviation):
            return deviation * rng.standard_normal((rows, columns), np.float32)

        self.rules = rules
        self.embedding, self.readout = matrix(vocabulary, WIDTH, 1), matrix(WIDTH, vocabulary, 0.02)
        self.weights = [
            [
                matrix(2 * WIDTH, HIDDEN, WIDTH**-0.5),
                matrix(HIDDEN, WIDTH, (HIDDEN * SUBLAYERS) ** -0.5),
            ]
            for _ in range(SUBLAYERS)
        ]
        self.f_vjps = [sublayer(w, 2 ** (k % 3)) for k, w in enumerate(self.weights)]
        if rules is None:
            self.layers = []
        elif rules == "original":
            self.layers = [original_params(k) for k in range(SUBLAYERS)]
        else:
            self.layers = [
                mhc_np.init_params(STREAMS, WIDTH, layer_index=k, rng=rng, convention=rules)
                for k in range(SUBLAYERS)
            ]
        self.arrays = flatten(self.embedding, self.readout, self.weights, self.layers)

    def loss_vjp(self, characters):
        """The cross-entropy of each next character, and a function that gives its gradients."""
        inputs, targets = characters[:, :-1], characters[:, 1:]
        h = self.embedding[inputs]
        if self.rules is None:
            h, stack_back = residual_vjp(h, self.f_vjps)
        elif self.rules == "original":
            h, stack_back, _ = original_vjp(h, self.layers, self.f_vjps)
        else:
            h, stack_back = mhc_np.stack_vjp(
                h, self.layers, self.f_vjps, convention=self.rules, backend=BACKEND
            )
        v, norm_back = rms_norm(h)
        logits, readout_back = linear(v, self.readout)
        logits -= logits.max(-1, keepdims=True)
        log_p = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        wanted = np.eye(len(self.embedding), dtype=log_p.dtype)[targets]

        def gradients():
            grad_v, grad_readout = readout_back((np.exp(log_p) - wanted) / targets.size)
            grad_h, grad_layers, grad_weights, _ = stack_back(norm_back(grad_v))
            grad_embedding = np.zeros_like(self.embedding)
            np.add.at(grad_embedding, inputs, grad_h)
            return flatten(grad_embedding, grad_readout, grad_weights, grad_layers)

        return -(log_p * wanted).sum() / targets.size, gradients

    def amplification(self, characters):
        """The largest gain and spectral norm of the mixing from any layer to the last."""
        h, rules = self.embedding[characters], self.rules
        if rules is None:
            return 1.0, 1.0
        if rules == "original":
            h_res, rules = original_vjp(h, self.layers, self.f_vjps)[2], "plain"
        else:
            fs = [lambda u, f_vjp=f_vjp: f_vjp(u)[0] for f_vjp in self.f_vjps]
            traces = diagnostics.trace(h, self.layers, fs, convention=rules)
            h_res = [trace.mappings.res for trace in traces]
        gains = diagnostics.gains(h_res, convention=rules, to_end=True)
        norms = diagnostics.spectral_norms(h_res, convention=rules, to_end=True)
        return max(gains.composite_forward.max(), gains.composite_backward.max()), norms.max()


def flatten(embedding, readout, weights, layers):
    return [embedding, readout, *(array for group in weights + layers for array in group)]


def load_text():
    """Every tenth paragraph is held out. Topics overlap, so repeated paragraphs are dropped."""
    paragraphs = list(dict.fromkeys(p for _, t in sorted(topics.items()) for p in t.split("\n\n")))
    parts = [p for k, p in enumerate(paragraphs) if k % 10], paragraphs[::10]
    return [np.frombuffer("\n\n".join(p).encode("ascii", "replace"), np.uint8) for p in parts]


def sample(text, count, rng):
    return text[rng.integers(len(text) - LENGTH, size=(count, 1)) + np.arange(LENGTH + 1)]


def train(name, seed, steps, rate):
    """Adam, with a short warm-up and a linear decay. Returns rows of (step, loss, gain, norm)."""
    text, held_out = load_text()
    held_out = sample(held_out, 96, np.random.default_rng(0))
    model, rng = Model(RULES[name], 128, seed), np.random.default_rng(seed)
    moments = [np.zeros((2, *array.shape), np.float32) for array in model.arrays]
    history = []
    for step in range(steps + 1):
        if step % max(steps // 8, 1) == 0 or step == steps:
            history.append((step, model.loss_vjp(held_out)[0], *model.amplification(held_out[:2])))
        if sys.stderr.isatty():
            bar = f"{name}, seed {seed} [{'#' * (30 * step // steps):.<30}] {history[-1][1]:.3f}"
            print(f"\r{bar if step < steps else ' ' * len(bar)}", end="\r", file=sys.stderr)
        if step == steps:
            return np.array(history)

        size = rate * min((step + 1) / 20, 1) * (1 - step / steps)
        size *= (1 - 0.99 ** (step + 1)) ** 0.5 / (1 - 0.9 ** (step + 1))
        grads = model.loss_vjp(sample(text, BATCH, rng))[1]()
        for array, grad, (mean, square) in zip(model.arrays, grads, moments, strict=True):
            mean += 0.1 * (grad - mean)
            square += 0.01 * (grad * grad - square)
            array -= size * mean / (np.sqrt(square) + 1e-8)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss, gain = figure.subplots(1, 2)
    for colour, (name, runs) in enumerate(results.items()):
        for seed, (steps, losses, gains, _) in enumerate(run.T for run in runs):
            style = {"color": f"C{colour}", "alpha": 0.75, "label": None if seed else name}
            loss.plot(steps[1:], losses[1:], **style)
            gain.plot(steps, gains, **style)
    loss.set(title="Held-out loss", xlabel="step", ylabel="nats per character")
    gain.set(title="Composite Amax gain", xlabel="step", yscale="log")
    loss.legend(title="one line for each seed")
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=640)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rate", type=float, default=0.01, help="Adam's peak learning rate")
    parser.add_argument("--plot", metavar="FILE", help="draw the loss and the gain")
    args = parser.parse_args(argv)
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error('--plot needs matplotlib: pip install ".[plot]"')

    start, results = time.perf_counter(), {}
    for name in RULES:
        results[name] = np.array([train(name, s, args.steps, args.rate) for s in range(args.seeds)])
        losses = " ".join(f"{loss:.3f}" for loss in results[name][:, -1, 1])
        gains, norms = (" ".join(f"{v:.4g}" for v in p) for p in results[name][:, :, 2:].max(1).T)
        print(f"{name:9} held-out loss {losses}   peak gain {gains}   norm {norms}", flush=True)
    print(f"{time.perf_counter() - start:.0f} s")
    if args.plot:
        plot(results, args.plot)
    return results


if __name__ == "__main__":
    main()
