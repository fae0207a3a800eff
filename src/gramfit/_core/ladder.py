"""The generic fit: the fast pass, then refinement or the exact pass for the fits that need them.

This is the specification that tuned kernels follow.
"""

from __future__ import annotations

import math
from typing import Any

from gramfit._backends.records import Array, Options, Problem, Solution
from gramfit._backends.seam import Backend
from gramfit._core import passes
from gramfit._core.estimate import Estimate, estimate, refinable, refine, settled
from gramfit._core.report import report

Judged = tuple[Estimate, Array]  # with `settled` of it


def climb(backend: Backend, problem: Problem, options: Options) -> Solution:
    """Fit a problem that has one batch axis and at least one row."""
    xp = backend.xp
    cells = math.prod(problem.X.shape) + math.prod(problem.Y.shape)
    polish = backend.concrete(problem.X) and cells <= options.limits.polish_cells

    def judged(state: Estimate) -> Judged:
        done = settled(xp, state, options)
        return state, done & (state.refinements > 0) if polish else done

    def exact(problem: Problem) -> Judged:
        sums = backend.exact_sums(problem, options) or passes.exact_sums(backend, problem, options)
        return judged(estimate(backend, sums, problem.ridge, options, exact=True))

    def refined(problem: Problem, state: Estimate) -> Judged:
        return judged(refine(backend, problem, state, options))

    def rung(_: Any, current: Judged) -> Judged:
        state, done = current
        stuck = ~done & ~state.design.exact & ~refinable(state, options)
        state, done = current = backend.redo(xp, stuck, exact, (problem,), current)
        needed = ~done & refinable(state, options)
        result: Judged = backend.redo(xp, needed, refined, (problem, state), current)
        return result

    sums = passes.fast_sums(backend, problem, options)
    first = judged(estimate(backend, sums, problem.ridge, options, exact=False))
    # A loop, so that a compiler sees each pass once although either factor may be refined.
    state, _ = backend.loop(2 * int(options.limits.refinements), rung, first)
    return report(xp, state, options)
