"""Device arrays of Numba, CuPy and PyTorch, as arguments and as results."""

import ctypes
import gc
import struct

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.compare import assert_same_bits, leaves, map_tree
from support.gpu_libraries import LikeJax, to_host
from support.gpu_ops import GPU_OPS, draw, every_dtype, every_op, run
from support.table import Inputs

pytestmark = pytest.mark.gpu

CUDA, FLOAT, BFLOAT = 2, 2, 4  # in DLPack


@pytest.fixture
def launches():
    from mhc_np.kernels.cuda.runtime.device import Device

    with Device.recording() as launches:
        yield launches


@every_op
@every_dtype
@pytest.mark.parametrize("leading", [(2, 3), (0,)], ids=["tokens", "empty"])
def test_device_arrays_give_device_arrays_and_stay_unchanged(op, dtype, leading, library):
    host = draw(op, Inputs(leading, 4, 24, dtype))
    device = map_tree(library.upload, host)
    results, want = run(op, *device, "auto"), run(op, *host)
    assert_same_bits(map_tree(to_host, results), want)
    assert_same_bits(map_tree(library.download, device), host)
    addresses = [array.device_ctypes_pointer.value for array in leaves(results) if array.size]
    assert not set(addresses) & set(map(library.address, leaves(device)))


@every_dtype
def test_arguments_and_results_pass_without_a_copy(dtype, library, launches):
    host = GPU_OPS["layer_post"].arguments(Inputs((5,), 4, 64, dtype))
    device = map_tree(library.upload, host)
    result = mhc_np.layer_post(*device)
    # The array interface has no name for bfloat16, and Numba reads nothing else.
    adopted = result if isinstance(result, type(device[0])) else library.adopt(result)
    launched = [[a.address for a in args if hasattr(a, "address")] for *_, args in launches]
    assert launched == [[library.address(array) for array in (adopted, *device)]]
    assert_same_bits(library.download(adopted), mhc_np.layer_post(*host, backend="cuda"))


@every_dtype
def test_streams_are_written_in_place(dtype, library):
    host = GPU_OPS["layer_post_pre"].arguments(Inputs((70,), 4, 1032, dtype))
    x, *others = map_tree(library.upload, host)
    x_next, *results = mhc_np.layer_post_pre(x, *others, out=x)
    assert x_next is x
    got = library.download(x), map_tree(to_host, results)
    assert_same_bits(got, mhc_np.layer_post_pre(*host, backend="cuda"))


def test_results_are_taken_through_the_array_interface(library, numba):
    z = Inputs(dtype=np.float32).logits(4, 4)
    result = mhc_np.sinkhorn(library.upload(z))
    adopted = numba.cuda.as_cuda_array(result)
    assert numba.address(adopted) == numba.address(result)
    assert_same_bits(numba.download(adopted), mhc_np.sinkhorn(z, backend="cuda"))


def test_empty_results_are_taken(library):
    result = mhc_np.sinkhorn(library.upload(np.zeros((0, 4, 4), np.float32)))
    assert library.download(library.adopt(result)).shape == (0, 4, 4)


@every_dtype
@pytest.mark.parametrize(
    "index",
    [np.s_[1::2], np.s_[:, 1:5], np.s_[:, :, 3:35], np.s_[1::3, ::2, ::2], np.s_[::-1, 2:6, ::-3]],
    ids=["tokens", "streams", "channels", "all", "reversed"],
)
def test_strided_views(index, dtype, library):
    if hasattr(library, "torch") and index == np.s_[::-1, 2:6, ::-3]:
        pytest.skip("PyTorch has no negative strides")
    whole = Inputs((6,), 8, 40, dtype).x()
    h_pre = np.arange(whole[index].shape[1], dtype=np.float32)
    got = mhc_np.aggregate(library.upload(whole)[index], h_pre)
    assert_same_bits(to_host(got), mhc_np.aggregate(whole[index], h_pre, backend="cuda"))


@every_op
@every_dtype
def test_views_that_start_between_128_bit_words(op, dtype, library):
    def shifted(array):
        return library.upload(np.insert(array, 0, 0))[1:].reshape(array.shape)

    host = draw(op, Inputs((5,), 4, 64, dtype))
    assert_same_bits(map_tree(to_host, run(op, *map_tree(shifted, host))), run(op, *host))


def test_a_broadcast_numba_array(numba):
    z = np.broadcast_to(Inputs(()).logits(4, 4), (300, 4, 4))
    got = mhc_np.sinkhorn(numba.cuda.to_device(z))
    assert_same_bits(to_host(got), mhc_np.sinkhorn(z, backend="cuda"))


def test_managed_and_pinned_memory(numba):
    z = Inputs((5,)).logits(4, 4)
    managed, pinned = numba.cuda.managed_array(z.shape), numba.cuda.pinned_array(z.shape)
    managed[...] = pinned[...] = z
    want = mhc_np.sinkhorn(z, backend="cuda")
    assert_same_bits(to_host(mhc_np.sinkhorn(managed[1:])), want[1:])
    assert_same_bits(mhc_np.sinkhorn(pinned, backend="cuda"), want)


def test_results_outlive_their_inputs_and_the_original_array(library):
    z = Inputs((512,), dtype=np.float32).logits(4, 4)
    want = mhc_np.sinkhorn(z, backend="cuda")
    adopted = library.adopt(mhc_np.sinkhorn(library.upload(z)))
    gc.collect()
    for _ in range(12):  # whatever was freed is written over
        mhc_np.sinkhorn(library.upload(-z))
    assert_same_bits(library.download(adopted), want)


def test_the_first_array_decides_where_results_go(library):
    inputs = Inputs(dtype=np.float32)
    x, h_pre = inputs.x(), inputs.coefficients(4)
    on_host = mhc_np.aggregate(x, library.upload(h_pre), backend="cuda")
    assert type(on_host) is np.ndarray
    assert_same_bits(to_host(mhc_np.aggregate(library.upload(x), h_pre)), on_host)


def test_wrong_device_arrays_are_refused_by_name(library):
    z = np.zeros((3, 4, 4), np.float32)
    with pytest.raises(TypeError, match="logits: expected a device array of float64"):
        mhc_np.sinkhorn(library.upload(z.astype(np.int32)))
    with pytest.raises(TypeError, match="logits: expected an array on the CPU"):
        mhc_np.sinkhorn(library.upload(z), backend="numba")


def test_dlpack_refuses_another_device(numba):
    result = mhc_np.sinkhorn(numba.upload(np.zeros((3, 4, 4))))
    assert "dltensor" in repr(result.__dlpack__(dl_device=result.__dlpack_device__()))
    with pytest.raises(BufferError, match="dl_device"):
        result.__dlpack__(dl_device=(1, 0))


def exported(array):
    """From the DLTensor in its capsule: the address, device, type code, bits and shape."""
    capsule, open_capsule = array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
    open_capsule.restype = ctypes.c_void_p
    open_capsule.argtypes = ctypes.py_object, ctypes.c_char_p
    raw = ctypes.string_at(open_capsule(capsule, b"dltensor"), 48)
    data, kind, _, ndim, code, bits, _, shape, _, offset = struct.unpack("QiiiBBHQQQ", raw)
    return data + offset, kind, code, bits, tuple((ctypes.c_int64 * ndim).from_address(shape))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_results_of_every_type_and_their_views_are_exported(dtype, numba):
    h = numba.upload(np.zeros((1, 6), dtype))
    x, size = mhc_np.expand(h, 2), h.dtype.itemsize
    kind = CUDA, BFLOAT if dtype is ml_dtypes.bfloat16 else FLOAT, 8 * size
    first, second = x.reshape(12).split(8)
    for view, skipped, shape in [
        (x, 0, (1, 2, 6)),
        (x.squeeze(), 0, (2, 6)),
        (x.view(dtype), 0, (1, 2, 6)),
        (x.ravel(), 0, (12,)),
        (x[0, 1], 6, (6,)),
        (first, 0, (8,)),
        (second, 8, (4,)),
    ]:
        assert exported(view) == (numba.address(x) + skipped * size, *kind, shape)
    assert exported(mhc_np.expand(h[:0], 2))[1:] == (*kind, (0, 2, 6))


@pytest.mark.parametrize("shape", [(3, 2, 5), (0, 2, 5)])
def test_a_result_is_the_array_that_numba_would_have_made(shape, numba):
    ours = mhc_np.expand(numba.cuda.device_array((shape[0], 5), np.float32), 2)
    theirs = numba.cuda.device_array(shape, np.float32)
    differing = {name for name in vars(theirs) if vars(ours)[name] != vars(theirs)[name]}
    assert differing <= {"gpu_data", "_dummy"}
    assert (ours.flags, ours.copy_to_host().shape) == (theirs.flags, shape)


def test_a_strided_out_is_refused(numba):
    x, *others = map_tree(numba.upload, GPU_OPS["layer_post"].arguments(Inputs((6,))))
    with pytest.raises(ValueError, match="out: expected a C-contiguous device array"):
        mhc_np.layer_post(x[::2], *(array[:3] for array in others), out=x[::2])


@every_dtype
@pytest.mark.parametrize(
    "index", [np.s_[:], np.s_[1:, :, ::2], np.s_[:0]], ids=["all", "part", "empty"]
)
def test_an_array_is_taken_through_dlpack(index, dtype, numba):
    x = Inputs((3,), 4, 16, dtype).x()
    got = mhc_np.collapse(LikeJax(numba.upload(x)[index]))
    assert_same_bits(to_host(got), mhc_np.collapse(x[index], backend="cuda"))


@every_dtype
def test_what_dlpack_does_not_allow_is_refused(dtype, numba):
    host = GPU_OPS["layer_post"].arguments(Inputs(dtype=dtype))
    x, y, *coefficients = map_tree(numba.upload, host)
    with pytest.raises(ValueError, match="out: expected a writable array"):
        mhc_np.layer_post(x, y, *coefficients, out=LikeJax(x))
    with pytest.raises(TypeError, match="x: expected an array on the CPU, got one on a GPU"):
        mhc_np.collapse(LikeJax(x), backend="numpy")
    with pytest.raises(
        TypeError, match=r"x: expected an array that lies whole on one GPU.*sharded"
    ):
        mhc_np.collapse(LikeJax(x, is_sharded=True))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_jaxs_own_arrays(dtype, real_gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX cannot use the GPU")
    x = Inputs((300,), 4, 64, dtype).x()
    got = jax.dlpack.from_dlpack(mhc_np.collapse(-jax.numpy.asarray(x)))
    assert_same_bits(np.asarray(got), mhc_np.collapse(-x, backend="cuda"))


def test_transposed_and_expanded_tensors(pytorch):
    z = Inputs(()).logits(4, 4)
    got = mhc_np.sinkhorn(pytorch.upload(z).T.expand(3, 4, 4))
    assert_same_bits(to_host(got), mhc_np.sinkhorn(np.stack([z.T] * 3), backend="cuda"))


def test_a_layer_inside_autograd(pytorch):
    """PyTorch runs the pullback on a thread of its own, and its tensors require gradients."""
    torch = pytorch.torch

    def doubling(u):
        return 2 * torch.from_dlpack(u), lambda grad_y: (2 * torch.from_dlpack(grad_y), None)

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(context, x, *params):
            out, context.pullback = mhc_np.layer_vjp(x, params, doubling)
            return torch.from_dlpack(out)

        @staticmethod
        def backward(context, grad):
            return tuple(map(torch.from_dlpack, leaves(context.pullback(grad))))

    inputs = Inputs((9,), 4, 64, ml_dtypes.bfloat16)
    x, params, grad = inputs.x(), inputs.params(), inputs.x()
    tensors = [pytorch.upload(array).requires_grad_() for array in (x, *params)]
    out = Layer.apply(*tensors)
    got = out.detach(), torch.autograd.grad(out, tensors, pytorch.upload(grad))
    want, pullback = mhc_np.layer_vjp(
        x, params, lambda u: (u + u, lambda g: (g + g, None)), backend="cuda"
    )
    assert_same_bits(map_tree(pytorch.download, got), (want, pullback(grad)))
