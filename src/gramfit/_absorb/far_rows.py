"""Rows whose leverage, with the dummies', is so near 1 that 1 - h and the residual would cancel.

As in `_core/stats/refinement.py`, regress such a row's indicator on the whole design. With v that
regression's weighted residuals, 1 - hᵢ = ‖v‖² and eᵢ = v·e.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from gramfit._absorb.demean import Factors, Floats, Pass, demean
from gramfit._absorb.dummies import Dummies
from gramfit._absorb.within import exact_residuals, fit_within
from gramfit._core.records import Detail, Limits, Options, Problem
from gramfit._core.seam import Backend

MOST_ROWS = 64  # so that the cost stays in proportion to the fit's
_CELLS = 2**22  # of the indicators that are regressed together


def is_alone(factors: Factors, weights: Floats) -> NDArray[np.bool_]:
    """The rows that the dummies fit exactly, whatever their positive weights."""
    return Dummies(factors, (weights > 0).astype(np.float64)).leverage() == 1


def at_rows(
    backend: Backend,
    problem: Problem,
    factors: Factors,
    slopes: Floats,
    rows: NDArray[np.intp],
    limits: Limits,
) -> tuple[Floats, Floats, Floats]:
    """These rows' residuals, 1 - h, and `(p, rows)` pulls on the slopes, as in `Explicit`.

    The problem's Y holds the residuals of `slopes`.
    """
    X, E, weights, ridge = problem
    weights = np.ones(len(X)) if weights is None else weights
    X, E = (np.where(weights[:, None] > 0, A, 0).astype(np.float64) for A in (X, E))
    options = Options(True, Detail.STATISTICS, limits, np.float64, False)
    roots, paid = np.sqrt(weights), 0.0 if ridge is None else ridge
    residuals, rooms, pulls = [], [], []
    for part in np.array_split(rows, min(len(rows), -(-len(rows) * len(X) // _CELLS))):
        marks = np.zeros((len(X), len(part)))
        marks[part, np.arange(len(part))] = 1 / roots[part]
        v, coef = _regressed(backend, Problem(X, marks, weights, ridge), factors, options)
        v = np.where(roots > 0, v, 0) * roots  # a level without rows has no effect
        pulls.append(coef)
        rooms.append(np.sum(v * v, axis=1) + paid * np.sum(coef * coef, axis=0))
        residuals.append((v * roots @ E + paid * coef.T @ slopes) / roots[part, None])
    return np.concatenate(residuals), np.concatenate(rooms), np.hstack(pulls)


def _regressed(
    backend: Backend, problem: Problem, factors: Factors, options: Options
) -> tuple[Floats, Floats]:
    """The `(k, n)` residuals, and the slopes."""
    X, Y, weights, ridge = problem
    means = backend.fit(Problem(X[:, :0], np.hstack([X, Y]), weights, None), options)
    shift, centred, mass = means.level, np.asarray(means.total), np.asarray(means.root)[0, 0]
    fit, projection = fit_within(backend, problem, factors, shift, centred, 1 / abs(mass), options)
    own = demean(backend, Pass(X, Y, None, factors, shift, projection.effects), totals=False)[0]
    own = own if len(own) == 2 else np.concatenate([own, np.zeros_like(own)])
    return exact_residuals(own, weights, ridge, fit) * (fit.residual != 0)[:, None], fit.coef
