"""A fit in the scaling of its sums, with a bound on its error (see `tolerances` for the model)."""

from __future__ import annotations

from typing import Any, NamedTuple

from gramfit._core.precision.double_double import DoubleDouble, Single, total
from gramfit._core.records import Array, Detail, Options, Problem, Sums
from gramfit._core.seam import Backend
from gramfit._core.solve import tolerances
from gramfit._core.solve.eliminate import eliminate
from gramfit._core.solve.passes import residual_sums
from gramfit._core.solve.scaling import Scaling


class Design(NamedTuple):
    """What the sums say of the columns. Index 0 is the ones column, left out if no intercept."""

    scaling: Scaling
    nobs: Array  # (fits,)
    squares: Array  # (fits, q + k): of the shifted columns
    norms: Array  # (fits, q + k): the promise's, centred if there is an intercept
    penalty: Array  # (fits, q)
    directions: Array  # (fits, q, q): column j is e_j less its regression on those before it
    pivot_rows: Array  # (fits, q, q), as in Eliminated
    aliased: Array  # (fits, q)
    root: Array  # (fits, q, q)
    intercept_root: Array  # (fits, q), as in Solution
    growth: Array  # (fits,): μ
    noise: Array  # (fits,): γ
    exact: Array  # (fits,): from the exact pass
    sound: Array  # (fits,): from the exact pass, or in range and of full rank


class Estimate(NamedTuple):
    """Coefficients of the shifted, scaled responses on the shifted, scaled columns."""

    design: Design
    beta: DoubleDouble  # (fits, q, k)
    rss: Array  # (fits, k)
    slack: Array  # (fits, k): coefficient j is within √(A⁻¹ⱼⱼ) · slack
    rss_error: Array  # (fits, k)
    refinements: Array  # (fits,)


def estimate(
    backend: Backend, sums: Sums, ridge: Array | None, options: Options, *, exact: bool
) -> Estimate:
    """Solve the normal equations of `sums`, in pairs if they are `exact`."""
    xp, limits = backend.xp, options.limits
    q = sums.hi.shape[-2] - 1
    index = xp.arange(sums.hi.shape[-1], device=backend.device(sums.hi))
    squares = sums.hi[:, q, :]
    norms, raw = _norms(xp, sums, index, options.intercept)
    ridge = xp.zeros_like(sums.row_scale) if ridge is None else ridge
    units = (sums.scale * sums.row_scale[:, None])[:, :q]
    penalty = xp.where(
        (index[:q] > 0) & (ridge[:, None] != 0),
        ridge[:, None] * units * units,
        xp.zeros_like(units),
    )
    lengths = xp.sqrt(squares[:, :q] + penalty)

    # A penalty makes the answer unique, so that only our own rounding can alias a column.
    floors = xp.maximum(limits.alias_centred * norms, limits.alias_raw * raw)[:, :q]
    floors = xp.where(penalty > 0, xp.zeros_like(floors), floors)
    if not options.intercept:
        floors = xp.where(index[:q] == 0, xp.full_like(floors, xp.inf), floors)
    cancelled = xp.where(
        ridge > 0,
        xp.full_like(ridge, limits.exact_noise**0.5),
        xp.full_like(ridge, limits.alias_cancelled),
    )
    padded = xp.concat([penalty, penalty[:, :1]], axis=-1)[..., None]
    rows = xp.arange(q + 1, device=backend.device(sums.hi))[:, None]
    diagonal = xp.where(rows == index, padded, xp.zeros_like(padded))
    identity = xp.astype(rows[:q, :] == index[:q], squares.dtype)
    at_zero = _at_zero(xp, sums.shift, q)
    if exact:
        matrix = DoubleDouble(sums.hi, sums.lo).plus(DoubleDouble.of(xp, diagonal))
        reduced, pairs, pivot_rows, aliased = eliminate(backend, matrix, lengths, floors, cancelled)
        directions = pairs.hi + identity
        shares = total(xp, DoubleDouble(directions, pairs.lo).times(at_zero), -2).hi
    else:
        single, plain, pivot_rows, aliased = eliminate(
            backend, Single(sums.hi + diagonal), lengths, floors, cancelled
        )
        reduced, directions = DoubleDouble.of(xp, single.hi), plain.hi + identity
        shares = (at_zero.mT @ directions)[:, 0, :]
    beta = reduced.map(lambda a: a[:, :q, q:])
    rss = reduced.map(lambda a: a[:, q, q:])

    pivots = xp.linalg.diagonal(pivot_rows)[:, None, :]
    root = xp.where(aliased[:, None, :], xp.zeros_like(pivots), directions / xp.sqrt(pivots))
    intercept_root = xp.where(aliased, xp.zeros_like(shares), shares / xp.sqrt(pivots[:, 0, :]))
    rank = xp.sum(xp.astype(~aliased, root.dtype), axis=-1)
    excess = xp.sum(xp.square(root * lengths[..., None]), axis=(-2, -1)) - rank
    growth = tolerances.largest_inverse_eigenvalue(xp, excess)
    noise = xp.full_like(growth, limits.exact_noise if exact else limits.fast_noise)
    is_exact = xp.full_like(growth, exact, dtype=xp.bool)
    full_rank = rank == q - (not options.intercept)
    sound = is_exact | (full_rank & _in_range(xp, squares, raw, limits.smallest_square))
    design = Design(
        Scaling(sums.shift, sums.scale, sums.row_scale),
        *(sums.nobs, squares, norms, penalty, directions, pivot_rows, aliased, root),
        *(intercept_root, growth, noise, is_exact, sound),
    )

    paid = total(xp, beta.times(beta.times(penalty[..., None])), -2)
    size = _size(xp, design, beta.hi, squares[:, q:])
    slack = (noise * xp.sqrt(growth))[:, None] * size
    # Under a penalty the RSS is not stationary, so the coefficients' error enters at first order.
    rss_error = noise[:, None] * size * size + 2 * xp.sqrt(paid.hi) * slack
    return Estimate(design, beta, rss.minus(paid).hi, slack, rss_error, xp.zeros_like(growth))


def refine(backend: Backend, problem: Problem, old: Estimate, options: Options) -> Estimate:
    """Regress the accurately computed residuals on the same design, and add the result."""
    xp, limits, design = backend.xp, options.limits, old.design
    sums = residual_sums(backend, problem, design.scaling, old.beta)
    penalty = design.penalty[..., None]
    gradient = sums.map(lambda a: a[:, :-1, :]).minus(old.beta.times(penalty)).hi
    squares = sums.hi[:, -1, :]
    whitened = design.root.mT @ gradient
    step = design.root @ whitened
    beta = old.beta.plus(DoubleDouble.of(xp, step))
    paid = xp.sum(penalty * beta.hi * beta.hi, axis=-2)
    rss = squares - xp.sum(whitened * whitened, axis=-2)
    rss = rss - xp.sum(penalty * step * (2 * old.beta.hi + step), axis=-2)

    q = step.shape[-2]
    moved = _size(xp, design, step, xp.zeros_like(rss))
    size = _size(xp, design, beta.hi, design.squares[:, q:])
    # The step is wrong by the Gram matrix's noise, by the residual sums' own, and by the rounding
    # of the product with `root`, in which the gradient counts in units of the columns' lengths.
    lengths = xp.sqrt(design.squares[:, :q] + design.penalty)[..., None]
    pull = xp.where(design.aliased[..., None], xp.zeros_like(lengths), gradient / lengths)
    disturbance = (
        design.noise[:, None] * moved
        + limits.exact_noise * xp.sqrt(squares + paid)
        + limits.fast_noise * xp.sqrt(xp.sum(pull * pull, axis=-2))
    )
    slack = xp.sqrt(design.growth)[:, None] * disturbance + limits.exact_noise * size
    rss_error = (
        limits.fast_noise * squares + disturbance * moved + 2 * xp.sqrt(paid) * slack
    ) + 2 * limits.exact_noise * size * xp.sqrt(squares)
    return Estimate(design, beta, rss, slack, rss_error, old.refinements + 1)


def coefficients(xp: Any, state: Estimate) -> Array:
    """`beta` with the shift undone in its first row, still scaled."""
    q = state.beta.hi.shape[-2]
    shift = state.design.scaling.shift
    terms = state.beta.times(_at_zero(xp, shift, q))
    intercept = total(xp, terms, -2).plus(DoubleDouble.of(xp, shift[:, q:]))
    return xp.concat([intercept.hi[:, None, :], state.beta.hi[:, 1:, :]], axis=-2)


def finite(xp: Any, design: Design) -> Array:
    """`(fits, k)`: whether the response, the columns and the weights hold only finite values."""
    q = design.penalty.shape[-1]
    columns = xp.all(xp.isfinite(design.squares[:, :q] + design.penalty), axis=-1, keepdims=True)
    return columns & xp.isfinite(design.squares[:, q:])


def accurate(xp: Any, state: Estimate, options: Options) -> Array:
    """`(fits, k)`: whether the coefficients, and the variances if wanted, keep the promise."""
    design, limits = state.design, options.limits
    q = design.penalty.shape[-1]
    shift, norms = design.scaling.shift, design.norms
    root = xp.concat([design.intercept_root[:, None, :], design.root[:, 1:, :]], axis=-2)
    error = xp.sqrt(xp.sum(root * root, axis=-1, keepdims=True)) * state.slack[:, None, :]
    excess = error - limits.relative * xp.abs(coefficients(xp, state))
    excess = excess * norms[:, :q, None] / limits.absolute
    # The intercept is measured against ‖y‖ uncentred, which is at least this.
    y_norms = norms[:, None, q:]
    uncentred = xp.maximum(y_norms, xp.abs(shift[:, None, q:]) * norms[:, None, :1] - y_norms)
    within = (excess[:, :1, :] <= uncentred) & xp.all(
        excess[:, 1:, :] <= y_norms, axis=-2, keepdims=True
    )
    return within[:, 0, :] & _factor_holds(design, options)[:, None]


def settled(xp: Any, state: Estimate, options: Options) -> Array:
    """`(fits,)`: whether no further pass is called for."""
    design, limits = state.design, options.limits
    good = accurate(xp, state, options)
    if options.detail >= Detail.STATISTICS:
        rounding = limits.exact_fit * xp.square(design.norms[:, design.penalty.shape[-1] :])
        good = good & (state.rss_error <= limits.statistics * (state.rss + rounding))
    # Only the exact pass, which rescales, can tell bad values from overflow.
    hopeless = design.exact[:, None] & (~finite(xp, design) | (design.nobs == 0)[:, None])
    return design.sound & xp.all(good | hopeless, axis=-1)


def refinable(state: Estimate, options: Options) -> Array:
    """`(fits,)`: whether a refinement would converge, and could settle the fit."""
    design, limits = state.design, options.limits
    converges = design.noise * design.growth <= limits.contraction
    useful = design.exact | _factor_holds(design, options)
    return converges & useful & (state.refinements < limits.refinements)


def _at_zero(xp: Any, shift: Array, q: int) -> Array:
    """`(fits, q, 1)`: the shifted row of [1, X] where X is zero."""
    return xp.concat([xp.ones_like(shift[:, :1]), -shift[:, 1:q]], axis=-1)[..., None]


def _factor_holds(design: Design, options: Options) -> Array:
    limits = options.limits
    allowed = limits.statistics if options.detail >= Detail.STATISTICS else limits.contraction
    return design.sound & (design.noise * design.growth <= allowed)


def _size(xp: Any, design: Design, beta: Array, start: Array) -> Array:
    squares = design.squares[:, : beta.shape[-2]] + design.penalty
    return xp.sqrt(start + xp.sum(beta * beta * squares[..., None], axis=-2))


def _norms(xp: Any, sums: Sums, index: Array, intercept: bool) -> tuple[Array, Array]:
    """Each column's norm as the promise means it, and its norm before the shift."""
    squares = sums.hi[:, -1, :]
    if not intercept:
        return xp.sqrt(squares), xp.sqrt(squares)
    weight = sums.hi[:, 0, :1]
    mean = sums.hi[:, 0, :] / weight
    centred = squares - mean * sums.hi[:, 0, :]
    centred = xp.where(centred < 0, xp.zeros_like(centred), centred)
    raw = xp.sqrt(centred + weight * xp.square(mean + sums.shift))
    return xp.where(index == 0, raw, xp.sqrt(centred)), raw


def _in_range(xp: Any, squares: Array, raw: Array, smallest: float) -> Array:
    """Whether nothing overflowed or underflowed. A constant column is exactly zero when shifted."""
    constant = (squares == 0) & (raw * raw >= smallest)
    return xp.all(constant | ((squares >= smallest) & (squares <= 1 / smallest)), axis=-1)
