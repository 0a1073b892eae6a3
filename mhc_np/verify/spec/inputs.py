"""The values of a case's inputs. They depend on its name and its sizes, and on nothing else."""

import functools
import zlib
from dataclasses import replace

import numpy as np

from mhc_np.arrays import Array, Shape, quiet
from mhc_np.layout import Layout, join
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.operations import gradients_of, has_tokens, is_gradient
from mhc_np.verify.spec.steps import PROJECTION
from mhc_np.verify.spec.variant import Variant

Random = np.random.RandomState  # the one generator whose numbers NumPy promises never to change

_SHARED_WEIGHT = 2**16  # entries; a larger weight is drawn once for all cases
# Within these, a float16 port's streams and gradients neither overflow nor vanish.
_FLOAT16_STREAMS, _FLOAT16_GRADIENTS = (1e-4, 2e3), (1e-3, 8.0)
# The same for a port that holds sums over the channels in float16 too.
_ALL_FLOAT16_STREAMS = 1e-2, 16.0


@quiet
def make_inputs(case: Case, variant: Variant, draw: str = "") -> dict[str, Array]:
    """The forward's inputs and an upstream gradient for each output: rounded, and in float64.

    They have the case's distinct tokens. Each `draw` gives other values of the same kind.
    """
    op, inputs = variant.op, {}
    sizes = case.sizes._replace(tokens=case.rows)
    for name in op.forward_inputs + gradients_of(op.forward_outputs + op.optional_outputs):
        shape, type_name = variant.shape_of(name, sizes), _type_to_round_to(name, variant)
        if name == "weight" and np.prod(shape) > _SHARED_WEIGHT:
            inputs[name] = _shared_weight(shape, case.projection, type_name, draw)
            continue
        rng = _generator(f"{case.name}/{name}{draw}")
        values = _shaped(name, rng.standard_normal(shape), case, variant, rng, inputs)
        inputs[name] = FORMATS[type_name].round(values)
    return inputs


def token_order(case: Case) -> Array | None:
    """For each token that the port gets, which of the distinct ones it is.

    No two neighbours are the same. With more distinct tokens than a call takes, the order runs on
    through several calls.
    """
    if not case.distinct:
        return None
    if case.distinct > case.tokens:
        return np.arange(-(-case.distinct // case.tokens) * case.tokens) % case.distinct
    steps = _generator(case.name).randint(1, max(case.distinct, 2), case.tokens)
    steps[: case.distinct] = 1
    return (steps.cumsum() - 1) % case.distinct


def in_batches(case: Case, rows: int, tokens: int) -> Case:
    """The case for `rows` distinct tokens, `tokens` in each call."""
    return replace(case, tokens=tokens, distinct=0 if rows == tokens else rows)


def _generator(seed: str) -> Random:
    return Random(zlib.crc32(seed.encode()))


def _type_to_round_to(name: str, variant: Variant) -> str:
    """What the port will round to the streams' type is given so that the rounding is exact."""
    precision = variant.precision
    is_rounded = name == "y_bias" or (
        not has_tokens(name)
        and precision.holds_in_16_bits("parameters", *["weight"] * (name == "weight"))
    )
    types = [variant.type_of(name), precision.dtype if is_rounded else precision.compute_type]
    return min(types, key=lambda type_name: FORMATS[type_name].digits)


@functools.lru_cache(maxsize=6)
def _shared_weight(shape: Shape, deviation: float, type_name: str, draw: str) -> Array:
    normal = _generator(f"weight{draw}").standard_normal(shape)
    weight = FORMATS[type_name].round(normal * deviation / np.sqrt(shape[1]))
    weight.flags.writeable = False
    return weight


def _shaped(
    name: str, normal: Array, case: Case, variant: Variant, rng: Random, earlier: dict[str, Array]
) -> Array:
    layout = variant.layout(case.n)
    if is_gradient(name):
        return _upstream(normal, case, variant)
    if name in ("x", "y"):
        return _streams(name, normal, case, variant)
    if name == "weight":
        return normal * case.projection / np.sqrt(normal.shape[1])
    if name == "mixes":
        return normal * case.projection
    if name == "dots":
        return normal * case.projection * np.sqrt((earlier["x"] ** 2).mean((1, 2)))[:, None]
    if name == "squares":
        return (earlier["x"] ** 2).sum((1, 2))
    if name == "scale":
        sizes = [2.1, 0.02, 0.25] if case.pattern == "trained" else [0.7, 0.4, 0.6 * case.deviation]
        return np.multiply(sizes, case.scale_signs)[: len(normal)] * (1 + 0.01 * normal)
    if name == "bias":
        return _bias(case, layout, rng)
    if name == "logits":
        if variant.op.is_simplex:  # from rows that keep every entry to rows that keep one
            normal = normal * np.geomspace(0.02, 1, case.rows)[:, None]
        return _logits(normal, case, rng) * variant.temperature
    if name in ("norm_weight", "output_norm_weight"):
        return 1 + 0.3 * normal
    if name == "y_bias":
        return 0.5 * normal * _sizes(case.y_magnitude, case.y_magnitude, 1, _stream_range(variant))
    if name == "h_res" and variant.convention.residual == "identity":
        return np.eye(case.n) + 0 * normal
    return _coefficients(name, normal, case)


def _sizes(first: float, last: float, count: int, limits: tuple[float, float]) -> Array:
    if first == 0:
        return np.zeros(count)
    return np.clip(np.geomspace(first, last, count), *limits)


def _stream_range(variant: Variant) -> tuple[float, float]:
    precision = variant.precision
    if precision.dtype != "float16":
        return 0, np.inf
    holds_sums = precision.holds_in_16_bits("coefficients", "logits", "normalised", "parameters")
    holds_sums |= precision.holds_in_16_bits("weight") and variant.op.has(PROJECTION)
    return _ALL_FLOAT16_STREAMS if holds_sums else _FLOAT16_STREAMS


def _streams(name: str, normal: Array, case: Case, variant: Variant) -> Array:
    # With `apart`, each coefficient shows alone in some channel, however small it is.
    owner = np.arange(case.width) % (case.n + 1)
    apart = case.apart and case.width > case.n
    if name == "y":
        size = _sizes(case.y_magnitude, case.y_magnitude, 1, _stream_range(variant))
        return normal * size * (owner == case.n if apart else 1)
    sizes = _sizes(*case.magnitudes, case.rows, _stream_range(variant))
    if case.pattern == "zero":
        sizes[::4] = 0
    if case.pattern == "copies":
        normal = normal[:, :1].repeat(case.n, 1)
    return normal * sizes[:, None, None] * (owner == np.arange(case.n)[:, None] if apart else 1)


def _upstream(normal: Array, case: Case, variant: Variant) -> Array:
    limits = _FLOAT16_GRADIENTS if variant.precision.dtype == "float16" else (0, np.inf)
    if case.pattern == "copies":
        normal = normal[:1].repeat(case.rows, 0)
    return (normal.T * _sizes(*case.gradients, case.rows, limits)).T


def _coefficients(name: str, normal: Array, case: Case) -> Array:
    if case.pattern == "signed_coefficients":
        return 3 * normal
    gates = 1 / (1 + np.exp(-2 * normal))
    if case.pattern == "small_coefficients":
        return ((0.5 + gates).T * np.geomspace(1e-8, 1e-2, case.rows)).T
    return 2 * gates if name == "h_post" else gates


def _bias(case: Case, layout: Layout, rng: Random) -> Array:
    n = case.n
    pre, post = rng.uniform(*case.gates, (2, n))
    if case.pattern == "trained":
        post = rng.uniform(-10, -2, n)
    elif case.pattern == "even_gates":
        spaced = np.geomspace(*case.gates, n)
        pre, post = spaced, spaced[::-1]
    count = max(layout.logits - 2 * n, 0)
    shape = (n, n) if count == n * n else (1, count)
    res = _logits(0.8 * rng.standard_normal(shape), case, rng) if count else np.zeros(0)
    bias = join(pre, post, res.ravel())[: layout.logits]
    if case.pattern == "exact_bias":  # so that a port which rounds its logits is judged sharply
        return np.round(16 * bias) / 16
    return bias


def _logits(normal: Array, case: Case, rng: Random) -> Array:
    z = case.deviation * normal + case.offset
    if case.pattern == "trained":
        z = rng.uniform(-30, 10, z.shape)
    elif case.pattern == "identity":
        z -= 8 * (1 - np.eye(*z.shape[-2:]))
    elif case.pattern == "low_column":
        z[..., :, -1] -= 22
    elif case.pattern == "low_row":
        z[..., -1, :] -= 22
    elif case.pattern == "ties":
        z = np.round(4 * z) / 4
    elif case.pattern == "masks":
        kept = (np.eye(*z.shape[-2:]) == 1) | (np.arange(z.shape[-1]) == 0)
        z[(rng.uniform(size=z.shape) < 0.3) & ~kept] = -np.inf
    return z
