"""A fit from what a `Gram` holds."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

from gramfit._core.merge import sums as algebra
from gramfit._core.merge import triple_sums
from gramfit._core.merge.stream import solve_path, solve_penalised, solve_triple
from gramfit._core.records import Array, Detail, Options, Solution, Sums
from gramfit._core.reuse import path
from gramfit._core.seam import Backend
from gramfit._core.solve import fitting, nonnegative, tolerances
from gramfit._core.solve.marks import marks_among, with_marks
from gramfit._inputs import complexes
from gramfit._inputs.columns import checked_columns, chosen_names, positions
from gramfit._inputs.door import check_intercept, checked_ridge
from gramfit._inputs.penalty import checked_penalty, one_word
from gramfit._results.state import Layout
from gramfit._routes.gram_state import GramState


class Fitted(NamedTuple):
    solution: Solution
    columns: list[int]  # their numbers in X
    names: tuple[str, ...] | None  # of those columns
    ridge: Array | float | None
    penalty: Array | None


def options_for(
    state: GramState, intercept: bool, detail: Detail, minimum_norm: bool = False
) -> Options:
    check_intercept(intercept)
    bits = state.design_bits, state.result_bits
    options = _options(
        state.backend, state.triple.guard.dtype, *bits, bool(intercept), detail, minimum_norm
    )
    limits = state.weights.adapted(options.limits)
    if state.is_complex:
        limits = limits._replace(residue_parts=2.0)
    options = options if limits is options.limits else options._replace(limits=limits)
    return with_marks(options, state.coarse) if state.coarse else options


def fit_sums(
    state: GramState, options: Options, ridge: Any = 0.0, penalty: Any = None, columns: Any = None
) -> Fitted:
    """Check the arguments of `Gram.ols`, and solve. Nothing is said of the status."""
    backend, triple, names = state.backend, state.triple, state.names.columns
    chosen = checked_columns(columns, state.p, names)
    own = chosen_names(names, chosen)
    if state.coarse:
        options = with_marks(options, marks_among(state.coarse, chosen))
    if penalty is None and type(ridge) is float and ridge >= 0:
        solution = backend.solve_columns(triple, chosen, ridge, options)
        if solution is not None:
            return Fitted(solution, chosen, own, ridge or None, None)
    xp, like = backend.xp, triple.guard
    if columns is not None:
        triple = triple_sums.select(xp, triple, positions(backend, triple.sums, chosen))
    given = ridge = checked_ridge(backend, ridge, like, state.batch, like.dtype)
    if ridge is not None and state.layout is Layout.SEPARATE:
        ridge = xp.broadcast_to(ridge[..., None], (*ridge.shape, state.k))
    P = checked_penalty(backend, penalty, like, len(chosen) // (1 + state.is_complex), own)
    as_path = P is None and path.suits_sums(triple.sums, ridge)
    if ridge is not None:  # off a path, each ridge has its own copy of the sums
        k = triple.sums.hi.shape[-1] - triple.sums.hi.shape[-2] + 1
        matrices = int(options.detail >= Detail.STATISTICS) if as_path else 6
        shape = math.prod(ridge.shape), len(chosen), k
        fitting.require_room_for_each(backend, shape, options, matrices, ridge)
    if as_path:
        return Fitted(solve_path(backend, triple, ridge, options), chosen, own, given, None)
    if ridge is not None:
        triple = triple_sums.broadcast(xp, triple, ridge.shape)
    if P is None:
        return Fitted(solve_triple(backend, triple, ridge, options), chosen, own, given, None)
    real = complexes.real_penalty(backend, P) if state.is_complex else P
    solution = solve_penalised(backend, triple, ridge, real, options)
    return Fitted(solution, chosen, own, given, one_word(backend, P))


def fit_nonnegative(state: GramState, options: Options, ridge: Any) -> Solution:
    """`fit_sums` for slopes that are zero or more."""
    backend, triple = state.backend, state.triple
    ridge = checked_ridge(backend, ridge, triple.guard, state.batch, triple.guard.dtype)
    if ridge is not None:
        triple = triple_sums.broadcast(backend.xp, triple, ridge.shape)

    def flat(inputs: tuple[Sums, Array | None]) -> Solution:
        sums = algebra.solvable(backend.xp, *inputs, intercept=options.intercept)
        return nonnegative.from_sums(backend, sums, inputs[1], options)

    return fitting.with_one_batch_axis(backend, flat, (triple.sums, ridge), triple.sums.nobs.shape)


@cache
def _options(
    backend: Backend,
    work: Any,
    design_bits: int,
    result_bits: int,
    intercept: bool,
    detail: Detail,
    minimum_norm: bool,
) -> Options:
    limits = tolerances.limits(design_bits, result_bits, backend.xp.finfo(work).bits)
    return Options(intercept, detail, limits, work, minimum_norm)
