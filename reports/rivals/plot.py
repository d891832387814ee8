"""Draws how far each rival is from autotune's test score on the books, against its whole budget."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

Curve = Mapping[int, list[float]]
"""At each budget, for each seed, the share by which the loss exceeds autotune's."""


def draw(our_seconds: int, rivals: Mapping[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot()
    axes.plot(our_seconds, 0, "o", label="autotune", zorder=3)
    axes.axhline(0, color="C0", linestyle=":")
    for label, curve in rivals.items():
        (line,) = axes.plot(list(curve), [*map(fmean, curve.values())], "o-", label=label)
        for seconds, shares in curve.items():
            axes.plot([seconds] * len(shares), shares, "_", color=line.get_color(), ms=12, alpha=0.6)
    budgets = sorted({seconds for curve in rivals.values() for seconds in curve})
    axes.set(xscale="log", xlabel="Whole budget, search included")
    axes.set_ylabel(f"Test loss above autotune's at {our_seconds / 60:g} min")
    axes.set_xticks(budgets, [f"{seconds / 60:g} min" for seconds in budgets])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(title="Dots are means, dashes seeds", fontsize=9, title_fontsize=9)
    figure.savefig(path, dpi=100)
