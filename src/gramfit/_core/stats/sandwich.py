"""The meat of sandwich covariances, for the whitened coefficients, whose bread is the identity.

White (1980) and MacKinnon and White (1985) by rows; Liang and Zeger (1986) by clusters, and
Cameron, Gelbach and Miller (2011) by two; Newey and West (1987) over time, and Driscoll and Kraay
(1998) over the totals at each time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from gramfit._core.records import Array, Limits, Problem, Solution
from gramfit._core.row_records import Plane, RowResults, Wanted
from gramfit._core.seam import Backend
from gramfit._core.solve import tolerances
from gramfit._core.stats import refinement, row_pass
from gramfit._core.stats.inference import has_intercept, rank
from gramfit._core.stats.own_rows import OwnRows
from gramfit._core.stats.wald import Covariance


class Way(NamedTuple):
    """Sets of rows whose scores are added before they are multiplied."""

    labels: Array | None = None  # (n,), NumPy's; None makes each row a set
    count: int = 0
    sign: int = 1


class Recipe(NamedTuple):
    ways: tuple[Way, ...] = (Way(),)
    power: float = 0  # of 1 - h, which divides each residual
    lags: int = 0
    # Each way's term is multiplied by G / (G - 1), for its own count of sets or the least count.
    adjust: str | None = None


class Sandwich(NamedTuple):
    solution: Solution  # with the root that `covariance` goes with
    covariance: Covariance
    counts: list[Array]  # (...) for each way: its sets that hold a row
    room: Array | None  # (..., n, 1): 1 - h, if it was stored


def estimate(rows: OwnRows, recipe: Recipe, room: Array | None = None) -> Sandwich:
    """`room` takes the place of the rows' own 1 - h."""
    backend, solution = rows.backend, rows.solution
    xp, plane = backend.xp, rows.plane
    scores = Scores(backend, rows.problem, plane, recipe.power, rows.complete, rows.run)
    meat = Meat(backend, scores, recipe, solution.nobs)
    needed = rows.inexact(scores.highest, meat.noise(rank(xp, solution)))
    if room is not None or rows.possibly(needed):
        stored = rows.explicit(needed)
        if recipe.power == 1 and rows.possibly(stored.places > 0):
            stored = refinement.with_pulls(backend, stored, rows.problem.weights)
        e, room = stored.residuals, stored.room if room is None else room
        if recipe.power:
            e = e / xp.where(room > 0, room, 1.0) ** recipe.power
        problem = rows.problem._replace(X=stored.whitened, Y=e)
        scores = Scores(
            backend,
            problem,
            _identity(backend, plane._replace(basis=stored.basis)),
            0,
            rows.complete,
        )
        meat = Meat(backend, scores, recipe, solution.nobs)
        root = stored.basis[..., 1 - has_intercept(solution) :, :]
        solution = solution._replace(root=root, intercept_root=stored.intercept_root)
    covariance = Covariance(1 / plane.units, meat.matrix)
    if rows.possibly(meat.cancels(rank(xp, solution), rows.limits)):
        turned = meat.along(meat.vectors / meat.scales)
        covariance = covariance._replace(meat=turned, turn=meat.vectors * meat.scales)
    return Sandwich(solution, covariance, meat.counts, room)


def _identity(backend: Backend, plane: Plane) -> Plane:
    """The plane for whitened rows beside their residuals."""
    xp, like = backend.xp, plane.level
    *batch, _, r = plane.basis.shape
    options = {"dtype": like.dtype, "device": backend.device(like)}
    basis = xp.broadcast_to(xp.eye(r + 1, r, k=-1, **options), (*batch, r + 1, r))
    slopes = xp.zeros((*batch, r, like.shape[-1]), **options)
    return Plane(xp.zeros((*batch, r), **options), xp.zeros_like(like), slopes, plane.units, basis)


class Scores:
    """The rows' scores, which are summed as they are formed."""

    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        plane: Plane,
        power: float,
        complete: bool,
        run: Callable[..., RowResults] | None = None,
    ) -> None:
        self._backend, self._problem, self._plane = backend, problem, plane
        self._wanted, self._complete = Wanted(power=power), complete
        self._run = run or (lambda *asked: row_pass.run(backend, problem, plane, *asked))
        self.highest = backend.xp.zeros_like(plane.level[..., 0])  # leverage, in the rows read

    def _noted(self, results: RowResults) -> RowResults:
        self.highest = self._backend.xp.maximum(self.highest, results.highest)
        return results

    def totals(self, way: Way) -> tuple[Array, Array]:
        """`(..., k, sets, r)`, and each set's count of rows."""
        count = self._problem.X.shape[-2] if way.labels is None else way.count
        size = 8 * count * math.prod(self._plane.level.shape) * self._plane.basis.shape[-1]
        self._backend.require_room(size, "the clusters' totals", "take fewer responses at a time")
        results = self._noted(self._run(self._wanted._replace(clusters=count), way.labels))
        return split_totals(self._backend.xp, results.totals, self._plane.level.shape[-1])

    def products(self, lags: int, turn: Array | None) -> Array:
        """`(..., k, r, r)`: the meat of the rows one by one, in their order."""
        backend, xp, problem = self._backend, self._backend.xp, self._problem
        if not lags and turn is None:
            return self._noted(self._run(self._wanted._replace(meat=True))).meat
        n, width = problem.X.shape[-2], math.prod(self._plane.slopes.shape)
        step = max(backend.chunk // max(1, 4 * width), 4 * lags, 32)
        if n <= step or not backend.concrete(self.highest) or (lags and not self._complete):
            return bartlett(xp, closed_up(xp, *self.totals(Way()), lags), lags, turn)

        def part(start: int) -> Array:
            span = slice(max(0, start - lags), min(n, start + step))
            weights = None if problem.weights is None else problem.weights[..., span]
            chunk = Problem(problem.X[..., span, :], problem.Y[..., span, :], weights, None)
            wanted = self._wanted._replace(clusters=span.stop - span.start)
            totals = self._noted(row_pass.run(backend, chunk, self._plane, wanted)).totals
            scores, _ = split_totals(xp, totals, self._plane.level.shape[-1])
            return bartlett(xp, scores, lags, turn, start - span.start, span.stop == n)

        return reduce(xp.add, map(part, range(0, n, step)))


def split_totals(xp: Any, totals: Array, k: int) -> tuple[Array, Array]:
    """`RowResults.totals` as `(..., k, sets, r)` scores and `(..., sets)` counts."""
    shape = (*totals.shape[:-1], k, (totals.shape[-1] - 1) // max(k, 1))
    return xp.moveaxis(xp.reshape(totals[..., :-1], shape), -2, -3), totals[..., -1]


def closed_up(xp: Any, totals: Array, sizes: Array, lags: int) -> Array:
    """With the empty sets last, so that they are no step in time."""
    if not lags:
        return totals
    order = xp.argsort(xp.astype(sizes == 0, xp.int8), axis=-1, stable=True)
    order = xp.broadcast_to(order[..., None, :, None], totals.shape)
    return xp.take_along_axis(totals, order, axis=-2)


def bartlett(
    xp: Any, scores: Array, lags: int, turn: Array | None, earlier: int = 0, last: bool = True
) -> Array:
    """Σ (1 - |l| / (lags + 1)) sₜ sₜ₊ₗᵀ, for scores `(..., t, r)` in the basis `turn`.

    That is the Gram matrix of the sums of `lags + 1` neighbours, over their number. A chunk takes
    the sums that end in it, so it begins with `earlier` scores of the chunk before.
    """
    scores = scores if turn is None else scores @ turn
    if lags:
        zeros = xp.broadcast_to(
            xp.zeros_like(scores[..., :1, :]), (*scores.shape[:-2], lags, scores.shape[-1])
        )
        padded = [zeros[..., earlier:, :]] * (earlier < lags) + [scores] + [zeros] * last
        scores = _moving_sums(xp.concat(padded, axis=-2), lags + 1)
    return scores.mT @ scores / (lags + 1)


def _moving_sums(values: Array, length: int) -> Array:
    """By doubling, so that nothing is subtracted and the cost grows as log(length)."""
    if length == 1:
        return values
    half = length // 2
    halves, count = _moving_sums(values, half), values.shape[-2] - length + 1
    sums = halves[..., :count, :] + halves[..., half : half + count, :]
    return sums + values[..., length - 1 :, :] if length % 2 else sums


class Meat:
    """A recipe's meat, `(..., k, r, r)`, with its eigenvectors when scaled to a unit diagonal."""

    def __init__(self, backend: Backend, scores: Scores, recipe: Recipe, nobs: Array) -> None:
        xp, self._backend = backend.xp, backend
        self._scores, self._recipe = scores, recipe
        self._totals: list[Array | None] = []
        self.counts: list[Array] = []
        for way in recipe.ways:
            totals, sizes = (None, None) if way.labels is None else scores.totals(way)
            count = nobs if sizes is None else xp.count_nonzero(sizes, axis=-1)
            self._totals.append(
                None if sizes is None else closed_up(xp, totals, sizes, recipe.lags)
            )
            self.counts.append(xp.astype(count, nobs.dtype))
        self.matrix = self.along(None)
        held = backend.hold(xp.where(xp.isfinite(self.matrix), self.matrix, 0.0))
        self._spreads = xp.sqrt(xp.abs(xp.linalg.diagonal(held)))
        self.scales = xp.where(self._spreads > 0, self._spreads, 1.0)[..., None]
        values, self.vectors = xp.linalg.eigh(held / self.scales / self.scales.mT)
        self._sizes = -xp.sort(-xp.abs(values), axis=-1)

    def along(self, turn: Array | None) -> Array:
        """In the basis `turn`. Along its eigenvectors, a small variance is no difference of large
        entries."""
        xp, recipe, terms = self._backend.xp, self._recipe, []
        fewest = reduce(xp.minimum, self.counts)
        for way, totals, count in zip(recipe.ways, self._totals, self.counts, strict=True):
            if totals is None:
                term = self._scores.products(recipe.lags, turn)
            else:
                term = bartlett(xp, totals, recipe.lags, turn)
            if recipe.adjust:
                G = xp.astype(fewest if recipe.adjust == "least" else count, term.dtype)
                term = term * (G / xp.where(G > 1, G - 1, 1.0))[..., None, None, None]
            terms.append(way.sign * term)
        return reduce(xp.add, terms)

    def _smallest(self, sizes: Array, count: Array) -> Array:
        """`(..., k)`: the least of the first `count`, which is `(..., k)` too."""
        xp = self._backend.xp
        if sizes.shape[-1] == 0:
            return xp.sum(sizes, axis=-1) + xp.inf
        index = xp.arange(sizes.shape[-1], dtype=count.dtype, device=self._backend.device(sizes))
        inside = xp.broadcast_to(index, sizes.shape) < count[..., None]
        return xp.min(xp.where(inside, sizes, xp.inf), axis=-1)

    def noise(self, rank: Array) -> Array:
        """`(..., k)`: a bound on the least deviation. The scores add up to 0, so G sets span only
        G - 1 directions."""
        xp = self._backend.xp
        spanned = xp.minimum(rank, reduce(xp.maximum, self.counts)[..., None] - 1)
        least = self._smallest(-xp.sort(-self._spreads, axis=-1), rank)
        return least * xp.sqrt(self._smallest(self._sizes, spanned))

    def cancels(self, rank: Array, limits: Limits) -> Array:
        """`(..., k)`: whether some variance is a small difference of the entries."""
        return self._smallest(self._sizes, rank) < tolerances.cancels_below(limits)
