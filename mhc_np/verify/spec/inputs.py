"""Drawing a case's input arrays from its name and its seed, and the order of its tokens."""

import functools
import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, Shape, quiet
from mhc_np.layout import Layout, join
from mhc_np.verify.bounds.formats import FORMATS
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.operations import gradients_of, has_channels, has_tokens, is_gradient
from mhc_np.verify.spec.steps import LOGITS
from mhc_np.verify.spec.variant import Variant

Random = np.random.RandomState  # the one generator whose numbers NumPy promises never to change

_SHARED_WEIGHT = 2**13  # entries; a larger weight is drawn once for all cases
_FEWEST_NORMALS = 2**20  # that are drawn for such weights, so that all usual widths share them
# Within these, a float16 port's streams and gradients neither overflow nor vanish.
_FLOAT16_STREAMS, _FLOAT16_GRADIENTS = (1e-4, 2e3), (1e-3, 8.0)
# The same for a port that holds sums over the channels in float16 too.
_ALL_FLOAT16_STREAMS = 1e-2, 16.0
# With `every_magnitude`, the tokens take these in turn: of the streams, and of the gradients.
_STREAM_MAGNITUDES = 1, 2e-3, 300, 0, 1e-6, 2e4, 1e-11, 1e6
_GRADIENT_MAGNITUDES = 1, 1e4, 1e-3, 1, 1e2, 1e-8, 1e-5, 1e-6


class Order(NamedTuple):
    """How a call is filled with copies of a few distinct tokens.

    For each token that the port gets, `rows` says which distinct token it copies. `signs`
    multiplies its upstream gradients. That makes the copies' terms in a sum over tokens differ, so
    that their roundings are as independent as those of real tokens.
    """

    rows: Array
    signs: Array

    @property
    def signed_rows(self) -> Array:
        """For each token, 2·row if its sign is positive, and 2·row + 1 if not."""
        return 2 * self.rows + (self.signs < 0)

    def expand(self, name: str, array: Array) -> Array:
        """Repeat a tensor's distinct tokens to fill the call."""
        if not has_tokens(name):
            return array
        return (array[self.rows].T * self.signs).T if is_gradient(name) else array[self.rows]

    def counts(self) -> dict[str, Array]:
        """The inputs that tell an `Evaluation` how often each distinct token comes."""
        net = np.bincount(self.rows, weights=self.signs)
        return {"copies": 1.0 * np.bincount(self.rows), "net_copies": net}


@functools.lru_cache(maxsize=4)
@quiet
def make_inputs(case: Case, variant: Variant, draw: str = "") -> Mapping[str, Array]:
    """Draw the forward pass's inputs, and an upstream gradient for each output.

    They hold only the case's distinct tokens, in float64 but already rounded to the port's types.
    Each `draw` gives other values of the same kind.
    """
    op, rng, inputs = variant.op, _generator(""), {}
    draw += f"#{case.seed}" if case.seed else ""
    sizes = case.sizes._replace(tokens=case.rows)
    for name in op.forward_inputs + gradients_of(op.forward_outputs + op.optional_outputs):
        shape, type_name = variant.shape_of(name, sizes), _type_to_round_to(name, variant)
        if name == "weight" and np.prod(shape) > _SHARED_WEIGHT:
            inputs[name] = _shared_weight(shape, case.values.projection, type_name, draw)
            continue
        rng.seed(zlib.crc32(f"{case.name}/{name}{draw}".encode()))
        values = _draw(name, rng.standard_normal(shape), case, variant, rng, inputs)
        is_zero = is_gradient(name) and case.upstream not in ("", name)
        inputs[name] = np.zeros(shape) if is_zero else FORMATS[type_name].round(values)
    return inputs


@functools.lru_cache(maxsize=4)
def token_order(case: Case) -> Order | None:
    """How the case's distinct tokens fill its calls. None if each comes once, in one call.

    Neighbours differ, unless there is only one distinct token. With more distinct tokens than a
    call takes, the order runs on through several calls.
    """
    if not case.distinct:
        return None
    if case.distinct > case.tokens:
        rows = np.arange(-(-case.distinct // case.tokens) * case.tokens) % case.distinct
        return Order(rows, np.ones(len(rows)))
    rng = _generator(f"{case.name}#{case.seed}")
    steps = rng.randint(1, max(case.distinct, 2), case.tokens)
    signs = rng.choice([-1.0, 1.0], case.tokens)
    steps[: case.distinct] = signs[: case.distinct] = 1
    if case.distinct == 1 or case.layout == "broadcast":  # the copies are meant to be the same
        signs[:] = 1
    return Order((steps.cumsum() - 1) % case.distinct, signs)


def _generator(seed: str) -> Random:
    return Random(zlib.crc32(seed.encode()))


def _type_to_round_to(name: str, variant: Variant) -> str:
    """The narrowest float type in which the port gets this input, or declares that it holds it.

    With the input drawn in that type, the port's own rounding changes nothing.
    """
    precision = variant.precision
    held = precision.dtype if name == "y_bias" else None
    if not (held or has_tokens(name)):
        roundings = ["weight", "parameters"] if name == "weight" else ["parameters"]
        held = precision.held_in(*roundings)
    types = [variant.type_of(name), held if held in FORMATS else precision.compute_type]
    return min(types, key=lambda type_name: FORMATS[type_name].digits)


@functools.lru_cache(maxsize=12)
def _shared_weight(shape: Shape, deviation: float, type_name: str, draw: str) -> Array:
    """A large weight, which is drawn once and then serves every case of its shape."""
    size = math.prod(shape)
    normal = _normal(max(2 ** size.bit_length(), _FEWEST_NORMALS), draw)[:size].reshape(shape)
    weight = FORMATS[type_name].round(normal * deviation / np.sqrt(shape[1]))
    weight.flags.writeable = False
    return weight


@functools.lru_cache(maxsize=3)
def _normal(count: int, draw: str) -> Array:
    return _generator(f"weight{draw}").standard_normal(count)


def _draw(
    name: str, normal: Array, case: Case, variant: Variant, rng: Random, earlier: dict[str, Array]
) -> Array:
    """Turn standard normal values into the input `name`. `earlier` has the inputs before it."""
    if is_gradient(name):
        return _upstream(normal, case, variant)
    if has_channels(name):
        return _streams(name, normal, case, variant)
    if name in ("weight", "inject", "down", "query"):
        return normal * case.values.projection / np.sqrt(normal.shape[-1])
    if name == "up":
        return 4 * normal / np.sqrt(normal.shape[-1])
    if name == "mixes":
        return normal * case.values.projection
    if name in ("dots", "squares"):
        x = earlier["x"]
        squares = squares_of_tokens(x, case.n)
        r = np.sqrt(squares / (case.n * case.width))
        return squares if name == "squares" else normal * case.values.projection * r[:, None]
    if name == "scale":  # 0.6² + 0.8² = 1: with `_bias`, the res logits get the case's deviation
        is_trained = "trained" in case.values.patterns
        sizes = [2.1, 0.02, 0.25] if is_trained else [0.7, 0.4, 0.6 * case.values.deviation]
        return np.multiply(sizes, case.values.scale_signs)[: len(normal)] * (1 + 0.01 * normal)
    if name == "bias":
        return _bias(case, variant.layout(case.n), rng) if variant.op.has(LOGITS) else normal
    if name == "logits":
        if variant.op.is_simplex:  # from rows that keep every entry to rows that keep one
            normal = normal * np.geomspace(0.02, 1, case.rows)[:, None]
        return _logits(normal, case, rng) * variant.temperature
    if name in ("norm_weight", "output_norm_weight"):
        return 1 + 0.3 * normal
    if name == "y_bias":
        return 0.5 * normal * _within(case.values.y_magnitude, _stream_range(variant))
    if name == "h_res" and variant.convention.residual == "identity":
        return np.eye(case.n) + 0 * normal
    return _coefficients(name, normal, case, variant)


def _token_magnitudes(
    case: Case, ends: tuple[float, float], every: tuple[float, ...], limits: tuple[float, float]
) -> Array:
    """Each token's magnitude: from one of the `ends` to the other, or `every` one in turn."""
    if case.values.every_magnitude:
        return _within(np.resize(every, case.rows), limits)
    return _within(np.geomspace(*ends, case.rows) if ends[0] else np.zeros(case.rows), limits)


def _within(magnitudes: Array | float, limits: tuple[float, float]) -> Array:
    """Clip the magnitudes to the limits, but keep 0."""
    return np.where(magnitudes == 0, 0, np.clip(magnitudes, *limits))


def _stream_range(variant: Variant) -> tuple[float, float]:
    """The least and the greatest magnitude of the streams that the port's types can take."""
    precision = variant.precision
    if precision.dtype != "float16":
        held = map(precision.held_in, ("coefficients", "logits", "output"))
        has_its_range = not {"float16", "q8_0"}.isdisjoint(held)  # Q8_0's scale is a float16
        return _ALL_FLOAT16_STREAMS if has_its_range else (0, np.inf)
    holds_sums = bool(precision.held_in("coefficients", "logits", "normalised", "parameters"))
    holds_sums |= bool(precision.held_in("weight")) and variant.op.has_norm
    return _ALL_FLOAT16_STREAMS if holds_sums else _FLOAT16_STREAMS


def _streams(name: str, normal: Array, case: Case, variant: Variant) -> Array:
    """Turn standard normal values into the streams or y, with the case's magnitudes."""
    # With `apart`, each coefficient shows alone in some channel, however small it is.
    owner = np.arange(case.width) % (case.n + 1)
    apart = case.values.apart and case.width > case.n and case.layout != "broadcast"
    ends = (case.values.y_magnitude,) * 2 if name == "y" else case.values.magnitudes
    sizes = _token_magnitudes(case, ends, _STREAM_MAGNITUDES, _stream_range(variant))
    if name == "y":
        return normal * sizes[:, None] * (owner == case.n if apart else 1)
    if "zero" in case.values.patterns:
        sizes[::4] = 0
    if variant.op.is_broadcast:
        return normal * sizes[:, None] * (owner < case.n if apart else 1)
    if case.layout == "broadcast":
        normal = normal[:, :1].repeat(case.n, 1)
    return normal * sizes[:, None, None] * (owner == np.arange(case.n)[:, None] if apart else 1)


def _upstream(normal: Array, case: Case, variant: Variant) -> Array:
    limits = _FLOAT16_GRADIENTS if variant.precision.dtype == "float16" else (0, np.inf)
    if case.layout == "broadcast":
        return normal[:1].repeat(case.rows, 0)
    sizes = _token_magnitudes(case, case.values.gradients, _GRADIENT_MAGNITUDES, limits)
    return (normal.T * sizes).T


def _coefficients(name: str, normal: Array, case: Case, variant: Variant) -> Array:
    if "signed_coefficients" in case.values.patterns:
        could_overflow = case.values.every_magnitude and variant.precision.dtype == "float16"
        return (0.5 if could_overflow else 3) * normal
    gates = 1 / (1 + np.exp(-2 * normal))
    if "small_coefficients" in case.values.patterns:
        return ((0.5 + gates).T * np.geomspace(1e-8, 1e-2, case.rows)).T
    return 2 * gates if name == "h_post" else gates


def _bias(case: Case, layout: Layout, rng: Random) -> Array:
    n = case.n
    pre, post = rng.uniform(*case.values.gates, (2, n))
    if "trained" in case.values.patterns:
        post = rng.uniform(-10, -2, n)
    elif "even_gates" in case.values.patterns:
        spaced = np.geomspace(*case.values.gates, n)
        pre, post = spaced, spaced[::-1]
    count = max(layout.logits - 2 * n, 0)
    shape = (n, n) if count == n * n else (1, count)
    res = _logits(0.8 * rng.standard_normal(shape), case, rng) if count else np.zeros(0)
    bias = join(pre, post, res.ravel())[: layout.logits]
    if "exact_bias" in case.values.patterns:  # so that a port that rounds z is judged sharply
        return np.round(16 * bias) / 16
    return bias


def _logits(normal: Array, case: Case, rng: Random) -> Array:
    """Turn standard normal values into res logits, with the case's pattern."""
    z = case.values.deviation * normal + case.values.offset
    if "trained" in case.values.patterns:
        z = rng.uniform(-30, 10, z.shape)
    elif "identity" in case.values.patterns:
        z -= 8 * (1 - np.eye(*z.shape[-2:]))
    elif "low_column" in case.values.patterns:
        z[..., :, -1] -= 22
    elif "low_row" in case.values.patterns:
        z[..., -1, :] -= 22
    elif "ties" in case.values.patterns:
        z = np.round(4 * z) / 4
    elif "masks" in case.values.patterns:
        kept = (np.eye(*z.shape[-2:]) == 1) | (np.arange(z.shape[-1]) == 0)
        z[(rng.uniform(size=z.shape) < 0.3) & ~kept] = -np.inf
    return z


def squares_of_tokens(x: Array, n: int) -> Array:
    """Each token's sum of squares. An x with no stream axis stands for n copies of itself."""
    return (x**2).sum((1, 2)) if x.ndim == 3 else n * (x**2).sum(1)
