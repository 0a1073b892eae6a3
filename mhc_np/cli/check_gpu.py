"""``mhc-np check-gpu``: does every CUDA kernel work on this GPU, and how fast is it?"""

import argparse
import functools
import importlib.metadata
import importlib.util
import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import mhc_np
from mhc_np.arrays import FLOAT32, DType, bfloat16
from mhc_np.checks import check_integer
from mhc_np.cli import gpu_cases
from mhc_np.ops.places import open_place

_PACKAGES = "numpy", "numba", "torch", "ml_dtypes"
_PREFIXES = "numba-cuda", "cuda-", "nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "check-gpu",
        help="check and time every CUDA kernel",
        description="Run every CUDA kernel against the NumPy reference, in bfloat16 and float32, "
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

    first = [
        ("copy to the GPU and back", lambda: _round_trip(device)),
        ("launch one kernel", lambda: _fill(device)),
    ]
    if not all(_report(*check) for check in first):
        return 1
    passed = []
    for dtype in (bfloat16(), FLOAT32):
        print(f"\n{tokens} tokens, 4 streams of width {width}, {dtype}:", flush=True)
        cases, clock = gpu_cases.Cases(tokens, width, dtype), KernelClock(device, repeats)
        for name in gpu_cases.CASES:
            passed.append(_report(name, functools.partial(clock.watch, cases.check, name)))
        passed.append(_report("hand-over to PyTorch", functools.partial(_with_pytorch, dtype)))
        passed.append(_report("timing", functools.partial(clock.print, tokens * 4 * width, dtype)))

    failed = passed.count(False)
    verdict = f"{failed} checks FAILED" if failed else "No check failed"
    print(f"\n{verdict}, in {time.perf_counter() - started:.0f} s.")
    return 1 if failed else 0


class KernelClock:
    """Times the largest launch of each kernel, by repeating it."""

    def __init__(self, device: Any, repeats: int) -> None:
        self.device, self.repeats = device, repeats
        self.timings: dict[str, tuple[int, float]] = {}  # bytes and seconds

    def watch(self, check: Callable[[str], str], name: str) -> str:
        """Run a check, and then time the kernels that it launched."""
        with self.device.recording() as launches:
            outcome = check(name)
        for kernel, grid, threads, args in launches:
            size = _bytes_of(args)
            if size > self.timings.get(kernel.name, (0, 0))[0]:
                launch = functools.partial(kernel, grid, threads, *args)
                self.timings[kernel.name] = size, self._seconds(launch, args[0].device)
        return outcome

    def print(self, values: int, dtype: DType) -> str:
        source, target = (self.device.full((values,), 1, dtype) for _ in range(2))
        copy = functools.partial(self.device.copy_memory, target, source)
        rate = 2 * values * dtype.itemsize / self._seconds(copy, self.device)
        print(f"\n  {'kernel':42}{'µs':>9}{'MB':>9}   of a copy's {rate / 1e9:,.0f} GB/s")
        for name, (size, seconds) in sorted(self.timings.items()):
            share = size / seconds / rate
            print(f"  {name:42}{seconds * 1e6:9.1f}{size / 1e6:9.1f}{share:9.0%}")
        print("  MB counts each argument once. A kernel of few MB waits for its launch.\n")
        return "ok"

    def _seconds(self, launch: Callable[[], None], device: Any) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(self.repeats):
            launch()
        device.synchronize()
        return (time.perf_counter() - start) / self.repeats


def _bytes_of(args: Any) -> int:
    if isinstance(args, list | tuple):
        return sum(map(_bytes_of, args))
    return args.size * args.dtype.itemsize if hasattr(args, "memory") else 0


def _print_versions() -> None:
    print(f"mhc-np {mhc_np.__version__}, Python {platform.python_version()}, {platform.platform()}")
    versions = {
        package.name.lower(): package.version for package in importlib.metadata.distributions()
    }
    wanted = [name for name in sorted(versions) if name in _PACKAGES or name.startswith(_PREFIXES)]
    print(", ".join(f"{name} {versions[name]}" for name in wanted), flush=True)


def _report(name: str, check: Callable[[], str]) -> bool:
    """The name comes first, so that the output shows where a crash or a hang was."""
    if name != "timing":
        print(f"  {name:34}", end="", flush=True)
    start = time.perf_counter()
    try:
        outcome, passed = check(), True
    except Exception as error:  # whatever it is, the later checks still tell something
        outcome, passed = f"FAILED: {type(error).__name__}: {error}", False
    if name != "timing" or not passed:
        print(f"{time.perf_counter() - start:5.1f} s  {outcome}", flush=True)
    return passed


def _round_trip(device: Any) -> str:
    values = np.arange(100, dtype=np.float32)
    return gpu_cases.judge([device.download(device.take("values", values))], [values], 0)


def _fill(device: Any) -> str:
    filled = device.download(device.full((100,), 7, FLOAT32))
    return gpu_cases.judge([filled], [np.full(100, 7)], 0)


def _with_pytorch(dtype: DType) -> str:
    """A layer on tensors, around a sublayer in PyTorch, on a stream that is not the default."""
    if importlib.util.find_spec("torch") is None:
        return "skipped: PyTorch is not installed"
    torch: Any = importlib.import_module("torch")
    if not torch.cuda.is_available():
        return "skipped: this PyTorch cannot use the GPU"
    x = np.random.default_rng(0).standard_normal((64, 4, 256)).astype(dtype)
    params = mhc_np.init_params(4, 256, rng=0)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.tensor(x.astype(np.float32)).to("cuda", getattr(torch, dtype.name))
        u, (_, h_post, h_res) = mhc_np.layer_pre(tensor, params)
        y = -torch.from_dlpack(u)
        fresh = torch.from_dlpack(mhc_np.layer_post(tensor, y, h_post, h_res))
        mhc_np.layer_post(tensor, y, h_post, h_res, out=tensor)
        got = [result.float().cpu().numpy() for result in (fresh, tensor)]
    want = mhc_np.layer(x, params, np.negative, backend="numpy")
    return gpu_cases.judge(got, [want, want], gpu_cases.tolerance_of(dtype))
