"""`solve`: the coefficients alone."""

from __future__ import annotations

from typing import Any

from gramfit._api.quick import LIMITS
from gramfit._backends import backend_of, is_dask
from gramfit._core.records import Array, Detail
from gramfit._core.solve import fitting
from gramfit._inputs import complexes
from gramfit._inputs.door import prepare
from gramfit._results.faults import announce


def solve(X: Any, y: Any, *, weights: Any = None, ridge: Any = 0.0) -> Array:
    """The β that minimises `‖y - Xβ‖²`: a replacement for `solve(X.T @ X, X.T @ y)`.

    X is `(..., n, p)`, used as given: no intercept is added. y is `(..., n)` or `(..., n, k)`, and
    the result `(..., p)` or `(..., p, k)`. `weights` is `(..., n)`, and `ridge` adds `ridge·‖β‖²`.
    Aliased columns give the solution of minimum norm, with a warning.

    >>> solve([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).round(12).tolist()
    [1.0, 2.0]
    """
    coef = backend_of(X).shortcut(X, y, weights, ridge, False, 0, LIMITS)
    if coef is not None:
        return coef
    if is_dask(X, y, weights):
        from gramfit._api.gram import solve_blocks

        return solve_blocks(X, y, weights, ridge)
    backend, given, options, dtype, one_response = prepare(
        X, y, weights, ridge, intercept=False, detail=Detail.COEF, allow_complex=True
    )
    xp = backend.xp
    is_complex = complexes.holds_complex(xp, given)
    problem = complexes.as_real(xp, given) if is_complex else given
    solution = backend.fit(problem, options)
    shown = complexes.by_complex_column(solution) if is_complex else solution
    clean = announce(backend, shown, given, aliasing="this is the solution of minimum norm")
    coef = solution.coef if clean else fitting.minimum_norm(backend, solution, options, problem)
    with backend.scope():
        coef = xp.astype(coef, dtype, copy=False)
        coef = complexes.complex_coef(xp, coef) if is_complex else coef
    return coef[..., 0] if one_response else coef
