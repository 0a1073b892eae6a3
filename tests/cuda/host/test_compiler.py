"""Every GPU kernel, in each form that the public functions launch, compiled with no GPU."""

import functools
import re
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.gpu_libraries import Numba
from support.gpu_ops import GPU_OPS, all_kernels, draw, run
from support.table import Inputs

pytestmark = pytest.mark.stand_in

every_gpu = pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
STREAM_TYPES = [np.float32, ml_dtypes.bfloat16, np.float64]
WIDE = r"(v4\.[bfu]32|v2\.[bfu]64)"
READ_AND_WRITE_STREAMS = {
    "_expand",
    "_sum_streams",
    "_aggregate",
    "_layer_post",
    "_layer_post_backward",
    "_forward",
    "_backward",
}
READ_STREAMS = {"_aggregate_backward", "_all_dots", "_sum_slice", "_sum_chunk"}


@functools.cache
def launches(dtype):
    """Each form of each kernel at n = 4, as (kernel, arguments)."""
    from mhc_np.kernels.cuda.runtime.compiler import unpack
    from mhc_np.kernels.cuda.runtime.device import Device

    with Device.recording() as recorded:
        # Past 32 tokens and 4,096 values, sums have a second stage.
        for op in GPU_OPS.values():
            run(op, *draw(op, Inputs((140,), 4, 40, dtype)))
        for residual in ("unconstrained", "identity", "permutations"):
            rules = mhc_np.Convention(residual=residual)
            inputs = Inputs(dtype=dtype, convention=rules)
            run(GPU_OPS["constrain"], *draw(GPU_OPS["constrain"], inputs, rules), "cuda", rules)
        x = mhc_np.expand(Numba().upload(Inputs(width=40, dtype=dtype).y()), 4)
        mhc_np.expand_backward(x, x[:, 0], 4)
    return {(kernel, unpack(args)[0]): (kernel, args) for kernel, *_, args in recorded}


def on_a_gpu_of(capability):
    """Numba asks the GPU for its kind when it compiles a device function."""
    device = SimpleNamespace(compute_capability=capability)
    return mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device)


_compiled = {}


def compiled(dtype, capability):
    from mhc_np.kernels.cuda.runtime.compiler import compile_ptx, link

    results = []
    for form, (kernel, args) in launches(dtype).items():
        if (form, capability) not in _compiled:
            with on_a_gpu_of(capability):
                ptx = compile_ptx(kernel, args, capability)
            cubin, log = link(ptx, capability, verbose=True, no_cache=True)
            assert cubin.code.startswith(b"\x7fELF")
            name = kernel.function.__name__
            _compiled[form, capability] = SimpleNamespace(name=name, args=args, ptx=ptx, log=log)
        results.append(_compiled[form, capability])
    return results


def test_the_table_reaches_every_kernel():
    assert all_kernels() == {kernel for kernel, _ in launches(np.float32).values()}


@every_gpu
@pytest.mark.parametrize("dtype", STREAM_TYPES)
def test_the_code_at_four_streams(dtype, capability):
    for kernel in compiled(dtype, capability):
        name, ptx = kernel.name, kernel.ptx
        assert f".target sm_{capability[0]}0" in ptx
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", kernel.log)) == {"0"}, name
        assert not re.search(r"\b(atom|red|call)\.", ptx), name
        # A kernel may write over its input, or read what it has written: no read-only cache.
        assert "ld.global.nc" not in ptx, name
        # A temperature divides in float64, as it does on the CPU.
        if not any(getattr(arg, "dtype", None) == np.float64 for arg in kernel.args):
            assert ".f64" not in ptx, name
        if name in READ_STREAMS | READ_AND_WRITE_STREAMS:
            assert re.search(rf"ld(\.global)?(\.nc)?\.{WIDE}", ptx), name
        if name in READ_AND_WRITE_STREAMS:
            assert re.search(rf"st\.global\.{WIDE}", ptx), name


@pytest.mark.parametrize("dtype", STREAM_TYPES)
def test_a_launch_gives_each_parameter_the_type_that_the_kernel_declares(dtype):
    from mhc_np.kernels.cuda.runtime.compiler import unpack
    from mhc_np.kernels.cuda.runtime.launching import _format_of

    formats = {"f32": "f4x", "f64": "d", "u64": "q", "u8": "q"}
    for kernel in compiled(dtype, (8, 0)):
        parameters = re.search(r"\.entry[^(]*\(([^)]*)\)", kernel.ptx)[1]
        declared = [formats[kind] for kind in re.findall(r"\.param \.(\w+)", parameters)]
        assert [*map(_format_of, unpack(kernel.args)[1])] == declared, kernel.name


def test_a_cubin_is_cached_for_its_kind_of_gpu(monkeypatch, tmp_path):
    from mhc_np.kernels.cuda.runtime import compiler

    kernel, args = next(iter(launches(np.float32).values()))
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    with on_a_gpu_of((8, 0)), mock.patch.object(compiler, "link", wraps=compiler.link) as link:
        first, again, other = (compiler.compile_cubin(kernel, args, (c, 0)) for c in (8, 8, 9))
    assert first == again != other
    assert link.call_count == 2
