"""The steps that a CPU fuses. A tile of tokens does not fit on a GPU's chip, so they chain."""

from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.constraints import constrain
from mhc_np.kernels.cuda.device_array import DeviceArray
from mhc_np.kernels.cuda.gates import pre_gate
from mhc_np.kernels.cuda.mixing import aggregate
from mhc_np.kernels.cuda.projection import Projection, compute_logits
from mhc_np.params import Mappings


def layer_pre(
    x: DeviceArray,
    weight: DeviceArray,
    bias: DeviceArray,
    scale: DeviceArray,
    convention: Convention,
    previous_pre: DeviceArray | None,
) -> tuple[DeviceArray, Projection, Mappings, DeviceArray]:
    z, saved = compute_logits(x, weight, bias, scale, convention)
    mappings = constrain(z, x.shape[1], convention)
    return z, saved, mappings, aggregate(x, mappings.pre if previous_pre is None else previous_pre)


def head(
    x: DeviceArray, weight: DeviceArray, bias: DeviceArray, scale: DeviceArray, rules: Convention
) -> DeviceArray:
    return aggregate(x, pre_gate(compute_logits(x, weight, bias, scale, rules)[0], rules))
