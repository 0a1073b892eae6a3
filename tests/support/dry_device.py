"""A device that runs nothing, and notes which kernels the public functions would launch."""

import importlib
import pkgutil
from unittest import mock

import numpy as np

from mhc_np.kernels import cuda
from mhc_np.kernels.cuda.runtime.compiler import Kernel, unpack
from mhc_np.kernels.cuda.runtime.device import Device
from mhc_np.ops import places


def all_kernels():
    """The driver's side of `runtime` has none, and cannot be imported in the simulator."""
    names = [module.name for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
    names = [name for name in names if not name.endswith((".gpu", ".results"))]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value for value in values if isinstance(value, Kernel)}


def launches_of(call):
    """Each form of each kernel that `call()` launches, as (kernel, arguments)."""
    launches = {}

    class DryDevice(Device):
        borrow = lend = copy_memory = synchronize = describe = lambda self, *args: None
        allocate = upload = lambda self, *args: (0, None)

        def download(self, array):
            return np.zeros(array.shape, array.dtype)

        def launch(self, kernel, grid, threads, args):
            launches[kernel, unpack(args)[0]] = kernel, args

    with mock.patch.object(places, "_device_type", return_value=DryDevice):
        call()
    return launches
