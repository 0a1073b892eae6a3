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

_MOST_REPLAYS = 256  # of one step
_ABSOLUTE = -1  # the last block starts at address 0, so offsets in it are addresses


def prepared(step: Callable[..., Any]) -> Callable[..., Any]:
    """For a method of the backend. Arguments and results may be nested tuples."""
    replays: dict[tuple[Any, ...], _Replay] = {}

    @functools.wraps(step)
    def run(backend: Any, *args: Any) -> Any:
        arrays: list[DeviceArray] = []
        key: list[Any] = []
        _describe(args, arrays, key)
        device = arrays[0].device
        if type(device) is _Recorder or device.recorded is not None:
            return step(backend, *args)
        form = type(device), device.ordinal, *key
        replay = replays.get(form)
        if replay is None:
            if len(replays) > _MOST_REPLAYS:
                replays.clear()
            replay = replays[form] = _record(device, functools.partial(step, backend), args)
        return replay.run(device, arrays)

    return run


def _describe(tree: tuple[Any, ...], arrays: list[DeviceArray], key: list[Any]) -> None:
    for branch in tree:
        if type(branch) is DeviceArray:
            arrays.append(branch)
            key += branch.shape, branch.dtype
        elif isinstance(branch, tuple):
            _describe(branch, arrays, key)
        else:
            key.append(id(branch))  # None, a layout or a convention, which the replay keeps alive


class _Result(NamedTuple):
    block: int
    offset: int
    shape: Shape
    dtype: DType


class _Replay(NamedTuple):
    """Blocks of memory are numbered: the arguments', those that it allocates, and `_ABSOLUTE`."""

    allocations: list[int]
    launches: list[tuple[Callable[..., None], list[tuple[int, int]]]]  # with blocks and offsets
    results: Any  # in which an argument is its number, and any other array a `_Result`
    args: tuple[Any, ...]

    def run(self, device: Device, arrays: list[DeviceArray]) -> Any:
        blocks = [(array.address, array.owner) for array in arrays]
        blocks += *map(device.allocate, self.allocations), (0, None)
        for launch, places in self.launches:
            launch(device, [blocks[block][0] + offset for block, offset in places])
        return _rebuild(self.results, device, arrays, blocks)


def _rebuild(tree: Any, device: Device, arrays: list[DeviceArray], blocks: list[Memory]) -> Any:
    if type(tree) is _Result:
        address, owner = blocks[tree.block]
        return DeviceArray(device, (address + tree.offset, owner), tree.shape, tree.dtype)
    if type(tree) is int:
        return arrays[tree]
    if tree is None:
        return None
    return tuple.__new__(type(tree), [_rebuild(branch, device, arrays, blocks) for branch in tree])


class _Recorder(Device):
    """Runs nothing. An array's owner is the number of its block, and its address an offset."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.arguments: list[DeviceArray] = []
        self.allocations: list[int] = []
        self.launches: list[tuple[Any, ...]] = []

    def stand_in(self, array: DeviceArray) -> DeviceArray:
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

    def result(self, array: DeviceArray) -> _Result | int:
        if array in self.arguments:
            return array.owner
        return _Result(array.owner, array.address, array.shape, array.dtype)


def _record(device: Device, step: Callable[..., Any], args: tuple[Any, ...]) -> _Replay:
    recorder = _Recorder(device)
    stand_ins = _map_arrays(recorder.stand_in, args)
    results = _map_arrays(recorder.result, step(*stand_ins))
    launches = [
        (
            device.prepare(*launch),
            [(a.owner, a.address) for a in launch[3] if type(a) is DeviceArray],
        )
        for launch in recorder.launches
    ]
    return _Replay(recorder.allocations, launches, results, stand_ins)


def _map_arrays(function: Callable[[DeviceArray], Any], tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [_map_arrays(function, branch) for branch in tree])
    return function(tree) if type(tree) is DeviceArray else tree
