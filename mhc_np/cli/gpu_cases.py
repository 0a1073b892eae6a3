"""Most checks of ``mhc-np check-gpu``. With those in `check_gpu`, they launch every CUDA kernel.

The verifier judges most kernels. A kernel for which it has no op must exactly equal a chain of
steps that it has judged, or the host's result where that is exact.
"""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import mhc_np
from mhc_np import verify
from mhc_np.arrays import Array, DType
from mhc_np.conventions import ConventionLike

STREAMS, CONVENTION = 4, "deepseek_v4"
_MOST_TOKENS_TO_COMPARE = 64  # `verify.compare` recomputes every token, which is slow


@dataclasses.dataclass(frozen=True)
class Ports:
    """The package's functions, with the names and signatures of the verifier's ops."""

    convention: ConventionLike = CONVENTION
    backend: str = "cuda"

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args, convention=self.convention, backend=self.backend)

    def sinkhorn(self, logits: Array) -> Any:
        return self._call(mhc_np.sinkhorn, logits)

    def sinkhorn_backward(self, grad: Array, logits: Array) -> Any:
        return self._call(mhc_np.sinkhorn_backward, grad, logits)

    def aggregate(self, x: Array, h_pre: Array) -> Any:
        return mhc_np.aggregate(x, h_pre, backend=self.backend)

    def aggregate_backward(self, grad: Array, x: Array, h_pre: Array) -> Any:
        return mhc_np.aggregate_backward(grad, x, h_pre, backend=self.backend)

    def layer_post(self, *inputs: Array) -> Any:
        return self._call(mhc_np.layer_post, *inputs)

    def layer_post_backward(self, *inputs: Array) -> Any:
        return self._call(mhc_np.layer_post_backward, *inputs)

    def layer_pre(self, x: Array, *params: Array) -> Any:
        u, h = self._call(mhc_np.layer_pre, x, params)
        return u, h.post, h.res, h.pre

    def layer_pre_backward(
        self, grad_u: Array, grad_post: Array, grad_res: Array, *inputs: Array
    ) -> Any:
        grad, (x, *params) = (grad_u, (None, grad_post, grad_res)), inputs
        grad_x, grad_params = self._call(mhc_np.layer_pre_backward, grad, x, params)
        return grad_x, *grad_params

    def post_pre(self, *inputs: Array) -> Any:
        x_next, u, h = self._call(mhc_np.layer_post_pre, *inputs[:4], inputs[4:])
        return x_next, u, h.post, h.res, h.pre

    def post_pre_backward(self, grad: Array, grad_u: Array, *inputs: Array) -> Any:
        grads, post, params = (grad, grad_u, (None, *inputs[:2])), inputs[2:6], inputs[6:]
        *grad_post, grad_params = self._call(mhc_np.layer_post_pre_backward, grads, *post, params)
        return *grad_post, *grad_params

    def layer_backward(self, grad_u: Array, grad: Array, x: Array, y: Array, *params: Any) -> Any:
        def sublayer(u: Array) -> Any:
            # grad_y is handed out in the place of the sublayer's parameter gradients.
            return y, lambda grad_y: (grad_u, grad_y)

        grad_x, grad_params, grad_y = self._call(mhc_np.layer_vjp, x, params, sublayer)[1](grad)
        return grad_x, grad_y, *grad_params

    def head(self, x: Array, *params: Array) -> Any:
        return self._call(mhc_np.collapse, x, params)

    def head_backward(self, grad: Array, x: Array, *params: Array) -> Any:
        grad_x, grad_params = self._call(mhc_np.collapse_backward, grad, x, params)
        return grad_x, *grad_params


OPS = [name for name in vars(Ports) if not name.startswith("_") and callable(getattr(Ports, name))]


@dataclasses.dataclass(frozen=True)
class Cases:
    """The checks at one size and type. Each raises if it fails, or returns the text to print."""

    tokens: int
    width: int
    dtype: DType
    backend: str = "cuda"

    def all(self) -> dict[str, Callable[[], str]]:
        """The checks by name, except `with_pytorch`, which is run apart and not timed."""
        checks = {op: self._op(op, CONVENTION) for op in OPS}
        for residual in ("unconstrained", "identity", "permutations"):
            for op in ("layer_pre", "layer_pre_backward"):
                checks[f"{op}, {residual}"] = self._op(op, mhc_np.Convention(residual=residual))
        return checks | {
            "mix_history": lambda: self._verify("aggregate", self._mix_history),
            "mix_history_backward": lambda: self._verify(
                "aggregate_backward", self._mix_history_backward
            ),
            "a static layer": self.static_layer,
            "a stack": self.stack,
        }

    def _op(self, op: str, convention: ConventionLike) -> Callable[[], str]:
        return lambda: self._verify(op, getattr(Ports(convention, self.backend), op), convention)

    def _verify(self, op: str, port: Any, convention: ConventionLike = CONVENTION) -> str:
        """Have the verifier check `port` as the operation `op`, at this size and type."""
        report = verify.check(
            op,
            port,
            convention=convention,
            dtype=self.dtype.name,
            tokens=[self.tokens],
            widths=[self.width],
            cases=[f"tokens_{self.tokens}"],
            level="thorough",  # which allows the largest arrays
            strict=True,
        )
        if any(fault.name == "interrupted" for fault in report.faults):
            raise KeyboardInterrupt  # Ctrl-C should stop all the checks, and not only this one
        report.raise_if_failed()
        return "ok"

    def _mix_history(self, x: Array, h_pre: Array) -> Array:
        """`mix_history` as the verifier's op `aggregate`, with the streams as its states."""
        return mhc_np.mix_history(x.swapaxes(0, 1), h_pre, backend=self.backend)

    def _mix_history_backward(self, grad: Array, x: Array, h_pre: Array) -> tuple[Array, Array]:
        history = x.swapaxes(0, 1)
        grads = mhc_np.mix_history_backward(grad, history, h_pre, backend=self.backend)
        return grads[0].swapaxes(0, 1), grads[1]

    def static_layer(self) -> str:
        """Check a static layer's backward pass, as that of a layer whose weight is 0."""
        rng, tokens = np.random.default_rng(0), min(self.tokens, _MOST_TOKENS_TO_COMPARE)
        grad_u, y = self.normal(rng, 2, tokens, self.width)
        grad, x = self.normal(rng, 2, tokens, STREAMS, self.width)
        weight, bias, scale = self._params(rng)
        ports = Ports(backend=self.backend)
        grad_x, grad_y, _, grad_bias, _ = ports.layer_backward(grad_u, grad, x, y, None, bias, None)
        inputs = {"grad_u": grad_u, "grad_x_next": grad, "x": x, "y": y}
        inputs |= {"weight": 0 * weight, "bias": bias, "scale": scale}
        outputs = {"grad_x": grad_x, "grad_y": grad_y, "grad_bias": grad_bias}
        verify.compare("layer_backward", inputs, outputs, convention=CONVENTION).raise_if_failed()
        return "ok"

    def stack(self) -> str:
        """Check that a stack's fused passes equal separate layers, in both directions."""
        rng = np.random.default_rng(0)
        h, grad = self.normal(rng, 2, self.tokens, self.width)
        layers = [self._params(rng), self._params(rng)]
        options: dict[str, Any] = {"backend": self.backend}
        out, pullback = mhc_np.stack_vjp(h, layers, [_identity_vjp] * 2, **options)
        grad_h, grad_layers, *_ = pullback(grad)

        x, first = mhc_np.layer_vjp(mhc_np.expand(h, STREAMS), layers[0], _identity_vjp, **options)
        x, second = mhc_np.layer_vjp(x, layers[1], _identity_vjp, **options)
        grad_x, grad_second, _ = second(mhc_np.expand(grad, STREAMS))
        grad_x, grad_first, _ = first(grad_x)
        sums = [mhc_np.collapse(streams, **options) for streams in (x, grad_x)]
        got = out, grad_h, *grad_layers[0], *grad_layers[1]
        return exactly_equal(got, (*sums, *grad_first, *grad_second))

    def with_pytorch(self) -> str:
        """Check a layer on PyTorch's tensors and sublayer, on a non-default CUDA stream."""
        if importlib.util.find_spec("torch") is None:
            return "skipped: PyTorch is not installed"
        torch: Any = importlib.import_module("torch")
        if not torch.cuda.is_available():
            return "skipped: this PyTorch cannot use the GPU"
        rng = np.random.default_rng(0)
        x, params = self.normal(rng, 64, STREAMS, self.width), self._params(rng)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.tensor(x.astype(np.float32)).to("cuda", getattr(torch, self.dtype.name))
            u, (_, h_post, h_res) = mhc_np.layer_pre(tensor, params)
            y = -torch.from_dlpack(u)
            fresh = torch.from_dlpack(mhc_np.layer_post(tensor, y, h_post, h_res))
            mhc_np.layer_post(tensor, y, h_post, h_res, out=tensor)
            got = [result.float().cpu().numpy().astype(self.dtype) for result in (fresh, tensor)]
        return exactly_equal(got, [mhc_np.layer(x, params, np.negative, backend="cuda")] * 2)

    def normal(self, rng: np.random.Generator, *shape: int) -> Array:
        return rng.standard_normal(shape, np.float32).astype(self.dtype)

    def _params(self, rng: np.random.Generator) -> Any:
        logits, length = STREAMS * (STREAMS + 2), STREAMS * self.width
        weight = rng.standard_normal((logits, length), np.float32) / length**0.5
        return mhc_np.LayerParams(
            weight, rng.standard_normal(logits, np.float32), np.ones(3, np.float32)
        )


def exactly_equal(got: Sequence[Any], want: Sequence[Any]) -> str:
    """Return "ok" if the arrays have equal types and values pair by pair, and otherwise raise."""
    for index, (ours, right) in enumerate(zip(got, want, strict=True)):
        if ours.dtype != right.dtype or not np.array_equal(ours, right):
            raise AssertionError(f"result {index} differs in {np.sum(ours != right)} entries")
    return "ok"


def _identity_vjp(u: Array) -> tuple[Array, Any]:
    return u, lambda grad_y: (grad_y, None)
