"""Statistics that need rows. X is `(..., n, p)`, Y is `(..., n, k)` and weights `(..., n, 1)`."""

from __future__ import annotations

from typing import Any

from gramfit._core.records import Array, Limits, Solution
from gramfit._core.stats.inference import blank, coef_root, has_intercept, row_norms, sigma


def _apply(solution: Solution, shifted: Array, M: Array) -> Array:
    """`D @ M`, given `X - origin`: the column of ones is never formed."""
    if has_intercept(solution):
        return shifted @ M[..., 1:, :] + M[..., :1, :]
    return shifted @ M


def whitened(solution: Solution, X: Array) -> Array:
    """Rows z with ‖z‖² = xᵀ(XᵀWX)⁻¹x."""
    return _apply(solution, X - solution.origin[..., None, :], solution.root)


def residuals(solution: Solution, X: Array, Y: Array) -> Array:
    slopes = solution.coef[..., int(has_intercept(solution)) :, :]
    return (Y - solution.level[..., None, :]) - (X - solution.origin[..., None, :]) @ slopes


def prediction_error(xp: Any, solution: Solution, X: Array, noise: Array | None) -> Array:
    """`(..., n, k)` standard errors of fitted values, with `noise·σ` more for a new observation."""
    size = row_norms(xp, whitened(solution, X))[..., None]
    size = size if noise is None else xp.hypot(size, noise)
    return size * sigma(xp, solution)[..., None, :]


def leverage(xp: Any, solution: Solution, X: Array, w: Array, limits: Limits) -> Array:
    """`(..., n, 1)`, and exactly 1 for a row that the fit cannot tell from being fitted alone."""
    h = xp.sum(xp.square(whitened(solution, X) * xp.sqrt(w)), axis=-1, keepdims=True)
    # h has the relative error of the inverse, γμ (see `tolerances`), and the scaled trace bounds μ.
    root: Array = solution.root
    columns = row_norms(xp, ((X - solution.origin[..., None, :]) * xp.sqrt(w)).mT)
    sizes = columns * row_norms(xp, root[..., int(has_intercept(solution)) :, :])
    error = limits.fast_noise * (1 + xp.sum(xp.square(sizes), axis=-1))[..., None, None]
    return xp.where((1 - h <= error) & (1 - h <= limits.statistics), xp.ones_like(h), h)


def estimable(xp: Any, solution: Solution, X: Array, limits: Limits) -> Array:
    """`(..., n)`: whether a row obeys the relations that alias columns in the fitted rows."""
    shifted = X - solution.origin[..., None, :]
    known = xp.all(xp.isfinite(shifted), axis=-1)
    if solution.null is None:  # a wide design keeps no relations, so nothing can be vouched for
        return known & ~xp.any(solution.aliased, axis=-1, keepdims=True)
    # A relation is known to the statistics' precision, on terms no smaller than typical ones,
    # and holds no better than the stored values' rounding.
    sizes = limits.statistics * (xp.abs(shifted) + _typical(xp, solution)[..., None, :])
    sizes = sizes + limits.alias_raw * (xp.abs(X) + xp.abs(solution.origin[..., None, :]))
    first = int(has_intercept(solution))
    slack = sizes @ xp.abs(solution.null[..., first:, :])
    return known & xp.all(xp.abs(_apply(solution, shifted, solution.null)) <= slack, axis=-1)


def _typical(xp: Any, solution: Solution) -> Array:
    """A lower bound on each kept column's spread, where the intercept gives the total weight."""
    if not has_intercept(solution):
        return xp.zeros_like(solution.origin)
    norms = row_norms(xp, solution.root)
    slopes = norms[..., 1:]
    return xp.where(slopes > 0, norms[..., :1] / slopes, xp.zeros_like(slopes))


def inflate(xp: Any, e: Array, h: Array, power: float) -> Array:
    """`e / (1 - h)**power`: undefined where the row alone determines its fitted value."""
    return blank(xp, h == 1, e / xp.where(h == 1, xp.ones_like(h), 1 - h) ** power)


def influence(xp: Any, solution: Solution, X: Array, w: Array) -> tuple[Array, Array]:
    """Each row's pull on each coefficient, `(XᵀWX)⁻¹x√w`, as unit columns and their lengths."""
    root = coef_root(solution, xp)
    lengths = row_norms(xp, root)[..., None]
    unit = root / xp.where(lengths == 0, xp.ones_like(lengths), lengths)
    return (whitened(solution, X) * xp.sqrt(w)) @ unit.mT, lengths


def cluster_totals(xp: Any, values: Array, order: Array, ends: Array) -> Array:
    """Sums of `(..., n, a)` over clusters, whose rows lie together in `order` and stop at `ends`.

    The Array API has no scatter. Differences of a running sum lose digits only against the
    largest totals, which is harmless where all the totals are then squared and added.
    """
    running = xp.cumulative_sum(xp.take(values, order, axis=-2), axis=-2)
    at_ends = xp.take(running, ends, axis=-2)
    return xp.concat([at_ends[..., :1, :], at_ends[..., 1:, :] - at_ends[..., :-1, :]], axis=-2)


def effects(xp: Any, solution: Solution) -> Array:
    """For one fit, `(rank, k)`: the root of the RSS that each kept column removes in its turn."""
    kept = xp.flip(xp.nonzero(~solution.aliased)[0])
    root, coef = (xp.take(a, kept, axis=0) for a in (solution.root, solution.coef))
    lengths = row_norms(xp, root)[:, None]
    # Reversed, the inverse's triangular root eliminates the columns from last to first.
    triangle = xp.linalg.qr((root / lengths).mT)[1]
    return xp.flip(xp.linalg.solve(triangle.mT, coef / lengths), axis=0)
