"""Reading other libraries' device arrays, on stand-ins that need no GPU."""

import ctypes
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import mhc_np

ADDRESS, HANDLE = 0x7F00_0000_0100, 0x5500_0000_0040


@pytest.fixture
def foreign():
    pytest.importorskip("numba_cuda")
    from mhc_np.kernels.cuda.runtime import foreign

    return foreign


class WithInterface:
    def __init__(self, **fields):
        usual = {"shape": (2, 3), "typestr": "<f4", "data": (ADDRESS, False), "version": 3}
        self.__cuda_array_interface__ = usual | fields


class NumbaArray(WithInterface):
    __cuda_ndarray__ = True
    shape, strides, dtype = (2, 3), (0, 4), np.dtype(np.float32)
    device_ctypes_pointer = ctypes.c_size_t(ADDRESS)

    def __init__(self, stream):
        super().__init__(strides=None)  # as Numba has it, even for this broadcast
        self.stream = stream


def test_the_interface_without_its_optional_fields(foreign):
    array = WithInterface()
    assert foreign.describe("x", array) == (ADDRESS, (2, 3), (12, 4), np.float32, None, array)


def test_strides_and_lengths_become_plain_integers(foreign):
    got = foreign.describe("x", WithInterface(shape=np.array([2, 3]), strides=[np.int32(-4), 8]))
    assert (got.shape, got.strides) == ((2, 3), (-4, 8))
    assert {type(number) for number in got.shape + got.strides} == {int}


def test_an_empty_array_may_have_no_address(foreign):
    assert foreign.describe("x", WithInterface(shape=(0, 3), data=(None, False))).address == 0


def test_bfloat16_is_known_by_its_dtype(foreign):
    array = WithInterface(typestr="|V2")
    array.dtype = np.dtype(ml_dtypes.bfloat16)
    got = foreign.describe("x", array)
    assert (got.dtype, got.strides) == (ml_dtypes.bfloat16, (6, 2))


def test_a_mask_is_refused(foreign):
    with pytest.raises(TypeError, match="logits: expected a plain array"):
        foreign.describe("logits", WithInterface(mask=WithInterface()))


def test_an_unknown_library_keeps_its_stream_alive_through_the_array(foreign):
    array = WithInterface(stream=HANDLE)
    stream = foreign.describe("x", array).stream
    assert stream == (HANDLE, array)
    assert stream.__cuda_stream__() == (0, HANDLE)
    assert foreign.library_stream(array) is None


@pytest.mark.parametrize("handle", [0, 1, 2], ids=["null", "legacy", "per_thread"])
def test_every_default_stream_becomes_the_legacy_one(handle, foreign):
    for array in (WithInterface(stream=handle), NumbaArray(SimpleNamespace(handle=handle))):
        assert foreign.describe("x", array).stream == (1, None)


def test_a_numba_array_gives_its_own_strides_and_stream(foreign):
    bound = SimpleNamespace(handle=HANDLE)
    array = NumbaArray(bound)
    got = foreign.describe("x", array)
    assert got == (ADDRESS, (2, 3), (0, 4), np.float32, (HANDLE, bound), array)
    assert foreign.describe("x", NumbaArray(0)).stream == (1, None)


def test_a_view_of_numbas_managed_memory(foreign):
    class Managed(np.ndarray):
        __cuda_ndarray__ = True

    view = np.zeros((4, 3)).view(Managed)[1::2]
    got = foreign.describe("x", view)
    assert got[:5] == (view.ctypes.data, (2, 3), (48, 8), np.float64, (1, None))


def test_a_cupy_array_is_on_the_current_stream(foreign, monkeypatch):
    current = SimpleNamespace(ptr=HANDLE)
    cuda = SimpleNamespace(get_current_stream=lambda: current)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=WithInterface, cuda=cuda))
    assert foreign.describe("x", WithInterface()).stream == (HANDLE, current)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_host_backends_refuse_a_device_array(backend):
    with pytest.raises(TypeError, match="logits: expected an array on the CPU, got one on a GPU"):
        mhc_np.sinkhorn(WithInterface(shape=(3, 3)), backend=backend)


class TestTensors:
    """PyTorch's tensors on the CPU stand in for those on a GPU."""

    current = SimpleNamespace(cuda_stream=HANDLE)

    @pytest.fixture
    def torch(self, monkeypatch):
        torch = pytest.importorskip("torch")
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        return torch

    @pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
    def test_a_view_that_requires_a_gradient(self, dtype, torch, foreign):
        whole = torch.zeros(4, 6, dtype=getattr(torch, dtype.__name__), requires_grad=True)
        got, size = foreign.describe("x", whole[1:, ::2].T), whole.itemsize
        assert got[:4] == (whole.data_ptr() + 6 * size, (3, 3), (2 * size, 6 * size), dtype)
        assert got.stream == (HANDLE, self.current)

    def test_a_lazy_negation_is_carried_out(self, torch, foreign):
        got = foreign.describe("x", torch.tensor([1 + 2j]).conj().imag)
        assert ctypes.c_float.from_address(got.address).value == -2

    def test_other_types_and_layouts_are_refused(self, torch, foreign):
        with pytest.raises(TypeError, match=r"x: expected a device array of .* tensor of int64"):
            foreign.describe("x", torch.arange(3))
        with pytest.raises(TypeError, match="x: expected a dense tensor"):
            foreign.describe("x", torch.eye(3).to_sparse())
