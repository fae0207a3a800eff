"""`ols`: a fit with its statistics."""

from __future__ import annotations

from typing import Any

from gramfit._api.patterns import fit_present
from gramfit._api.quick import quick_fit
from gramfit._backends import is_dask
from gramfit._core.records import Detail
from gramfit._inputs.door import check_missing, prepare
from gramfit._results.faults import announce
from gramfit._results.fit import Fit, Layout


def ols(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    ridge: Any = 0.0,
    missing: str = "raise",
) -> Fit:
    """Fit `y = β₀ + Xβ` by least squares.

    X is `(..., n, p)`, or `(n,)` for one column; y is `(..., n)` or `(..., n, k)`; `weights` is
    `(..., n)`. Leading axes are independent fits. `ridge` adds `ridge·‖β‖²`, never for the
    intercept. `missing="drop"` skips rows with NaN. An aliased column's coefficient is NaN.

    >>> fit = ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
    >>> fit.coef.round(3).tolist(), int(fit.df_resid)
    ([1.0, 2.0], 2)
    """
    check_missing(missing)
    fit = quick_fit(X, y, weights, ridge, intercept)
    if fit is not None:
        return fit
    if is_dask(X, y, weights):
        from gramfit._api.gram import ols_blocks

        return ols_blocks(X, y, weights, ridge, intercept, missing)
    backend, problem, options, dtype, one_response = prepare(
        X, y, weights, ridge, intercept=intercept, detail=Detail.STATISTICS
    )
    layout = Layout.ONE if one_response else Layout.SHARED
    if missing == "drop":
        solution, problem, separate = fit_present(backend, problem, options)
        layout = Layout.SEPARATE if separate else layout
    else:
        solution = backend.fit(problem, options)
    announce(backend, solution, problem, advice='; pass missing="drop" to skip such rows')
    return Fit(solution, layout, backend.xp.finfo(dtype).bits)
