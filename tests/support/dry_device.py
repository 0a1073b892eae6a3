"""A device that runs nothing, and notes which kernels the public functions would launch."""

from unittest import mock

import numpy as np

from mhc_np.kernels.cuda.runtime.compiler import form_of
from mhc_np.kernels.cuda.runtime.device import Device
from mhc_np.ops import places


def launches_of(call):
    """Each form of each kernel that `call()` launches, as (kernel, arguments)."""
    launches = {}

    class DryDevice(Device):
        allocate = advance = upload = borrow = lend = lambda self, *args: None

        def download(self, array):
            return np.zeros(array.shape, array.dtype)

        def launch(self, kernel, grid, threads, args):
            launches[kernel, *map(form_of, args)] = kernel, args

    with mock.patch.object(places, "_device_type", return_value=DryDevice):
        call()
    return launches
