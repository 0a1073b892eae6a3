"""What only the stand-in driver can show: that it catches planted faults, and what kernels cost."""

import functools
import itertools
import re
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.cli import gpu_cases, main
from support import stand_in
from support.gpu_libraries import Numba
from support.gpu_ops import GPU_OPS, all_kernels, draw, run
from support.table import Inputs

pytestmark = pytest.mark.stand_in


@pytest.fixture
def plant(monkeypatch):
    """A function that changes the PTX of a kernel, for the rest of the test."""
    from mhc_np.kernels.cuda.runtime import device, gpu

    def plant(kernel, pattern, replacement):
        def read_changed(name, ptx, driver):
            if name == kernel:
                ptx, count = re.subn(pattern, replacement, ptx)
                assert count
            return stand_in.ptx.read_kernel(name, ptx, driver)

        monkeypatch.setattr(stand_in, "read_kernel", read_changed)

    monkeypatch.setattr(gpu, "_loaded", {})
    with device.Device.recording():  # or launches that are already prepared would be replayed
        yield plant


def fault_in(name, capfd, width=200):
    op = GPU_OPS[name]
    with pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_FAILED"):
        run(op, *draw(op, Inputs((2,), 4, width, np.float32)))
    return capfd.readouterr().err


@pytest.mark.parametrize("missing", [0, 1])
@pytest.mark.parametrize(
    ("name", "kernel"),
    [("compute_logits", "logits.sum_slice"), ("mix_history-shared", "history.backward")],
)
def test_a_missing_barrier(missing, name, kernel, plant, capfd):
    """Each kernel has two: one after shared memory is written, and one after it is read."""
    keeps = itertools.cycle([missing != 0, missing != 1])
    plant(kernel, r"bar\.sync\s+0;", lambda barrier: barrier[0] * next(keeps))
    assert f"a race in shared memory in {kernel}" in fault_in(name, capfd)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"(ld\.global\.v4.*\[%rd\d+)\]", r"\1+4]", "a misaligned access"),
        (r"(st\.global\.v4\S+\s+\[%rd\d+)\]", r"\1+16]", "a write out of bounds"),
        (r"(ld\.global\.v4.*\[%rd\d+)\]", r"\1+-16]", "a read out of bounds"),
        (r"%ctaid\.x", "0", "a race in global memory"),
    ],
    ids=["misaligned_load", "write_past_the_end", "read_before_the_start", "two_blocks_one_token"],
)
def test_a_wrong_address(pattern, replacement, fault, plant, capfd):
    plant("mixing.aggregate", pattern, replacement)
    assert f"{fault} in mixing.aggregate" in fault_in("aggregate", capfd)


def test_a_barrier_that_some_threads_miss(plant, capfd):
    plant("mixing.aggregate", r"ret;", "setp.lt.u32 %p0, %tid.x, 32; @%p0 bar.sync 0; ret;")
    assert "a barrier or shuffle that some threads miss" in fault_in("aggregate", capfd)


@pytest.mark.parametrize(("known", "unknown"), [("fma.rn", "fma.rz"), ("%tid.x", "%tid.y")])
def test_what_it_does_not_know_is_refused(known, unknown, plant):
    plant("mixing.aggregate", known, unknown)
    with pytest.raises(NotImplementedError, match=unknown):
        mhc_np.aggregate(np.ones((4, 8), np.float32), np.ones(4), backend="cuda")


def test_check_gpu_passes_and_times_every_kernel(capsys):
    # More than 128 tokens, so that sums have both of their stages.
    assert main(["check-gpu", "--tokens", "133", "--width", "75", "--repeats", "1"]) == 0
    _, *parts = capsys.readouterr().out.split("streams of width")
    missing = [[k.name for k in all_kernels() if f" {k.name} " not in part] for part in parts]
    assert missing == [[], []]


def test_check_gpu_fails_where_kernels_do_nothing(plant, capsys):
    plant("elementwise.fill", r"st\.global.*;", "")
    assert main(["check-gpu"]) == 1
    *_, gpu, _, copy, launch = capsys.readouterr().out.splitlines()
    assert gpu.startswith("stand-in, compute capability 8.0")
    assert re.search(r"copy.* ok", copy)
    assert re.search(r"launch one kernel.* FAILED", launch)


@pytest.mark.parametrize(
    ("check", "kernel", "pattern", "replacement"),
    [
        ("layer_post", "mixing.layer_post", r"fma\.rn(\S+\s+\S+ \S+ \S+), \S+;", r"mul\1;"),
        ("mix_history", "history.forward", r"fma\.rn(\S+\s+\S+ \S+ \S+), \S+;", r"mul\1;"),
        ("a static layer", "elementwise.gather", r"st\.global.*;", ""),
        ("a stack", "elementwise.expand", r"st\.global.*;", ""),
    ],
)
def test_the_cases_of_check_gpu_fail_a_wrong_kernel(check, kernel, pattern, replacement, plant):
    plant(kernel, pattern, replacement)
    with pytest.raises(AssertionError, match=r"FAILED|differs"):
        gpu_cases.Cases(5, 24, np.dtype(np.float32)).all()[check]()


def test_check_gpu_builds_a_launch_once_for_all_its_repeats(monkeypatch):
    from mhc_np.cli.check_gpu import KernelClock
    from mhc_np.kernels.cuda.runtime import gpu

    monkeypatch.setattr(gpu, "Launch", mock.Mock(wraps=gpu.Launch))
    device, before = gpu.Gpu(None), stand_in.instruction_count()
    fill = functools.partial(device.full, (5,), 1, np.dtype(np.float32))
    fill()
    once = stand_in.instruction_count() - before
    KernelClock(device, repeats=7).watch(fill)
    assert (gpu.Launch.call_count, stand_in.instruction_count() - before) == (3, 9 * once)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("n", "width"), [(4, 4096), (4, 4099), (4, 256), (2, 4096)])
def test_expand_and_its_backward_pass_take_under_10_instructions_a_value(n, width, dtype):
    h = Numba().upload(Inputs(width=width, dtype=dtype).y())
    start = stand_in.instruction_count()
    x = mhc_np.expand(h, n)
    middle = stand_in.instruction_count()
    mhc_np.expand_backward(x, h, n)
    assert 0 < middle - start < 10 * x.size
    assert 0 < stand_in.instruction_count() - middle < 10 * x.size
