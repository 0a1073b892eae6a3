"""The table of operations that can be verified, and the shapes and types of their tensors."""

from dataclasses import dataclass, replace

from mhc_np.arrays import Shape

_PARAMETERS = "weight", "bias", "scale"
_STREAMS = "x", "y", "u", "x_next", "out"
STAGE_ORDER = "logits", "h_pre", "h_post", "h_res", "weights", "u", "out", "x_next"


@dataclass(frozen=True)
class Operation:
    """`stages` are the steps that it is made of, which decide the cases and faults that apply."""

    base: str
    forward_inputs: tuple[str, ...]
    forward_outputs: tuple[str, ...]
    stages: frozenset[str]
    optional_outputs: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    is_backward: bool = False

    @property
    def name(self) -> str:
        return f"{self.base}_backward" if self.is_backward else self.base

    @property
    def inputs(self) -> tuple[str, ...]:
        upstream = gradients_of(self.forward_outputs) if self.is_backward else ()
        return upstream + self.forward_inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return gradients_of(self.forward_inputs) if self.is_backward else self.forward_outputs

    @property
    def all_outputs(self) -> tuple[str, ...]:
        return self.outputs if self.is_backward else self.outputs + self.optional_outputs

    @property
    def has_width(self) -> bool:
        return "x" in self.forward_inputs or "simplex" in self.stages

    def trailing_shape(self, tensor: str, n: int, width: int) -> Shape:
        """The shape after the token axis, or a parameter's whole shape."""
        name, m = tensor.removeprefix("grad_"), n if self.base == "head" else n * (n + 2)
        if name in ("logits", "weights") and "logits" in self.forward_inputs:
            return (width,) if "simplex" in self.stages else (n, n)
        shapes: dict[str, Shape] = {
            **dict.fromkeys(("x", "x_next"), (n, width)),
            **dict.fromkeys(("y", "u", "out"), (width,)),
            **dict.fromkeys(("h_pre", "h_post", "previous_pre"), (n,)),
            **dict.fromkeys(("logits", "mixes", "bias"), (m,)),
            "h_res": (n, n),
            "weight": (m, n * width),
            "scale": (1 if self.base == "head" else 3,),
        }
        return shapes[name]

    def has_stream_type(self, tensor: str) -> bool:
        """Whether it has the `dtype` that is being verified, and not the type computed with."""
        return tensor.removeprefix("grad_") in (*_STREAMS, self.forward_inputs[0])


def has_tokens(tensor: str) -> bool:
    return tensor.removeprefix("grad_") not in _PARAMETERS


def has_channels(tensor: str) -> bool:
    return tensor.removeprefix("grad_") in _STREAMS


def gradients_of(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"grad_{name}" for name in names)


def stage_of(tensor: str) -> int:
    """Orders outputs from the first computed to the last, with the gradients after them."""
    return (*STAGE_ORDER, tensor).index(tensor)


def _operation(
    base: str, inputs: str, outputs: str, stages: str, **more: tuple[str, ...]
) -> Operation:
    names = tuple(inputs.split()), tuple(outputs.split())
    return Operation(
        base, *names, frozenset(stages.split()), more.get("optional", ()), more.get("options", ())
    )


_FORWARD = [
    _operation("sinkhorn", "logits", "h_res", "sinkhorn", options=("iterations",)),
    _operation(
        "split_sinkhorn", "mixes bias scale", "h_pre h_post h_res", "split pre post sinkhorn"
    ),
    _operation(
        "layer_pre",
        "x weight bias scale",
        "u h_post h_res",
        "norm split pre post sinkhorn mixing lag",
        optional=("h_pre", "logits"),
    ),
    _operation("aggregate", "x h_pre", "u", "mixing"),
    _operation("layer_post", "x y h_post h_res", "x_next", "mixing residual"),
    _operation(
        "layer",
        "x y weight bias scale",
        "u x_next",
        "norm split pre post sinkhorn mixing residual lag",
    ),
    _operation("head", "x weight bias scale", "out", "norm pre mixing"),
    _operation(
        "project_simplex", "logits", "weights", "simplex", options=("temperature", "method")
    ),
    _operation(
        "project_identity_preserving",
        "logits",
        "weights",
        "simplex floor",
        options=("epsilon", "temperature", "method"),
    ),
    _operation(
        "project_doubly_stochastic",
        "logits",
        "weights",
        "sinkhorn",
        options=("iterations", "temperature"),
    ),
]
OPERATIONS = {op.name: op for f in _FORWARD for op in (f, replace(f, is_backward=True))}
