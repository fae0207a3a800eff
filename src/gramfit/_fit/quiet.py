"""`ols` for a front that has checked its data, and reports statuses in its own words."""

from __future__ import annotations

from typing import Any

from gramfit import _core
from gramfit._backends import backend_of
from gramfit._backends.records import Detail, Solution
from gramfit._core import trust
from gramfit._fit.inputs import prepare
from gramfit._fit.result import Fit, Layout

_FLOAT64 = trust.limits(64, 64, 64)


def quiet_ols(X: Any, y: Any, intercept: bool, weights: Any) -> Fit:
    fields = backend_of(X).shortcut(X, y, weights, 0.0, intercept, 1, _FLOAT64)
    if fields is not None:
        return Fit(Solution._make(fields), Layout.ONE, 64)
    backend, problem, options, dtype, one_response = prepare(
        X, y, weights, intercept=intercept, detail=Detail.STATISTICS
    )
    layout = Layout.ONE if one_response else Layout.SHARED
    return Fit(_core.fit(backend, problem, options), layout, backend.xp.finfo(dtype).bits)
