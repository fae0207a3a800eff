"""From rows to a tally, and from a tally to a fit."""

from __future__ import annotations

from gramfit._backends.records import Array, Options, Problem, Solution
from gramfit._backends.seam import Backend
from gramfit._core import sums as algebra
from gramfit._core.fitting import exact_sums, solve_sums
from gramfit._core.tally import Tally, reframed


def tally_rows(backend: Backend, problem: Problem, options: Options) -> Tally:
    """The tally of one chunk."""
    return Tally.of(backend.xp, exact_sums(backend, problem, options))


def solve_tally(backend: Backend, tally: Tally, ridge: Array | None, options: Options) -> Solution:
    """Fit from a tally, whose leading axes `ridge` shares."""
    with backend.scope():
        frame = algebra.model_frame(backend.xp, tally.sums, ridge, intercept=options.intercept)
        tally = reframed(backend, tally, frame)
    return solve_sums(backend, tally.sums, ridge, options)
