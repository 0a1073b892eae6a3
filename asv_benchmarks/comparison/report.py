"""The outcomes as lines, as the table of docs/benchmarks.md, and as the README's picture.

`results` has, for each work that was timed, the `Outcome` of each pass.
"""

import re

from benchmarks.works import BOTH, DTYPES, FORWARD, ROWS

from mhc_np.files import pictures

_HEADER = (
    "| function | shape | ms | float32 | bfloat16 | target | small | in bfloat16 |\n"
    "|---|---|---|---|---|---|---|---|\n"
)


def line(work, pass_, outcome):
    target = f"target {outcome.target:g}" if outcome.target else ""
    return (
        f"{work.name:48} {pass_:13} {_digits(1e3 * outcome.seconds, 3):>7} ms "
        f"{_digits(outcome.lead):>5}× {target:10} {'MISSED' if outcome.is_missed else '':6} "
        f"{_digits(1e3 * outcome.rival_seconds, 3):>7} ms {outcome.rival}"
    )


def table(results):
    """A line for each row of the works. A cell has the lead forward, and then with backward."""
    lines = []
    for row in ROWS:
        if (large := row[0]) not in results:
            continue
        leads = {(work.is_small, work.dtype): _leads(results.get(work, {})) for work in row}
        targets = [f"{target:g}" if target else "-" for target in large.targets]
        cells = [
            f"`{large.function}` {large.variant}".strip(),
            "×".join(map(str, large.shape)),
            "/".join(_digits(1e3 * outcome.seconds) for outcome in results[large].values()),
            *(leads.get((False, dtype), "") for dtype in DTYPES),
            "/".join(dict.fromkeys(targets)) if any(large.targets) else "",
            *(leads.get((True, dtype), "") for dtype in DTYPES),
        ]
        lines.append(f"| {' | '.join(cells)} |\n")
    return _HEADER + "".join(lines)


def with_table(page, results):
    """The text of the page, with a new table in place of its old one."""
    old = re.search(re.escape(_HEADER) + r"(\|.*\n)*", page)
    if not old:
        raise ValueError(f"expected a page with a table that begins\n{_HEADER}")
    return page[: old.start()] + table(results) + page[old.end() :]


def draw(results, path):
    """The lead of each function at its first large size, in float32."""
    works = {}
    for work in results:
        if work.dtype == "float32" and not work.is_small and work.function != "project_birkhoff":
            works.setdefault(work.function, work)
    figure = pictures.new_figure(7.5, 1.2 + 0.2 * len(works))
    axes = figure.subplots()
    for pass_, style in ((FORWARD, "oC0"), (BOTH, "DC1")):
        leads = [results[work][pass_].lead for work in works.values()]
        axes.plot(leads, list(works), style, label=pass_, markersize=5)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set(xlabel="speed over the faster of PyTorch and jax.jit", ylim=(len(works) - 0.5, -0.5))
    axes.grid(color="0.92")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    pictures.save(figure, path)


def _leads(outcomes):
    """A lead that misses its target is bold."""
    texts = [(_digits(outcome.lead), outcome.is_missed) for outcome in outcomes.values()]
    return "/".join(f"**{text}**" if is_missed else text for text, is_missed in texts)


def _digits(number, count=2):
    return f"{number:#.{count}g}".rstrip(".") if number < 10**count - 1 else f"{number:,.0f}"
