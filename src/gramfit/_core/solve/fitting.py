"""What the entry points call: fits and sums with any leading axes, on any backend."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from gramfit._core.records import Array, Detail, Options, Problem, Solution, Sums
from gramfit._core.seam import Backend, each
from gramfit._core.solve import tolerances, wide
from gramfit._core.solve.derivative import follow
from gramfit._core.solve.minimum_norm import along_null_space

T = TypeVar("T")
U = TypeVar("U")


def fit(backend: Backend, problem: Problem, options: Options) -> Solution:
    """`Backend.fit`, in terms of the backend's other methods."""

    def flat(problem: Problem) -> Solution:
        problem = _with_a_row(backend, problem, options)
        if tolerances.is_wide(*problem.X.shape[-2:]):
            return wide.fit(_narrow, backend, problem, options)
        return _narrow(backend, problem, options)

    solution = _flattened(backend, flat, problem, problem.X.shape[:-2])
    if not options.minimum_norm:
        return solution
    if backend.concrete(solution.status) and not backend.to_host(solution.status).any():
        return solution
    return solution._replace(coef=minimum_norm(backend, solution, options, problem))


def minimum_norm(
    backend: Backend, solution: Solution, options: Options, problem: Problem | None = None
) -> Array:
    """The coefficients with the shortest slopes among all that fit equally well.

    `problem` is needed for derivatives, and for a wide design, whose solution has no null space.
    """
    return backend.stage(_minimum_norm, (solution, problem), options)


def exact_sums(backend: Backend, problem: Problem, options: Options) -> Sums:
    """`Backend.exact_sums` with any leading axes and any number of rows."""

    def flat(problem: Problem) -> Sums:
        return backend.exact_sums(_with_a_row(backend, problem, options), options)

    return _flattened(backend, flat, problem, problem.X.shape[:-2])


def solve_sums(backend: Backend, sums: Sums, ridge: Array | None, options: Options) -> Solution:
    """`Backend.solve_sums` with any leading axes."""
    return _flattened(
        backend, lambda both: backend.solve_sums(*both, options), (sums, ridge), sums.nobs.shape
    )


def _narrow(backend: Backend, problem: Problem, options: Options) -> Solution:
    solution: Solution = backend.derive(_plain, _followed, problem, options)
    return solution


def _plain(backend: Backend, problem: Problem, options: Options) -> Solution:
    return backend.fit_columns(problem, options)


def _held(backend: Backend, problem: Problem, options: Options) -> Solution:
    """The fit as a constant, with the statistics that its derivative needs."""
    detailed = options._replace(detail=max(options.detail, Detail.STATISTICS))
    return _plain(backend, each(backend.hold, problem), detailed)


def _followed(backend: Backend, problem: Problem, options: Options) -> Solution:
    solution = follow(backend, problem, _held(backend, problem, options), options)
    if options.detail < Detail.STATISTICS:
        return solution._replace(root=None, intercept_root=None, residual=None, total=None)
    return solution


def _minimum_norm(
    backend: Backend, inputs: tuple[Solution, Problem | None], options: Options
) -> Array:
    def flat(inputs: tuple[Solution, Problem | None]) -> Array:
        solution, problem = inputs
        if problem is None or (options.intercept and solution.null is not None):
            return _shortened(backend, inputs, options)
        problem = _with_a_row(backend, problem, options)
        if solution.null is not None:
            return backend.derive(_shortened, _kept_short, (solution, problem), options)
        if problem.ridge is not None:
            return solution.coef
        return wide.in_row_space(_narrow, backend, problem, options).coef

    return _flattened(backend, flat, inputs, inputs[0].nobs.shape)


def _shortened(
    backend: Backend, inputs: tuple[Solution, Problem | None], options: Options
) -> Array:
    return along_null_space(_narrow, backend, inputs[0], options)


def _kept_short(backend: Backend, inputs: tuple[Solution, Problem], options: Options) -> Array:
    """Shortening is linear: it turns `I - null`, whose aliased rows are 0, into the projector."""
    xp, problem = backend.xp, inputs[1]
    solution = _held(backend, problem, options)
    p, k = solution.coef.shape[1:]
    identity = xp.eye(p, dtype=options.dtype, device=backend.device(solution.coef))
    both = xp.concat([solution.coef, identity - solution.null], axis=-1)
    both = along_null_space(_plain, backend, solution._replace(coef=both), options)
    shortest = solution._replace(coef=both[..., :k], aliased=xp.zeros_like(solution.aliased))
    options = options._replace(detail=Detail.COEF)
    return follow(backend, problem, shortest, options, both[..., k:]).coef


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
