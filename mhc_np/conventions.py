"""The choices on which implementations of mHC differ, and the named sets of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from types import MappingProxyType
from typing import Any, Literal, TypeVar

from mhc_np.checks import check_choice, check_flag, check_integer, check_number

# The built-in residual constraints. Each is a module in reference/residuals.
RESIDUALS = "sinkhorn", "unconstrained", "identity", "permutations", "birkhoff"

_CHOICES = {
    "first": ("row", "column"),
    "start": ("shift", "softmax", "matrix_shift", "exp"),
    "guard": ("none", "add", "max"),
    "exit": ("sum", "mean", "head", "last_pre"),
}
# For each field of the layers that the head has a value of its own for, the field that holds it.
HEAD_FIELDS = {
    "norm_eps": "head_norm_eps",
    "norm_eps_inside": "head_eps_inside",
    "pre_eps": "head_pre_eps",
}
_RESIDUAL_METHODS = "logit_count", "forward", "backward"  # which a user's constraint must have
_CACHE_SIZE = 256  # bounds the memory of a program that makes a new Convention for every call


@dataclass(frozen=True, kw_only=True)
class Convention:
    """One exact definition of the mHC layer. The defaults are the convention ``"plain"``.

    Attributes
    ----------
    iterations : int
        Sinkhorn iterations. Each normalises along the `first` axis, then along the other.
    first : {"row", "column"}
        ``"row"`` begins by dividing each row by its sum.
    start : {"shift", "softmax", "matrix_shift", "exp"}
        ``"shift"`` begins at exp(z − max along the axis that `first` names), ``"matrix_shift"``
        at exp(z − max of the whole matrix), and ``"exp"`` at exp(z). With ``"softmax"`` the first
        normalisation is an exact softmax, after which `eps` is added to every entry.
    guard : {"none", "add", "max"}
        The divisor of every normalisation but that softmax: sum, sum + eps or max(sum, eps).
    eps : float
        The eps of `start` and `guard`.
    residual : {"sinkhorn", "unconstrained", "identity", "permutations", "birkhoff"} or object
        How the res logits become h_res. An object of your own has ``logit_count(n)``,
        ``forward(z, n)``, ``backward(grad, z, n)`` and, if you like, ``initial_logits(h_res)``.
        See docs/residuals.md.
    transpose : bool
        Whether `layer_post` applies the transpose of h_res.
    pre_eps : float
        h_pre = sigmoid(z_pre) + pre_eps.
    post_scale : float
        h_post = post_scale · sigmoid(z_post) + post_eps.
    norm_eps : float
        The eps of r, the norm of a token's n·C values v.
    norm_eps_inside : bool
        True: r = sqrt(mean(v²) + norm_eps). False: r = sqrt(mean(v²)) + norm_eps.
    pre_lag : bool
        Whether a layer aggregates with the h_pre of the layer before it.
    exit : {"sum", "mean", "head", "last_pre"}
        How the streams become one after the last layer. "head" is a weighted sum that is computed
        like u, from parameters of its own. "last_pre" aggregates with the last layer's h_pre.
    post_eps : float
        The constant added to h_post.
    res_clamp, gate_clamp : float or None
        The res logits, or the pre and post logits, are first clamped to ± this.
    head_eps_inside : bool
        Like `norm_eps_inside`, but for the head.
    head_norm_eps, head_pre_eps : float or None
        Like `norm_eps` and `pre_eps`, but for the head. None means the layers' value.
    """

    iterations: int = 20
    first: Literal["row", "column"] = "row"
    start: Literal["shift", "softmax", "matrix_shift", "exp"] = "shift"
    guard: Literal["none", "add", "max"] = "none"
    eps: float = 0.0
    residual: Any = field(default="sinkhorn", hash=False)  # a user's object may have no hash
    transpose: bool = False
    pre_eps: float = 0.0
    post_scale: float = 2.0
    norm_eps: float = 1e-6
    norm_eps_inside: bool = True
    pre_lag: bool = False
    exit: Literal["sum", "mean", "head", "last_pre"] = "sum"
    post_eps: float = 0.0
    res_clamp: float | None = None
    gate_clamp: float | None = None
    head_eps_inside: bool = True
    head_norm_eps: float | None = None
    head_pre_eps: float | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        _check_residual(self.residual)
        # Fields are stored as Python scalars: a NumPy float64 would promote float32 arrays.
        store = object.__setattr__
        store(self, "iterations", check_integer("iterations", self.iterations, minimum=1))
        for name in ("eps", "pre_eps", "post_scale", "norm_eps", "post_eps"):
            store(self, name, check_number(name, getattr(self, name)))
        for name in ("res_clamp", "gate_clamp", "head_norm_eps", "head_pre_eps"):
            if (value := getattr(self, name)) is not None:
                store(self, name, check_number(name, value, positive=name.endswith("clamp")))
        for name in ("transpose", "norm_eps_inside", "pre_lag", "head_eps_inside"):
            store(self, name, check_flag(name, getattr(self, name)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled convention. Fields that an older pickle lacks get their defaults."""
        vars(self).update({item.name: item.default for item in fields(self)} | state)


def _check_residual(residual: object) -> None:
    if isinstance(residual, str):
        check_choice("residual", residual, RESIDUALS)
    elif isinstance(residual, type):
        raise TypeError(f"residual: expected an instance, got the class {residual.__name__}")
    elif missing := [m for m in _RESIDUAL_METHODS if not callable(getattr(residual, m, None))]:
        raise TypeError(
            f"residual: expected one of {', '.join(map(repr, RESIDUALS))} or an object with "
            f"{', '.join(_RESIDUAL_METHODS)}, got {residual!r}, which lacks {', '.join(missing)}"
        )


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
        "megatron_dev": replace(
            _DEEPSEEK_V4, norm_eps_inside=False, head_norm_eps=1e-5, head_pre_eps=1e-5
        ),
        "hy4": Convention(
            residual="identity", pre_eps=1e-6, post_eps=1e-6, norm_eps=1e-5, exit="head"
        ),
        "magi2": Convention(first="column", start="matrix_shift", guard="add", eps=1e-12),
        "mhc_lite": Convention(residual="permutations", transpose=True, norm_eps=1e-20),
        "motif3": Convention(
            start="exp",
            guard="max",
            eps=1e-8,
            post_scale=1,
            exit="mean",
            res_clamp=20,
            gate_clamp=10,
        ),
        "xing4": Convention(guard="add", eps=1e-6, exit="mean", res_clamp=30),
    }
)


class _Default(str):
    """A name that can be told from the same name given by the user."""


DEFAULT_CONVENTION: str = _Default("plain")
ConventionLike = str | Convention
R = TypeVar("R")


def as_convention(convention: ConventionLike) -> Convention:
    """Return the `Convention` that the user gave, as an object or by name."""
    if isinstance(convention, str) and convention in CONVENTIONS:
        return CONVENTIONS[convention]
    if isinstance(convention, Convention):
        return convention
    if not isinstance(convention, str):
        raise TypeError(f"convention: expected a name or a Convention, got {convention!r}")
    return CONVENTIONS[check_choice("convention", convention, CONVENTIONS)]


def cached_per_convention(function: Callable[..., R]) -> Callable[..., R]:
    """Cache ``function(convention, *args)``, keyed on the identity of the convention.

    Hashing all of a convention's fields is slow, and a user's residual may not be comparable.
    """
    results: dict[tuple[Any, ...], tuple[Convention, R]] = {}

    def lookup(convention: Convention, *args: Any) -> R:
        key = id(convention), args
        entry = results.get(key)
        if entry is None:
            if len(results) > _CACHE_SIZE:
                results.clear()
            # Holding the convention keeps another object from getting its id.
            entry = results[key] = convention, function(convention, *args)
        return entry[1]

    return lookup


@cached_per_convention
def head_convention(convention: Convention) -> Convention:
    """The convention by which the head computes its weights as a layer computes h_pre."""
    own = {name: getattr(convention, field) for name, field in HEAD_FIELDS.items()}
    return replace(convention, **{name: value for name, value in own.items() if value is not None})


def residual_name(residual: object) -> str:
    """The name of a built-in residual constraint, or the class name of a user's."""
    return residual if isinstance(residual, str) else type(residual).__name__


def built_in_residual(convention: Convention) -> str:
    """The name of the convention's residual constraint, or "" if it is a user's object."""
    return convention.residual if isinstance(convention.residual, str) else ""


def plain_fields(convention: Convention) -> dict[str, Any]:
    """The fields as a dict for messages and JSON, with the residual constraint as its name."""
    return vars(convention) | {"residual": residual_name(convention.residual)}


def differences(convention: Convention, base: Convention) -> dict[str, object]:
    """The `plain_fields` of `convention` that differ from those of `base`."""
    theirs = plain_fields(base)
    return {key: value for key, value in plain_fields(convention).items() if value != theirs[key]}


def describe(convention: Convention) -> str:
    """Describe a convention by the nearest named one, as in "plain with iterations=10"."""
    name = min(CONVENTIONS, key=lambda name: len(differences(convention, CONVENTIONS[name])))
    changes = [f"{k}={v}" for k, v in differences(convention, CONVENTIONS[name]).items()]
    return f"{name} with {', '.join(changes)}" if changes else name


def has_clamps(convention: Convention) -> bool:
    return convention.res_clamp is not None or convention.gate_clamp is not None


def active_guard(convention: Convention) -> str:
    """The guard that takes effect in Sinkhorn: the convention's, or "none" if its eps is 0."""
    return convention.guard if convention.eps > 0 else "none"


def entry_eps(convention: Convention) -> float:
    """The eps that Sinkhorn adds to every entry after its first normalisation."""
    return convention.eps if convention.start == "softmax" else 0.0


def shift_of(convention: Convention) -> Literal["row", "matrix", "none"]:
    """Which maximum Sinkhorn subtracts before exp: each row's, the whole matrix's, or none.

    "Row" means the axis that is normalised first. Without a guard every shift cancels, so the rows'
    is used, since it best avoids underflow.
    """
    if active_guard(convention) == "none" or convention.start in ("shift", "softmax"):
        return "row"
    return "matrix" if convention.start == "matrix_shift" else "none"
