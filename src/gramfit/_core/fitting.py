"""What the entry points call: fits and sums with any leading axes, on any backend."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from gramfit._backends.records import Array, Options, Problem, Solution, Sums
from gramfit._backends.seam import Backend, each
from gramfit._core import passes, trust, wide
from gramfit._core.estimate import estimate
from gramfit._core.ladder import climb
from gramfit._core.report import report
from gramfit._core.shortest import along_null_space

T = TypeVar("T")
U = TypeVar("U")


def fit(backend: Backend, problem: Problem, options: Options) -> Solution:
    """Fit every problem in the batch. An aliased column's coefficient is 0."""

    def flat_fit(problem: Problem) -> Solution:
        problem = _with_a_row(backend, problem, options)
        if trust.is_wide(*problem.X.shape[-2:]):
            return wide.fit(_staged_fit, backend, problem, options)
        return _staged_fit(backend, problem, options)

    return _flattened(backend, flat_fit, problem, problem.X.shape[:-2])


def minimum_norm(
    backend: Backend, solution: Solution, options: Options, problem: Problem | None = None
) -> Array:
    """The coefficients with the shortest slopes among all that fit equally well.

    `problem` is needed only for a wide design, whose solution has no null space.
    """

    def flat(inputs: tuple[Solution, Problem | None]) -> Array:
        solution, problem = inputs
        if solution.null is not None:
            return along_null_space(_staged_fit, backend, solution, options)
        assert problem is not None
        if problem.ridge is not None:
            return solution.coef
        problem = _with_a_row(backend, problem, options)
        return wide.in_row_space(_staged_fit, backend, problem, options).coef

    return _flattened(backend, flat, (solution, problem), solution.nobs.shape)


def exact_sums(backend: Backend, problem: Problem, options: Options) -> Sums:
    """Sums in twice the working precision, shifted if `options.intercept`."""

    def flat(problem: Problem) -> Sums:
        problem = _with_a_row(backend, problem, options)
        return backend.exact_sums(problem, options) or passes.exact_sums(backend, problem, options)

    return _flattened(backend, flat, problem, problem.X.shape[:-2])


def solve_sums(backend: Backend, sums: Sums, ridge: Array | None, options: Options) -> Solution:
    """Fit from exact sums alone, which must have no shift unless there is an intercept."""

    def flat(inputs: tuple[Sums, Array | None]) -> Solution:
        return backend.solve_sums(*inputs, options) or report(
            backend.xp, estimate(backend, *inputs, options, exact=True), options
        )

    return _flattened(backend, flat, (sums, ridge), sums.nobs.shape)


def _staged_fit(backend: Backend, problem: Problem, options: Options) -> Solution:
    return backend.stage(_fit, backend, problem, options)


def _fit(backend: Backend, problem: Problem, options: Options) -> Solution:
    return backend.fit(problem, options) or climb(backend, problem, options)


def _flattened(
    backend: Backend, function: Callable[[T], U], inputs: T, batch: tuple[int, ...]
) -> U:
    """Call `function` with exactly one batch axis."""
    xp = backend.xp
    with backend.scope():
        if len(batch) == 1:
            return function(inputs)
        fits = math.prod(batch)
        result = function(each(lambda a: xp.reshape(a, (fits, *a.shape[len(batch) :])), inputs))
        return each(lambda a: xp.reshape(a, (*batch, *a.shape[1:])), result)


def _with_a_row(backend: Backend, problem: Problem, options: Options) -> Problem:
    """No rows at all become one row of zero weight, which every pass can read."""
    fits, n, p = problem.X.shape
    if n:
        return problem
    shapes = (fits, 1, p), (fits, 1, problem.Y.shape[-1]), (fits, 1)
    device = backend.device(problem.X)
    X, Y, weights = (backend.xp.zeros(s, dtype=options.dtype, device=device) for s in shapes)
    return Problem(X, Y, weights, problem.ridge)
