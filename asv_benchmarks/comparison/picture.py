"""The times as bars."""

from comparison.peers import LIBRARIES
from comparison.racing import OURS

PASSES = {"forward": "forward", "both": "with backward"}


def draw(results, path):
    """`results` has the outcome of each pass for each work. Those with both passes are drawn."""
    from matplotlib.figure import Figure

    results = {work: outcomes for work, outcomes in results.items() if len(outcomes) == 2}
    figure = Figure(figsize=(3 * len(results), 4.4), layout="constrained")
    grid = figure.subplots(2, len(results), squeeze=False)
    for column, (work, outcomes) in enumerate(results.items()):
        for axes, (pass_, outcome) in zip(grid[:, column], outcomes.items(), strict=True):
            names = [name for name in reversed([OURS, *LIBRARIES]) if name in outcome.seconds]
            times = [1e3 * outcome.seconds[name] for name in names]
            bars = axes.barh(names, times, color=["C0" if n == OURS else "0.7" for n in names])
            axes.bar_label(bars, [f" {three_digits(time)}" for time in times])
            axes.set(xlim=(0, 1.3 * max(times)), xticks=[], frame_on=False)
            axes.set_title(f"{work.title}\n{PASSES[pass_]}, ms", fontsize=10, loc="left")
    figure.savefig(path, dpi=90)


def three_digits(number):
    return f"{number:.3g}" if number < 999 else f"{number:,.0f}"
