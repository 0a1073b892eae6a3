"""`suite`: a port as benchmarks for asv."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from mhc_np.bench.adapter import Adapter, Sizes


def suite(op: str, port: Callable[..., Any], **keywords: Any) -> type:
    """Make a class of asv benchmarks. Assign it to a name in a module of your ``benchmarks/``.

    At each size, ``time_call`` times the port as `compare` does, and ``track_error`` is its largest
    error over the tolerance, on ordinary values. Where that is above 1, ``time_call`` fails.

    Parameters
    ----------
    op, port, **keywords
        As in `compare`, for one port.
    """
    adapter = Adapter(op, port, keywords)
    sizes = adapter.sizes()
    axes = {
        name: list(dict.fromkeys(values))
        for name, values in zip(Sizes._fields, zip(*sizes, strict=True), strict=True)
    }
    has_axis = {"tokens": True, "n": len(axes["n"]) > 1, "width": adapter.op.has_width}
    names = [name for name in axes if has_axis[name]]

    class Suite(metaclass=_NamedAsAssigned):
        param_names, params = names, [axes[name] for name in names]
        # One sample from each of many processes, which `asv continuous` alternates between the
        # commits. Samples from one process share the machine's load of that moment.
        rounds, repeat, sample_time, timeout = 8, 1, 0.1, 300
        _namespaces = tuple(frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
        _size: Sizes | None = None

        def setup(self, *params: int) -> None:
            size = sizes[0]._replace(**dict(zip(names, params, strict=True)))
            if size != self._size:  # asv sets up again before every sample
                self._size, self.error = size, adapter.error(size)
                self.task = adapter.task(size) if self.error <= 1 else None

        def time_call(self, *params: int) -> None:
            if self.task is None:
                raise AssertionError(str(adapter.check(self._size or sizes[0])))
            with self.task.context():
                self.task.call()
                self.task.wait()

        def track_error(self, *params: int) -> float:
            return self.error

        track_error.unit = "of the tolerance"  # type: ignore[attr-defined]

    return Suite


class _NamedAsAssigned(type):
    """asv files results under a class's `__name__`, which two suites must not share."""

    _namespaces: tuple[dict[str, Any], ...]  # of the modules that were running when it was made

    @property
    def __name__(cls) -> str:  # type: ignore[override]
        found = (name for space in cls._namespaces for name, value in space.items() if value is cls)
        return next(found, "Suite")
