"""The host's side of "cuda", on the benchmarks' stand-in for the driver. No kernel runs.

Each test has a process of its own, so that the stand-in meets no real driver.
"""

import textwrap
from pathlib import Path

import pytest

from support.processes import python

pytestmark = pytest.mark.stand_in

PRELUDE = f"""
import ctypes, struct, sys, ml_dtypes, numpy as np, mhc_np
sys.path.insert(0, {str(Path(__file__).parents[2] / "asv_benchmarks")!r})
from benchmarks.cuda_host import load_stand_in_driver, to_device
stand_in = load_stand_in_driver()

def exported(array):
    '''From the DLTensor in its capsule: the address, device, type code, bits and shape.'''
    capsule, open_capsule = array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
    open_capsule.restype = ctypes.c_void_p
    open_capsule.argtypes = ctypes.py_object, ctypes.c_char_p
    raw = ctypes.string_at(open_capsule(capsule, b"dltensor"), 48)
    data, kind, _, ndim, code, bits, _, shape, _, offset = struct.unpack("QiiiBBHQQQ", raw)
    return data + offset, kind, code, bits, tuple((ctypes.c_int64 * ndim).from_address(shape))

def address(array):
    return array.device_ctypes_pointer.value
"""
CUDA, FLOAT, BFLOAT = 2, 2, 4  # in DLPack


def run(code):
    assert python(PRELUDE + textwrap.dedent(code) + "print('done')").endswith("done")


def test_results_of_every_type_and_their_views_are_exported():
    run(f"""
        for dtype, code, bits in [
            (np.float64, {FLOAT}, 64), (np.float32, {FLOAT}, 32),
            (np.float16, {FLOAT}, 16), (ml_dtypes.bfloat16, {BFLOAT}, 16),
        ]:
            x = mhc_np.expand(to_device(np.zeros((1, 6), dtype)), 2)
            first, second = x.reshape(12).split(8)
            for view, skipped, shape in [
                (x, 0, (1, 2, 6)), (x.squeeze(), 0, (2, 6)), (x.view(dtype), 0, (1, 2, 6)),
                (x.ravel(), 0, (12,)), (x[0, 1], 6, (6,)), (first, 0, (8,)), (second, 8, (4,)),
            ]:
                want = address(x) + skipped * bits // 8, {CUDA}, code, bits, shape
                assert exported(view) == want, (dtype, shape)
            empty = mhc_np.expand(to_device(np.zeros((1, 6), dtype))[:0], 2)
            assert exported(empty)[1:] == ({CUDA}, code, bits, (0, 2, 6))
    """)


def test_a_result_is_the_array_that_numba_would_have_made():
    run("""
        from numba import cuda
        for shape in [(3, 2, 5), (0, 2, 5)]:
            ours = mhc_np.expand(cuda.device_array((shape[0], 5), np.float32), 2)
            theirs = cuda.device_array(shape, np.float32)
            differing = {name for name in vars(theirs) if vars(ours)[name] != vars(theirs)[name]}
            assert differing <= {"gpu_data", "_dummy"}, differing
            assert (ours.flags, ours.copy_to_host().shape) == (theirs.flags, shape)
    """)


def test_a_prepared_launch_passes_each_calls_own_arguments_and_stream():
    run("""
        from numba import cuda
        ctypes.c_int.in_dll(stand_in, "parameters_to_keep").value = 9
        for tokens, width, handle in [(3, 8, 0), (70, 5000, 0x7700), (3, 8, 0), (3, 8, 0x9900)]:
            x, h_pre = map(to_device, (np.zeros((tokens, 4, width)), np.zeros((tokens, 4))))
            u = mhc_np.aggregate(x.bind(cuda.external_stream(handle)) if handle else x, h_pre)
            launch = (ctypes.c_uint64 * 7).in_dll(stand_in, "last_launch")
            *grid, threads, rows, planes, stream = launch
            assert (grid, rows, planes, stream) == ([tokens, 1, 1], 1, 1, handle or 1)
            assert threads == (32 if width == 8 else 128)
            assert list((ctypes.c_uint64 * 9).in_dll(stand_in, "last_parameters")) == [
                address(u), tokens, width, address(x), 4 * tokens, width, address(h_pre), tokens, 4
            ]
    """)


def test_out_may_overlap_x_and_may_not_be_strided():
    run("""
        x, y, post, res = map(to_device, map(np.zeros, [(6, 4, 8), (6, 8), (6, 4), (6, 4, 4)]))
        assert mhc_np.layer_post(x, y, post, res, out=x) is x
        part = x[1:4]
        assert mhc_np.layer_post(x[:3], y[:3], post[:3], res[:3], out=part) is part
        try:
            mhc_np.layer_post(x[::2], y[:3], post[:3], res[:3], out=x[::2])
        except ValueError as error:
            assert "out: expected a C-contiguous device array" in str(error)
        else:
            raise AssertionError("a strided out was taken")
    """)


def test_check_gpu_fails_where_kernels_do_nothing():
    run("""
        import contextlib, io
        from mhc_np.cli import main
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert main(["check-gpu"]) == 1
        *_, gpu, _, copy, launch = output.getvalue().splitlines()
        assert gpu.startswith("stand-in, compute capability 9.0") and "ok" in copy
        assert "launch one kernel" in launch and "FAILED" in launch
    """)
