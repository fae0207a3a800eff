"""What `lstsq` adds to a fit: singular values, and a cutoff on them."""

from __future__ import annotations

from gramfit._backends.records import Array, Options, Problem, Solution
from gramfit._backends.seam import Backend
from gramfit._core.fitting import fit
from gramfit._core.inference import blank


def lstsq_results(
    backend: Backend,
    problem: Problem,
    options: Options,
    solution: Solution,
    x: Array,
    rcond: float | None,
) -> tuple[Array, Array, Array, Array]:
    """Coefficients, RSS, rank and singular values of one fit whose minimum-norm answer is `x`."""
    xp = backend.xp
    n, p = problem.X.shape
    rank = xp.astype(xp.count_nonzero(~solution.aliased), xp.int32)
    rss = xp.square(solution.residual)
    if min(n, p) == 0:
        return xp.zeros_like(x), rss, xp.zeros_like(rank), xp.sum(x, axis=-1)[:0]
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

        def truncated(X: Array, Y: Array, factor: Array, kept: Array) -> Array:
            V = xp.linalg.svd(factor, full_matrices=False)[2].mT
            V = xp.where(kept[:, None, :], V, xp.zeros_like(V))
            rotated = Problem(xp.astype(X, options.dtype, copy=False) @ V, Y, None, None)
            return V @ fit(backend, rotated, options).coef

        inputs = tuple(a[None, ...] for a in (problem.X, problem.Y, factor, kept))
        x = backend.redo(xp, (count < rank)[None], truncated, inputs, x[None, ...])[0, ...]
        rank = xp.minimum(rank, count)
    return x, rss, rank, blank(xp, failed, s)
