"""The minimum-norm solution of an aliased design, from its null space."""

from __future__ import annotations

from collections.abc import Callable

from gramfit._core.records import Array, Detail, Options, Problem, Solution
from gramfit._core.seam import Backend

Fitter = Callable[[Backend, Problem, Options], Solution]


def along_null_space(fit: Fitter, backend: Backend, solution: Solution, options: Options) -> Array:
    """Move `solution.coef` to `coef + null @ t`, for the `t` that makes the slopes shortest.

    The aliased slopes become `t` itself, so `t` minimises ‖kept + K t‖² + ‖t‖², with K the kept
    rows of `null`: a ridge fit.
    """
    xp = backend.xp
    first = int(options.intercept)

    def moved(coef: Array, null: Array, aliased: Array, origin: Array) -> Array:
        null = xp.where(aliased[:, None, :], null, xp.zeros_like(null))
        if backend.concrete(aliased):
            null = xp.take(null, xp.nonzero(xp.any(aliased, axis=0))[0], axis=-1)
        slopes = null[:, first:, :]
        K = xp.where(aliased[:, first:, None], xp.zeros_like(slopes), slopes)
        ridge = Problem(K, -coef[:, first:, :], None, xp.ones_like(null[:, 0, 0]))
        t = fit(backend, ridge, options._replace(intercept=False, detail=Detail.COEF)).coef
        if options.intercept:
            null = xp.concat([null[:, :1, :] - origin[:, None, :] @ slopes, slopes], axis=-2)
        return coef + null @ t

    inputs = solution.coef, solution.null, solution.aliased, solution.origin
    if solution.origin.shape[-1] == 0:
        return solution.coef
    return backend.redo(xp.any(solution.aliased, axis=-1), moved, inputs, solution.coef)
