"""Where each logit lies in z = [pre: n | post: n | res: k].

pre, post and res are the "parts" of z, and the residual constraint decides k. A head has only the
pre part. The parameter `scale` has one entry for each part that is present.
"""

import functools
from dataclasses import dataclass

import numpy as np

from mhc_np.arrays import Array

PARTS = "pre", "post", "res"


@dataclass(frozen=True, eq=False)
class Layout:
    """The layout of the logits for `n` streams. `sizes` counts the logits in each part.

    Get one from `of_layer` or `of_head`. They cache, so that layouts can be compared by identity.
    """

    n: int
    sizes: tuple[int, ...]

    @staticmethod
    @functools.cache
    def of_layer(n: int, res_logits: int) -> "Layout":
        return Layout(n, (n, n, res_logits) if res_logits else (n, n))

    @staticmethod
    @functools.cache
    def of_head(n: int) -> "Layout":
        return Layout(n, (n,))

    @functools.cached_property
    def logits(self) -> int:
        """The number of logits, m."""
        return sum(self.sizes)

    @property
    def scales(self) -> int:
        """The number of entries in `scale`."""
        return len(self.sizes)

    @property
    def parts(self) -> tuple[str, ...]:
        return PARTS[: self.scales]

    @functools.cached_property
    def pre(self) -> slice:
        return slice(0, self.n)

    @functools.cached_property
    def post(self) -> slice:
        return slice(self.n, 2 * self.n)

    @functools.cached_property
    def res(self) -> slice:
        return slice(2 * self.n, self.logits)

    def position(self, part: str, order: tuple[str, ...] = PARTS) -> slice:
        """Where a part lies, or would lie if the parts were stored in another `order`."""
        sizes = dict(zip(self.parts, self.sizes, strict=True))
        start = sum(sizes.get(earlier, 0) for earlier in order[: order.index(part)])
        return slice(start, start + sizes[part])


def join(pre: Array, post: Array, res: Array) -> Array:
    """Concatenate the three parts along the last axis, in the order of z."""
    return np.concatenate([pre, post, res], axis=-1)


def part_of(logit: int, n: int) -> int:
    """The index of a logit's part, and so of its scale. Kernels compile this function."""
    return 0 if logit < n else 1 if logit < 2 * n else 2


@functools.cache
def parts_of(logits: int, n: int) -> Array:
    """`part_of` for each of the first `logits` logits, as a read-only array."""
    parts = np.array([part_of(logit, n) for logit in range(logits)])
    parts.flags.writeable = False
    return parts
