"""Terms of the streams' gradient, kept as factors until a kernel adds them up."""

from typing import Any, NamedTuple


class Aggregated(NamedTuple):
    """The path through u."""

    h_pre: Any
    grad_u: Any


class Mixed(NamedTuple):
    """The path through h_res. `transpose` is the convention's."""

    h_res: Any
    grad_x_next: Any
    transpose: bool
