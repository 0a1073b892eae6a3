"""Results as Numba device arrays that also speak DLPack, which alone can describe bfloat16."""

import ctypes
from typing import Any

from cuda.core.utils import StridedMemoryView
from numba import cuda

from cuda import core
from mhc_np.kernels.cuda.device_array import DeviceArray
from mhc_np.kernels.cuda.elementwise import contiguous_steps
from mhc_np.kernels.cuda.foreign import LEGACY_STREAM

_DLPACK_CUDA, _NO_WAITING = 2, -1


class Result(cuda.devicearray.DeviceNDArray):
    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.gpu_data.context.device.id

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        ours, theirs = int(self.stream) or LEGACY_STREAM, int(stream or LEGACY_STREAM)
        if theirs not in (ours, _NO_WAITING):
            core.Stream.from_handle(theirs).wait(core.Stream.from_handle(ours))
        address = self.__cuda_array_interface__["data"][0]
        if self.size:
            buffer = core.Buffer.from_handle(address, self.alloc_size, owner=self)
        else:  # a null address would not say which GPU it is on
            buffer = core.Device().allocate(1, stream=core.Stream.from_handle(LEGACY_STREAM))
        steps = tuple(stride // self.dtype.itemsize for stride in self.strides)
        view = StridedMemoryView.from_buffer(buffer, self.shape, steps, dtype=self.dtype)
        return view.__dlpack__(**options)


def as_numba_array(array: DeviceArray, context: Any, stream: int) -> Result:
    itemsize, address = array.dtype.itemsize, ctypes.c_void_p(array.memory.address)
    data = None
    if array.size:
        data = cuda.MemoryPointer(context, address, array.size * itemsize, owner=array.memory.owner)
    strides = tuple(itemsize * step for step in contiguous_steps(array.shape))
    bound = 0 if stream == LEGACY_STREAM else context.create_external_stream(stream)
    return Result(array.shape, strides, array.dtype, stream=bound, gpu_data=data)
