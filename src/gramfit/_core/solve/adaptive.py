"""The generic fit: the fast pass, then refinement or the exact pass for the fits that need them.

This is the specification that tuned kernels follow. They take one liberty. Where a column's sums
are out of range or all zero, or a column proves not to be the anchor that it seemed, they repeat
the fast pass; here the exact pass does that work, so that a compiler sees each pass only once.
The CPU kernel also tries cheaper forms of the first two steps, which docs/accuracy.md describes.
"""

from __future__ import annotations

import math

from gramfit._core.records import Array, Options, Problem, Solution
from gramfit._core.seam import Backend
from gramfit._core.solve import passes
from gramfit._core.solve.estimate import Estimate, estimate, refinable, refine, settled
from gramfit._core.solve.report import report


def fit_columns(backend: Backend, problem: Problem, options: Options) -> Solution:
    """Fit a problem that has one batch axis and at least one row."""
    xp = backend.xp
    cells = math.prod(problem.X.shape) + math.prod(problem.Y.shape)
    polish = backend.concrete(problem.X) and cells <= options.limits.polish_cells

    def exact(problem: Problem) -> Estimate:
        sums = backend.exact_sums(problem, options)
        uneven = None
        if problem.weights is not None:
            totals = passes.weight_totals(backend, problem.weights, options)
            uneven = totals[:, 1] * totals[:, 2] > options.limits.uneven_weights * totals[:, 0] ** 2
        return estimate(backend, sums, problem.ridge, options, exact=True, uneven=uneven)

    def refined(problem: Problem, state: Estimate) -> Estimate:
        return refine(backend, problem, state, options)

    def next_pass(state: Estimate) -> tuple[Estimate, Array]:
        """One more pass for each fit that it can help. Either factor allows a few refinements."""
        done = settled(xp, state, options)
        if polish:
            done = done & (state.refinements > 0)
        rough = ~done & refinable(state, options)
        stuck = ~done & ~rough & ~state.ldl.exact
        state = backend.redo(stuck, exact, (problem,), state)
        return backend.redo(rough, refined, (problem, state), state), stuck | rough

    sums = passes.fast_sums(backend, problem, options)
    first = estimate(backend, sums, problem.ridge, options, exact=False)
    return report(xp, backend.repeat(next_pass, first), options)
