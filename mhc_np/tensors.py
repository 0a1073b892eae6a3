"""The shape and the kind of each named tensor. Steps, and the verifier's ops, refer to these."""

from enum import Enum
from typing import NamedTuple

from mhc_np.arrays import Shape
from mhc_np.layout import Layout


class Kind(Enum):
    """The role of a tensor, which decides its type and whether it has a token axis."""

    STREAM = "a row of C values, or n of them, for each token; may have 16 bits"
    COEFFICIENT = "a few numbers for each token, in the type computed with"
    PARAMETER = "shared by all tokens, in the type computed with"


class Tensor(NamedTuple):
    """A tensor's kind, and the names of its axes without the token axis.

    n is the number of streams, C their width, and m the number of logits.
    """

    kind: Kind
    axes: tuple[str, ...]

    def shape(self, layout: Layout, width: int) -> Shape:
        lengths = axis_lengths(layout, width)
        return tuple(lengths[axis] for axis in self.axes)


def axis_lengths(layout: Layout, width: int) -> dict[str, int]:
    """The length of each axis that a `Tensor` can name."""
    return {
        "n": layout.n,
        "C": width,
        "n·C": layout.n * width,
        "m": layout.logits,
        "res logits": layout.res.stop - layout.res.start,
        "scales": layout.scales,
    }


TENSORS = {
    "x": Tensor(Kind.STREAM, ("n", "C")),
    "x_next": Tensor(Kind.STREAM, ("n", "C")),
    "u": Tensor(Kind.STREAM, ("C",)),
    "y": Tensor(Kind.STREAM, ("C",)),
    "weight": Tensor(Kind.PARAMETER, ("m", "n·C")),
    "bias": Tensor(Kind.PARAMETER, ("m",)),
    "scale": Tensor(Kind.PARAMETER, ("scales",)),
    "logits": Tensor(Kind.COEFFICIENT, ("m",)),
    "z_pre": Tensor(Kind.COEFFICIENT, ("n",)),
    "z_post": Tensor(Kind.COEFFICIENT, ("n",)),
    "z_res": Tensor(Kind.COEFFICIENT, ("res logits",)),
    "h_pre": Tensor(Kind.COEFFICIENT, ("n",)),
    "h_post": Tensor(Kind.COEFFICIENT, ("n",)),
    "h_res": Tensor(Kind.COEFFICIENT, ("n", "n")),
}
