"""Fits to chosen rows of a series, as a batch."""

from __future__ import annotations

from gramfit._core.records import Array, Options, Problem, Solution
from gramfit._core.seam import Backend, each


def gathered(backend: Backend, problem: Problem, rows: Array) -> Problem:
    """The `(fits, length)` rows of each series, as a second batch axis."""
    xp = backend.xp
    index = xp.reshape(rows, (-1,))
    shape = (problem.X.shape[0], *rows.shape)
    X, Y, weights = each(
        lambda a: xp.reshape(xp.take(a, index, axis=1), (*shape, *a.shape[2:])), problem[:3]
    )
    ridge = each(lambda a: xp.broadcast_to(a[:, None], shape[:2]), problem.ridge)
    return Problem(X, Y, weights, ridge)


def only(backend: Backend, problem: Problem, inside: Array) -> Problem:
    """The problem with zero weight for the rows that are not `inside`."""
    xp, (X, _, weights, _) = backend.xp, problem
    if weights is None:
        weights = xp.ones(X.shape[:-1], dtype=X.dtype, device=backend.device(X))
    return problem._replace(weights=xp.where(inside, weights, xp.zeros_like(weights)))


def fit_none(backend: Backend, problem: Problem, options: Options) -> Solution:
    """A batch of no fits, with the problem's columns and responses."""
    device = backend.device(problem.X)
    X, Y = (
        backend.xp.zeros((1, 1, a.shape[-1]), dtype=a.dtype, device=device) for a in problem[:2]
    )
    return each(lambda a: a[:0, ...], backend.fit(Problem(X, Y, None, None), options))
