"""`solve` and `ols` with a `penalty`, or with an array of ridges that may make a path."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gramfit._backends import NUMPY, backend_of
from gramfit._core.records import Array, Detail, Options, Problem, Solution
from gramfit._core.reuse import path, tikhonov
from gramfit._core.seam import Backend
from gramfit._core.solve import fitting
from gramfit._inputs import complexes
from gramfit._inputs.arrays import native
from gramfit._inputs.door import Inputs, checked_ridge, prepare
from gramfit._inputs.labels import require_same_fits
from gramfit._inputs.missing import drop_missing
from gramfit._inputs.penalty import checked_penalty, one_word
from gramfit._routes.patterns import fit_present


class Penalised(NamedTuple):
    inputs: Inputs  # with the rows as fitted, which a path's ridges share
    solution: Solution
    separate: bool  # `missing="drop"` made each response a fit of its own
    penalty: Array | None


def fit_penalised(
    data: tuple[Any, Any, Any],
    ridge: Any,
    P: Any,
    intercept: bool,
    detail: Detail,
    minimum_norm: bool = False,
    drop: bool = False,
) -> Penalised:
    """Fit X, y and weights. The door gets no ridge, for which it would repeat the rows."""
    inputs = prepare(*data, _zero_like(ridge, P), intercept, detail, minimum_norm)
    given, backend, options = inputs[:3]
    (*batch, _, p), given = given.X.shape, given._replace(ridge=None)
    require_same_fits(data[0], ridge)
    ridge = checked_ridge(backend, ridge, given.X, tuple(batch), options.dtype)
    P = checked_penalty(backend, P, given.X, p, None if P is None else inputs.names.columns)
    problem = complexes.as_real(backend.xp, given) if inputs.is_complex else given
    real_P = complexes.real_penalty(backend, P) if inputs.is_complex and P is not None else P
    separate = False

    def fit(problem: Problem, options: Options) -> Solution:
        if real_P is None:
            return backend.fit(problem, options)
        return tikhonov.fit(backend, problem, real_P, options)

    if (
        P is None
        and ridge is not None
        and path.suits_rows(backend, problem, ridge, options)
        and not (drop and problem.Y.shape[-1] > 1)
    ):
        problem = drop_missing(backend, problem)[0] if drop else problem
        shape = math.prod(ridge.shape), problem.X.shape[-1], problem.Y.shape[-1]
        matrices = int(detail >= Detail.STATISTICS)
        fitting.require_room_for_each(backend, shape, options, matrices, ridge)
        solution = path.fit(backend, problem, ridge, options)
    elif drop:
        problem = _for_each(backend, problem, ridge)
        solution, given, separate = fit_present(backend, problem, options, fit)
    else:
        solution = fit(_for_each(backend, problem, ridge), options)
    P = one_word(backend, P)
    return Penalised(inputs._replace(problem=given._replace(ridge=ridge)), solution, separate, P)


def _zero_like(*penalties: Any) -> Any:
    """A ridge of 0 in their library, so that rows in NumPy follow them there."""
    backend = backend_of(*penalties)
    if backend is NUMPY:
        return 0.0
    # An empty sum, so that the door sees whether a derivative follows them.
    return backend.xp.sum(backend.xp.reshape(native(backend, *penalties), (-1,))[:0])


def _for_each(backend: Backend, problem: Problem, ridge: Array | None) -> Problem:
    return problem if ridge is None else path.repeated(backend, problem, ridge)
