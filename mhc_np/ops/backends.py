"""What a backend offers, and the choice of one."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from mhc_np.arrays import Array
from mhc_np.checks import check_choice
from mhc_np.conventions import Convention
from mhc_np.kernels.threads import run_unbroken
from mhc_np.ops import numpy_backend
from mhc_np.params import Mappings

# One path's share of the streams' gradient, in a form of the backend's choosing. Kernels keep it
# as factors until `add_shares`, so that the gradient is written, and rounded, once.
Share = Any

# Below this much work NumPy takes a few milliseconds, and loading the kernels does not pay.
AUTO_THRESHOLD = 2**20


class Backend(Protocol):
    """The operations of `mhc_np.reference`, on checked, C-contiguous arrays with one token axis.

    Streams and their gradients may be 16-bit. Results of that kind take the type of x. `scale` has
    three numbers, or for a head one. `alone` says that no other share will join the one returned.
    """

    def sinkhorn(self, logits: Array, convention: Convention) -> Array: ...

    def sinkhorn_backward(self, grad: Array, logits: Array, convention: Convention) -> Array: ...

    def compute_logits(
        self, x: Array, weight: Array, bias: Array, scale: Array, convention: Convention
    ) -> tuple[Array, Any]:
        """The logits, and whatever spares the backward pass from computing them again."""

    def layer_pre(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        scale: Array,
        convention: Convention,
        previous_pre: Array | None,
    ) -> tuple[Array, Any, Mappings, Array]:
        """The results of `compute_logits`, `constrain` and `aggregate`."""

    def head(
        self, x: Array, weight: Array, bias: Array, scale: Array, convention: Convention
    ) -> Array:
        """`compute_logits`, `pre_gate` and `aggregate`."""

    def compute_logits_backward(
        self, grad: Array, x: Array, weight: Array, scale: Array, convention: Convention, saved: Any
    ) -> tuple[Share, Array, Array, Array]: ...

    def constrain(self, z: Array, n: int, convention: Convention) -> Mappings: ...

    def constrain_backward(
        self, grad: Mappings, z: Array, n: int, convention: Convention
    ) -> Array: ...

    def pre_gate(self, z: Array, convention: Convention) -> Array: ...

    def pre_gate_backward(self, grad: Array, z: Array) -> Array: ...

    def aggregate(self, x: Array, h_pre: Array) -> Array: ...

    def aggregate_backward(
        self, grad: Array, x: Array, h_pre: Array, alone: bool
    ) -> tuple[Share, Array]: ...

    def layer_post(
        self, x: Array, y: Array, h_post: Array, h_res: Array, convention: Convention
    ) -> Array: ...

    def layer_post_backward(
        self,
        grad: Array,
        x: Array,
        y: Array,
        h_post: Array,
        h_res: Array,
        convention: Convention,
        alone: bool,
    ) -> tuple[Share, Array, Array, Array]: ...

    def add_shares(self, x: Array, shares: Sequence[Share]) -> Array:
        """The gradient of x, from at most one share of each backward pass above."""

    def mix_history(self, states: Sequence[Array], weights: Array) -> Array:
        """The result has the type of the first state."""

    def mix_history_backward(
        self, grad: Array, states: Sequence[Array], weights: Array
    ) -> tuple[Array, Array]: ...


def select_backend(name: str, first: Array, work: int) -> Backend:
    """`first` has been taken by its `Place`. `work` counts stream values, plus `sinkhorn_work`."""
    if not isinstance(first, np.ndarray):
        return importlib.import_module("mhc_np.kernels.cuda")
    if check_choice("backend", name, ("auto", "numpy", "numba", "cuda")) == "numba":
        return _load_kernels()
    if name == "auto" and work >= AUTO_THRESHOLD and _kernels_load():
        return _load_kernels()
    return numpy_backend


def sinkhorn_work(entries: int, convention: Convention) -> int:
    return entries * convention.iterations * 2


@functools.cache
def _load_kernels() -> Any:
    try:
        run_unbroken(lambda: importlib.import_module("numba"))
    except Exception as error:  # a build for another NumPy raises SystemError, among others
        raise ImportError(
            f"backend: 'numba' needs Numba, which failed to import ({error}); "
            "backend='numpy' works without it"
        ) from error
    return run_unbroken(lambda: importlib.import_module("mhc_np.kernels.cpu"))


@functools.cache
def _kernels_load() -> bool:
    try:
        _load_kernels()
    except ImportError:
        return False
    return True
