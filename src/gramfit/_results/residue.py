"""Find the columns whose variation is only rounding, for the warnings that name them."""

from __future__ import annotations

import numpy as np

from gramfit._core.records import Array, Options, Problem, Solution, Sums
from gramfit._core.seam import Backend
from gramfit._core.solve import tolerances
from gramfit._core.solve.fitting import exact_sums


def residue_columns(backend: Backend, solution: Solution, problem: Problem | None) -> list[int]:
    """The columns of one design that seem to be the residue of zero, as sin(π·k) is for whole k.

    Units never alias a column, so such a one is fitted exactly and gets an absurd coefficient. All
    that sets it apart from a real column in tiny units is its size, and that it explains nothing.
    A solution without statistics cannot tell.
    """
    if solution.root is None or solution.root.ndim > 2:
        return []
    q, p = solution.coef.shape[0], solution.origin.shape[0]
    bits = backend.xp.finfo(
        backend.float_dtype(solution.root if problem is None else problem.X)
    ).bits
    root, nobs = _on_host(backend, solution.root), int(backend.to_host(solution.nobs))
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", root, root))  # 1 / ‖each column's own part‖
        weight = root[0, 0] ** -2 if q > p else _total_weight(backend, problem, nobs)
        suspect = lengths * np.sqrt(weight) * tolerances.RESIDUE_SIZE[bits] >= 1
        if not suspect[q - p :].any() or not np.isfinite(lengths).all():
            return []
        kept = lengths > 0
        sigma = _on_host(backend, solution.residual) / np.sqrt(nobs - kept.sum())
        t = np.abs(_on_host(backend, solution.coef)) / lengths[:, None] / sigma
        suspect &= (t < tolerances.RESIDUE_T).all(axis=1)
        if not suspect.any():
            return []
        # The inverse of `root` has the columns' own norms.
        sizes = np.zeros(q)
        sizes[kept] = np.linalg.norm(np.linalg.pinv(root[kept] / lengths[kept, None]), axis=0)
        sizes = np.hypot(
            (sizes / lengths)[q - p :] / weight**0.5, _on_host(backend, solution.origin)
        )
    found = suspect[q - p :] & tolerances.has_residue_size(sizes, nobs, bits)
    return np.flatnonzero(found).tolist()


def nearly_constant_columns(
    backend: Backend, solution: Solution, source: Problem | Sums, options: Options
) -> list[int]:
    """The aliased columns of one design that vary, but only in their last bits."""
    aliased = np.flatnonzero(backend.to_host(solution.aliased)[1:])
    if not options.intercept or not aliased.size:
        return []
    if isinstance(source, Sums):
        sums, places = source, 1 + aliased
    elif source.X.shape[0] < aliased.size:  # most are aliased for want of rows
        return []
    else:
        chosen = backend.xp.asarray(aliased, device=backend.device(source.X))
        problem = Problem(backend.xp.take(source.X, chosen, axis=1), *source[1:3], None)
        sums, places = backend.stage(exact_sums, problem, options), 1 + np.arange(aliased.size)
    first, squares, shift = (
        _on_host(backend, a) for a in (sums.hi[0, :], sums.hi[-1, :], sums.shift)
    )
    with np.errstate(all="ignore"):
        offset = first / first[0]
        variance = squares / first[0] - offset * offset
        # Twice the limit, which is measured from the mean's leading bit or a little above.
        rounding = 2 * options.limits.alias_raw * (shift + offset)
        found = (variance > 0) & (variance <= rounding * rounding)
    return list(map(int, aliased[found[places]]))


def _total_weight(backend: Backend, problem: Problem | None, nobs: int) -> float:
    if problem is None or problem.weights is None:
        return nobs
    return float(backend.to_host(backend.xp.sum(backend.hold(problem.weights))))


def _on_host(backend: Backend, array: Array) -> Array:
    return np.asarray(backend.to_host(backend.hold(array)), np.float64)
