"""Pictures of a fit and of its residuals."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtri

try:
    from matplotlib import dates, pyplot
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ImportError as error:
    raise ImportError(
        'plots need matplotlib; install it with: pip install "gramfit[plot]"'
    ) from error

from gramfit._core.stats import inference
from gramfit._results.display import printable
from gramfit._results.fit import Fit
from gramfit._results.predictions import Interval
from gramfit._results.sample import Sample, TimeAxis, sample_of
from gramfit._results.trend import trend

__all__ = ["diagnostics", "fit", "line", "overview", "plane", "residuals"]

_MOST_POINTS = 4000  # drawn at random, besides one for each occupied cell of a grid
_CELLS = 4096
_MOST_CURVES, _MOST_TICKS = 10, 30
_LABELLED = 3  # the most extreme rows, as in R
_GUIDE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 1}


def fit(model: Fit, data: Any = None, *, ax: Axes | None = None) -> Axes:
    """The `line` or the `plane`; with more regressors, observed against fitted values.

    Parameters
    ----------
    model : Model or Fit
        A single fit of one response.
    data : table, or (X, y) or (X, y, weights)
        For a `Model`, a table to draw in place of its own rows. A `Fit` needs the arrays.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from gramfit import lm
    >>> model = lm("y ~ x", {"x": [0, 1, 2, 3], "y": [1.1, 2.9, 4.9, 7.1]})
    >>> fit(model, ax=Figure().add_subplot()).get_xlabel()
    'x'
    """
    sample = _sample(model, data)
    draw = _picture(sample)
    return draw(sample, _axes(ax, draw is _plane))


def line(
    model: Fit,
    data: Any = None,
    *,
    ax: Axes | None = None,
    interval: Interval = "confidence",
    level: float = 0.95,
) -> Axes:
    """The points, the fitted curve and its "confidence" or "prediction" band.

    The model has one input column, such as `y ~ poly(x, 3)`, or one and a factor: a curve a level.

    Parameters
    ----------
    model, data, ax
        As in `fit`.
    interval : {"confidence", "prediction"}
        Bound the mean, or a new observation.
    level : float, default 0.95
        The band's coverage.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from gramfit import lm
    >>> model = lm("y ~ x", {"x": [0, 1, 2, 3], "y": [1.1, 2.9, 4.9, 7.1]})
    >>> line(model, ax=Figure().add_subplot(), level=0.9).get_title()
    'Fit with 90% confidence interval'
    """
    sample = _sample(model, data)
    if _picture(sample) is not _line:
        raise ValueError("line needs one regressor, or one and a factor of few levels; use fit")
    return _line(sample, _axes(ax), interval, level)


def plane(model: Fit, data: Any = None, *, ax: Axes | None = None) -> Any:
    """The points and the fitted surface over two numeric regressors, on 3-D axes.

    Parameters
    ----------
    model, data, ax
        As in `fit`.

    Returns
    -------
    mpl_toolkits.mplot3d.Axes3D

    Examples
    --------
    >>> from gramfit import lm
    >>> model = lm("y ~ a + b", {"a": [0, 1, 2, 3], "b": [1, 0, 2, 1], "y": [1, 3, 4, 8]})
    >>> plane(model, ax=Figure().add_subplot(projection="3d")).get_zlabel()
    'y'
    """
    sample = _sample(model, data)
    if _picture(sample) is not _plane:
        raise ValueError("plane needs two numeric regressors; use fit")
    return _plane(sample, _axes(ax, True))


def residuals(model: Fit, data: Any = None, *, ax: Axes | None = None) -> Axes:
    """Residuals against fitted values, with a trend that a few outliers do not move.

    Parameters
    ----------
    model, data, ax
        As in `fit`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from gramfit import lm
    >>> model = lm("y ~ x", {"x": [0, 1, 2, 3], "y": [1.1, 2.9, 4.9, 7.1]})
    >>> residuals(model, ax=Figure().add_subplot()).get_ylabel()
    'Residuals'
    """
    return _residuals(_sample(model, data), _axes(ax))


def diagnostics(model: Fit, data: Any = None, *, ax: Any = None) -> Any:
    """R's four plots, on four axes: residuals, normal Q-Q, scale-location and leverage.

    Parameters
    ----------
    model, data
        As in `fit`.
    ax : four matplotlib.axes.Axes, optional
        Where to draw; by default on a new figure.

    Returns
    -------
    four matplotlib.axes.Axes

    Examples
    --------
    >>> from gramfit import lm
    >>> model = lm("y ~ x", {"x": [0, 1, 2, 3], "y": [1.1, 2.9, 4.9, 7.1]})
    >>> diagnostics(model, ax=Figure().subplots(1, 4))[1].get_title()
    'Normal Q-Q'
    """
    sample = _sample(model, data)
    if ax is None:
        ax = pyplot.subplots(2, 2, figsize=(9, 7), layout="constrained")[1]
    if np.size(ax) != 4:
        raise ValueError("diagnostics needs four axes, such as those of pyplot.subplots(2, 2)")
    _diagnostics(sample, np.ravel(ax))
    return ax


def overview(model: Fit, data: Any = None) -> Figure:
    """A new figure with `fit` beside `diagnostics`.

    Parameters
    ----------
    model, data
        As in `fit`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from gramfit import lm
    >>> model = lm("y ~ x", {"x": [0, 1, 2, 3], "y": [1.1, 2.9, 4.9, 7.1]})
    >>> figure = overview(model)
    >>> len(figure.axes)
    5
    >>> pyplot.close(figure)
    """
    sample = _sample(model, data)
    figure = pyplot.figure(figsize=(14, 6.5), layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=(4, 5))
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    draw = _picture(sample)
    draw(sample, left.add_subplot(projection="3d" if draw is _plane else None))
    _diagnostics(sample, right.subplots(2, 2).ravel())
    return figure


def _sample(model: Fit, data: Any) -> Sample:
    if not isinstance(model, Fit) or model.status.ndim:
        raise TypeError("plots take a model from lm, or a single fit of one response from ols")
    if isinstance(data, Sample):
        sample = data
    elif type(model) is not Fit:
        from gramfit._formula import plot_rows  # arrays need no formula library

        sample = plot_rows.sample_of(model, data)  # type: ignore[arg-type]
    elif isinstance(data, tuple) and len(data) in (2, 3):
        sample = sample_of(model, *data)
    else:
        raise TypeError("a Fit holds no rows; pass data=(X, y) or (X, y, weights)")
    if not len(sample.observed):
        raise ValueError("the data has no complete row to draw")
    return sample


def _axes(ax: Any, solid: bool = False) -> Any:
    if ax is None:
        return pyplot.figure(layout="constrained").add_subplot(projection="3d" if solid else None)
    return ax


def _picture(sample: Sample) -> Any:
    counts = [len(labels) for labels in sample.levels.values()]
    if len(sample.inputs) == 2 and not counts:
        return _plane
    if len(sample.inputs) == 1 and max(counts, default=0) <= _MOST_TICKS:
        return _line
    if len(sample.inputs) == 2 and min(counts) <= _MOST_CURVES and max(counts) <= _MOST_TICKS:
        return _line
    return _observed


def _line(sample: Sample, ax: Any, interval: str = "confidence", level: float = 0.95) -> Any:
    # The numeric input, or the factor with more levels, lies along the axis.
    across, *rest = sorted(sample.inputs, key=lambda n: -len(sample.levels.get(n, range(2**30))))
    x, ticks = sample.inputs[across], sample.levels.get(across)
    groups = sample.levels[rest[0]] if rest else [""]
    handles, time = [], sample.times.get(across)
    for i in range(len(groups)):
        rows = sample.inputs[rest[0]] == i if rest else np.ones(len(x), dtype=bool)
        rows &= np.isfinite(x) if ticks is None else x >= 0
        if not rows.any():
            continue
        grid = np.unique(x[rows]) if ticks else _grid(x[rows], time, 200)
        inputs = {across: grid} | {name: np.full(len(grid), i) for name in rest}
        middle, low, high = sample.interval(inputs, interval, level).T
        dodge, color = 0.6 * ((i + 0.5) / len(groups) - 0.5), f"C{i}"
        if ticks:
            jitter = np.random.default_rng(0).uniform(-0.15, 0.15, rows.sum()) / len(groups)
            _points(
                ax, x[rows] + dodge + jitter, sample.observed[rows], color=color, of=len(groups)
            )
            ax.errorbar(grid + dodge, middle, (middle - low, high - middle), fmt="_k", capsize=5)
        else:
            own, grid = _placed(x[rows], time), _placed(grid, time)
            _points(ax, own, sample.observed[rows], color=color, of=len(groups))
            color = color if rest else "C3"
            ax.fill_between(grid, low, high, color=color, alpha=0.2, linewidth=0)
            ax.plot(grid, middle, color=color, linewidth=2, zorder=3)
        handles.append(Line2D([], [], color=color, marker="o", label=" " + _plain(groups[i])))
    if ticks:
        ax.set_xticks(range(len(ticks)), map(_plain, ticks), rotation=90 if len(ticks) > 8 else 0)
    if rest:
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        ax.legend(handles=handles, title=_plain(rest[0]), **beside)
    _show_times(ax.xaxis, time)
    return _titled(ax, f"Fit with {100 * level:g}% {interval} interval", across, sample.response)


def _grid(values: Any, time: TimeAxis | None, count: int = 25) -> Any:
    grid = np.linspace(np.nanmin(values), np.nanmax(values), count)
    return (
        grid
        if time is None or time.only is None
        else np.unique(time.only[np.searchsorted(time.only, grid)])
    )


def _placed(values: Any, time: TimeAxis | None) -> Any:
    """Times in matplotlib's own numbers."""
    return values if time is None else dates.date2num(time.dates(values))


def _show_times(axis: Any, time: TimeAxis | None) -> None:
    if time is not None:
        axis.axis_date(time.zone)
        axis.set_major_locator(locator := dates.AutoDateLocator(time.zone, 3, 8))
        axis.set_major_formatter(dates.ConciseDateFormatter(locator, time.zone))


def _plane(sample: Sample, ax: Any) -> Any:
    if ax.name != "3d":
        raise ValueError('a plane needs 3-D axes, such as figure.add_subplot(projection="3d")')
    names, values = list(sample.inputs), list(sample.inputs.values())
    times = [sample.times.get(name) for name in names]
    grids = list(np.meshgrid(*map(_grid, values, times)))
    inputs = {name: grid.ravel() for name, grid in zip(names, grids, strict=True)}
    heights = sample.interval(inputs, "confidence", 0.95)[:, 0].reshape(grids[0].shape)
    grids, values = (list(map(_placed, arrays, times)) for arrays in (grids, values))
    _show_times(ax.xaxis, times[0])
    _show_times(ax.yaxis, times[1])
    ax.plot_surface(*grids, heights, color="C3", alpha=0.18, shade=False, edgecolor="w", lw=0.3)
    _points(ax, *values, sample.observed)
    if len(sample.observed) <= 200:  # stems to the surface show which side each point is on
        gap = np.full(len(sample.observed), np.nan)
        ends = [(v, v) for v in values] + [(sample.observed, sample.fitted)]
        ax.plot(*(np.column_stack([*pair, gap]).ravel() for pair in ends), color="0.4", lw=0.5)
    ax.set_zlabel(_plain(sample.response))
    ax.set_box_aspect(None, zoom=0.88)
    return _titled(ax, "Fitted surface", *names)


def _observed(sample: Sample, ax: Any) -> Any:
    _points(ax, sample.fitted, sample.observed)
    span = [sample.fitted.min(), sample.fitted.max()]
    ax.plot(span, span, color="C3", linewidth=2)
    return _titled(ax, "Observed against fitted", "Fitted values", sample.response)


def _residuals(sample: Sample, ax: Any) -> Any:
    ax.axhline(0, **_GUIDE)
    _with_trend(ax, sample.fitted, sample.statistic("residuals"), sample.numbers)
    return _titled(ax, "Residuals against fitted", "Fitted values", "Residuals")


def _diagnostics(sample: Sample, axes: Any) -> None:
    standard, leverage = sample.statistic("std_residuals"), sample.statistic("leverage")
    _residuals(sample, axes[0])
    order = np.argsort(standard)[: np.isfinite(standard).sum()]
    _normal_quantiles(axes[1], standard[order], sample.numbers[order])
    _with_trend(axes[2], sample.fitted, np.sqrt(np.abs(standard)), sample.numbers)
    _titled(axes[2], "Scale and location", "Fitted values", "√|Standardised residuals|")
    axes[3].axhline(0, **_GUIDE)
    _labelled(axes[3], leverage, standard, sample.numbers, sample.statistic("cooks_distance"))
    _cook_contours(axes[3], int(sample.diagnostics.state.statistic(inference.rank)))
    axes[3].locator_params(axis="x", nbins=5)  # its labels are long
    _titled(axes[3], "Residuals against leverage", "Leverage", "Standardised residuals")


def _normal_quantiles(ax: Any, ordered: Any, numbers: Any) -> None:
    n = len(ordered)
    a = 3 / 8 if n <= 10 else 1 / 2  # R's ppoints
    normal = ndtri((np.arange(1, n + 1) - a) / (n + 1 - 2 * a))
    _labelled(ax, normal, ordered, numbers, np.abs(ordered))
    if n > 1:
        ax.axline(
            *zip(ndtri([0.25, 0.75]), np.quantile(ordered, [0.25, 0.75]), strict=True), **_GUIDE
        )
    _titled(ax, "Normal Q-Q", "Normal quantiles", "Standardised residuals")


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
    _labelled(ax, x, y, numbers, np.abs(y))
    known = np.isfinite(y)
    if known.sum() > 5 and np.ptp(x[known]) > 0:
        ax.plot(*trend(x[known], y[known]), color="C3")


def _labelled(ax: Any, x: Any, y: Any, numbers: Any, size: Any) -> None:
    """Points, with the row numbers of those of greatest `size`."""
    rows = np.flatnonzero((size > 0) & np.isfinite(x + y))
    rows = rows[np.argsort(-size[rows], kind="stable")[:_LABELLED]]
    _points(ax, x, y, keep=rows)
    ax.margins(y=0.1)
    shown: list[Any] = []
    for row in rows[np.argsort(-y[rows])]:  # towards the middle, and below any label that is near
        at = np.array(
            [(c[row] - np.nanmin(c)) / ((np.nanmax(c) - np.nanmin(c)) or 1) for c in (x, y)]
        )
        crowd = sum(bool(np.all(np.abs(at - other) < (0.15, 0.07))) for other in shown)
        side = -1 if at[0] > 0.5 else 1
        place = {"xytext": (5 * side, -9 * crowd), "textcoords": "offset points"}
        align = {"ha": "right" if side < 0 else "left", "va": "center"}
        ax.annotate(str(numbers[row]), (x[row], y[row]), fontsize="small", **place, **align)
        shown.append(at)


def _bins(values: Any, count: int) -> Any:
    scaled = (values - values.min()) / (np.ptp(values) or 1.0)
    return np.minimum(scaled * count, count - 1).astype(np.intp)


def _points(ax: Any, *coordinates: Any, color: str = "C0", of: int = 1, keep: Any = ()) -> None:
    """A scatter plot. Of many points it draws a sample, one in each region, and `keep`."""
    known = np.logical_and.reduce([np.isfinite(c) for c in coordinates])
    columns = [c[known] for c in coordinates]
    n, most = len(columns[0]), _MOST_POINTS // of
    if n > most:
        side = int((_CELLS / of) ** (1 / len(columns)))
        cells = np.ravel_multi_index([_bins(c, side) for c in columns], [side] * len(columns))
        chosen = np.full(_CELLS, -1)
        chosen[cells] = np.arange(n)
        rows = np.union1d(chosen[chosen >= 0], np.random.default_rng(0).choice(n, most, False))
        rows = np.union1d(rows, (np.cumsum(known) - 1)[np.array(keep, int)])
        columns = [c[rows] for c in columns]
    few = n * of <= 500
    style = {"s": 18, "alpha": 0.7} if few else {"s": 7, "alpha": 0.4}
    flat = {"depthshade": False} if len(columns) == 3 else {}
    ax.scatter(*columns, color=color, linewidths=0, **style, **flat)


def _plain(text: str) -> str:
    """Users' text, which matplotlib must not read as mathematics."""
    return printable(text).replace("$", r"\$")


def _titled(ax: Any, title: str, x: str, y: str) -> Any:
    ax.set(title=title, xlabel=_plain(x), ylabel=_plain(y))
    return ax
