"""``mhc-np check-gpu``: does every CUDA kernel work on this GPU, and how fast is it?"""

import argparse
import functools
import importlib.metadata
import platform
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import mhc_np
from mhc_np.arrays import FLOAT32, DType, bfloat16
from mhc_np.checks import check_integer
from mhc_np.cli import gpu_cases
from mhc_np.cli.gpu_cases import STREAMS
from mhc_np.ops.places import open_place

# The packages whose versions are printed: by their whole names, and by the start of their names.
_PACKAGES = "numpy", "numba", "torch", "ml_dtypes"
_PREFIXES = "numba-cuda", "cuda-", "nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "check-gpu",
        help="check and time every CUDA kernel",
        description="Hold every CUDA kernel to the verifier, in bfloat16 and float32, "
        "and time it beside a plain copy. Exits 1 if a check fails, and 2 without a GPU.",
    )
    parser.add_argument("--tokens", type=int, default=4096, help="default: %(default)s")
    parser.add_argument("--width", type=int, default=4096, help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=20, help="of a timed launch (%(default)s)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    tokens, width, repeats = (
        check_integer(f"--{name}", getattr(args, name), minimum=1)
        for name in ("tokens", "width", "repeats")
    )
    started = time.perf_counter()
    _print_versions()
    try:
        device: Any = open_place("cuda", None)
    except RuntimeError as error:
        raise OSError(error) from error
    print(f"{device.describe()}\n", flush=True)

    basic_checks = [
        ("copy to the GPU and back", lambda: _round_trip(device)),
        ("launch one kernel", lambda: _fill(device)),
    ]
    if not all(_run_check(*check) for check in basic_checks):
        return 1
    passed = []
    for dtype in (bfloat16(), FLOAT32):
        print(f"\n{tokens} tokens, {STREAMS} streams of width {width}, {dtype}:", flush=True)
        cases, clock = gpu_cases.Cases(tokens, width, dtype), KernelClock(device, repeats)
        checks = cases.all() | {
            "expand_backward": functools.partial(_expand_backward, device, cases)
        }
        for name, check in checks.items():
            passed.append(_run_check(name, functools.partial(clock.watch, check)))
        passed.append(_run_check("hand-over to PyTorch", cases.with_pytorch))
        values = tokens * STREAMS * width
        passed.append(_run_check("timing", functools.partial(clock.print, values, dtype)))

    failed = passed.count(False)
    verdict = f"{failed} checks FAILED" if failed else "No check failed"
    print(f"\n{verdict}, in {time.perf_counter() - started:.0f} s.")
    return 1 if failed else 0


class KernelClock:
    """Times the largest launch of each kernel, by repeating it."""

    def __init__(self, device: Any, repeats: int) -> None:
        self.device, self.repeats = device, repeats
        self.timings: dict[str, tuple[int, float]] = {}  # bytes and seconds

    def watch(self, check: Callable[[], str]) -> str:
        """Run a check, and then time the kernels that it launched."""
        with self.device.recording() as launches:
            outcome = check()
        for kernel, grid, threads, args in launches:
            size = _bytes_of(args)
            if size > self.timings.get(kernel.name, (0, 0))[0]:
                self.timings[kernel.name] = size, self._kernel_seconds(kernel, grid, threads, args)
        return outcome

    def print(self, values: int, dtype: DType) -> str:
        """Print each kernel's time, and its bandwidth beside that of copying `values` values."""
        source, target = (self.device.full((values,), 1, dtype) for _ in range(2))
        copy = functools.partial(self.device.copy_memory, target, source)
        rate = 2 * values * dtype.itemsize / self._seconds(copy, self.device)
        print(f"\n  {'kernel':42}{'µs':>9}{'MB':>9}   of a copy's {rate / 1e9:,.0f} GB/s")
        for name, (size, seconds) in sorted(self.timings.items()):
            share = size / seconds / rate
            print(f"  {name:42}{seconds * 1e6:9.1f}{size / 1e6:9.1f}{share:9.0%}")
        with self.device.recording() as launches:
            self.device.full((1,), 0, dtype)
        least = self._kernel_seconds(*launches[0])
        print(
            f"  MB counts each argument once. A launch with no work takes {least * 1e6:.1f} µs.\n"
        )
        return "ok"

    def _kernel_seconds(self, kernel: Any, grid: Any, threads: int, args: Any) -> float:
        """The mean time of one launch of a kernel, without the time to build the launch."""
        device = args[0].device
        return self._seconds(device.bind(kernel, grid, threads, args), device)

    def _seconds(self, launch: Callable[[], None], device: Any) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(self.repeats):
            launch()
        device.synchronize()
        return (time.perf_counter() - start) / self.repeats


def _bytes_of(args: Any) -> int:
    """The total size of the device arrays among a launch's arguments."""
    if isinstance(args, list | tuple):
        return sum(map(_bytes_of, args))
    return args.size * args.dtype.itemsize if hasattr(args, "address") else 0


def _print_versions() -> None:
    print(f"mhc-np {mhc_np.__version__}, Python {platform.python_version()}, {platform.platform()}")
    versions = {
        package.name.lower(): package.version for package in importlib.metadata.distributions()
    }
    wanted = [name for name in sorted(versions) if name in _PACKAGES or name.startswith(_PREFIXES)]
    print(", ".join(f"{name} {versions[name]}" for name in wanted), flush=True)


def _run_check(name: str, check: Callable[[], str]) -> bool:
    """Run a check, print its outcome, and return True if it passed.

    The name is printed first, so that the output shows where a crash or a hang happened. The check
    "timing" prints its own table instead.
    """
    label = f"  {name:36}"
    if name != "timing":
        print(label, end="", flush=True)
    start = time.perf_counter()
    try:
        outcome, passed = check(), True
    except Exception as error:  # whatever it is, the later checks still tell something
        outcome, passed = f"FAILED: {type(error).__name__}: {error}", False
    if name != "timing" or not passed:
        again = f"\r{label}" if sys.stdout.isatty() else ""  # the verifier's progress bar erases it
        print(f"{again}{time.perf_counter() - start:5.1f} s  {outcome}", flush=True)
    return passed


def _round_trip(device: Any) -> str:
    values = np.arange(100, dtype=np.float32)
    return gpu_cases.exactly_equal([device.download(device.take("values", values))], [values])


def _fill(device: Any) -> str:
    filled = device.download(device.full((100,), 7, FLOAT32))
    return gpu_cases.exactly_equal([filled], [np.full(100, 7, FLOAT32)])


def _expand_backward(device: Any, cases: gpu_cases.Cases) -> str:
    """Check the kernel of `expand_backward` against the host, which adds in the same order.

    That function has no `backend` argument, so the kernel is called through the device.
    """
    grad = cases.normal(np.random.default_rng(0), cases.tokens, STREAMS, cases.width)
    got = device.download(device.sum_streams(device.take("grad", grad)))
    h = np.empty_like(got)  # only its shape and type matter
    return gpu_cases.exactly_equal([got], [mhc_np.expand_backward(grad, h, STREAMS)])
