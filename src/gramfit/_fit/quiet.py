"""`ols` for a front that has checked its data, and reports statuses in its own words."""

from __future__ import annotations

from typing import Any

from gramfit import _core
from gramfit._backends.records import Detail
from gramfit._fit.inputs import prepare
from gramfit._fit.quick import quick_fit
from gramfit._fit.result import Fit, Layout


def quiet_ols(X: Any, y: Any, intercept: bool, weights: Any) -> Fit:
    fit = quick_fit(X, y, weights, 0.0, intercept)
    if fit is not None:
        return fit
    backend, problem, options, dtype, one_response = prepare(
        X, y, weights, intercept=intercept, detail=Detail.STATISTICS
    )
    layout = Layout.ONE if one_response else Layout.SHARED
    return Fit(_core.fit(backend, problem, options), layout, backend.xp.finfo(dtype).bits)
