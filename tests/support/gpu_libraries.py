"""The few things that the tests on a GPU do with device arrays, in each library's own way."""

import contextlib
import ctypes
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

STALL_MICROSECONDS = 200_000


class Numba:
    def __init__(self):
        from numba import cuda

        self.cuda, self.current = cuda, 0

    def upload(self, array):
        bits = array.view(f"u{array.itemsize}")  # Numba cannot copy bfloat16 as such
        return self.cuda.to_device(bits, stream=self.current).view(array.dtype)

    def download(self, array):
        host = array.copy_to_host(stream=self.current)
        self.cuda.synchronize()
        return host

    def adopt(self, result):
        return self.cuda.as_cuda_array(result)

    def address(self, array):
        return array.device_ctypes_pointer.value

    def assign(self, target, source):
        target.copy_to_device(source, stream=self.current)

    @contextlib.contextmanager
    def side_stream(self):
        """Makes current a stream that the default one does not wait for, and gives its handle."""
        from cuda import core

        self.cuda.current_context()
        stream = core.Device().create_stream()
        self.current = self.cuda.external_stream(int(stream.handle))
        self.current.owner = stream
        try:
            yield int(stream.handle)
        finally:
            self.current = 0


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")

    def upload(self, array):
        if array.dtype == ml_dtypes.bfloat16:
            pytest.importorskip("cupy", "14", reason="CuPy has bfloat16 from version 14")
        return self.cupy.asarray(array)

    def download(self, array):
        return self.cupy.asnumpy(array)

    def adopt(self, result):
        return self.cupy.from_dlpack(result)

    def address(self, array):
        return array.data.ptr

    def assign(self, target, source):
        target.data.copy_from_device_async(source.data, source.nbytes)

    @contextlib.contextmanager
    def side_stream(self):
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr


class PyTorch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this PyTorch is built without CUDA, or cannot use this driver")

    def upload(self, array):
        bits = self.torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(self.torch, array.dtype.name)).cuda()

    def download(self, tensor):
        if tensor.dtype == self.torch.bfloat16:
            return tensor.cpu().view(self.torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.cpu().numpy()

    def adopt(self, result):
        return self.torch.from_dlpack(result)

    def address(self, tensor):
        return tensor.data_ptr()

    def assign(self, target, source):
        target.copy_(source)

    @contextlib.contextmanager
    def side_stream(self):
        stream = self.torch.cuda.Stream()
        with self.torch.cuda.stream(stream):
            yield stream.cuda_stream


class LikeJax:
    """A Numba array that shows only what an array of JAX's shows on a GPU."""

    def __init__(self, array, is_sharded=False):
        from mhc_np.kernels.cuda.runtime.results import _as_result

        self.result, self.is_sharded = _as_result(array[:]), is_sharded
        if array.dtype != ml_dtypes.bfloat16 and not is_sharded:
            interface = array.__cuda_array_interface__
            read_only = interface["data"][0], True
            self.__cuda_array_interface__ = interface | {"data": read_only, "stream": None}

    def __array__(self, dtype=None, copy=None):
        return to_host(self.result)

    def __dlpack__(self, **options):
        return self.result.__dlpack__(**options)

    def __dlpack_device__(self):
        if self.is_sharded:
            raise BufferError("it is sharded")
        return self.result.__dlpack_device__()

    def devices(self):
        return [SimpleNamespace(platform="gpu")]


def stall(stream):
    """Hold up the stream with this handle, so that whatever fails to wait for it overtakes it."""
    sleep, pointer = ctypes.CDLL(None).usleep, ctypes.c_void_p
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuLaunchHostFunc(pointer(stream), sleep, pointer(STALL_MICROSECONDS)) == 0


def to_host(result):
    assert result.__cuda_ndarray__
    return np.asarray(result)
