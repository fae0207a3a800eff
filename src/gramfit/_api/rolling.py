"""`rolling`: one fit for each window of rows."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gramfit._api.many import fit_many
from gramfit._backends import NUMPY
from gramfit._core.merge.weights import for_weights
from gramfit._core.merge.windows import fit_windows
from gramfit._core.records import Array, Detail, Status, Windows
from gramfit._inputs.door import check_missing, prepare
from gramfit._results.faults import announce
from gramfit._results.fit import Fit

_SCRATCH_FITS = 256  # SHORTEST_RANGE of _kernels/cpu/sweep.hpp


def rolling(
    X: Any,
    y: Any,
    window: int | None,
    *,
    min_rows: int | None = None,
    intercept: bool = True,
    weights: Any = None,
    ridge: Any = 0.0,
    missing: str = "raise",
) -> Fit:
    """Fit `ols` to the `window` rows that end at each row, or to all rows so far if it is None.

    X is `(..., n, p)` and y is `(..., n)` or `(..., n, k)`; the coefficients are `(..., n, q)` or
    `(..., n, q, k)`. Rows before the first full window get NaN and the status EMPTY. With
    `min_rows`, any window is fitted that has so many rows, not counting those that are dropped or
    have weight 0. An expanding window needs `q` by default.

    >>> rolling([0, 1, 2, 3], [1, 3, 5, 4], 2).coef.round(9).tolist()
    [[nan, nan], [1.0, 2.0], [1.0, 2.0], [7.0, -1.0]]
    """
    check_missing(missing)
    inputs = prepare(X, y, weights, ridge, intercept=intercept, detail=Detail.STATISTICS)
    backend, options, (*batch, n, p) = inputs.backend, inputs.options, inputs.problem.X.shape
    options = for_weights(backend, inputs.problem, options)
    windows = _windows(_count(window, "window"), _count(min_rows, "min_rows"), n, p + intercept)
    solution, layout = fit_many(
        inputs,
        missing,
        lambda problem: fit_windows(backend, problem, windows, options),
        count=n,
        matrix_columns=p + 1,
        cure="fit a stretch of rows at a time, or use fewer columns",
        scratch_fits=_SCRATCH_FITS,
    )
    if backend.concrete(solution.status):
        status = np.moveaxis(backend.to_host(solution.status), len(batch), 0)
        announce(NUMPY, solution._replace(status=_unexpected(status, windows.first)))
    return Fit(solution, layout, inputs.bits, None, *inputs.names)


def _count(value: Any, name: str) -> int | None:
    if value is None:
        return None
    try:
        if not isinstance(value, bool) and operator.index(value) > 0:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a whole number of rows, 1 or more, or None; not {value!r}")


def _windows(window: int | None, min_rows: int | None, n: int, q: int) -> Windows:
    if window is None:
        windows = n + 1, 0, min_rows or max(1, int(q))
    elif min_rows is None:
        windows = window, window - 1, 1
    elif min_rows <= window:
        windows = window, 0, min_rows
    else:
        raise ValueError(f"min_rows is {min_rows}, but a window holds only {window} rows")
    return Windows._make(min(value, n + 1) for value in windows)


def _unexpected(status: Array, first: int) -> Array:
    """The statuses, rows first, with OK for those that come before a series has enough rows."""
    status = status[first:]
    if first or not status.any():
        return status
    started = np.logical_or.accumulate(status != int(Status.EMPTY), axis=0)
    return status * started
