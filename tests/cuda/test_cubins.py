"""Every GPU kernel, in each form that the public functions launch, compiled with no GPU."""

import re
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.table import CUDA_OPS, Inputs

pytestmark = pytest.mark.cubin

every_gpu = pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
STREAM_TYPES = [np.float32, ml_dtypes.bfloat16, np.float64]
WIDE = r"(v4\.[bfu]32|v2\.[bfu]64)"
READ_AND_WRITE_STREAMS = {
    "_aggregate",
    "_layer_post",
    "_layer_post_backward",
    "_forward",
    "_backward",
}
READ_STREAMS = {"_aggregate_backward", "_all_dots", "_sum_slice", "_sum_chunk"}


def launches(n, dtype):
    from support.dry_device import launches_of

    def call():
        # Past 32 tokens and 4,096 values, sums have a second stage.
        for op in CUDA_OPS:
            args = op.arguments(Inputs((140,), n, 40, dtype))
            forward, backward = op.bind(backend="cuda", convention="deepseek_v4")
            backward(forward(*args), *args)
        for residual in ("unconstrained", "identity", "permutations"):
            rules = mhc_np.Convention(residual=residual)
            if n <= 5:
                z = Inputs((140,), n, 40, dtype, convention=rules).params().bias
                mhc_np.constrain_backward(None, z, convention=rules, backend="cuda")
                mhc_np.constrain(z, convention=rules, backend="cuda")

    return launches_of(call)


def on_a_gpu_of(capability):
    """Numba asks the GPU for its kind when it compiles a device function."""
    device = SimpleNamespace(compute_capability=capability)
    return mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device)


_compiled = {}


def compiled(n, dtype, capability):
    from mhc_np.kernels.cuda.runtime.compiler import compile_ptx, link

    results = []
    for form, (kernel, args) in launches(n, dtype).items():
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
    from support.dry_device import all_kernels

    assert all_kernels() == {kernel for kernel, _ in launches(4, np.float32).values()}


@every_gpu
@pytest.mark.parametrize("dtype", STREAM_TYPES)
def test_the_code_at_four_streams(dtype, capability):
    for kernel in compiled(4, dtype, capability):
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
    for kernel in compiled(4, dtype, (8, 0)):
        parameters = re.search(r"\.entry[^(]*\(([^)]*)\)", kernel.ptx)[1]
        declared = [formats[kind] for kind in re.findall(r"\.param \.(\w+)", parameters)]
        assert [*map(_format_of, unpack(kernel.args)[1])] == declared, kernel.name


@pytest.mark.parametrize(("n", "dtype"), [(1, np.float32), (3, np.float16), (8, np.float64)])
def test_other_counts_of_streams_fit_in_shared_memory(n, dtype):
    for kernel in compiled(n, dtype, (8, 0)):
        used = re.findall(r"(\d+) bytes smem", kernel.log)
        assert max(map(int, used), default=0) <= 48 * 2**10, kernel.name


def test_a_cubin_is_cached_for_its_kind_of_gpu(monkeypatch, tmp_path):
    from mhc_np.kernels.cuda.runtime import compiler

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    kernel, args = next(iter(launches(1, np.float32).values()))
    with on_a_gpu_of((8, 0)), mock.patch.object(compiler, "link", wraps=compiler.link) as link:
        first, again, other = (compiler.compile_cubin(kernel, args, (c, 0)) for c in (8, 8, 9))
    assert first == again != other
    assert link.call_count == 2
