"""What `lstsq` adds to a fit: singular values, and a cutoff on them."""

from __future__ import annotations

from gramfit._core.records import Array, Detail, Options, Problem, Solution
from gramfit._core.seam import Backend
from gramfit._core.stats.inference import blank

_ORDERS = 3  # of the derivatives of a truncated fit that are exact


def lstsq_results(
    backend: Backend,
    inputs: tuple[Problem, Solution, Array],
    choices: tuple[Options, float | None],
) -> tuple[Array, Array, Array, Array]:
    """Coefficients, RSS, rank and singular values of one fit whose minimum-norm answer is `x`.

    The signature is that of `backend.stage`.
    """
    xp, (problem, solution, x), (options, rcond) = backend.xp, inputs, choices
    n, p = problem.X.shape
    rank = xp.astype(xp.count_nonzero(~solution.aliased), xp.int32)
    residual: Array = solution.residual
    if min(n, p) == 0:
        return xp.zeros_like(x), xp.square(residual), xp.zeros_like(rank), xp.sum(x, axis=-1)[:0]
    # The factor has X's singular values and right singular vectors.
    factor = solution.factor if n > p else xp.astype(problem.X, options.dtype, copy=False)
    failed = ~xp.all(xp.isfinite(factor))
    factor = xp.where(failed, xp.zeros_like(factor), factor)
    s = xp.linalg.svdvals(factor)
    if rcond is not None:
        # LAPACK's rule: a cutoff outside (0, 1) means machine precision.
        cutoff = rcond if 0 < rcond < 1 else float(xp.finfo(options.dtype).eps) / 2
        kept = s > cutoff * s[0]
        count = xp.astype(xp.count_nonzero(kept), xp.int32)

        def truncated(X: Array, Y: Array, factor: Array, kept: Array) -> tuple[Array, Array]:
            V = backend.derive(_directions, _turning_directions, (factor, kept), None)
            rotated = Problem(xp.astype(X, options.dtype, copy=False) @ V, Y, None, None)
            small = backend.fit(rotated, options._replace(detail=Detail.STATISTICS))
            return V @ small.coef, small.residual

        given = tuple(a[None, ...] for a in (problem.X, problem.Y, factor, kept))
        whole = x[None, ...], residual[None, ...]
        chosen = backend.redo((count < rank)[None], truncated, given, whole)
        x, residual, rank = chosen[0][0, ...], chosen[1][0, ...], xp.minimum(rank, count)
    return x, xp.square(residual), rank, blank(xp, failed, s)


def _directions(backend: Backend, inputs: tuple[Array, Array], _: None) -> Array:
    """The kept right singular vectors, with zeros for the others."""
    xp, (factor, kept) = backend.xp, inputs
    V = xp.linalg.svd(factor, full_matrices=False)[2].mT
    return xp.where(kept[:, None, :], V, xp.zeros_like(V))


def _turning_directions(backend: Backend, inputs: tuple[Array, Array], _: None) -> Array:
    """`_directions`, of which only the span is followed, so that singular values may repeat.

    Let E be the change in UᵀF FᵀU. The kept left span is that of U(I + T), with T in the dropped
    rows and kept columns, and (s_j² - s_i²) T_ij = ((I - T) E (I + T))_ij. Each substitution makes
    one more derivative exact. Multiplying by Fᵀ gives the right span.
    """
    xp, (factor, kept) = backend.xp, inputs
    U, s, Vt = xp.linalg.svd(backend.hold(factor), full_matrices=False)
    top = xp.where(s[:, :1] > 0, s[:, :1], xp.ones_like(s[:, :1]))
    s, change = s / top, U.mT @ (factor - backend.hold(factor)) / top[..., None]
    cross = (change @ Vt.mT) * s[:, None, :]
    E = cross + cross.mT + change @ change.mT
    across = ~kept[..., None] & kept[:, None, :]
    gaps = xp.where(across, xp.square(s)[:, None, :] - xp.square(s)[..., None], xp.ones_like(E))
    T = xp.zeros_like(E)
    for _order in range(_ORDERS):
        T = xp.where(across, (E - T @ E + (E - T @ E) @ T) / gaps, xp.zeros_like(E))
    turn = change.mT + (Vt.mT * s[:, None, :] + change.mT) @ T
    V = Vt.mT + turn / xp.where(kept, s, xp.ones_like(s))[:, None, :]
    return xp.where(kept[:, None, :], V, xp.zeros_like(V))
