"""Find the columns that vary only in their last bits, for the warning that names them."""

from __future__ import annotations

import numpy as np

from gramfit._core.records import Array, Options, Problem, Solution, Sums
from gramfit._core.seam import Backend
from gramfit._core.solve.fitting import exact_sums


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


def _on_host(backend: Backend, array: Array) -> Array:
    return np.asarray(backend.to_host(backend.hold(array)), np.float64)
