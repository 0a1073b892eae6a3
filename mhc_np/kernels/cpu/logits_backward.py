"""The backward pass of `compute_logits`: the gradients of x and of the parameters, in one pass.

The parameters' gradients are sums over tokens, whose order must not depend on the number of
threads. So the tokens are cut into *sections* by the shape alone, and the sections' sums are added
in order. If that gives the threads too little to share, the channels are cut into *slices* too,
which changes no sum. A *task* is one slice of one section.
"""

from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.backend import Params, Term
from mhc_np.kernels.cpu.logits import ROOT, R, part_of
from mhc_np.kernels.cpu.mixing import Mixing, distinct_streams
from mhc_np.kernels.cpu.mixing_backward import as_mixing
from mhc_np.kernels.cpu.projection_backward import (
    FEW,
    ROWS,
    A,
    B,
    G,
    Operands,
    project_backward,
    scratch_for,
)
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, Switch, helper
from mhc_np.kernels.cpu.tile.workspace import workspace
from mhc_np.kernels.cpu.tokens import cut
from mhc_np.kernels.runtime.threads import get_num_threads, run_in_chunks
from mhc_np.kernels.thresholds import SMALLEST_GRADIENT, TINY

_SLICE = 256  # channels: the least in a slice, since shorter rows come slowly from memory
_TASKS = 64  # that a large call can be cut into. More sections would mean more sums to add.
_TASKS_PER_THREAD = 4  # so that a fast thread can take over from a slow one
LEAST_TASK = 2**19  # values of the streams: about a millisecond of work
_MOST_SECTION = 2**25  # values in a section, because Ctrl-C must wait for a task to end


@quiet
def gradients(
    grad_z: Array,
    terms: Sequence[Term],
    x: Array,
    params: Params,
    saved: Array,
    out: Array | None,
    earlier_post: Array | None = None,
) -> tuple[Array, Params, Array | None]:
    """Compute the gradients of x, with `terms` added, and of the parameters.

    Given `earlier_post`, the third result is the gradient of the y of the layer before.
    """
    (tokens, n, width), (weight, bias, scale) = x.shape, params
    m, dtype = len(bias), weight.dtype
    grad_x = empty(x.shape, x.dtype) if out is None else out
    grad_y = empty((0 if earlier_post is None else tokens, width), x.dtype)
    gate = np.empty((0, n), dtype) if earlier_post is None else earlier_post
    operands = Operands(grad_x, grad_y, gate, distinct_streams(x))
    per_token = operands, as_mixing(x, terms), grad_z, saved

    section, channels = task_shape(tokens, n, width)
    sections, slices = -(-tokens // section), -(-width // channels)
    grad_weights = empty((sections, *weight.shape), dtype)
    bias_and_scale = np.zeros((slices, sections, m + len(scale)))  # each slice finds the same sums

    def run_task(task: int, _: int) -> None:
        s, i = divmod(task, sections)
        own = per_token if sections == 1 else cut(per_token, i * section, (i + 1) * section)
        factors = np.zeros((len(own[-1]), G + m + ROWS), dtype)  # a tile reads past the last logit
        limits = s * channels, min((s + 1) * channels, width)
        sums, scratch = (grad_weights[i], bias_and_scale[s, i]), workspace(scratch_for(n, m))
        _backward(*own, params, *sums, factors, scratch, limits, tokens <= FEW or None)

    if tokens:
        run_in_chunks(run_task, sections * slices, 1)
    if sections == 1:
        grad_weight, totals = grad_weights[0], bias_and_scale[0, 0].astype(dtype)
    else:
        grad_weight, totals = grad_weights.sum(0), bias_and_scale[0].sum(0).astype(dtype)
    grad_params = Params(grad_weight, totals[:m], totals[m:])
    return grad_x, grad_params, None if earlier_post is None else grad_y


def task_shape(tokens: int, n: int, width: int) -> tuple[int, int]:
    """Choose the number of tokens in a section, and of channels in a slice.

    Only the second depends on the number of threads.
    """
    if tokens * n * width < LEAST_TASK:
        return max(tokens, 1), width
    most_slices = -(-width // _SLICE)
    section = max(tokens * most_slices // _TASKS, LEAST_TASK // min(n * width, 4 * _SLICE))
    section = max(min(section, _MOST_SECTION // (n * width)), 1)
    tasks = min(_TASKS_PER_THREAD * get_num_threads(), tokens * n * width // LEAST_TASK + 1)
    slices = -(-tasks // -(-tokens // section))
    return section, -(-most_slices // slices) * _SLICE


@Kernel
def _backward(
    operands: Operands,
    mixing: Mixing,
    grad_z: Array,
    saved: Array,
    params: Params,
    grad_weight: Array,
    bias_and_scale: Array,
    factors: Array,
    scratch: Array,
    channels: tuple[int, int],
    few: Switch,
) -> None:
    """Run one task. `factors` and `bias_and_scale` must start as zeros."""
    _write_factors(factors, bias_and_scale, grad_z, saved, params, operands.grad_x.shape[1])
    project_backward(operands, mixing, factors, params.weight, grad_weight, scratch, channels, few)


@helper
def _write_factors(
    factors: Array, bias_and_scale: Array, grad: Array, saved: Array, params: Params, n: int
) -> None:
    """Take the logits' gradient back through the bias, the scale and the norm, token by token.

    This writes the `factors` that `projection_backward` describes, and adds the gradients of the
    bias and the scale to `bias_and_scale`.
    """
    m, length = params.weight.shape
    for t in range(len(grad)):
        r, root, along_logits = saved[t, R], saved[t, ROOT], 0.0
        rescaling = _rescaling(grad, t, params.scale, n, r)
        for k in range(m):
            factors[t, G + k] = np.float64(params.scale[part_of(k, n)]) * grad[t, k] * rescaling
            along_logits += factors[t, G + k] * saved[t, k]
            bias_and_scale[k] += grad[t, k]
            bias_and_scale[m + part_of(k, n)] += grad[t, k] * saved[t, k]
        factors[t, A] = -along_logits / (length * (root if root != 0 else 1.0))
        factors[t, B] = 1 / (r * rescaling)


@helper
def _rescaling(grad: Array, t: int, scale: Array, n: int, r: float) -> float:
    """A factor that scales up token t's tiny gradients, lest their products underflow."""
    size = 0.0
    for k in range(grad.shape[1]):
        size = max(size, abs(np.float64(scale[part_of(k, n)]) * grad[t, k]))
    if size == 0:
        return 1.0
    return max(max(TINY / max(size, r), SMALLEST_GRADIENT / size), 1.0)
