"""Small fits of plain arrays, which a kernel may finish sooner than Python could check them."""

from __future__ import annotations

from typing import Any

from gramfit._backends import backend_of
from gramfit._core.records import Array, Detail, Solution
from gramfit._core.solve import tolerances
from gramfit._results.fit import Fit, Layout

LIMITS = tolerances.limits(64, 64, 64), tolerances.limits(32, 64, 64), tolerances.limits(32, 32, 64)
_STATISTICS, _FACTOR = int(Detail.STATISTICS), int(Detail.FACTOR)
_LAYOUTS = {1: Layout.ONE, 2: Layout.SHARED}  # by y's axes


def quick_fit(X: Any, y: Any, weights: Any, ridge: Any, intercept: Any) -> Fit | None:
    """What `ols` gives, if the backend's shortcut takes the call and all is well."""
    fields = backend_of(X).shortcut(X, y, weights, ridge, intercept, _STATISTICS, LIMITS)
    if fields is None:
        return None
    bits = 64 if X.itemsize == 8 or y.itemsize == 8 else 32
    return Fit(tuple.__new__(Solution, fields), _LAYOUTS[y.ndim], bits)


def quick_lstsq(a: Any, b: Any) -> tuple[Array, Array, Array, Array] | None:
    """Likewise for `lstsq` with no cutoff. The shortcut takes only tall designs of full rank."""
    backend = backend_of(a)
    fields = backend.shortcut(a, b, None, 0.0, False, _FACTOR, LIMITS)
    if fields is None or a.ndim != 2:
        return None
    xp, solution = backend.xp, Solution._make(fields)
    x = solution.coef if b.ndim == 2 else solution.coef[:, 0]
    with backend.scope():
        results = x, xp.square(solution.residual), xp.linalg.svdvals(solution.factor)
        x, rss, s = (r.astype(xp.result_type(a, b), copy=False) for r in results)
    return x, rss, xp.int32(len(x)), s
