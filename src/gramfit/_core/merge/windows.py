"""A fit to every window of a series, from sums that are only ever added.

A window of 2h + 1 items is one item and a window of h pairs of items. So the sums of all windows
take at most five merges a row, whatever their length, and each holds its own rows and no others.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from gramfit._core.merge import triple_sums
from gramfit._core.merge.stream import solve_triple
from gramfit._core.merge.subsets import fit_none, gathered, only
from gramfit._core.precision.double_double import power_of_two
from gramfit._core.records import Array, Options, Problem, Solution, Sums, TripleSums, Windows
from gramfit._core.seam import Backend, each
from gramfit._core.solve import scaling as scaling
from gramfit._core.solve import tolerances
from gramfit._core.solve.fitting import with_one_batch_axis

T = TypeVar("T")
_Places = Callable[[Array], tuple[Array, Array]]

_TABLES = 5  # the most that exist at once, in units of a table with an item for every row
_COPIES = 8  # of every window's rows, that a gradient keeps


class _Packing(NamedTuple):
    """Tallies as the rows of one matrix, so that choosing some is one operation."""

    p: int
    k: int
    dtype: Any

    @property
    def fields(self) -> int:
        return (3 * (self.p + 2) + 2) * (1 + self.p + self.k) + 1

    def pack(self, xp: Any, triples: TripleSums) -> Array:
        sums = triples.sums
        parts = sums.hi, sums.lo, triples.guard, sums.shift[:, None, :], sums.scale[:, None, :]
        flat = xp.reshape(xp.concat(parts, axis=1), (-1, self.fields - 1))
        return xp.concat([flat, sums.row_scale[:, None]], axis=1)

    def unpack(self, xp: Any, packed: Array, nobs: Array) -> TripleSums:
        rows = self.p + 2
        parts = xp.reshape(packed[:, :-1], (-1, 3 * rows + 2, 1 + self.p + self.k))
        hi, lo, guard = (parts[:, i * rows : (i + 1) * rows, :] for i in range(3))
        shift, scale = parts[:, -2, :], parts[:, -1, :]
        return TripleSums(
            Sums(hi, lo, shift, scale, packed[:, -1], nobs), guard, xp.zeros_like(shift)
        )


class _Table(NamedTuple):
    """`length` packed items for each series in turn. The matrix starts with an empty one."""

    matrix: Array
    length: int


def fit_windows(backend: Backend, problem: Problem, windows: Windows, options: Options) -> Solution:
    """One fit for each row, along a new last leading axis. `Solution.null` is left out."""

    def flat(problem: Problem) -> Solution:
        series, n, _ = problem.X.shape
        if series * n == 0:
            solution = fit_none(backend, problem, options)._replace(null=None)
        else:
            solution = backend.derive(_by_sums, _one_by_one, problem, (windows, options))
        return each(lambda a: backend.xp.reshape(a, (series, n, *a.shape[1:])), solution)

    return with_one_batch_axis(backend, flat, problem, problem.X.shape[:-2])


def _by_sums(backend: Backend, problem: Problem, settings: tuple[Windows, Options]) -> Solution:
    solution = backend.rolling(problem, *settings) or _generic(backend, problem, *settings)
    return solution._replace(null=None)


def _one_by_one(backend: Backend, problem: Problem, settings: tuple[Windows, Options]) -> Solution:
    """Each window from its own copy of its rows, which the rule for derivatives needs."""
    xp, (windows, options), (series, n, p) = backend.xp, settings, problem.X.shape
    length = min(windows.length, n)
    width = p if tolerances.is_wide(length, p) else length  # a wide fit's root has another shape
    backend.require_room(
        _COPIES * series * n * width * scaling.width(problem) * xp.finfo(options.dtype).bits // 8,
        f"the derivatives of {series * n:,} windows of {length:,} rows",
        "fit a stretch of rows at a time, or stop the gradient before the fit",
    )
    t, age = (xp.arange(count, device=backend.device(problem.X)) for count in (n, width))
    rows = t[:, None] - age
    inside = (rows >= 0) & (age < length) & (_counts(backend, problem[:3], windows)[..., None] > 0)
    copies = only(backend, gathered(backend, problem, xp.clip(rows, min=0)), inside)
    flat = each(lambda a: xp.reshape(a, (series * n, *a.shape[2:])), copies)
    return backend.fit(flat, options)._replace(null=None)


def _generic(backend: Backend, problem: Problem, windows: Windows, options: Options) -> Solution:
    xp, (series, n, p) = backend.xp, problem.X.shape
    packing = _Packing(p, problem.Y.shape[-1], options.dtype)
    backend.require_room(
        _TABLES * series * n * packing.fields * xp.finfo(options.dtype).bits // 8,
        f"the sums of {series * n:,} windows",
        "fit a stretch of rows at a time, or use fewer columns",
    )
    rows = _Table(backend.stage(_single_rows, problem[:3], packing), n)
    adder = _Adder(backend, packing, series, rows)
    table = adder.windows(rows, windows.length)
    counts = backend.stage(_counts, problem[:3], windows)

    def solve(index: Array) -> Solution:
        inputs = table.matrix, counts, problem.ridge, index
        triples, ridge = backend.stage(_chosen, inputs, packing)
        return solve_triple(backend, triples, ridge, options)

    slabs = adder.in_slabs(solve, series * n)
    return each(lambda *parts: xp.concat(parts, axis=0)[: series * n, ...], *slabs)


class _Adder:
    """Merges items a slab at a time. Slabs have one shape, so a compiler meets the merge once.

    A traced table is merged whole, since every slab would add to the program.
    """

    def __init__(self, backend: Backend, packing: _Packing, series: int, rows: _Table) -> None:
        self.backend, self.packing, self.series = backend, packing, series
        self.device = backend.device(rows.matrix)
        most = max(1, backend.chunk // packing.fields)
        slab = min(most, 4 ** math.ceil(math.log(series * rows.length + 1, 4)))
        self.slab = slab if backend.concrete(rows.matrix) else None

    def windows(self, items: _Table, length: int) -> _Table:
        """Item t of the result is the sum of the `length` items that end at t."""
        if length == 1 or items.length == 1:
            return items
        xp, n = self.backend.xp, items.length
        length = length if length < n else 2 * n + 1
        if length % 2 == 0:
            return self.add(
                n, self.windows(items, length - 1), items, lambda t: (t, t - length + 1)
            )
        pairs = self.add(n // 2, items, items, lambda t: (2 * t, 2 * t + 1))

        def places(t: Array) -> tuple[Array, Array]:
            """The last whole pair, and the item left over at one end or the other."""
            return (t - 1) // 2, xp.where(t % 2 == 1, t - length + 1, t)

        return self.add(n, self.windows(pairs, length // 2), items, places)

    def add(self, n: int, a: _Table, b: _Table, places: _Places) -> _Table:
        """For each t below n, `a[i] + b[j]` with `i, j = places(t)`. A negative place is empty."""
        backend, xp = self.backend, self.backend.xp

        def merge(number: Array) -> Array:
            series, t = (number - 1) // n, (number - 1) % n

            def chosen(table: _Table, place: Array) -> Array:
                index, exists = 1 + table.length * series + place, (number > 0) & (place >= 0)
                return xp.take(table.matrix, xp.where(exists, index, xp.zeros_like(index)), axis=0)

            return backend.stage(_merged, tuple(map(chosen, (a, b), places(t))), self.packing)

        return _Table(xp.concat(self.in_slabs(merge, 1 + self.series * n), axis=0), n)

    def in_slabs(self, function: Callable[[Array], T], count: int) -> list[T]:
        """`function` of successive stretches of `arange(count)`. The last wraps around."""
        size = self.slab or count
        offsets = self.backend.xp.arange(size, device=self.device)
        return [function((start + offsets) % count) for start in range(0, count, size)]


def _single_rows(backend: Backend, data: tuple[Array, ...], packing: _Packing) -> Array:
    """A table of the rows. Each is its own shift, so all its sums but the weight are zero."""
    xp = backend.xp
    X, Y, weights = data
    Z, w = (
        xp.reshape(a, (-1, a.shape[-1]))
        for a in scaling.read(backend, X, Y, weights, packing.dtype)
    )
    Z, w = (xp.concat([xp.zeros_like(a[:1, :]), a], axis=0) for a in (Z, w))
    column = xp.arange(Z.shape[-1], device=backend.device(Z))
    row = xp.arange(packing.p + 2, device=backend.device(Z))[:, None]
    scale, row_scale = 1 / power_of_two(xp, xp.abs(Z)), 1 / power_of_two(xp, xp.sqrt(w))
    shift = xp.where((column > 0) & xp.isfinite(Z), Z * scale, xp.zeros_like(Z))
    spoiled = xp.where(xp.isfinite(Z) & xp.isfinite(w), xp.zeros_like(Z), xp.full_like(Z, xp.nan))
    holds_weight = (column == 0) & ((row == 0) | (row == packing.p + 1))
    W = (w * row_scale * row_scale)[..., None]
    hi = xp.where(holds_weight, W, xp.zeros_like(W)) + spoiled[:, None, :]
    zero = xp.zeros_like(hi)
    return packing.pack(
        xp, TripleSums(Sums(hi, zero, shift, scale, row_scale[:, 0], None), zero, None)
    )


def _merged(backend: Backend, both: tuple[Array, ...], packing: _Packing) -> Array:
    a, b = (packing.unpack(backend.xp, packed, packed[:, 0]) for packed in both)
    return packing.pack(backend.xp, triple_sums.merge(backend, (a, b)))


def _counts(backend: Backend, data: tuple[Array, ...], windows: Windows) -> Array:
    """`(series, n)`: each window's rows of positive weight, or 0 if it is too short to fit."""
    xp, (X, _, weights) = backend.xp, data
    t = xp.arange(X.shape[1], device=backend.device(X))
    if weights is None:
        so_far = xp.broadcast_to(t + 1, X.shape[:2])
    else:
        so_far = xp.cumulative_sum(xp.astype(weights != 0, t.dtype), axis=1)
    length = min(windows.length, X.shape[1])
    gone = xp.concat([xp.zeros_like(so_far[:, :length]), so_far[:, :-length]], axis=1)
    count = so_far - gone
    return xp.where((count < windows.min_rows) | (t < windows.first), xp.zeros_like(count), count)


def _chosen(
    backend: Backend, inputs: tuple[Array, ...], packing: _Packing
) -> tuple[TripleSums, Array | None]:
    """The triples and penalties of the windows numbered `index`."""
    xp, (matrix, counts, ridge, index) = backend.xp, inputs
    nobs = xp.take(xp.reshape(counts, (-1,)), index)
    packed = xp.take(matrix, xp.where(nobs > 0, index + 1, xp.zeros_like(index)), axis=0)
    ridge = None if ridge is None else xp.take(ridge, index // counts.shape[1])
    return packing.unpack(xp, packed, nobs), ridge
