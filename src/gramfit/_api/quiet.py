"""`ols` for a front that has checked its data, and reports statuses in its own words."""

from __future__ import annotations

from typing import Any

from gramfit._api.quick import quick_fit
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from gramfit._results.fit import Fit, Layout


def quiet_ols(X: Any, y: Any, intercept: bool, weights: Any) -> Fit:
    fit = quick_fit(X, y, weights, 0.0, intercept)
    if fit is not None:
        return fit
    backend, problem, options, dtype, one_response = prepare(
        X, y, weights, intercept=intercept, detail=Detail.STATISTICS
    )
    layout = Layout.ONE if one_response else Layout.SHARED
    return Fit(backend.fit(problem, options), layout, backend.xp.finfo(dtype).bits)
