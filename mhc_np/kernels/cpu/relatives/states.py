"""The passes over a token's states, or streams, that `attention` and `tanh` share. All in float64.

`project` multiplies each normalised state by the rows of a weight, which gives the logits z. `mix`
then sums the states, which by now are in the cache. A pass takes a `group` of states and so many
`rows` of the weight at a time. Both must be constants.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from mhc_np.arrays import FLOAT64, Array
from mhc_np.kernels.cpu.history import States
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile import wide
from mhc_np.kernels.cpu.tile.memory import array_at, load, prefetch, repeat, store, zeros
from mhc_np.kernels.cpu.tile.registers import ACCUMULATORS
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tile.wide import LANES, SPAN, VECTORS, WIDE, gather, load_vector, scatter
from mhc_np.kernels.cpu.tile.workspace import carve, clear, workspace
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.kernels.thresholds import SMALLEST_FLOAT64_NORM
from mhc_np.kernels.tile.arithmetic import add_product, fma

_LEAST_VALUES, _MOST_VALUES = 2**18, 2**21  # of the states in one chunk
GROUP = 4  # the most states that are taken at a time


class Scratch(NamedTuple):
    """The first two have a row for each vector of channels, and the others a column for a state."""

    weight: Array
    grad_weight: Array
    z: Array
    grad_z: Array
    inverse_norm: Array
    mixing: Array  # what each state is multiplied by, in u
    grad_mixing: Array
    radial: Array  # N(state) times the gradient that reaches it


def run(kernel: Kernel, args: tuple[object, ...], tokens: int, *sizes: int) -> None:
    """Share the tokens among threads. `sizes` are those of `_scratch`."""
    chunk = _chunk(tokens, sizes[1] * sizes[2])
    run_in_chunks(lambda *part: kernel(*args, _scratch(*sizes), *part), tokens, chunk)


def run_backward(
    kernel: Kernel, args: tuple[object, ...], tokens: int, logits: int, n: int, width: int
) -> Array:
    """Like `run`, and returns the weight's gradient."""

    def work(grad_weight: Array, start: int, stop: int) -> None:
        kernel(grad_weight, *args, _scratch(logits, n, width), start, stop)

    return sum_over_chunks(work, tokens, n * width, logits, width)


def sum_over_chunks(
    work: Callable[[Array, int, int], object], tokens: int, values: int, *shape: int
) -> Array:
    """Add up what ``work(term, start, stop)`` writes to `term`, for tokens of so many `values`.

    The chunks do not depend on the number of threads, so neither do the bits of the sum.
    """
    chunk = _chunk(tokens, values)
    terms = empty((-(-tokens // chunk) or 1, *shape), FLOAT64)
    run_in_chunks(lambda start, stop: work(terms[start // chunk], start, stop), tokens, chunk)
    return terms.sum(0) if len(terms) > 1 else terms[0]


def _chunk(tokens: int, values: int) -> int:
    return -(-min(max(tokens * values // 16, _LEAST_VALUES), _MOST_VALUES) // values)


def _scratch(logits: int, n: int, width: int) -> Array:
    """Memory for n states of that width, each with so many logits, rounded up to whole tiles."""
    return workspace(2 * (logits + ACCUMULATORS // GROUP) * (width // LANES + n + GROUP + 1))


@helper
def prepare(memory: Array, n: int, weight: Array, gain: Array, scale: float, rows: int) -> Scratch:
    """Carve the scratch, and widen scale · weight · gain. An empty gain stands for 1."""
    logits, width = weight.shape
    padded = -(-logits // rows) * rows
    widened, memory = carve(memory, WIDE, -(-width // LANES), padded)
    grad, memory = carve(memory, WIDE, -(-width // LANES), padded)
    small, memory = carve(memory, WIDE, 4 + 2 * logits, -(-(n + GROUP) // LANES))
    clear(small)  # so that the padding of grad_z adds nothing
    for k in range(padded):
        for c in range(0, width, LANES):
            values = scale * load_vector(weight, (min(k, logits - 1), c), width - c)
            if len(gain):
                values = values * load_vector(gain, (0, c), width - c)
            store(widened, (c // LANES, k * LANES), LANES, values)
    z, grad_z = small[4 : 4 + logits], small[4 + logits :]
    return Scratch(widened, grad, z, grad_z, small[:1], small[1:2], small[2:3], small[3:4])


@helper
def inverse_norm_of(squares: float, width: int, eps: float) -> float:
    """1 / r, or NaN if the squares have left float64's range."""
    r = math.sqrt(squares / width + eps)
    return math.nan if r == math.inf or (r < SMALLEST_FLOAT64_NORM and squares > 0) else 1 / r


@helper
def project(
    scratch: Scratch, states: States, t: int, width: int, eps: float, rows: int, group: int
) -> None:
    """Find the norms and z of token t, and fetch the next token meanwhile."""
    n = len(states.addresses)
    for first in range(0, n, group):
        addresses = wide.next_entries(states.addresses, first, group)
        for row in range(0, len(scratch.z), rows):
            products, squares = zeros(WIDE, rows, group), zeros(WIDE, 1, group)
            for i in range(len(scratch.weight)):
                values = gather(states.like, (t, i * LANES), width - i * LANES, addresses).T
                for address in addresses:
                    prefetch(array_at(address, states.like), (t + 1, i * LANES), 1, 1)
                weights = load(scratch.weight, (i, row * LANES), rows * LANES, 1, rows)
                products = add_product(weights.T, values, products)
                squares = fma(values, values, squares)
            dots, sums_of_squares = lane_sum(products), lane_sum(squares)
            for j in range(min(group, n - first)):
                inverse_norm = inverse_norm_of(sums_of_squares[j], width, eps)
                scratch.inverse_norm[0, first + j] = inverse_norm
                for k in range(min(rows, len(scratch.z) - row)):
                    scratch.z[row + k, first + j] = dots[k * group + j] * inverse_norm


@helper
def mix(u: Array, scratch: Scratch, states: States, t: int) -> None:
    width = u.shape[1]
    for c in range(0, width, SPAN):
        total = zeros(WIDE, 1, VECTORS)
        for j in range(len(states.addresses)):
            state = array_at(states.addresses[j], states.like)
            total = fma(scratch.mixing[0, j], wide.load_wide(state, (t, c), width - c), total)
        wide.store_wide(u, (t, c), width - c, total)


@helper
def mix_backward(scratch: Scratch, grad_u: Array, states: States, t: int, group: int) -> None:
    """Find `grad_mixing`."""
    n, width = len(states.addresses), grad_u.shape[1]
    for first in range(0, n, group):
        addresses = wide.next_entries(states.addresses, first, group)
        products = zeros(WIDE, group, 1)
        for c in range(0, width, LANES):
            values = gather(states.like, (t, c), width - c, addresses)
            products = fma(load_vector(grad_u, (t, c), width - c), values, products)
        dots = lane_sum(products)
        for j in range(min(group, n - first)):
            scratch.grad_mixing[0, first + j] = dots[j]


@helper
def write_gradients(
    grad_states: States, grad_u: Array, scratch: Scratch, states: States, t: int, group: int
) -> None:
    """Write the states' gradients, through u and through z, and add to that of the weight."""
    n, width = len(states.addresses), grad_u.shape[1]
    for j in range(n):
        for k in range(len(scratch.z)):
            scratch.radial[0, j] += scratch.grad_z[k, j] * scratch.z[k, j]
        scratch.radial[0, j] /= -width
    for j in range(0, n, group):
        sources = wide.next_entries(states.addresses, j, group)
        targets = wide.next_entries(grad_states.addresses, j, group)
        for i in range(len(scratch.weight)):
            c, inverse_norm = i * LANES, repeat(scratch.inverse_norm, (0, j), 1, group)
            normed = inverse_norm * gather(states.like, (t, c), width - c, sources).T
            total = repeat(scratch.radial, (0, j), 1, group) * normed
            for k in range(len(scratch.z)):
                grad_z = repeat(scratch.grad_z, (k, j), 1, group)
                total = fma(grad_z, load(scratch.weight, (i, k * LANES), LANES, 1, 1), total)
                so_far = load(scratch.grad_weight, (i, k * LANES), LANES, 1, 1)
                so_far = add_product(grad_z, normed.T, so_far)
                store(scratch.grad_weight, (i, k * LANES), LANES, so_far)
            g = load_vector(grad_u, (t, c), width - c)
            total = fma(repeat(scratch.mixing, (0, j), 1, group), g, inverse_norm * total)
            scatter(grad_states.like, (t, c), width - c, targets, total.T)


@helper
def unpack_grad_weight(out: Array, scratch: Scratch) -> None:
    for k in range(len(out)):
        for i in range(len(scratch.weight)):
            values = load(scratch.grad_weight, (i, k * LANES), LANES, 1, 1)
            store(out, (k, i * LANES), out.shape[1] - i * LANES, values)
