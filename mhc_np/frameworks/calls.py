"""Defines `Call`: all that an operator needs besides its arrays."""

import functools
import json
import math
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from types import ModuleType
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape, cast
from mhc_np.checks import check_choice
from mhc_np.conventions import Convention, as_convention, residual_name
from mhc_np.frameworks.functions import FUNCTIONS

NO_SECOND_DERIVATIVES = "mhc_np has no second derivatives"
NO_FORWARD_MODE = "mhc_np has no forward mode (jvp); use reverse mode, such as grad or jacrev"
_cached = functools.lru_cache(maxsize=256)  # far more kinds of call than a model has


class Call:
    """One pass of one function, with its options. Get one from `call_of` or `parse`.

    The forward pass takes the arguments, in the order of `names`. The backward pass takes those,
    then anything saved, then the results' gradients. It returns the gradients that are `wanted`.

    Each `vmap` puts one *batch axis* in front of every array. The function's shared arguments have
    a size of 1 there if they are the same for every sample. Such an axis is one more token axis.

    Attributes
    ----------
    text : str
        The call as JSON. Saved programs of `torch.export` hold it, so it must stay readable.
    batch : int
        The number of batch axes.
    wanted : list of str, or None in the forward pass
    """

    def __init__(self, text: str) -> None:
        data = json.loads(text)
        self.text, self.name, self.function = text, data["function"], FUNCTIONS[data["function"]]
        self.names: list[str] = data["arguments"]
        self.batch: int = data.get("batch", 0)
        self.wanted: list[str] | None = data.get("wanted")
        self.options: dict[str, Any] = data["options"]
        check_choice("backend", self.options["backend"], ("auto", "numpy", "numba"))
        if "convention" in self.options:
            self.options["convention"] = _read_convention(self.options["convention"])

    def __repr__(self) -> str:
        return self.text

    def backward(self, is_wanted: Sequence[bool]) -> "Call":
        """The backward pass of this call, for some of its arguments."""
        if self.wanted is not None:
            raise NotImplementedError(NO_SECOND_DERIVATIVES)
        wanted = tuple(name for name, flag in zip(self.names, is_wanted, strict=True) if flag)
        return _changed(self, "wanted", wanted)

    def mapped(self, is_mapped: Sequence[bool], size: int) -> tuple["Call", list[int]]:
        """This call with one more batch axis, and the size that each array must have along it."""
        is_shared = self._are_shared(len(is_mapped))
        differ = any(a and b for a, b in zip(is_shared, is_mapped, strict=True))
        # Each sample needs a gradient of its own, even of an argument that it shares.
        differ |= any(name in self.function.shared for name in self.wanted or ())
        sizes = [1 if shared and not differ else size for shared in is_shared]
        return _changed(self, "batch", self.batch + 1), sizes

    def origins(self) -> list[int] | None:
        """For each result of a backward pass, the position of the argument that it belongs to."""
        return None if self.wanted is None else [*map(self.names.index, self.wanted)]

    def results(self, arrays: Sequence[Any], xp: ModuleType) -> list[tuple[Shape, Any]]:
        """The shape and type of each result, for arrays of the library `xp`. No value is read.

        Bad arguments raise here, unless a size is symbolic.
        """
        if (origins := self.origins()) is not None:
            return [(tuple(arrays[k].shape), arrays[k].dtype) for k in origins]
        batch, dtype = tuple(arrays[0].shape[: self.batch]), arrays[0].dtype
        samples = tuple(tuple(array.shape[self.batch :]) for array in arrays)
        if all(type(size) is int for shape in samples for size in shape):
            _check(self, samples)
        types = {"first": dtype, "computed": xp.promote_types(dtype, xp.float32), "saved": xp.int32}
        results = self.function.results(dict(zip(self.names, samples, strict=True)))
        return [(batch + result.shape, types[result.dtype]) for result in results]

    def run(self, arrays: Sequence[Array], out: Sequence[Array] = ()) -> Sequence[Array]:
        """Compute the results. They may take the memory in `out`, which has one array for each."""
        if not self.batch:
            return self._run_once(arrays, out, self.options)
        expected, is_shared = self.results(arrays, np), self._are_shared(len(arrays))
        pairs = list(zip(self._aligned(arrays, self.batch), is_shared, strict=True))
        # The samples that differ in their shared arguments must run one by one.
        looped = next((a.shape[: self.batch] for a, shared in pairs if shared), (1,) * self.batch)
        if math.prod(looped) == 1:
            first = (0,) * self.batch
            parts = self._run_once([a[first] if s else a for a, s in pairs], out, self.options)
            return [_fit(part, shape) for part, (shape, _) in zip(parts, expected, strict=True)]

        results = out or [np.empty(shape, dtype) for shape, dtype in expected]
        for index in np.ndindex(looped):
            steps = zip(index, looped, strict=True)
            at = tuple(slice(None) if size == 1 else slice(k, k + 1) for k, size in steps)
            parts = self._run_once([a[index] if s else a[at] for a, s in pairs], (), self.options)
            for result, part in zip(results, parts, strict=True):
                result[at] = _fit(part, result[at].shape)
        return results

    def _run_once(
        self, arrays: Sequence[Array], out: Sequence[Array], options: Mapping[str, Any]
    ) -> Sequence[Array]:
        function = self.function
        names = [*self.names, "saved"] if function.saves else self.names
        named = dict(zip(names, arrays, strict=False))
        if self.wanted is None:
            return function.forward(named, dict(enumerate(out)), **options)
        memory = dict(zip(self.wanted, out, strict=False))
        grads: Any = function.backward(arrays[len(names) :], named, memory, **options)
        return [cast(grads[name], named[name].dtype) for name in self.wanted]

    def _are_shared(self, count: int) -> list[bool]:
        is_shared = [name in self.function.shared for name in self.names]
        return is_shared + [False] * (count - len(is_shared))

    def _aligned(self, arrays: Sequence[Array], batch: int) -> list[Array]:
        """Give each broadcast argument all the token axes, so that its batch axes line up."""
        aligned = list(arrays)
        for k, name in enumerate(self.names):
            if name in self.function.broadcast:
                missing = arrays[0].ndim - 2 + self.function.broadcast[name] - arrays[k].ndim
                aligned[k] = np.expand_dims(arrays[k], tuple(range(batch, batch + missing)))
        return aligned


parse = _cached(Call)


def call_of(function: str, names: Sequence[str], options: Mapping[str, Any]) -> Call:
    """The forward pass of a function. A convention among the options is a name, or its fields."""
    plain = {name: _plain(name, value) for name, value in options.items()}
    return parse(json.dumps({"function": function, "arguments": names, "options": plain}))


def _plain(name: str, value: Any) -> Any:
    if value is None or isinstance(value, str | int | float) or name == "convention":
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    raise TypeError(f"{name}: expected a number or a name, got {value!r}")


@_cached
def _changed(call: Call, key: str, value: object) -> Call:
    return parse(json.dumps(json.loads(call.text) | {key: value}))


@_cached
def _check(call: Call, samples: tuple[Shape, ...]) -> None:
    """Raise what the function would raise for one sample with arguments of these shapes.

    An empty batch of such samples costs nothing to run. Its errors would quote the wrong shapes
    though, and to it a scalar is a vector. In those cases the sample itself is run.
    """
    options = call.options | {"backend": "numpy"}
    pairs = zip(samples, call._are_shared(len(samples)), strict=True)
    empty = [np.zeros(shape if shared else (0, *shape)) for shape, shared in pairs]
    if all(samples):
        try:
            call._run_once(call._aligned(empty, 1), (), options)
            return
        except (TypeError, ValueError):
            pass
    call._run_once([np.zeros(shape) for shape in samples], (), options)


def _fit(result: Array, shape: Shape) -> Array:
    """Give a result its batch axes. One that no token has a part in is repeated along them."""
    if result.size == math.prod(shape):
        return result.reshape(shape)
    return np.broadcast_to(result, shape).copy()


# A user's residual constraint cannot be written as text. So a call has a key for it, which means
# nothing in any other process, or once the object is gone.
_keys: dict[int, str] = {}
_residuals: dict[str, Callable[[], Any]] = {}


def key_of(residual: object) -> str:
    """The key by which a call finds a user's residual constraint."""
    if (key := _keys.get(id(residual))) is None:
        key = _keys[id(residual)] = f"{residual_name(residual)} {uuid.uuid4().hex}"
        try:
            _residuals[key] = weakref.ref(residual, functools.partial(_forget, id(residual)))
        except TypeError:  # it has no weak references, so it is kept
            _residuals[key] = lambda: residual
    return key


def _forget(identity: int, _: object) -> None:
    del _residuals[_keys.pop(identity)]


def _read_convention(data: str | dict[str, Any]) -> Convention:
    if isinstance(data, str):
        return as_convention(data)
    name, _, is_own = data["residual"].partition(" ")
    if not is_own:
        return Convention(**data)
    if data["residual"] not in _residuals:
        raise RuntimeError(
            f"convention: this graph was made with a residual of your own, {name}, which is gone "
            "or was in another process; a graph cannot hold such an object, so trace it again"
        )
    return Convention(**data | {"residual": _residuals[data["residual"]]()})
