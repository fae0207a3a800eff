"""The residual and leverage of each window's own row, where rounded coefficients would not do."""

from __future__ import annotations

from gramfit._core.merge import sums as algebra
from gramfit._core.merge.triple_sums import rescaled
from gramfit._core.precision import split
from gramfit._core.precision.double_double import DoubleDouble, total, two_sum
from gramfit._core.records import Array, Options, Problem, Sums, TripleSums, Windows
from gramfit._core.seam import Backend, each
from gramfit._core.solve import scaling, tolerances
from gramfit._core.solve.estimate import estimate
from gramfit._windows.merges import WindowSums


def exactly(
    backend: Backend, problem: Problem, windows: Windows, rows: Array, options: Options
) -> tuple[Array, ...]:
    """For these m rows of each series: `(series, m, k)` residuals, `(series, m, 1)` h and 1 - h."""
    xp, series = backend.xp, problem.X.shape[0]
    sums = WindowSums(backend, problem, windows, rows, options.dtype)

    def solve(numbers: Array) -> tuple[Array, ...]:
        def own(array: Array) -> Array:
            index = numbers // len(rows) * array.shape[1] + rows[numbers % len(rows)]
            flat = xp.reshape(array, (-1, array.shape[-1]))
            return xp.take(flat, xp.asarray(index, device=backend.device(array)), axis=0)

        return backend.stage(_of_row, (*sums.chosen(numbers), *each(own, (Z, w, low))), options)

    Z, w = scaling.read(backend, *problem[:3], options.dtype)
    low = scaling.read_low(backend, problem.X, problem.Y, w)
    found = sums.in_slabs(solve, series * len(rows))
    return tuple(xp.reshape(a, (series, len(rows), a.shape[-1])) for a in found)


def _of_row(
    backend: Backend,
    inputs: tuple[TripleSums, Array | None, Array | None, Array, Array, Array | None],
    options: Options,
) -> tuple[Array, ...]:
    """With the row z as one more right-hand side, the solve gives v = A⁻¹z, and h is W·zᵀv."""
    xp, (triples, ridge, growth, Z, w, low) = backend.xp, inputs
    units = algebra.model_scaling(xp, triples.sums, ridge, intercept=options.intercept)
    sums = rescaled(backend, triples, units, shifts=not options.intercept).sums
    q, z = sums.hi.shape[-2] - 1, two_sum(Z * sums.scale, -sums.shift)
    z = split.with_low(z, each(lambda a: a * sums.scale, low))
    x, zero = z.map(lambda a: a[:, :q, None]), xp.zeros_like(w)
    hi, lo = (
        xp.concat([word, xp.concat([column, zero[..., None]], axis=1)], axis=2)
        for word, column in zip(sums[:2], x, strict=True)
    )
    shift, scale = xp.concat([sums.shift, zero], axis=1), xp.concat([sums.scale, zero + 1], axis=1)
    solved = estimate(backend, Sums(hi, lo, shift, scale, *sums[4:]), ridge, options, exact=True)
    products = total(xp, solved.beta.times(x), -2)
    residuals = z.map(lambda a: a[:, q:]).minus(products.map(lambda a: a[:, :-1]))
    w = w if growth is None else w * growth[:, None]
    h = products.map(lambda a: a[:, -1:]).times(w * sums.row_scale[:, None] ** 2)
    room = DoubleDouble.of(xp, zero + 1).minus(h).hi
    alone = room <= tolerances.room_noise(options.limits, solved.ldl.growth)[:, None]
    return residuals.hi / sums.scale[:, q:], xp.where(alone, 1.0, h.hi), xp.where(alone, 0.0, room)
