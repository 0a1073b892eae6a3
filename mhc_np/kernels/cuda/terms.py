"""Terms of the streams' gradient, kept as factors until they are added up.

A term that is the only one is written at once instead, and is a plain `DeviceArray`.
"""

from typing import NamedTuple

from mhc_np.kernels.cuda.runtime.device_array import DeviceArray


class Aggregated(NamedTuple):
    h_pre: DeviceArray
    grad_u: DeviceArray


class Mixed(NamedTuple):
    h_res: DeviceArray
    grad_x_next: DeviceArray
    transpose: bool


class Projected(NamedTuple):
    """(grad_mixes.T @ weight + factors[:, 0] · v) · factors[:, 1]: the path through the logits."""

    grad_mixes: DeviceArray
    weight: DeviceArray
    factors: DeviceArray
