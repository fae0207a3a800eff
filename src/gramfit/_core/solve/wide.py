"""The minimum-norm or ridge fit of a design with no more rows than columns, in O(n²p).

Both are the shortest z with A z = y, where A = [X, √(λ/w)] has one more column for each row if
there is a ridge, and z holds the slopes and then the weighted residuals over √λ. With an
intercept, the heaviest row is subtracted from all of them.

If A's rows are independent, the fit of Aᵀ gives S with SSᵀ = (AAᵀ)⁻¹. Then SᵀA z = Sᵀy is the same
system with orthonormal rows, so the condition number is lost only in forming those two products,
which are made in double-double when that matters. Otherwise A's columns are pivoted, as in
`minimum_norm`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gramfit._core.precision.double_double import DoubleDouble, power_of_two, two_sum
from gramfit._core.records import Array, Detail, Options, Problem, Solution, Status
from gramfit._core.seam import Backend
from gramfit._core.solve import tolerances
from gramfit._core.solve.minimum_norm import (
    Rows,
    at_least,
    norms,
    shortening_costs,
    shortest,
    through_rows,
)
from gramfit._core.solve.pivoting import choose_columns, least_pivot, out_of_range
from gramfit._core.stats.inference import blank, row_norms


class _Sizes(NamedTuple):
    p: int  # X's columns
    m: int  # A's
    k: int  # the caller's responses


class _System(NamedTuple):
    """A z = y. Rows of zero weight are zero, and so is all of a fit that failed."""

    A: Array  # (fits, n, m + k): A beside y, less `reference`
    low: Array | None  # what that subtraction rounded away
    reference: Array  # (fits, 1, m + k): zero without an intercept
    w: Array  # (fits, n, 1): the weights over `heaviest`
    heaviest: Array  # (fits, 1)
    equations: Array  # (fits,): rows of positive weight, less one for an intercept
    penalised: Array  # (fits,)


class _Answer(NamedTuple):
    z: Array  # (fits, m, k)
    level: Array  # (fits, 1, k): the fit at `reference`, less its y
    misfit: Array  # (fits, k): ‖√w (y - A z)‖
    rank: Array  # (fits,)
    vouched: Array  # (fits, k)


def fit(backend: Backend, problem: Problem, options: Options) -> Solution:
    """Fit a problem that has one batch axis and at least one row.

    Under a ridge the root would be p × p, and is NaN.
    """
    system, empty = _system(backend, problem, options)
    answer, independent = _by_whitening(backend, system, _sizes(problem), options)

    def pivoted(system: _System) -> _Answer:
        return _by_pivoting(backend, system, _sizes(problem), options)

    answer = backend.redo(~independent, pivoted, (system,), answer)
    return _solution(backend, problem, (system, answer, empty), options)


def where_independent(
    backend: Backend, problem: Problem, solution: Solution, choices: tuple[Options, Options]
) -> Solution:
    """`minimum_norm.shortest` for n ≤ p, but by the rows where they are independent.

    XᵀX loses rows that are far smaller than the others. `choices` are the options for each way.
    """
    xp, options = backend.xp, choices[0]

    def mended(problem: Problem, old: Solution) -> Solution:
        system, empty = _system(backend, problem, options)
        answer, independent = _by_whitening(backend, system, _sizes(problem), options)
        new = _solution(backend, problem, (system, answer, empty), options)
        new = new._replace(null=xp.zeros_like(old.null), factor=old.factor)
        if old.root is not None and problem.ridge is not None:
            new = new._replace(root=old.root * xp.nan, intercept_root=old.intercept_root * xp.nan)
        # An intercept, or a row of zero weight, leaves relations that only the columns show.
        whole = independent & ~xp.any(new.aliased, axis=-1)
        return backend.redo(~whole, by_columns, (problem, old), new)

    def by_columns(problem: Problem, old: Solution) -> Solution:
        return shortest(backend, problem, old, choices[1])

    return backend.redo(
        xp.any(solution.status != 0, axis=-1), mended, (problem, solution), solution
    )


def best_fit(backend: Backend, problem: Problem, options: Options) -> tuple[Solution, Array]:
    """`fit`, and the columns' weighted lengths, which are centred if there is an intercept."""
    xp, solution = backend.xp, fit(backend, problem, options)
    X = problem.X - solution.origin[:, None, :]
    w = xp.ones_like(X[..., :1]) if problem.weights is None else problem.weights[..., None]
    X = xp.where(w > 0, X, xp.zeros_like(X))
    return solution, norms(xp, _weighted(xp, X, xp.astype(w, X.dtype), options))


def _sizes(problem: Problem) -> _Sizes:
    n, p = problem.X.shape[-2:]
    return _Sizes(p, p if problem.ridge is None else p + n, problem.Y.shape[-1])


def _system(backend: Backend, problem: Problem, options: Options) -> tuple[_System, Solution]:
    """The system, and y's fit to no columns.

    If a root is wanted, y gains the n columns of 1/√w, whose fits are the root's columns.
    """
    xp, device = backend.xp, backend.device(problem.X)
    X, Y = (xp.astype(a, options.dtype, copy=False) for a in problem[:2])
    # A fit to zeros finds the bad values, the count of rows, and y's norm.
    zeros = xp.sum(problem.X * 0, axis=-1, keepdims=True)
    empty = backend.fit_columns(problem._replace(X=zeros), options)
    good = empty.status < int(Status.NONFINITE)
    w = xp.ones_like(X[..., 0]) if problem.weights is None else problem.weights
    w = xp.astype(w, options.dtype, copy=False)[..., None]
    counts = (w > 0) & xp.any(good, axis=-1)[:, None, None]
    w = xp.where(counts, w, xp.zeros_like(w))
    identity = xp.eye(X.shape[-2], dtype=options.dtype, device=device)
    parts = [X, xp.where(good[:, None, :], Y, xp.zeros_like(Y))]
    if problem.ridge is not None:
        parts.insert(1, identity * (xp.sqrt(problem.ridge)[:, None, None] / xp.sqrt(w)))
    elif options.detail >= Detail.STATISTICS:
        parts.append(identity / xp.sqrt(w))
    A, low = xp.concat(parts, axis=-1), None
    reference = xp.zeros_like(A[:, :1, :])
    if options.intercept:
        row = xp.broadcast_to(xp.argmax(w, axis=-2, keepdims=True), reference.shape)
        reference = xp.take_along_axis(A, row, axis=-2)
        A, low = two_sum(A, -reference)
        low = xp.where(counts, low, xp.zeros_like(reference))
    A = xp.where(counts, A, xp.zeros_like(reference))
    rows = xp.count_nonzero(counts[..., 0], axis=-1)
    equations = rows - xp.astype(rows > 0, rows.dtype) * int(options.intercept)
    penalised = rows < 0 if problem.ridge is None else problem.ridge > 0
    heaviest = 2 * power_of_two(xp, xp.max(w, axis=-2, keepdims=True))
    return _System(A, low, reference, w / heaviest, heaviest[:, 0, :], equations, penalised), empty


def _by_whitening(
    backend: Backend, system: _System, sizes: _Sizes, options: Options
) -> tuple[_Answer, Array]:
    """The answer if the rows are independent, and whether they are."""
    xp, (p, m, k), limits = backend.xp, sizes, options.limits
    unit = power_of_two(xp, xp.max(xp.abs(system.A[..., :m]), axis=-1, keepdims=True))
    A = system.A / unit
    bits = xp.finfo(options.dtype).bits
    dual = Options(False, Detail.STATISTICS, tolerances.limits(bits, bits, bits), options.dtype)
    columns = A[..., :m].mT
    rows = backend.fit_columns(Problem(columns, xp.zeros_like(columns[..., :1]), None, None), dual)
    S: Array = rows.root
    lengths = xp.linalg.vector_norm(A[..., :m], axis=-1, keepdims=True)
    limit = xp.where(
        system.penalised,
        xp.full_like(unit[:, 0, 0], tolerances.independent_rows(limits, penalised=True)),
        tolerances.independent_rows(limits),
    )
    # The condition number of the scaled rows lies between growth / √n and growth · √n.
    growth = xp.linalg.vector_norm(lengths * S, axis=(-2, -1))
    spread = S.shape[-1] ** 0.5
    full = xp.count_nonzero(~rows.aliased, axis=-1) == system.equations

    def condition(A: Array, lengths: Array, S: Array) -> Array:
        pair = A / xp.where(lengths > 0, lengths, xp.ones_like(lengths)), lengths * S
        first, second = (xp.linalg.svdvals(xp.where(xp.isfinite(a), a, 0.0))[:, 0] for a in pair)
        return first * second

    unclear = full & (growth * spread > limit) & (growth <= limit * spread)
    known = backend.redo(unclear, condition, (A[..., :m], lengths, S), growth)
    independent = full & (known <= limit)
    S = xp.where(independent[:, None, None], S, xp.zeros_like(S))

    def exact(S: Array, A: Array, low: Array | None, unit: Array) -> tuple[Array, Array]:
        n = S.shape[-1]
        sums = backend.exact_sums(Problem(S, A, None, None), dual)
        product = DoubleDouble(sums.hi, sums.lo).map(lambda half: half[:, 1 : n + 1, n + 1 :])
        scale = sums.scale[:, 1 : n + 1, None], sums.scale[:, None, n + 1 :]
        Q = (product.hi + product.lo) / scale[0] / scale[1]
        Q = Q if low is None else Q + S.mT @ (low / unit)
        z, _ = through_rows(backend, Q[..., :m], Q[..., m:])
        return z, _rounding(xp, Q, z, sizes) <= limits.relative * norms(xp, z[:, :p, :])

    Q = S.mT @ A
    z, _ = through_rows(backend, Q[..., :m], Q[..., m:])
    # The product's rounding moves z by about u·growth of itself. The slopes take their share,
    # which is small if the ridge outweighs X.
    reach = xp.linalg.vector_norm(A[..., :p], axis=-1) * xp.linalg.vector_norm(S, axis=-1)
    share = xp.minimum(xp.linalg.vector_norm(reach, axis=-1), xp.ones_like(growth))
    error = tolerances.PRODUCT_ROUNDINGS * tolerances.UNIT[bits] * share
    error = (error * growth)[:, None] * norms(xp, z)
    vouched = error <= limits.relative * norms(xp, z[:, :p, :])
    rough = independent & ~xp.all(vouched[:, :k], axis=-1)
    z, vouched = backend.redo(rough, exact, (S, A, system.low, unit), (z, vouched))
    zeros = xp.zeros_like(z[:, :1, :])
    return _Answer(z, zeros, zeros[:, 0, :k], system.equations, vouched[:, :k]), independent


def _rounding(xp: Any, Q: Array, z: Array, sizes: _Sizes) -> Array:
    """`(fits, k)`: how far the slopes move when each entry of the whitened system is rounded."""
    p, m, _ = sizes
    size = xp.max(xp.abs(z), axis=-2, keepdims=True)
    size = xp.where(size > 0, size, xp.ones_like(size))
    squares = xp.square(Q[..., m:] / size) + xp.square(Q[..., :m]) @ xp.square(z / size)
    moved = norms(xp, row_norms(xp, Q[..., :p])[..., None] * xp.sqrt(squares))
    return moved * size[:, 0, :] * (tolerances.PRODUCT_ROUNDINGS * xp.finfo(z.dtype).eps / 2)


def _by_pivoting(backend: Backend, system: _System, sizes: _Sizes, options: Options) -> _Answer:
    """The fit γ to the columns that pivoting keeps, and then the shortest z with K z = γ."""
    xp, first, w, (_, m, k) = backend.xp, int(options.intercept), system.w, sizes
    A, Y = system.A[..., :m], system.A[..., m : m + k]
    limits = tolerances.for_minimum_norm(options.limits, m)
    M, weighted_Y = (_weighted(xp, a, w, options) for a in (A, Y))
    lengths, totals = norms(xp, M), norms(xp, weighted_Y)
    # As in a tall fit, a column that varies only in its last bits is constant.
    lightest = xp.min(xp.where(w > 0, w, xp.ones_like(w)), axis=-2)
    count = xp.astype(system.equations, w.dtype)[:, None]
    noise = limits.alias_raw / 2 * xp.abs(system.reference[:, 0, :m]) * xp.sqrt(lightest * count)
    least = least_pivot(xp, lengths, totals, limits)
    found = choose_columns(backend, M.mT, lengths, xp.maximum(noise, least), limits)
    kept = found.sizes > 0
    index = xp.arange(m, device=backend.device(A))[:, None]
    picks = xp.astype((index == found.chosen[:, None, :]) & kept[:, None, :], A.dtype)
    basis, units = A @ picks, (lengths[:, None, :] @ picks)[:, 0, :]
    small = backend.fit_columns(
        Problem(basis, Y, w[..., 0], None),
        options._replace(
            detail=min(options.detail, Detail.STATISTICS),
            limits=tolerances.keeping_all(limits)._replace(
                alias_cancelled=limits.exact_noise**0.5, exact_noise=limits.exact_noise
            ),
        ),
    )
    coef = small.coef
    if system.A.shape[-1] > m + k:  # the root, of which an intercept leaves the last column zero
        root = xp.concat(
            [small.intercept_root[:, None, :][:, :first, :], small.root[:, first:, :]], axis=-2
        )
        coef = xp.concat(
            [coef, root[..., : A.shape[-2]] / xp.sqrt(system.heaviest)[..., None]], axis=-1
        )
    basic = picks @ coef[:, first:, :]
    K = found.coef * lengths[..., None] / xp.where(kept, units, xp.ones_like(units))[:, None, :]
    z, converged = through_rows(backend, K.mT, coef[:, first:, :])
    rows = Rows(M, weighted_Y, xp.zeros_like(totals), lengths, limits.alias_cancelled)
    costly = shortening_costs(xp, rows, basic[..., :k], z[..., :k], options)
    z = xp.concat([xp.where(costly[:, None, :], basic[..., :k], z[..., :k]), z[..., k:]], axis=-1)
    level = xp.zeros_like(z[:, :1, :])
    if options.intercept:  # the fit at the means stays, and the root has no reference to add back
        level = coef[:, :1, :] + _means(xp, A, w) @ (basic - z)
        level = level - xp.concat([0 * level[..., :k], system.reference[..., m + k :]], axis=-1)

    # K loses the kept columns' condition number. A ridge should have left nothing to rounding.
    smallest = xp.min(xp.where(kept, found.sizes, xp.ones_like(units)), axis=-1)
    loss = tolerances.PRODUCT_ROUNDINGS * xp.finfo(A.dtype).eps / 2 / smallest
    last = xp.min(xp.where(kept, found.sizes * units, xp.full_like(units, xp.inf)), axis=-1)
    mixed = xp.count_nonzero(K, axis=-1) > 1
    dwarfed = xp.any(mixed & (found.floors * lengths >= last[:, None]), axis=-1)
    rank = xp.astype(xp.count_nonzero(kept, axis=-1), system.equations.dtype)
    short = rank < system.equations
    lost = system.penalised & (dwarfed | short)
    lost = lost | (short & xp.any(out_of_range(found, lengths, least), axis=-1))
    sound = converged & (loss <= limits.relative) & ~lost
    vouched = sound[:, None] & ~costly & (small.status < int(Status.ILL_CONDITIONED))
    misfit = xp.zeros_like(totals) if small.residual is None else small.residual
    return _Answer(z, level, misfit, rank, vouched)


def _means(xp: Any, A: Array, w: Array) -> Array:
    return (w / xp.sum(w, axis=-2, keepdims=True)).mT @ A


def _weighted(xp: Any, A: Array, w: Array, options: Options) -> Array:
    return xp.sqrt(w) * (A - _means(xp, A, w) if options.intercept else A)


def _solution(
    backend: Backend,
    problem: Problem,
    parts: tuple[_System, _Answer, Solution],
    options: Options,
) -> Solution:
    xp, first, (system, answer, empty) = backend.xp, int(options.intercept), parts
    (fits, n, p), k, m = problem.X.shape, problem.Y.shape[-1], answer.z.shape[-2]
    slopes, excess = answer.z[:, :p, :], answer.z[:, p:, :]
    origin = system.reference[..., :p]
    level = answer.level + system.reference[..., m:] - system.reference[..., p:m] @ excess
    coef = xp.concat([(level - origin @ slopes)[:, :first, :], slopes], axis=-2)

    failed = empty.status >= int(Status.NONFINITE)
    usable = ~xp.all(failed, axis=-1, keepdims=True)
    # Which columns are marked is arbitrary, as all take part. They give the rank.
    index = xp.arange(-first, p, device=backend.device(coef))
    aliased = (index >= answer.rank[:, None]) & ~system.penalised[:, None] & usable
    sizes = xp.max(xp.abs(coef[..., :k]), axis=-2)
    held = (sizes <= options.limits.largest_coef) & (
        (sizes * options.limits.largest_coef >= 4) | (sizes == 0)
    )
    status = xp.where(failed, empty.status, xp.zeros_like(empty.status))
    status = at_least(xp, status, xp.any(aliased, axis=-1, keepdims=True), Status.RANK_DEFICIENT)
    aliased = aliased & options.minimum_norm  # `ols` would blank their coefficients
    status = at_least(xp, status, ~(answer.vouched & held), Status.ILL_CONDITIONED)

    root = intercept_root = residual = None
    if options.detail >= Detail.STATISTICS:
        residual = answer.misfit * xp.sqrt(system.heaviest)
        shape, device = (fits, first + p, first + n), backend.device(coef)
        if problem.ridge is None:
            padding = xp.zeros((*shape[:2], first), dtype=coef.dtype, device=device)
            root = xp.concat([level[:, :first, k:], slopes[..., k:]], axis=-2)
            root = blank(xp, ~usable[..., None], xp.concat([root, padding], axis=-1))
            intercept_root = xp.concat([coef[:, 0, k:], padding[:, 0, :]], axis=-1) * first
        else:
            residual = xp.hypot(residual, xp.sqrt(problem.ridge)[:, None] * norms(xp, excess))
            root = xp.full(shape, xp.nan, dtype=coef.dtype, device=device)
            intercept_root = root[:, 0, :]
        residual = blank(xp, failed, residual)
    return Solution(
        coef=blank(xp, failed[:, None, :], coef[..., :k]),
        status=status,
        aliased=aliased,
        nobs=empty.nobs,
        origin=origin[:, 0, :],
        level=blank(xp, failed, level[:, 0, :k]),
        null=None,
        root=root,
        intercept_root=intercept_root,
        residual=residual,
        total=empty.total,
        factor=None,
    )
