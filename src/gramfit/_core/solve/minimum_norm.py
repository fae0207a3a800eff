"""The minimum-norm solution of an aliased design, from its null space."""

from __future__ import annotations

from gramfit._core.records import Array, Detail, Options, Problem, Solution
from gramfit._core.seam import Backend


def shortened(backend: Backend, solution: Solution, options: Options) -> Solution:
    """Move `solution.coef` to `coef + null @ t`, for the `t` that makes the slopes shortest.

    The aliased slopes become `t` itself, so `t` minimises ‖kept + K t‖² + ‖t‖², with K the kept
    rows of `null`: a ridge fit.
    """
    xp = backend.xp
    first, k = int(options.intercept), solution.coef.shape[-1]

    def moved(old: Solution) -> Solution:
        null: Array = old.null
        null = xp.where(old.aliased[:, None, :], null, xp.zeros_like(null))
        slopes = null[:, first:, :]
        K = xp.where(old.aliased[:, first:, None], xp.zeros_like(slopes), slopes)
        both = old.coef if old.root is None else xp.concat([old.coef, old.root], axis=-1)
        ridge = Problem(K, -both[:, first:, :], None, xp.ones_like(null[:, 0, 0]))
        t = backend.fit_columns(ridge, options._replace(intercept=False, detail=Detail.COEF)).coef
        root = None if old.root is None else old.root + null @ t[..., k:]
        if options.intercept:
            null = xp.concat([null[:, :1, :] - old.origin[:, None, :] @ slopes, slopes], axis=-2)
        return old._replace(coef=old.coef + null @ t[..., :k], root=root)

    if solution.origin.shape[-1] == 0:
        return solution
    if backend.concrete(solution.status) and not backend.to_host(solution.status).any():
        return solution
    return backend.redo(xp.any(solution.aliased, axis=-1), moved, (solution,), solution)
