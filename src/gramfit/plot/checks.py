"""The four plots of residuals that R draws."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtri

from gramfit._core.stats import inference
from gramfit._results.sample import Sample
from gramfit.plot.marks import labelled_points, titled
from gramfit.plot.trend import trend

_GUIDE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 1}


def draw_residuals(sample: Sample, ax: Any) -> Any:
    ax.axhline(0, **_GUIDE)
    _with_trend(ax, sample.fitted, sample.statistic("residuals"), sample.numbers)
    return titled(ax, "Residuals against fitted", "Fitted values", "Residuals")


def draw_diagnostics(sample: Sample, axes: Any) -> None:
    standard, leverage = sample.statistic("std_residuals"), sample.statistic("leverage")
    draw_residuals(sample, axes[0])
    order = np.argsort(standard)[: np.isfinite(standard).sum()]
    _normal_quantiles(axes[1], standard[order], sample.numbers[order])
    _with_trend(axes[2], sample.fitted, np.sqrt(np.abs(standard)), sample.numbers)
    titled(axes[2], "Scale and location", "Fitted values", "√|Standardised residuals|")
    axes[3].axhline(0, **_GUIDE)
    labelled_points(axes[3], leverage, standard, sample.numbers, sample.statistic("cooks_distance"))
    _cook_contours(axes[3], int(sample.diagnostics.state.statistic(inference.rank)))
    axes[3].locator_params(axis="x", nbins=5)  # its labels are long
    titled(axes[3], "Residuals against leverage", "Leverage", "Standardised residuals")


def _normal_quantiles(ax: Any, ordered: Any, numbers: Any) -> None:
    n = len(ordered)
    a = 3 / 8 if n <= 10 else 1 / 2  # R's ppoints
    normal = ndtri((np.arange(1, n + 1) - a) / (n + 1 - 2 * a))
    labelled_points(ax, normal, ordered, numbers, np.abs(ordered))
    if n > 1:
        ax.axline(
            *zip(ndtri([0.25, 0.75]), np.quantile(ordered, [0.25, 0.75]), strict=True), **_GUIDE
        )
    titled(ax, "Normal Q-Q", "Normal quantiles", "Standardised residuals")


def _cook_contours(ax: Any, rank: int) -> None:
    """Where Cook's distance is 0.5 and 1, if any of that is within view."""
    right, limits = ax.get_xlim()[1], ax.get_ylim()
    ax.set(xlim=(0, right), ylim=limits)
    h = np.linspace(0, min(right, 1), 200)[1:]
    for distance, style in ((0.5, ":"), (1, "--")):
        edge = np.sqrt(distance * rank * (1 - h) / h)
        if edge[-1] < np.abs(limits).max():
            ax.plot(h, edge, style, color="C3", linewidth=1, label=f"Cook's distance {distance}")
            ax.plot(h, -edge, style, color="C3", linewidth=1)
    if ax.get_legend_handles_labels()[0]:
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "frameon": False}
        ax.legend(fontsize="small", ncols=2, columnspacing=1, **below)


def _with_trend(ax: Any, x: Any, y: Any, numbers: Any) -> None:
    labelled_points(ax, x, y, numbers, np.abs(y))
    known = np.isfinite(y)
    if known.sum() > 5 and np.ptp(x[known]) > 0:
        ax.plot(*trend(x[known], y[known]), color="C3")
