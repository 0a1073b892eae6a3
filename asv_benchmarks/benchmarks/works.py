"""The table of works: every public function, at the sizes that asv and side_by_side.py time."""

import inspect
from dataclasses import dataclass, replace
from functools import partial

import mhc_np
from mhc_np import relatives

from . import common
from .common import normal

DTYPES = "float32", "bfloat16"
FORWARD, BOTH = "forward", "with backward"
GATE_RANK = 256


@dataclass(frozen=True)
class Work:
    """A call of a public function, and the least lead over the peers that each pass should have.

    `shape` is that of the first argument: logits, streams (tokens, n, C), a history (H, tokens, C)
    or a weight (m, n·C). The shape of a stack is (layers, tokens, n, C).
    """

    function: str
    shape: tuple[int, ...]
    targets: tuple[float | None, float | None] = None, None
    variant: str = ""  # "static", "softmax", or a convention
    dtype: str = "float32"
    is_small: bool = False  # such a call asks for the kernels, which "auto" would not compile
    passes: tuple[str, ...] = FORWARD, BOTH

    @property
    def title(self):
        return f"{self.function} {self.variant}".strip()

    @property
    def name(self):
        return f"{self.title} {'x'.join(map(str, self.shape))} {self.dtype}"

    def arguments(self):
        """The arguments that have gradients. The sublayers are the identity."""
        name, dtype = self.function, self.dtype
        if name in ("sinkhorn", "constrain", "adapt_weight") or name.startswith("project"):
            return (normal(*self.shape, dtype=dtype, deviation=2),)
        if "history" in name:
            return _history_arguments(name, *self.shape, dtype)
        if name.startswith("stack"):
            return _stack_arguments(name, *self.shape, dtype)
        if self.variant == "static":
            n = self.shape[1]
            params = mhc_np.LayerParams.static(normal(n), normal(n, seed=1), normal(n, n))
            return normal(*self.shape, dtype=dtype), params
        return _stream_arguments(name, *self.shape, dtype)

    def calls(self, arguments, backend=None):
        """The upstream gradient, and for each pass a function of no arguments that runs it."""
        module = relatives if self.function in relatives.__all__ else mhc_np
        function, options = getattr(module, self.function), self._options()
        if "backend" in inspect.signature(function).parameters:
            options["backend"] = backend or ("numba" if self.is_small else "auto")
        if vjp := getattr(module, f"{self.function}_vjp", None):
            f, f_vjp = common.identity, common.identity_vjp
            if self.function != "layer":
                f, f_vjp = [f] * self.shape[0], [f_vjp] * self.shape[0]
            forward = partial(function, *arguments, f, **options)

            def both():
                out, pullback = vjp(*arguments, f_vjp, **options)
                return out, pullback(upstream)
        else:
            forward = partial(function, *arguments, **options)
            backward = getattr(module, f"{self.function}_backward")

            def both():
                return forward(), backward(upstream, *arguments, **options)

        upstream = common.map_leaves(lambda a: normal(*a.shape, dtype=a.dtype, seed=9), forward())
        return upstream, {FORWARD: forward, BOTH: both}

    def _options(self):
        if self.variant in mhc_np.CONVENTIONS:
            return {"convention": self.variant}
        if self.variant == "softmax":
            return {"method": self.variant}
        if self.function == "expand":
            return {"n": self.shape[1]}
        return {"n": 4, "streams_last": True} if self.function == "adapt_weight" else {}


def _stream_arguments(name, tokens, n, width, dtype):
    x, y = normal(tokens, n, width, dtype=dtype), normal(tokens, width, dtype=dtype, seed=1)
    params, length = common.layer_params(n, width), n * width
    pre, post, res = (abs(normal(tokens, *s, deviation=0.5)) for s in ([n], [n], [n, n]))

    def weight(rows, columns):
        return normal(rows, columns, deviation=columns**-0.5, seed=rows)

    if name == "gated_pre":
        down, up = weight(GATE_RANK, length), weight(length, GATE_RANK)
        return x, relatives.GatedParams(normal(length, deviation=0.1), down, up, weight(n, length))
    return {
        "expand": (y,),
        "aggregate": (x, pre),
        "layer_post": (x, y, post, res),
        "layer_post_pre": (x, y, post, res, params),
        "collapse": (x, mhc_np.HeadParams(params.weight[:n], params.bias[:n], params.scale[:1])),
        "tanh_pre": (x, relatives.TanhParams(weight(n + 2, width), normal(n + 2, n), params.scale)),
    }.get(name, (x, params))


def _history_arguments(name, states, tokens, width, dtype):
    history, logits = normal(states, tokens, width, dtype=dtype), normal(states, deviation=0.1)
    if name == "mix_history_matrix":
        return history, normal(width, width, states, deviation=width**-0.5)
    if name == "attend_history":
        return history, normal(width, deviation=width**-0.5), 1 + normal(width, deviation=0.1)
    if name == "history_skip":
        return normal(tokens, width, dtype=dtype, seed=1), history, logits
    return history, logits


def _stack_arguments(name, depth, tokens, n, width, dtype):
    layers = [common.layer_params(n, width, seed) for seed in range(depth)]
    for params in layers:  # or many layers around the identity would overflow
        params.bias[n : 2 * n] -= 3
    shape = (tokens, width) if name == "stack" else (tokens, n, width)
    return normal(*shape, dtype=dtype), layers


def _sizes(function, large, small, targets=(None, None), variant="", small_targets=(1, 1)):
    """A function's row of the table: at a large size and at a small one, in both types."""
    works = [
        Work(function, large, targets, variant),
        Work(function, small, small_targets, variant, is_small=True),
    ]
    return [replace(work, dtype=dtype) for work in works for dtype in DTYPES]


def _decoding(tokens):
    """So many layers that no weight stays in the cache."""
    shape = 32, tokens, 4, 4096
    return [Work("stack_streams", shape, (1, 1), "deepseek_v4", "bfloat16", passes=(FORWARD,))]


_PROMPT, _TWO = (1024, 4, 4096), (2, 4, 4096)
_HISTORY, _TWO_OF_HISTORY = (8, 512, 4096), (8, 2, 4096)
_NONE, _LAYER = (None, None), (1.2, 1.5)

ROWS = [
    _sizes("stack", (8, 2048, 4, 4096), (2, *_TWO)),
    _sizes("stack_streams", (2, 512, 4, 4096), (2, *_TWO)),
    *map(_decoding, (1, 4, 32)),
    _sizes("layer", (2048, 4, 4096), (1, 4, 4096)),
    [Work("layer", (1024, 2, 4096), _LAYER)],
    [Work("layer", (512, 8, 2048), _LAYER)],
    [Work("layer", (256, 16, 1024), _LAYER)],
    [Work("layer", (16384, 4, 128), _LAYER), Work("layer", (64, 4, 128), (1, 1), is_small=True)],
    [Work("layer", _PROMPT, variant="static")],
    _sizes("layer_pre", _PROMPT, _TWO),
    _sizes("layer_post", _PROMPT, _TWO),
    _sizes("layer_post_pre", _PROMPT, _TWO),
    _sizes("compute_logits", _PROMPT, _TWO),
    _sizes("constrain", (65536, 24), (32, 24)),
    _sizes("aggregate", _PROMPT, _TWO),
    _sizes("collapse", _PROMPT, _TWO, variant="deepseek_v4"),
    _sizes("expand", _PROMPT, _TWO, small_targets=_NONE),
    _sizes("adapt_weight", (24, 28672), (24, 512), small_targets=_NONE),
    _sizes("sinkhorn", (65536, 4, 4), (32, 4, 4), (2, 2)),
    [Work("sinkhorn", (65536, 2, 2), (2, 2))],
    *([Work("sinkhorn", (2**19 // n**2, n, n), (2, 2))] for n in (8, 9, 16)),
    _sizes("project_doubly_stochastic", (512, 24, 24), (1, 24, 24), (2, 2)),
    [Work("project_doubly_stochastic", (1, 1500, 1500), (2, 2))],
    _sizes("project_matrix_mixing", (600, 600, 4), (16, 16, 4), (2, 2)),
    _sizes("project_birkhoff", (4096, 4, 4), (32, 4, 4), (10, 10), small_targets=_NONE),
    _sizes("project_simplex", (65536, 16), (32, 16), (5, 5)),
    [Work("project_simplex", (256, 4096), (5, 5))],
    *([Work("project_simplex", shape, (5, 5), "softmax")] for shape in ((65536, 16), (256, 4096))),
    _sizes("project_identity_preserving", (65536, 16), (32, 16), (5, 5)),
    [Work("project_identity_preserving", (256, 4096), (5, 5))],
    _sizes("mix_history", _HISTORY, _TWO_OF_HISTORY),
    _sizes("history_skip", _HISTORY, _TWO_OF_HISTORY, (1, None)),
    _sizes("mix_history_matrix", (4, 1024, 512), (4, 2, 512), (1, 1)),
    _sizes("attend_history", _HISTORY, _TWO_OF_HISTORY, (2, 2)),
    _sizes("tanh_pre", _PROMPT, _TWO, (2, 2)),
    _sizes("gated_pre", (512, 4, 2048), (2, 4, 2048), (1, 1)),
]
WORKS = {work.name: work for row in ROWS for work in row}
