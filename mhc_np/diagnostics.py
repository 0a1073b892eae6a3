"""Measures of a model's stability, in NumPy alone and in float64."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import FLOAT64, Array, ArrayLike, as_float, cast, quiet
from mhc_np.checks import check_flag, check_integer, check_number
from mhc_np.conventions import DEFAULT_CONVENTION, ConventionLike, as_convention
from mhc_np.ops.inputs import Streams, as_square, as_tuple
from mhc_np.ops.layer_pass import LayerPass
from mhc_np.ops.stack_pass import Stack
from mhc_np.params import LayerParams, Mappings
from mhc_np.reference.clamps import clamp
from mhc_np.reference.residuals.sinkhorn import COLUMN, ROW, first_axis_as_rows, normalise, start

__all__ = [
    "Gains",
    "LayerTrace",
    "column_error",
    "gains",
    "iterations_needed",
    "row_error",
    "saturated_gates",
    "second_singular_values",
    "spectral_norms",
    "stream_distances",
    "trace",
]


class Gains(NamedTuple):
    """How much the mixing can amplify a signal, layer by layer. A plain residual's gains are 1.

    Attributes
    ----------
    forward, backward : (L,) array
        The gains of each layer's own matrix.
    composite_forward, composite_backward : (L,) array
        The gains of the product from the first layer up to each, so the last entry is the whole
        stack's. With `to_end` the product runs from each layer to the last, and the first entry is
        the whole stack's.
    """

    forward: Array
    backward: Array
    composite_forward: Array
    composite_backward: Array


class LayerTrace(NamedTuple):
    """What `trace` saw in one layer, with one token axis.

    Attributes
    ----------
    res_logits : (tokens, n, n) array
        Or (tokens, k), for a residual constraint whose k logits are not n².
    mappings : Mappings
    distances : (n, n) array
        The `stream_distances` of the layer's output.
    """

    res_logits: Array
    mappings: Mappings
    distances: Array


def row_error(h_res: ArrayLike) -> Array:
    """For each (n, n) matrix, the largest distance of a row's sum from 1."""
    return _sum_error(_as_matrices("h_res", h_res), ROW)


def column_error(h_res: ArrayLike) -> Array:
    """For each (n, n) matrix, the largest distance of a column's sum from 1."""
    return _sum_error(_as_matrices("h_res", h_res), COLUMN)


@quiet
def iterations_needed(
    logits: ArrayLike,
    tolerance: float = 1e-6,
    *,
    limit: int = 1000,
    convention: ConventionLike = "plain",
) -> Array:
    """For each (n, n) matrix, the fewest iterations that bring all sums within `tolerance` of 1.

    The counts are floats: inf where `limit` iterations are not enough, and NaN where the matrix
    is undefined. The guard ``"add"`` keeps the sums about eps below 1 for ever.
    """
    z, tolerance = _as_matrices("logits", logits), check_number("tolerance", tolerance)
    convention, limit = as_convention(convention), check_integer("limit", limit, minimum=1)
    needed = np.full(z.shape[:-2], np.inf)
    log_p = start(first_axis_as_rows(clamp(z, convention.res_clamp), convention), convention)
    log_p, pending = log_p.reshape(-1, *z.shape[-2:]), np.arange(needed.size)
    for count in range(1, limit + 1):
        log_p, _ = normalise(log_p, COLUMN, convention)
        p = np.exp(log_p)
        error = np.maximum(_sum_error(p, ROW), _sum_error(p, COLUMN))
        needed.flat[pending[error <= tolerance]] = count
        needed.flat[pending[np.isnan(error)]] = np.nan
        log_p, pending = log_p[error > tolerance], pending[error > tolerance]
        if not pending.size:
            break
        log_p, _ = normalise(log_p, ROW, convention)
    return needed


@quiet
def gains(h_res: Sequence[ArrayLike], *, convention: ConventionLike, to_end: bool = False) -> Gains:
    """How much the mixing can amplify a signal (the paper's "Amax gain"), averaged over tokens.

    The forward gain is the largest absolute value among the row sums of the matrix that is
    applied, and the backward gain is the same for its column sums. The convention says whether that
    matrix is h_res or its transpose. A matrix with negative entries can amplify far more than its
    gains: see `spectral_norms`.

    Parameters
    ----------
    h_res : sequence of (..., n, n) arrays
        One for each layer, in the order in which they run. Leading axes broadcast.
    convention : str or Convention
    to_end : bool
        Whether the composite is the product from each layer to the last, as in the paper's
        figures 3b and 7b, and not from the first layer to each.
    """
    applied = _applied_matrices("h_res", h_res, convention)
    products = _products(applied, to_end)
    return Gains(
        *(
            np.array([np.abs(matrix.sum(axis)).max(-1).mean() for matrix in series])
            for series in (applied, products)
            for axis in (ROW, COLUMN)
        )
    )


@quiet
def spectral_norms(
    matrices: Sequence[ArrayLike], *, convention: ConventionLike, to_end: bool = False
) -> Array:
    """The most that the mixing up to each layer can lengthen a signal or a gradient.

    This is the largest singular value of the product, averaged over tokens. Unlike `gains`, it
    holds for negative entries too: [[2, −1], [−1, 2]] has gains of 1, and triples (1, −1).

    Parameters
    ----------
    matrices : sequence of (..., n, n) arrays
        Each layer's h_res, as in `gains`.
    convention, to_end
        As in `gains`.

    Returns
    -------
    (L,) array
    """
    return _singular_values(
        _products(_applied_matrices("matrices", matrices, convention), to_end), 0
    )


@quiet
def second_singular_values(h_res: Sequence[ArrayLike], *, convention: ConventionLike) -> Array:
    """How much of a difference between the streams survives the mixing up to each layer.

    A doubly stochastic matrix keeps the streams' mean, so its gain is 1 however much it averages
    them. Its second singular value is the most that it keeps of any difference between them: 1 for
    a permutation, and 0 once all streams are the same. This is that value for the product from the
    first layer up to each, averaged over tokens. It is NaN for one stream. Values near 1e-16 are
    rounding, and stand for anything smaller.

    Parameters
    ----------
    h_res, convention
        As in `gains`.

    Returns
    -------
    (L,) array
    """
    return _singular_values(
        _products(_applied_matrices("h_res", h_res, convention), to_end=False), 1
    )


def saturated_gates(
    mappings: Mappings, *, margin: float = 0.01, convention: ConventionLike = "plain"
) -> tuple[Array, Array]:
    """For h_pre and h_post, whether each gate's sigmoid is within `margin` of 0 or 1.

    Such a gate has a slope below `margin`, and hardly learns.
    """
    convention, margin = as_convention(convention), check_number("margin", margin, maximum=0.5)
    pre, post, _ = as_tuple("mappings", mappings, Mappings._fields)
    pre = cast(as_float("mappings.pre", pre), FLOAT64) - convention.pre_eps
    post = cast(as_float("mappings.post", post), FLOAT64) - convention.post_eps
    return (
        np.minimum(pre, 1 - pre) <= margin,
        np.minimum(post, convention.post_scale - post) <= margin * convention.post_scale,
    )


@quiet
def stream_distances(x: ArrayLike) -> Array:
    """The distance between each pair of streams over all tokens, as an (n, n) array.

    It is relative to the streams' root mean square norm: 0 for copies, and about 1.41 for unrelated
    streams.
    """
    streams = cast(Streams(x).values, FLOAT64).swapaxes(0, 1)
    distances = np.array([[np.linalg.norm(a - b) for b in streams] for a in streams])
    typical = np.linalg.norm(streams) / np.sqrt(len(streams))
    return np.where(distances == 0, 0, distances / typical)


def trace(
    h: ArrayLike,
    layers: Sequence[LayerParams],
    fs: Sequence[Callable[[Array], ArrayLike]],
    *,
    convention: ConventionLike = DEFAULT_CONVENTION,
) -> list[LayerTrace]:
    """Run the layers as `stack` does, and return a `LayerTrace` of each for the other measures."""
    model = Stack.from_hidden(h, layers, "fs", fs, convention, "numpy")
    n, call, traces = model.layout.n, model.call_sublayers(fs), []

    def observe(index: int, run: LayerPass, u: Array) -> Array:
        y = call(index, run, u)
        x = model.backend.layer_post(run.post(y), model.convention)
        res_logits = run.each_token(run.logits)[:, model.layout.res].copy()
        if res_logits.shape[1] == n * n:
            res_logits = res_logits.reshape(-1, n, n)
        mappings = Mappings(*map(run.each_token, run.mappings))
        traces.append(LayerTrace(res_logits, mappings, stream_distances(x)))
        return y

    model.forward(observe)
    return traces


def _applied_matrices(
    name: str, h_res: Sequence[ArrayLike], convention: ConventionLike
) -> list[Array]:
    """The matrix that each layer applies: its checked h_res, or the transpose."""
    transpose = as_convention(convention).transpose
    matrices = [_as_matrices(f"{name}[{k}]", layer) for k, layer in enumerate(h_res)]
    shapes = [matrix.shape for matrix in matrices]
    try:
        np.broadcast_shapes(*(shape[:-2] for shape in shapes))
        consistent = len({shape[-1] for shape in shapes}) == 1
    except ValueError:
        consistent = False
    if not consistent or any(0 in shape for shape in shapes):
        raise ValueError(f"{name}: expected layers with the same tokens and n, got shapes {shapes}")
    return [matrix.mT if transpose else matrix for matrix in matrices]


def _products(applied: list[Array], to_end: bool) -> list[Array]:
    """For each layer, the mixing from the first layer through it, or from it through the last."""
    if check_flag("to_end", to_end):
        return list(accumulate(reversed(applied), np.matmul))[::-1]
    return list(accumulate(applied, lambda product, matrix: matrix @ product))


def _singular_values(products: list[Array], index: int) -> Array:
    """For each product, the mean over tokens of its singular value at `index`, largest first.

    The mean is NaN if the product is not finite, or has too few singular values.
    """
    return np.array(
        [
            np.linalg.svdvals(product)[..., index].mean()
            if product.shape[-1] > index and np.isfinite(product).all()
            else np.nan
            for product in products
        ]
    )


def _as_matrices(name: str, value: ArrayLike) -> Array:
    return cast(as_square(name, value), FLOAT64)


@quiet
def _sum_error(matrices: Array, axis: int) -> Array:
    return np.abs(matrices.sum(axis) - 1).max(-1)
