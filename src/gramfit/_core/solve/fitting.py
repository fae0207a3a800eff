"""The values of fits and sums, with any leading axes. `derivative` makes a fit differentiable."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from gramfit._core.records import (
    Array,
    Detail,
    Options,
    Problem,
    Solution,
    Sums,
    solution_layout,
)
from gramfit._core.seam import Backend, each
from gramfit._core.solve import tolerances, wide
from gramfit._core.solve.minimum_norm import shortened

T = TypeVar("T")
U = TypeVar("U")


def fit(backend: Backend, problem: Problem, options: Options) -> Solution:
    """The values of `Backend.fit`, in terms of the backend's other methods."""

    def flat(problem: Problem) -> Solution:
        problem = with_a_row(backend, problem, options)
        if by_rows(*problem.X.shape[-2:], options, ridged=problem.ridge is not None):
            return wide.fit(backend, problem, options)
        solution = backend.fit_columns(problem, options)
        return shortened(backend, solution, options) if options.minimum_norm else solution

    return with_one_batch_axis(backend, flat, problem, problem.X.shape[:-2])


def by_rows(n: int, p: int, options: Options, *, ridged: bool) -> bool:
    """Whether a fit forms no p × p matrix.

    If not, `fit` is `Backend.fit_columns` for every fit whose statuses are all OK.
    """
    # A ridge fit's standard errors need the whole inverse.
    shortest = options.minimum_norm and not (ridged and options.detail >= Detail.STATISTICS)
    return tolerances.is_wide(max(n, 1), p) or (shortest and max(n, 1) < p)


def layout(
    n: int, p: int, k: int, options: Options, *, ridged: bool, counts: Any = "int64"
) -> Solution:
    """`(shape, dtype)` of each field that `fit` gives for one fit, or None where it gives None."""
    fields = solution_layout(p, k, options, counts)
    if not by_rows(n, p, options, ridged=ridged):
        return fields
    if options.detail >= Detail.STATISTICS:
        q, r = p + options.intercept, max(n, 1) + options.intercept
        fields = fields._replace(root=((q, r), options.dtype), intercept_root=((r,), options.dtype))
    return fields._replace(null=None, factor=None)


def minimum_norm(
    backend: Backend, solution: Solution, options: Options, problem: Problem | None = None
) -> Array:
    """The coefficients with the shortest slopes among all that fit equally well."""
    if problem is not None:
        return backend.fit(problem, options._replace(minimum_norm=True)).coef
    return with_one_batch_axis(
        backend, lambda s: backend.stage(shortened, s, options), solution, solution.nobs.shape
    ).coef


def exact_sums(backend: Backend, problem: Problem, options: Options) -> Sums:
    """`Backend.exact_sums` with any leading axes and any number of rows."""

    def flat(problem: Problem) -> Sums:
        return backend.exact_sums(with_a_row(backend, problem, options), options)

    return with_one_batch_axis(backend, flat, problem, problem.X.shape[:-2])


def solve_sums(backend: Backend, sums: Sums, ridge: Array | None, options: Options) -> Solution:
    """`Backend.solve_sums` with any leading axes."""
    return with_one_batch_axis(
        backend, lambda both: backend.solve_sums(*both, options), (sums, ridge), sums.nobs.shape
    )


def with_one_batch_axis(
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


def with_a_row(backend: Backend, problem: Problem, options: Options) -> Problem:
    """No rows at all become one row of zero weight, which every pass can read."""
    fits, n, p = problem.X.shape
    if n:
        return problem
    shapes = (fits, 1, p), (fits, 1, problem.Y.shape[-1]), (fits, 1)
    device = backend.device(problem.X)
    X, Y, weights = (backend.xp.zeros(s, dtype=options.dtype, device=device) for s in shapes)
    return Problem(X, Y, weights, problem.ridge)
