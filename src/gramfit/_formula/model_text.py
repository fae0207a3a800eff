"""The parts of a `Model`'s printout that a `Fit` lacks."""

from __future__ import annotations

import numpy as np

from gramfit._formula.context import Context
from gramfit._formula.design import Design
from gramfit._formula.values import Floats
from gramfit._results.display import Grid, column

_LINE = 80


def call(context: Context) -> list[str]:
    design, rows = context.design, context.rows
    words = [repr(" ".join(design.terms.formula.split()))]
    if design.weights is not None or (rows is not None and rows.weights is not None):
        words.append(f"weights={'...' if design.weights is None else repr(design.weights)}")
    if design.by:
        words.append(f"by={design.by[0] if len(design.by) == 1 else list(design.by)!r}")
    elif rows is not None and rows.groups is not None:
        words.append("by=...")
    return ["Call:", f"lm({', '.join(words)})"]


def notes(context: Context) -> list[str]:
    count = context.dropped
    return [f"{count:,} observation{'s' * (count > 1)} deleted due to missingness"] * (count > 0)


def coefficients(design: Design, coef: Floats) -> list[Grid]:
    """A row for each response, in as many tables as the line's width needs."""
    names, grids = design.names, []
    coef = coef.reshape(len(names), max(1, len(design.responses)))
    cells = [[c.replace("NaN", "aliased") for c in column(values)] for values in coef.T]
    widest = max(map(len, [*names, *(c for row in cells for c in row)]), default=0)
    step = max(1, _LINE // (widest + 2))
    for start in range(0, len(names), step):
        span = slice(start, start + step)
        named = zip(design.responses or [""], cells, strict=True)
        rows = [["", *names[span]], *([name, *row[span]] for name, row in named)]
        grids.append(Grid("" if start else "Coefficients:", rows))
    return grids


def quartiles(residuals: Floats, weights: Floats | None) -> Grid:
    if weights is not None:
        residuals = residuals[weights > 0] * np.sqrt(weights[weights > 0])
    cells = column(np.quantile(residuals, [0, 0.25, 0.5, 0.75, 1]), 5, of_largest=True)
    title = "Residuals:" if weights is None else "Weighted residuals:"
    return Grid(title, [["", "Min", "1Q", "Median", "3Q", "Max"], ["", *cells]])
