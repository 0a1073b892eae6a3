"""Prepares a step's allocations and launches once for each set of shapes, and then replays them.

Working them out takes the host longer than a small kernel runs. From call to call only the
addresses change.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mhc_np.arrays import Array, DType, Shape
from mhc_np.kernels.cuda.runtime.compiler import Grid, Kernel
from mhc_np.kernels.cuda.runtime.device import Device
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray, Memory

_MOST_REPLAYS = 256  # kept for one step, which bounds the memory if shapes keep changing
_ABSOLUTE = -1  # the last buffer starts at address 0, so offsets in it are addresses


def prepared(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a backend's method, so that it is recorded once for each signature and replayed.

    Its arguments and results may be nested tuples.
    """
    replays: dict[tuple[Any, ...], _Replay] = {}

    @functools.wraps(step)
    def run(backend: Any, *args: Any) -> Any:
        arrays: list[DeviceArray] = []
        key: list[Any] = []
        _flatten(args, arrays, key)
        device = arrays[0].device
        if type(device) is _Recorder or device.recorded is not None:
            return step(backend, *args)
        signature = type(device), device.ordinal, *key
        replay = replays.get(signature)
        if replay is None:
            if len(replays) > _MOST_REPLAYS:
                replays.clear()
            replay = replays[signature] = _record(device, functools.partial(step, backend), args)
        return replay.run(device, arrays)

    return run


def _flatten(tree: tuple[Any, ...], arrays: list[DeviceArray], key: list[Any]) -> None:
    """Append the arrays in nested tuples to `arrays`, and all but their addresses to `key`."""
    for branch in tree:
        if type(branch) is DeviceArray:
            arrays.append(branch)
            key += branch.shape, branch.dtype
        elif isinstance(branch, tuple):
            _flatten(branch, arrays, key)
        else:
            key.append(id(branch))  # None, a layout or a convention, which the replay keeps alive


class _ResultLocation(NamedTuple):
    buffer: int
    offset: int
    shape: Shape
    dtype: DType


class _Replay(NamedTuple):
    """The recorded allocations, launches and results of one step.

    An array is located by a buffer and an offset in it. Buffers are numbered: first the arguments,
    then the allocations, and last `_ABSOLUTE`.
    """

    allocations: list[int]
    launches: list[tuple[Callable[..., None], list[tuple[int, int]]]]  # arrays as (buffer, offset)
    results: Any  # in which an argument is its number, and any other array a `_ResultLocation`
    args: tuple[Any, ...]

    def run(self, device: Device, arrays: list[DeviceArray]) -> Any:
        buffers = [(array.address, array.owner) for array in arrays]
        buffers += *map(device.allocate, self.allocations), (0, None)
        for launch, locations in self.launches:
            launch(device, [buffers[buffer][0] + offset for buffer, offset in locations])
        return _rebuild(self.results, device, arrays, buffers)


def _rebuild(tree: Any, device: Device, arrays: list[DeviceArray], buffers: list[Memory]) -> Any:
    """Turn a replay's recorded `results` into arrays in this call's buffers."""
    if type(tree) is _ResultLocation:
        address, owner = buffers[tree.buffer]
        return DeviceArray(device, (address + tree.offset, owner), tree.shape, tree.dtype)
    if type(tree) is int:
        return arrays[tree]
    if tree is None:
        return None
    return tuple.__new__(type(tree), [_rebuild(branch, device, arrays, buffers) for branch in tree])


class _Recorder(Device):
    """A `Device` that records allocations and launches, and runs nothing.

    In its arrays, `owner` is the number of a buffer, and `address` is an offset in that buffer.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.arguments: list[DeviceArray] = []
        self.allocations: list[int] = []
        self.launches: list[tuple[Any, ...]] = []

    def placeholder(self, array: DeviceArray) -> DeviceArray:
        self.arguments.append(DeviceArray(self, (0, len(self.arguments)), array.shape, array.dtype))
        return self.arguments[-1]

    def allocate(self, nbytes: int) -> Memory:
        self.allocations.append(nbytes)
        return 0, len(self.arguments) + len(self.allocations) - 1

    def launch(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> None:
        self.launches.append((kernel, grid, threads, args))

    def constant(self, array: Array) -> DeviceArray:
        address = self.device.constant(array).address
        return DeviceArray(self, (address, _ABSOLUTE), array.shape, array.dtype)

    def result(self, array: DeviceArray) -> _ResultLocation | int:
        if array in self.arguments:
            return array.owner
        return _ResultLocation(array.owner, array.address, array.shape, array.dtype)


def _record(device: Device, step: Callable[..., Any], args: tuple[Any, ...]) -> _Replay:
    """Run a step on placeholders for its arrays, and return what it would have done."""
    recorder = _Recorder(device)
    placeholders = _map_arrays(recorder.placeholder, args)
    results = _map_arrays(recorder.result, step(*placeholders))
    launches = [
        (
            device.prepare(*launch),
            [(a.owner, a.address) for a in launch[3] if type(a) is DeviceArray],
        )
        for launch in recorder.launches
    ]
    return _Replay(recorder.allocations, launches, results, placeholders)


def _map_arrays(function: Callable[[DeviceArray], Any], tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [_map_arrays(function, branch) for branch in tree])
    return function(tree) if type(tree) is DeviceArray else tree
