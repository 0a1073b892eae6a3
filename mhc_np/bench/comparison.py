"""`compare`: checks several ports at each size, and times those that are right."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mhc_np.bench import clock
from mhc_np.bench.adapter import Adapter, Sizes
from mhc_np.bench.devices import Traffic, in_sequence
from mhc_np.bench.own import own_adapters
from mhc_np.bench.timings import Row, Timings
from mhc_np.checks import check_choice
from mhc_np.progress import Progress
from mhc_np.verify import Fault

OURS = "mhc_np"
_ROUNDS = {"quick": 3, "standard": 9, "thorough": 31}
_OF_EACH_PORT = "framework", "device", "rounding", "contract"

Ports = Callable[..., Any] | Mapping[str, Callable[..., Any]]


def compare(op: str, ports: Ports, **keywords: Any) -> Timings:
    """Time ports of an op beside each other, and beside this package's CPU kernels.

    At each size a port must first pass `verify.check` at the level "quick", or it gets its faults
    and no time. The ports then take turns, after a warm-up. No conversion is inside the clock,
    the device is waited for, and the parameters rotate so that they are not found in a cache.

    Parameters
    ----------
    op : str
        As in `verify.check`.
    ports : callable, or a dict from names to callables
        The adapters that `verify.check` takes.
    **keywords
        Those of `verify.check`, but for `cases`. These differ:

        ``tokens``, ``widths``, ``streams``
            Every combination is timed. The default is 1 to 2,048 tokens, of width 4096.
        ``backward``
            Time the forward and the backward pass together. JAX then runs both under ``jit``.
        ``level``
            "quick", "standard" and "thorough" take 3, 9 and 31 turns.
        ``framework``, ``device``, ``rounding``, ``contract``
            Each may be a dict from the ports' names, where the ports differ.

    Returns
    -------
    Timings
    """
    rounds = _ROUNDS[check_choice("level", keywords.get("level", "standard"), _ROUNDS)]
    entrants = {name: [adapter] for name, adapter in _adapters(op, ports, keywords)}
    first, notes, rows = next(iter(entrants.values()))[0], [], []
    if own := own_adapters(first):
        entrants[OURS] = own
    else:
        notes.append(f"{OURS} has no kernel for this op with these options")
    all_sizes = first.sizes()
    with Progress("timing", len(all_sizes) * (len(entrants) + 1)) as progress:
        for sizes in all_sizes:
            rows += _rows_at(sizes, entrants, first.traffic(sizes), rounds, progress)
    return Timings(
        op=op,
        convention=first.variant.convention if first.how["convention"] else None,
        dtype=first.variant.precision.dtype,
        backward=bool(first.how["backward"]),
        rows=rows,
        notes=notes,
    )


def _adapters(op: str, ports: Ports, keywords: dict[str, Any]) -> Iterator[tuple[str, Adapter]]:
    if callable(ports):
        ports = {getattr(ports, "__name__", "port"): ports}
    if not isinstance(ports, Mapping):
        raise TypeError(f"ports: expected a function, or a dict of them by name, got {ports!r}")
    if not ports or OURS in ports or not all(isinstance(name, str) for name in ports):
        raise ValueError(f"ports: expected at least one name, and not {OURS!r}, got {list(ports)}")
    shared: dict[str, Any] = {
        k: list(value) if isinstance(value, Iterator) else value for k, value in keywords.items()
    }
    each = {key: shared.pop(key) for key in _OF_EACH_PORT if isinstance(shared.get(key), Mapping)}
    for key, by_name in each.items():
        for name in by_name:
            check_choice(key, name, ports)
    for name, function in ports.items():
        own = {key: by_name[name] for key, by_name in each.items() if name in by_name}
        yield name, Adapter(op, function, shared | own)


def _rows_at(
    sizes: Sizes,
    entrants: dict[str, list[Adapter]],
    traffic: Traffic,
    rounds: int,
    progress: Progress,
) -> list[Row]:
    rows, bits, tasks, copies = {}, {}, {}, {}
    for name, adapters in entrants.items():
        rows[name] = row = _checked_row(name, adapters, sizes)
        if not row.faults:
            try:
                bits[name] = {k: v for a in adapters for k, v in a.fingerprints(sizes).items()}
                tasks[name] = in_sequence([adapter.task(sizes) for adapter in adapters])
            except Exception as error:  # such as JAX's, for an input that an earlier call donated
                message = f"when it was called to be timed: {type(error).__name__}: {error}"
                rows[name] = replace(row, faults=(Fault("raised", message.splitlines()[0]),))
        if name in tasks and row.device not in copies:
            copies[row.device] = adapters[0].copy_task(traffic)
        progress.advance()

    turns = {("port", name): task for name, task in tasks.items()}
    turns |= {("copy", device): task for device, task in copies.items()}
    samples = clock.time_in_turn(turns, rounds=rounds)
    for name in tasks:
        seconds = statistics.median(samples["port", name])
        rows[name] = replace(
            rows[name],
            seconds=seconds,
            spread=clock.spread(samples["port", name]),
            share_of_copy=statistics.median(samples["copy", rows[name].device]) / seconds,
            same_bits=tuple(o for o in tasks if o != name and _are_same(bits[name], bits[o])),
        )
    progress.advance()
    return list(rows.values())


def _checked_row(name: str, adapters: list[Adapter], sizes: Sizes) -> Row:
    op, reports = adapters[0].op, [adapter.check(sizes) for adapter in adapters]
    return Row(
        port=name,
        device=adapters[0].device(),
        tokens=sizes.tokens,
        streams=None if op.is_simplex else sizes.n,
        width=sizes.width if op.has_width else None,
        not_checked=tuple(output for report in reports for output in report.not_checked),
        faults=tuple(fault for report in reports for fault in report.faults),
    )


def _are_same(first: dict[str, bytes], second: dict[str, bytes]) -> bool:
    shared = first.keys() & second.keys()
    return bool(shared) and all(first[name] == second[name] for name in shared)
