"""Fits whose aliased columns share their effect, as scikit-learn's users expect."""

from __future__ import annotations

from typing import Any, NamedTuple

from gramfit._api import gram_fit
from gramfit._api.gram import Gram
from gramfit._api.gram_state import sum_rows
from gramfit._core.records import Array, Detail, Options, Problem, Solution, Status, Sums
from gramfit._core.seam import Backend
from gramfit._inputs.door import prepare
from gramfit._results.faults import Fault, announce, announce_nearly_constant, find_fault
from gramfit._results.fit import Fit, Layout


class Shortest(NamedTuple):
    """One design's fit of `k` responses in the working dtype, with `q` coefficients each."""

    coef: Array  # (q, k): intercept first, and the slopes of minimum norm
    stderr: Array  # (q, k): NaN for a coefficient that the data do not determine
    rank: int  # of the design, with the intercept


def fit_rows(X: Any, Y: Any, weights: Any, ridge: float, intercept: bool) -> Shortest:
    """Fit X `(n, p)` to Y `(n, k)`. Any bad cell is an error, whichever response it spoils."""
    problem, backend, options, *_ = prepare(
        X, Y, weights, ridge, intercept=intercept, detail=Detail.STATISTICS, minimum_norm=True
    )
    solution = backend.fit(problem, options)
    if (backend.to_host(solution.status) == Status.NONFINITE).any():
        _refuse(find_fault(backend, problem))
    return _finished(backend, solution, options, problem)


def checked_sums(X: Any, Y: Any, weights: Any) -> Gram:
    """`Gram.of`, with `fit_rows`' rule for bad cells."""
    state, _ = sum_rows(X, Y, weights, "raise")
    gram = Gram(state)
    backend = state.backend
    if not bool(backend.xp.all(backend.xp.isfinite(state.triple.sums.hi[-1, :]))):
        problem = prepare(X, Y, weights, intercept=True, detail=Detail.COEF).problem
        _refuse(find_fault(backend, problem))
    return gram


def fit_sums(gram: Gram, ridge: float, intercept: bool) -> Shortest:
    options = gram_fit.options_for(gram.state, intercept, Detail.STATISTICS, minimum_norm=True)
    solution = gram_fit.fit_sums(gram.state, options, ridge).solution
    return _finished(gram.state.backend, solution, options, gram.state.triple.sums)


def _refuse(fault: Fault | None) -> None:
    raise ValueError(f"{fault or 'the data hold NaN or inf'}; correct, impute or drop such rows")


def _finished(
    backend: Backend, solution: Solution, options: Options, source: Problem | Sums
) -> Shortest:
    xp = backend.xp
    if (backend.to_host(solution.status) == Status.EMPTY).any():
        raise ValueError("every weight is zero; give some rows a positive weight")
    announce(backend, solution, source if isinstance(source, Problem) else None, aliasing=None)
    aliased = int(backend.to_host(solution.aliased).sum())
    coef, stderr = solution.coef, Fit(solution, Layout.SHARED, 64).stderr
    if aliased:
        announce_nearly_constant(backend, solution, source, options)
        with backend.scope():
            unknown = _undetermined(xp, solution, options)
            stderr = xp.where(unknown[:, None], xp.full_like(stderr, xp.nan), stderr)
    return Shortest(coef, stderr, solution.aliased.shape[-1] - aliased)


def _undetermined(xp: Any, solution: Solution, options: Options) -> Array:
    """`(q,)`: the coefficients that some relation among the columns may move."""
    if solution.null is None:
        return xp.ones_like(solution.aliased)
    moved = xp.any(solution.null != 0, axis=-1)
    # The relations hold for centred columns, so they do not show whether the intercept is in them.
    return xp.concat([xp.ones_like(moved[:1]), moved[1:]]) if options.intercept else moved
