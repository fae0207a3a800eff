"""`RobustStream`: robust errors from a second reading of a fit's rows, a chunk at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gramfit._backends import NUMPY
from gramfit._backends.numbering import Keys
from gramfit._core.records import Array, Problem
from gramfit._core.row_records import RowResults, Wanted
from gramfit._core.stats import inference, own_rows, row_pass
from gramfit._core.stats.meat import Meat, Rounding, Way, split_totals
from gramfit._core.stats.sandwich import Sandwich
from gramfit._inputs.keys import as_keys
from gramfit._results import estimators, rows
from gramfit._results.display import Part
from gramfit._results.faults import warn
from gramfit._results.robust import Robust, finished, warn_of_lone_rows
from gramfit._results.state import State

_OTHER_ROWS = "the rows changed between the fit and its robust errors"
_ADDED = ("count", "squares", "lengths", "gradient", "meat")


class _Totals:
    """The scores' totals by key, over the chunks so far."""

    def __init__(self, width: int) -> None:
        self._places: dict[Any, int] = {}
        self._table = np.zeros((0, width))

    def places(self, keys: Keys) -> Array:
        """Where each of these distinct keys has its row."""
        known = self._places
        places = np.array(
            [known.setdefault(key, len(known)) for key in keys.distinct.tolist()], int
        )
        if len(known) > len(self._table):
            self._table = np.pad(self._table, ((0, len(known)), (0, 0)))
        return places

    def add(self, places: Array, totals: Array) -> None:
        self._table[places] += totals

    @property
    def table(self) -> Array:
        return self._table[: len(self._places)]


class _Summed(NamedTuple):
    """The `Scores` of rows that are gone. A way's labels are its place among the tables."""

    meat: Array | None
    tables: list[Array]
    k: int

    def totals(self, way: Way) -> tuple[Array, Array]:
        return split_totals(np, self.tables[way.labels or 0], self.k)

    def products(self, lags: int, turn: Array | None) -> Array:
        return self.meat if turn is None else turn.mT @ self.meat @ turn


class RobustStream:
    """HC0 to HC3, or clusters one way or two, for a single fit. It holds the clusters' totals.

    The rows cannot be refined as `Diagnostics` would, so a result that needed that warns.
    """

    def __init__(self, state: State, kind: str | None = None, clusters: Sequence[str] = ()) -> None:
        if len(clusters) > 2:
            raise ValueError(f"clusters go one way or two, not {len(clusters)}")
        self._state, self._names = state.on_host(), list(clusters)
        self._kind = estimators.checked_kind(
            kind, clustered=bool(clusters), timed=False, absorbed=False
        )
        if self._kind == "HAC":
            raise ValueError("HAC errors need all the rows in memory; use lm")
        with NUMPY.scope():
            self._plane = own_rows.measured_plane(NUMPY, self._state.solution)
        width = self._plane.level.size * self._plane.basis.shape[-1] + 1
        self._ways = [_Totals(width) for _ in range(2 ** len(clusters) - 1)]
        self._sums: RowResults | None = None
        self._farthest = 0  # the number of the row of highest leverage

    def add(
        self, X: Any, y: Any, weights: Any, clusters: Mapping[str, Any], row_numbers: Any
    ) -> None:
        """Take in complete rows. `clusters` has their labels; messages use their `row_numbers`."""
        X = rows.design(self._state, X)
        Y, w = rows.responses(self._state, y, X), rows.weights(self._state, weights, X)
        if not len(X):
            return
        problem, power = Problem(X, Y, w, None), estimators.by_rows(self._kind).spec.power
        wanted = Wanted(lengths=True, spread=True, meat=not self._ways, power=power)
        with NUMPY.scope():
            new, old = row_pass.run(NUMPY, problem, self._plane, wanted), self._sums
            self._add_clusters(problem, clusters, row_numbers)
        if old is None or new.highest > old.highest:
            self._farthest = int(row_numbers[np.argmax(new.spread)])
        if old is not None:
            own = {name: getattr(new, name) for name in _ADDED}
            added = {name: a + getattr(old, name) for name, a in own.items() if a is not None}
            new = new._replace(highest=np.maximum(new.highest, old.highest), **added)
        self._sums = new

    def _add_clusters(self, problem: Problem, clusters: Mapping[str, Any], numbers: Any) -> None:
        n = len(problem.X)
        codes: list[Array] = []
        for way, totals in enumerate(self._ways):
            if way < len(self._names):
                keys = as_keys(clusters[self._names[way]], n, "cluster")
            else:  # the cells in which the two ways cross
                keys = as_keys(codes[0] << 32 | codes[1], n)
            absent = (keys.labels < 0) & (True if problem.weights is None else problem.weights > 0)
            if absent.any():
                name, row = self._names[way], numbers[absent.argmax()]
                raise ValueError(f"the cluster {name!r} is missing at row {row}; give it a label")
            places, labels = totals.places(keys), np.maximum(keys.labels, 0)
            if not len(places):
                return
            wanted = Wanted(clusters=len(places))
            totals.add(places, row_pass.run(NUMPY, problem, self._plane, wanted, labels).totals)
            codes.append(places[labels])

    def result(self, heading: Sequence[Part] = (), notes: Sequence[str] = ()) -> Robust:
        """The errors, once every row has been added."""
        state, sums = self._state, self._sums
        if sums is None:
            raise ValueError(_OTHER_ROWS)
        solution, limits = state.solution, state.limits()
        estimator = estimators.by_rows(self._kind)
        if self._ways:
            if min(np.count_nonzero(way.table[:, -1]) for way in self._ways) < 2:
                raise ValueError("clustered errors need at least two clusters")
            sets = [Way(i, sign=1 if i < 2 else -1) for i in range(len(self._ways))]
            estimator = estimators.clustered(self._kind, self._names, sets, False)
        with NUMPY.scope():
            given = solution, self._plane, state.penalties(), sums
            known = own_rows.accuracy(NUMPY, given, limits)
            if known.other_rows.any():
                raise ValueError(_OTHER_ROWS)
            rank = inference.rank(np, solution)
            scores = _Summed(sums.meat, [way.table for way in self._ways], self._plane.level.size)
            meat = Meat(NUMPY, scores, estimator.spec, solution.nobs)
            rounding = Rounding(meat.noise(rank), known.sigma, known.error)
            covariance = meat.covariance(self._plane.units, rank, limits, rounding)
            short = own_rows.inexact(NUMPY, (known, sums.highest, rounding.least), limits)
        alone = estimator.spec.power and 1 - sums.highest <= limits.fast_noise * known.growth
        if alone:
            warn_of_lone_rows(self._kind, f"row {self._farthest}", 1)
        elif short or (covariance.turn is not None and not self._ways):
            warn(
                "the robust errors of this fit may lack digits; lm, on rows in memory, refines them"
            )
        found = Sandwich(
            solution.root, solution.intercept_root, covariance, meat.counts, np.array([bool(alone)])
        )
        return finished(state, estimator, found, (heading, notes))
