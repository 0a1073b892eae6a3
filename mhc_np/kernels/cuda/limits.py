"""Checks that refuse what the GPU kernels cannot run, before anything is compiled for it."""

from mhc_np.conventions import Convention
from mhc_np.kernels.sinkhorn.rules import EPS_RANGE, MAX_STREAMS, fits_in_registers
from mhc_np.kernels.sinkhorn.wide import MOST_ITERATIONS


def refusal(what: str) -> ValueError:
    """The error for a feature of a convention that has no GPU kernel."""
    return ValueError(f"convention: 'cuda' has no kernel for {what}; use 'numba' or 'numpy'")


def check_streams(n: int) -> int:
    if n > MAX_STREAMS:
        raise ValueError(
            f"backend: 'cuda' expects at most {MAX_STREAMS} streams, or rows of a matrix, got {n}; "
            "'numba' and 'numpy' take any number"
        )
    return n


def check_sinkhorn(n: int, convention: Convention) -> None:
    if not fits_in_registers(check_streams(n), convention):
        raise ValueError(
            "convention: 'cuda' expects an eps of 0, or from {:g} to {:g}, ".format(*EPS_RANGE)
            + f"got {convention.eps}; 'numba' and 'numpy' take any"
        )
    if convention.iterations > MOST_ITERATIONS:
        raise ValueError(
            f"iterations: 'cuda' expects at most {MOST_ITERATIONS}, got {convention.iterations}; "
            "'numba' and 'numpy' take more"
        )
