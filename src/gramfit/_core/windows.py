"""A fit to every window of a series, from sums that are only ever added.

A window of 2h + 1 items is one item and a window of h pairs of items. So the sums of all windows
take at most five merges a row, whatever their length, and each holds its own rows and no others.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gramfit._backends.memory import require_room
from gramfit._backends.records import Array, Options, Problem, Solution, Sums, Windows
from gramfit._backends.seam import Backend, each
from gramfit._core import frame, tally
from gramfit._core.fitting import _flattened
from gramfit._core.groups import fit_none
from gramfit._core.pairs import power_of_two
from gramfit._core.stream import solve_tally
from gramfit._core.tally import Tally

T = TypeVar("T")

_TABLES = 5  # the most that exist at once, in units of a table with an item for every row


class _Packing(NamedTuple):
    """Tallies as the rows of one matrix, so that choosing some is one operation."""

    p: int
    k: int
    dtype: Any

    @property
    def fields(self) -> int:
        return (3 * (self.p + 2) + 2) * (1 + self.p + self.k) + 1

    def pack(self, xp: Any, tallies: Tally) -> Array:
        sums = tallies.sums
        parts = sums.hi, sums.lo, tallies.guard, sums.shift[:, None, :], sums.scale[:, None, :]
        flat = xp.reshape(xp.concat(parts, axis=1), (-1, self.fields - 1))
        return xp.concat([flat, sums.row_scale[:, None]], axis=1)

    def unpack(self, xp: Any, packed: Array, nobs: Array) -> Tally:
        rows = self.p + 2
        parts = xp.reshape(packed[:, :-1], (-1, 3 * rows + 2, 1 + self.p + self.k))
        hi, lo, guard = (parts[:, i * rows : (i + 1) * rows, :] for i in range(3))
        shift, scale = parts[:, -2, :], parts[:, -1, :]
        return Tally(Sums(hi, lo, shift, scale, packed[:, -1], nobs), guard, xp.zeros_like(shift))


class _Table(NamedTuple):
    """`length` packed items for each series in turn. The matrix starts with an empty one."""

    matrix: Array
    length: int


def fit_windows(backend: Backend, problem: Problem, windows: Windows, options: Options) -> Solution:
    """One fit for each row, along a new last leading axis. `Solution.null` is left out."""

    def flat(problem: Problem) -> Solution:
        series, n, _ = problem.X.shape
        if series * n == 0:
            solution = fit_none(backend, problem, options)
        else:
            solution = backend.rolling(problem, windows, options) or _generic(
                backend, problem, windows, options
            )
        return each(lambda a: backend.xp.reshape(a, (series, n, *a.shape[1:])), solution)

    return _flattened(backend, flat, problem, problem.X.shape[:-2])._replace(null=None)


def _generic(backend: Backend, problem: Problem, windows: Windows, options: Options) -> Solution:
    xp, (series, n, p) = backend.xp, problem.X.shape
    packing = _Packing(p, problem.Y.shape[-1], options.dtype)
    require_room(
        _TABLES * series * n * packing.fields * xp.finfo(options.dtype).bits // 8,
        f"the sums of {series * n:,} windows",
        "fit a stretch of rows at a time, or use fewer columns",
    )
    adder = _Adder(backend, packing, series, n, backend.device(problem.X))
    rows = _Table(backend.stage(_single_rows, backend, problem[:3], packing), n)
    table = adder.windows(rows, windows.length)
    counts = backend.stage(_counts, backend, problem[:3], windows)

    def solve(index: Array) -> Solution:
        inputs = table.matrix, counts, problem.ridge, index
        return solve_tally(backend, *backend.stage(_chosen, backend, inputs, packing), options)

    slabs = adder.in_slabs(solve, np.arange(series * n))
    return each(lambda *parts: xp.concat(parts, axis=0)[: series * n, ...], *slabs)


class _Adder:
    """Merges items a slab at a time. Slabs have one shape, so a compiler meets the merge once."""

    def __init__(self, backend: Backend, packing: _Packing, series: int, n: int, device: Any):
        self.backend, self.packing, self.series, self.device = backend, packing, series, device
        most = max(1, backend.chunk // packing.fields)
        self.slab = min(most, 4 ** math.ceil(math.log(series * n, 4)))

    def windows(self, items: _Table, length: int) -> _Table:
        """Item t of the result is the sum of the `length` items that end at t."""
        if length == 1 or items.length == 1:
            return items
        t = np.arange(items.length)
        length = length if length < items.length else 2 * items.length + 1
        if length % 2 == 0:
            return self.add(self.windows(items, length - 1), t, items, t - length + 1)
        pairs = self.windows(self.add(items, t[1::2] - 1, items, t[1::2]), length // 2)
        return self.add(pairs, (t - 1) // 2, items, np.where(t % 2, t - length + 1, t))

    def add(self, a: _Table, in_a: Array, b: _Table, in_b: Array) -> _Table:
        """The items `a[in_a] + b[in_b]` of every series. A negative place holds no rows."""
        backend, xp = self.backend, self.backend.xp

        def places(table: _Table, index: Array) -> Array:
            starts = 1 + table.length * np.arange(self.series)[:, None]
            return np.concatenate([[0], np.where(index < 0, 0, starts + index).ravel()])

        def merge(left: Array, right: Array) -> Array:
            both = xp.take(a.matrix, left, axis=0), xp.take(b.matrix, right, axis=0)
            return backend.stage(_merged, backend, both, self.packing)

        slabs = self.in_slabs(merge, places(a, in_a), places(b, in_b))
        return _Table(xp.concat(slabs, axis=0), len(in_a))

    def in_slabs(self, function: Callable[..., T], *indices: Array) -> list[T]:
        """`function` of successive stretches of host `indices`, the last padded with zeros."""
        padded = [np.pad(index, (0, -len(index) % self.slab)) for index in indices]
        slabs = zip(*(index.reshape(-1, self.slab) for index in padded), strict=True)
        move = self.backend.xp.asarray
        return [function(*(move(i.astype(np.int32), device=self.device) for i in s)) for s in slabs]


def _single_rows(backend: Backend, data: tuple[Array, ...], packing: _Packing) -> Array:
    """A table of the rows. Each is its own shift, so all its sums but the weight are zero."""
    xp = backend.xp
    X, Y, weights = each(backend.hold, data)
    Z, w = (
        xp.reshape(a, (-1, a.shape[-1])) for a in frame.read(backend, X, Y, weights, packing.dtype)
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
    return packing.pack(xp, Tally(Sums(hi, zero, shift, scale, row_scale[:, 0], None), zero, None))


def _merged(backend: Backend, both: tuple[Array, Array], packing: _Packing) -> Array:
    a, b = (packing.unpack(backend.xp, packed, packed[:, 0]) for packed in both)
    return packing.pack(backend.xp, tally.merge(backend, (a, b)))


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
) -> tuple[Tally, Array | None]:
    """The tallies and penalties of the windows numbered `index`."""
    xp, (matrix, counts, ridge, index) = backend.xp, inputs
    nobs = xp.take(xp.reshape(counts, (-1,)), index)
    packed = xp.take(matrix, xp.where(nobs > 0, index + 1, xp.zeros_like(index)), axis=0)
    ridge = None if ridge is None else xp.take(ridge, index // counts.shape[1])
    return packing.unpack(xp, packed, nobs), ridge
