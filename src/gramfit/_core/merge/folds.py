"""Cross-validation from sums. Folds are axis 0, and a training set is the sum of the others."""

from __future__ import annotations

from typing import Any

from gramfit._core.merge import sums as algebra
from gramfit._core.precision.double_double import DoubleDouble, power_of_two
from gramfit._core.records import Array, Options, Solution, Status, Sums
from gramfit._core.seam import Backend, each
from gramfit._core.solve.fitting import solve_sums
from gramfit._core.solve.scaling import Scaling
from gramfit._core.stats.inference import blank


def complements(xp: Any, folds: Sums) -> Sums:
    """For each of two or more folds, the sums of all the others, by additions alone.

    A fold's complement is its partner plus the complement of the two: a tree of linear cost.
    """
    count = folds.nobs.shape[0]
    if count == 2:
        return each(lambda a: xp.flip(a, axis=0), folds)
    if count % 2:
        last = each(lambda a: a[-1:, ...], folds)
        nothing = {name: xp.zeros_like(getattr(last, name)) for name in ("hi", "lo", "nobs")}
        folds = each(lambda *a: xp.concat(a, axis=0), folds, last._replace(**nothing))
    even, odd = each(lambda a: a[0::2, ...], folds), each(lambda a: a[1::2, ...], folds)
    rest = complements(xp, algebra.merge(xp, even, odd))

    def interleaved(a: Array, b: Array) -> Array:
        return xp.reshape(xp.stack([a, b], axis=1), (2 * a.shape[0], *a.shape[1:]))[:count, ...]

    return each(interleaved, algebra.merge(xp, rest, odd), algebra.merge(xp, rest, even))


def errors(
    backend: Backend, train: Sums, test: Sums, ridge: Array | None, options: Options
) -> tuple[Array, Array, Array]:
    """Each fit's mean squared error on `train` and on `test`, and its status: `(..., k)`."""
    xp = backend.xp
    train = algebra.solvable(xp, train, ridge, intercept=options.intercept)
    solution = solve_sums(backend, train, ridge, options)
    beta = _coefficients(backend, train, solution, ridge, options)
    failed = solution.status >= int(Status.NONFINITE)
    on_train, on_test = (_mean_square(backend, sums, train, beta) for sums in (train, test))
    return blank(xp, failed, on_train), blank(xp, failed, on_test), solution.status


def weight_shares(xp: Any, sums: Sums) -> Array:
    """Each fold's part of the total weight."""
    roots = xp.sqrt(sums.hi[..., 0, 0]) / sums.row_scale
    weights = xp.square(roots / xp.max(roots, axis=0))
    return weights / xp.sum(weights, axis=0)


def _coefficients(
    backend: Backend, sums: Sums, solution: Solution, ridge: Array | None, options: Options
) -> DoubleDouble:
    """The solution in the scaling of `sums`, with a second word from one step of refinement.

    On a near-perfect fit, the rounding of one word would show in the test error.
    """
    xp, q, first = backend.xp, sums.hi.shape[-2] - 1, int(options.intercept)
    units, y_units = sums.scale[..., :q, None], sums.scale[..., None, q:]
    level = (solution.level[..., None, :] * y_units - sums.shift[..., None, q:]) * first
    slopes = solution.coef[..., first:, :] * y_units / units[..., 1:, :]
    beta = DoubleDouble.of(xp, xp.concat([level, slopes], axis=-2))
    gradient, _ = algebra.residuals(backend, DoubleDouble(sums.hi, sums.lo), beta)
    units = units * sums.row_scale[..., None, None]
    if ridge is not None:
        penalty = (ridge[..., None, None] * units * units)[..., 1:, :]
        penalty = xp.concat([xp.zeros_like(units[..., :1, :]), penalty], axis=-2)
        gradient = gradient.minus(beta.times(penalty))
    root = solution.root / units[..., 1 - first :, :]
    step = root @ (root.mT @ gradient.hi[..., 1 - first :, :])
    step = xp.concat([xp.zeros_like(level)[..., first:, :], step], axis=-2)
    return beta.plus(DoubleDouble.of(xp, step))


def _mean_square(backend: Backend, sums: Sums, train: Sums, beta: DoubleDouble) -> Array:
    """The weighted mean squared residual over `sums`, of coefficients in the scaling of `train`."""
    xp, q = backend.xp, beta.hi.shape[-2]
    # The training origin, in units that hold these rows even if they dwarf the training rows.
    own = algebra.model_scaling(xp, sums, None, intercept=False)
    trained = algebra.model_scaling(xp, train, None, intercept=False)
    scale = xp.minimum(own.scale, trained.scale)
    grown = train.scale / scale
    sums = algebra.rescaled(xp, sums, Scaling(train.shift / grown, scale, own.row_scale))
    beta = beta.map(lambda a: a * grown[..., :q, None] / grown[..., None, q:])
    # Likewise if the predictions dwarf the responses.
    top = xp.max(xp.abs(beta.hi), axis=-2)
    top = power_of_two(xp, xp.maximum(top, xp.ones_like(top)))
    factor = xp.concat([xp.ones_like(scale[..., :q]), 1 / top], axis=-1)
    shrink = algebra.Change(factor, DoubleDouble.of(xp, xp.zeros_like(factor)))
    matrix = algebra.moved(xp, DoubleDouble(sums.hi, sums.lo), shrink, shifts=False)
    _, squares = algebra.residuals(backend, matrix, beta.map(lambda a: a / top[..., None, :]))
    mean = xp.where(squares.hi < 0, xp.zeros_like(top), squares.hi) / sums.hi[..., 0, :1]
    return xp.square(xp.sqrt(mean) * top / scale[..., q:])
