"""Chooses and runs the Sinkhorn kernels. What one cannot hold in its range, the next redoes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import FLOAT64, Array, DType, cast, quiet
from mhc_np.conventions import Convention, cached_per_convention
from mhc_np.kernels.cpu.residuals import (
    sinkhorn_factors,
    sinkhorn_factors_backward,
    sinkhorn_lanes,
    sinkhorn_wide,
)
from mhc_np.kernels.cpu.residuals.matrices import Form, form_of
from mhc_np.kernels.cpu.residuals.running import (
    EXP_WORK,
    matrices_in,
    rules_for_factors,
    run_haltably,
    scale_of,
    where_marked,
)
from mhc_np.kernels.cpu.residuals.sinkhorn_factors import Settings
from mhc_np.kernels.cpu.residuals.stages import ALONE, LEAST_SHARED, share_rows
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Constant, Kernel
from mhc_np.kernels.cpu.tile.workspace import workspace
from mhc_np.kernels.cpu.tokens import over_tokens
from mhc_np.kernels.sinkhorn import wide
from mhc_np.kernels.sinkhorn.rules import Rules, fits_in_registers, is_moderate, rules_of
from mhc_np.kernels.sinkhorn.steps import Scale
from mhc_np.layout import Layout
from mhc_np.reference.float_range import near_zero_for_sinkhorn
from mhc_np.reference.residuals import sinkhorn as reference

_LANE_WORK, _FACTOR_WORK = 2**21, 2**20  # entries × iterations in one chunk
_MOST_LANES = 16  # in any vector. A multiple of this many matrices leaves no lane idle.


class Plan(NamedTuple):
    """The settings of the kernels in lanes. Each row of z holds a matrix, from `offset` on."""

    offset: int
    n: Constant
    rules: Rules
    in_lanes: bool  # or else the matrices are for `sinkhorn_factors`
    chunk: int  # matrices


def sinkhorn(logits: Array, convention: Convention) -> Array:
    return tempered(convention, 1.0, logits)


def sinkhorn_backward(grad: Array, logits: Array, convention: Convention) -> Array:
    return tempered(convention, 1.0, grad, logits)


def tempered(convention: Convention, temperature: float, *inputs: Array) -> Array:
    """Compute Sinkhorn of z / temperature from (z,), or the gradient of z from (grad, z).

    Unless the temperature is 1, the convention must be plain but for its iterations.
    """
    z = inputs[-1]
    (tokens, n, _), plan = z.shape, plan_for(convention, z.shape[1], 0)
    if not (plan.in_lanes and is_moderate(temperature)):
        return _by_factors(convention, temperature, *inputs)
    out, scale = empty(z.shape, z.dtype), scale_of(temperature, z.dtype)
    rows = [array.reshape(tokens, n * n) for array in (out, *inputs)]
    if (redo := _in_lanes(plan, None if temperature == 1 else scale, *rows)) is not None:
        marked, *rest = where_marked(redo, *inputs)
        out[marked] = _after_dividing(tempered, convention, temperature, *rest)
    return out


def forward(z: Array, layout: Layout, convention: Convention) -> Array:
    tokens, n = len(z), layout.n
    plan = plan_for(convention, n, layout.res.start)
    if not plan.in_lanes:
        return _by_factors(convention, 1.0, matrices_in(z, layout))
    out = empty((tokens, n * n), z.dtype)
    _in_lanes(plan, None, out, z)
    return out.reshape(tokens, n, n)


def backward(grad: Array, z: Array, layout: Layout, convention: Convention) -> Array:
    """Begin the gradient of z. Only its res part is written."""
    out, shape = empty(z.shape, z.dtype), (len(z), layout.n**2)
    plan = plan_for(convention, layout.n, layout.res.start)
    if plan.in_lanes:
        _in_lanes(plan, None, out, grad.reshape(shape), z)
    else:
        grad_res = _by_factors(convention, 1.0, grad, matrices_in(z, layout))
        out[:, layout.res] = grad_res.reshape(shape)
    return out


@cached_per_convention
def plan_for(convention: Convention, n: int, offset: int) -> Plan:
    in_lanes = fits_in_registers(n, convention) and convention.iterations <= wide.MOST_ITERATIONS
    chunk = (_LANE_WORK // (n * n * convention.iterations) // _MOST_LANES + 1) * _MOST_LANES
    return Plan(offset, Constant(n), rules_of(convention), in_lanes, chunk)


def _in_lanes(plan: Plan, scale: Scale | None, out: Array, *inputs: Array) -> Array | None:
    """Fill `out` from (z,) or (grad, z). Returns `redo` if matrices with a `scale` are left."""
    redo, work = np.empty(len(out), out.dtype), _backward if len(inputs) > 1 else _forward
    return redo if over_tokens(partial(work, plan, scale), plan.chunk, redo, out, *inputs) else None


def _forward(plan: Plan, scale: Scale | None, redo: Array, out: Array, z: Array) -> bool:
    """Run the forward kernels on one chunk. Returns True if they leave matrices to `redo`."""
    args = out, redo[None], z, plan.offset, plan.n, plan.rules
    failed = sinkhorn_lanes.forward(*args, scale) > 0
    if failed and scale is None:  # the wide kernel takes no temperature
        sinkhorn_wide.forward(*args)
    return failed and scale is not None


def _backward(
    plan: Plan, scale: Scale | None, redo: Array, out: Array, grad: Array, z: Array
) -> bool:
    scratch = workspace(sinkhorn_lanes.group_for(z) * 4 * plan.rules.iterations * plan.n)
    args = out, redo[None], scratch, grad, z, plan.offset, plan.n, plan.rules
    failed = sinkhorn_lanes.backward(*args, scale) > 0
    if failed and scale is None:
        sinkhorn_wide.backward(*args)
    return failed and scale is not None


def _by_factors(convention: Convention, temperature: float, *inputs: Array) -> Array:
    """Like `tempered`, at any size. What float32 cannot hold is first redone in float64."""
    z = inputs[-1]
    if not (is_moderate(temperature) and is_moderate(convention.eps or 1)):
        return _after_dividing(_beyond_range, convention, temperature, *inputs)
    out, redo = _try_factors(convention, temperature, *inputs)
    if redo is not None:
        marked, *rest = where_marked(redo, *inputs)
        if z.dtype == FLOAT64:
            out[marked] = _after_dividing(_beyond_range, convention, temperature, *rest)
        else:
            wide = (cast(array, FLOAT64) for array in rest)
            out[marked] = cast(_by_factors(convention, temperature, *wide), z.dtype)
    return out


@quiet
def _after_dividing(
    run: Callable[..., Array], convention: Convention, temperature: float, *inputs: Array
) -> Array:
    """Do what `tempered` does, by a function like it that gets z / temperature in float64."""
    *grad, z = (cast(array, FLOAT64) for array in inputs)
    result = run(convention, 1.0, *grad, z / temperature)
    return cast(result / temperature if grad else result, inputs[-1].dtype)


def _beyond_range(convention: Convention, _: float, *inputs: Array) -> Array:
    """Redo the matrices whose factors left float64's range, at last by the reference."""
    *grad, z = inputs
    out: Array = np.empty_like(z)
    redo: Array | None = np.ones(len(z))
    if not rules_of(convention).has_eps:
        s = near_zero_for_sinkhorn(reference.first_axis_as_rows(z, convention))
        raised = np.ascontiguousarray(reference.first_axis_as_rows(s, convention))
        out, redo = _try_factors(convention, 1.0, *grad, raised)
    if redo is not None:
        marked, *rest = where_marked(redo, *inputs)
        exact: Callable[..., Array] = reference.sinkhorn_backward if grad else reference.sinkhorn
        out[marked] = exact(*rest, convention)
    return out


def _try_factors(
    convention: Convention, temperature: float, *inputs: Array
) -> tuple[Array, Array | None]:
    """Run `sinkhorn_factors` on (z,) or (grad, z). Returns the result, and `redo` or None."""
    z = inputs[-1]
    kernel, vectors, settings, form, work = _plan_factors(
        convention, z.shape[1], z.dtype, len(inputs), temperature
    )
    out, redo = empty(z.shape, z.dtype), np.zeros(len(z), z.dtype)

    def run(halt: Array, out: Array, redo: Array, *inputs: Array) -> bool:
        args = out, redo[None], *inputs, workspace(vectors), settings(halt)
        if len(out) == 1 and out.size >= LEAST_SHARED:
            share_rows(kernel, args, form, out.size)
            return bool(redo[0])
        failed: bool = kernel(*args, ALONE)
        return failed

    return out, redo if run_haltably(run, form, work, _FACTOR_WORK, out, redo, *inputs) else None


@cached_per_convention
def _plan_factors(
    convention: Convention, n: int, dtype: DType, inputs: int, temperature: float
) -> tuple[Kernel, int, Callable[[Array], Settings], Form, int]:
    """The kernel, its vectors of scratch, its settings given `halt`, the form, and the work."""
    form = form_of(n, dtype.itemsize, convention.first == "column")
    settings = partial(Settings, form, rules_for_factors(convention), scale_of(temperature, dtype))
    kernel, vectors = sinkhorn_factors.forward, sinkhorn_factors.scratch_size(form)
    if inputs > 1:
        kernel = sinkhorn_factors_backward.backward
        vectors = sinkhorn_factors_backward.scratch_size(form, convention.iterations)
    return kernel, vectors, settings, form, n * n * (convention.iterations + EXP_WORK) * inputs
