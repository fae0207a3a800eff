"""Designs with far more columns than rows, as a few fits whose Gram matrices are about n × n."""

from __future__ import annotations

from typing import Any

from gramfit._core.records import Array, Detail, Options, Problem, Solution, Status
from gramfit._core.seam import Backend
from gramfit._core.solve import tolerances


def fit(backend: Backend, problem: Problem, options: Options) -> Solution:
    """What `fit_columns` would give, but for the null space, which would not fit in memory."""
    if problem.ridge is not None or options.minimum_norm:
        return in_row_space(backend, problem, options)
    xp, X = backend.xp, problem.X
    first = int(options.intercept)
    chosen = _independent_columns(backend, problem, options)
    picked = xp.take_along_axis(
        X, xp.broadcast_to(chosen[:, None, :], _picked_shape(X, chosen)), axis=-1
    )
    # A bad value in a column that was not chosen must still fail the fit.
    picked = xp.where(_finite(xp, problem), picked, xp.full_like(picked, xp.nan))
    small = backend.fit_columns(problem._replace(X=picked), options)

    index = xp.arange(X.shape[-1], device=backend.device(X))
    matches = index[:, None] == chosen[:, None, :]
    source = xp.argmax(xp.astype(matches, xp.int8), axis=-1)[..., None] + first
    present = xp.any(matches, axis=-1, keepdims=True)

    def spread(values: Array, absent: Array) -> Array:
        index = xp.broadcast_to(source, (*source.shape[:-1], values.shape[-1]))
        slopes = xp.where(present, xp.take_along_axis(values, index, axis=-2), absent)
        return xp.concat([values[:, :first, :], slopes], axis=-2)

    origin = xp.concat([small.origin[:, :first], small.origin], axis=-1)[..., None]
    usable = xp.any(small.status < int(Status.NONFINITE), axis=-1)[:, None, None]
    return small._replace(
        coef=spread(small.coef, 0 * small.level[:, None, :]),
        status=xp.maximum(small.status, xp.ones_like(small.status)),
        aliased=spread(small.aliased[..., None], usable)[..., 0],
        origin=spread(origin, xp.zeros_like(origin[:, :1, :]))[:, first:, 0],
        null=None,
        root=None if small.root is None else spread(small.root, 0 * small.root[:, :1, :]),
        factor=None,
    )


def in_row_space(backend: Backend, problem: Problem, options: Options) -> Solution:
    """The ridge or minimum-norm fit, whose slopes are `Q @ gamma` for Q spanning X's rows.

    Forming Q rounds, so this is as accurate as an SVD: it loses the rows' condition number.
    """
    xp = backend.xp
    X = xp.astype(problem.X, options.dtype, copy=False)
    first = int(options.intercept)
    w = xp.ones_like(X[..., 0]) if problem.weights is None else problem.weights
    origin = xp.zeros_like(X[:, :1, :])
    if options.intercept:  # differences from one row span the same space as the centred rows
        row = xp.broadcast_to(xp.argmax(w, axis=-1)[:, None, None], origin.shape)
        origin = xp.take_along_axis(X, row, axis=-2)
    X = xp.where(w[..., None] == 0, xp.zeros_like(origin), X - origin)

    def whitener(A: Array) -> Array:
        plain = Problem(A, xp.ones_like(A[..., :1]), None, None)
        return backend.fit_columns(
            plain, options._replace(intercept=False, detail=Detail.STATISTICS)
        ).root

    root = whitener(X.mT)
    Q = X.mT @ root
    Q = Q @ whitener(Q)  # the second round leaves it orthonormal to rounding
    small = backend.fit_columns(problem._replace(X=X @ Q), options)
    slopes = Q @ small.coef[:, first:, :]
    intercept = small.coef[:, :first, :] - (origin @ slopes)[:, :first, :]
    coef = xp.concat([intercept, slopes], axis=-2)

    status = small.status * xp.astype(small.status != int(Status.RANK_DEFICIENT), xp.int32)
    if problem.ridge is not None:
        scaled = root * xp.linalg.vector_norm(X, axis=-1, keepdims=True)
        condition = xp.max(xp.linalg.vector_norm(scaled, axis=-1), axis=-1)
        loss = condition * tolerances.UNIT[xp.finfo(options.dtype).bits]
        for flagged, value in (
            (problem.ridge == 0, Status.RANK_DEFICIENT),
            (loss > options.limits.relative, Status.ILL_CONDITIONED),
        ):
            status = xp.maximum(status, int(value) * xp.astype(flagged[:, None], xp.int32))
    aliased, root = xp.zeros_like(coef[..., 0], dtype=xp.bool), small.root
    if root is not None:
        root = xp.concat([root[:, :first, :], Q @ root[:, first:, :]], axis=-2)
        root = root if problem.ridge is None else root * xp.nan
    if problem.ridge is None:
        rank = xp.count_nonzero(~small.aliased, axis=-1)[:, None]
        aliased = xp.arange(coef.shape[-2], device=backend.device(X)) >= rank
        status = xp.maximum(status, xp.ones_like(status))
    return small._replace(
        coef=coef,
        status=status,
        aliased=aliased,
        origin=origin[:, 0, :],
        level=small.coef[:, 0, :] * first,
        null=None,
        root=root,
        intercept_root=None if root is None else root[:, 0, :] * xp.nan,
        factor=None,
    )


def _picked_shape(X: Array, chosen: Array) -> tuple[int, ...]:
    return (*X.shape[:-1], chosen.shape[-1])


def _finite(xp: Any, problem: Problem) -> Array:
    fine = xp.all(xp.isfinite(problem.X), axis=-1)
    return fine[..., None]


def _independent_columns(backend: Backend, problem: Problem, options: Options) -> Array:
    """`(fits, n)` column numbers: those not aliased, in order, and then aliased ones as filler."""
    xp = backend.xp
    fits, n, p = problem.X.shape
    first = int(options.intercept)
    batch = max(n, 32)
    index = xp.arange(max(n, batch), device=backend.device(problem.X))

    def extend(problem: Problem, chosen: Array, start: Array) -> tuple[Array, Array]:
        offered = start[:, None] + index[:batch]
        candidates = xp.concat([chosen, xp.minimum(offered, xp.full_like(offered, p - 1))], axis=-1)
        columns = xp.broadcast_to(candidates[:, None, :], _picked_shape(problem.X, candidates))
        X = xp.take_along_axis(problem.X, columns, axis=-1)
        trial = Problem(X, xp.ones_like(X[..., :1]), problem.weights, None)
        solution = backend.fit_columns(trial, options._replace(detail=Detail.COEF))
        order = xp.argsort(xp.astype(solution.aliased[:, first:], xp.int8), axis=-1, stable=True)
        rank = xp.count_nonzero(~solution.aliased, axis=-1)
        return xp.take_along_axis(candidates, order[:, :n], axis=-1), rank < solution.nobs

    def step(i: Any, state: tuple[Array, Array]) -> Any:
        chosen, room = state
        start = xp.zeros_like(chosen[:, 0]) + (n + i * batch)
        return backend.redo(room, extend, (problem, chosen, start), state)

    chosen = xp.broadcast_to(index[:n], (fits, n))
    start = chosen, xp.ones_like(chosen[:, 0], dtype=xp.bool)
    return backend.loop(-((n - p) // batch), step, start)[0]
