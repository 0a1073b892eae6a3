"""The choices on which implementations of mHC differ, and the named sets of them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from types import MappingProxyType
from typing import Literal

import numpy as np

from mhc_np.checks import check_choice, check_integer, check_number

_CHOICES = {
    "first": ("row", "column"),
    "start": ("shift", "softmax"),
    "guard": ("none", "add", "max"),
    "residual": ("sinkhorn", "unconstrained"),
    "exit": ("sum", "mean", "head", "last_pre"),
}


@dataclass(frozen=True, kw_only=True)
class Convention:
    """One exact definition of the mHC layer. The defaults are the convention ``"plain"``.

    Attributes
    ----------
    iterations : int
        Sinkhorn iterations. Each normalises along the `first` axis, then along the other.
    first : {"row", "column"}
        ``"row"`` begins by dividing each row by its sum.
    start : {"shift", "softmax"}
        ``"shift"`` begins at exp(z − max along the first axis). With ``"softmax"`` the first
        normalisation is an exact softmax, after which `eps` is added to every entry.
    guard : {"none", "add", "max"}
        The divisor of every normalisation but that softmax: sum, sum + eps or max(sum, eps).
    eps : float
        The eps of `start` and `guard`.
    residual : {"sinkhorn", "unconstrained"}
        ``"unconstrained"`` takes h_res = z_res: the unstable scheme that mHC repairs.
    transpose : bool
        Whether `layer_post` applies the transpose of h_res.
    pre_eps : float
        h_pre = sigmoid(z_pre) + pre_eps.
    post_scale : float
        h_post = post_scale · sigmoid(z_post).
    norm_eps : float
        The eps of the token's norm r.
    norm_eps_inside : bool
        True: r = sqrt(mean(v²) + norm_eps). False: r = sqrt(mean(v²)) + norm_eps.
    pre_lag : bool
        Whether a layer aggregates with the h_pre of the layer before it.
    exit : {"sum", "mean", "head", "last_pre"}
        How the streams become one after the last layer.
    """

    iterations: int = 20
    first: Literal["row", "column"] = "row"
    start: Literal["shift", "softmax"] = "shift"
    guard: Literal["none", "add", "max"] = "none"
    eps: float = 0.0
    residual: Literal["sinkhorn", "unconstrained"] = "sinkhorn"
    transpose: bool = False
    pre_eps: float = 0.0
    post_scale: float = 2.0
    norm_eps: float = 1e-6
    norm_eps_inside: bool = True
    pre_lag: bool = False
    exit: Literal["sum", "mean", "head", "last_pre"] = "sum"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        # Fields are stored as Python scalars: a NumPy float64 would promote float32 arrays.
        store = object.__setattr__
        store(self, "iterations", check_integer("iterations", self.iterations, minimum=1))
        for name in ("eps", "pre_eps", "post_scale", "norm_eps"):
            store(self, name, check_number(name, getattr(self, name)))
        for name in ("transpose", "norm_eps_inside", "pre_lag"):
            value = getattr(self, name)
            if not isinstance(value, bool | np.bool_):
                raise TypeError(f"{name}: expected True or False, got {value!r}")
            store(self, name, bool(value))


_SOFTMAX_START = Convention(start="softmax", guard="add", eps=1e-6)
_DEEPSEEK_V4 = replace(_SOFTMAX_START, transpose=True, pre_eps=1e-6, exit="head")

CONVENTIONS: Mapping[str, Convention] = MappingProxyType(
    {
        "plain": Convention(),
        "paper": Convention(first="column", norm_eps=1e-20),
        "deepseek_v4": _DEEPSEEK_V4,
        "deepseek_v41": replace(_DEEPSEEK_V4, norm_eps=1e-20, pre_lag=True, exit="last_pre"),
        "glm5": replace(_DEEPSEEK_V4, norm_eps=1e-5, exit="mean"),
        "liger": _SOFTMAX_START,
        "transformer_engine": Convention(transpose=True, norm_eps=2.0**-23),
        "megatron": Convention(guard="max", eps=1e-6, norm_eps_inside=False, exit="mean"),
        "megatron_dev": replace(_DEEPSEEK_V4, norm_eps_inside=False),
    }
)

ConventionLike = str | Convention


def as_convention(convention: ConventionLike) -> Convention:
    if isinstance(convention, Convention):
        return convention
    if not isinstance(convention, str):
        raise TypeError(f"convention: expected a name or a Convention, got {convention!r}")
    return CONVENTIONS[check_choice("convention", convention, CONVENTIONS)]


def differences(convention: Convention, base: Convention) -> dict[str, object]:
    return {
        name: value for name, value in asdict(convention).items() if value != getattr(base, name)
    }


def describe(convention: Convention) -> str:
    """The nearest name, with the fields that differ from it."""
    name = min(CONVENTIONS, key=lambda name: len(differences(convention, CONVENTIONS[name])))
    changes = [f"{k}={v}" for k, v in differences(convention, CONVENTIONS[name]).items()]
    return f"{name} with {', '.join(changes)}" if changes else name
