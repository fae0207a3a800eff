"""`Diagnostics`: what a fit can say once it is shown its rows again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np

from gramfit._backends.named import host
from gramfit._backends.numbering import Keys
from gramfit._backends.public_types import ArrayLike, KeysLike, ResultArray
from gramfit._core.records import Array, Problem, Status
from gramfit._core.seam import Backend
from gramfit._core.stats import inference, row_pass, rowwise, sandwich
from gramfit._core.stats.own_rows import OwnRows
from gramfit._core.stats.refinement import Explicit
from gramfit._inputs.door import common_shape
from gramfit._inputs.keys import as_keys
from gramfit._inputs.labels import require_aligned
from gramfit._results import estimators, predictions, rows
from gramfit._results.display import Part
from gramfit._results.estimators import Estimator, Kind
from gramfit._results.robust import Robust, finished, warn_of_lone_rows
from gramfit._results.state import State

_OTHER_ROWS = (
    "these are not the rows that were fitted; pass the same X, y and weights as to ols. "
    "For new rows use predict, and for a grouped fit pass by="
)


class AbsorbedRows(Protocol):
    """The fitted rows less their absorbed effects, in the axes of the solution."""

    @property
    def factors(self) -> Sequence[Array]:
        """Each factor's `(n,)` codes."""

    @property
    def residuals(self) -> Array | None:
        """`(..., n, k)`, if those of `within` would fall short."""

    def within(self) -> tuple[Array, Array]:
        """X and Y."""

    def explained(self) -> Array:
        """`(..., n, k)`: the part of the fitted values that `within` lacks."""

    def sharpened(self, rows: Explicit) -> Explicit:
        """The statistics of `within`, with what its rounding has lost."""

    def with_dummies(self, rows: Explicit) -> Explicit:
        """Those of the whole model."""

    def without_singletons(self) -> tuple[State, AbsorbedRows] | None:
        """The same slopes from the other rows, or None if no row is alone in a level."""


class Diagnostics:
    """Row-by-row statistics, from `Fit.diagnose`. Values are `(..., n)` or `(..., n, k)`, like y.

    A row with a NaN or a zero weight counts for nothing, and has no leverage. X, y and the weights
    are not copied, and are read again for each statistic.

    Examples
    --------
    >>> from gramfit import ols
    >>> X, y = [0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1]
    >>> rows = ols(X, y).diagnose(X, y)
    >>> rows.leverage.round(2).tolist(), rows.robust("HC0").stderr.round(3).tolist()
    ([0.7, 0.3, 0.3, 0.7], [0.084, 0.045])
    """

    def __init__(
        self,
        state: State,
        X: Any,
        y: Any,
        weights: Any = None,
        *,
        absorbed: AbsorbedRows | None = None,
        heading: Sequence[Part] = (),
        notes: Sequence[str] = (),
        row_numbers: Callable[[], Any] | None = None,
    ) -> None:
        """`heading` and `notes` go in a robust summary. Messages call row i `row_numbers()[i]`."""
        self.state = state = rows.beside(state, X)
        self._absorbed, self._report, self._row_numbers = absorbed, (heading, notes), row_numbers
        self._given = {"X": X, "y": y, "weights": weights}
        X, Y = absorbed.within() if absorbed else (rows.design(state, X), None)
        Y = rows.responses(state, y, X) if Y is None else Y
        w = rows.weights(state, weights, X)
        self._axes = rows.row_axes(state, X, Y, w)
        require_aligned(self._given, self._axes)
        self._problem = problem = _broadcast(state, X, Y, w)
        solution = state.solution
        with self._working() as xp:
            if absorbed and absorbed.residuals is not None:
                problem = problem._replace(Y=absorbed.residuals)
                solution = solution._replace(coef=0 * solution.coef, total=solution.residual)
            limits = state.limits(xp.finfo(X.dtype).bits)._replace(coarse=state.coarse)
            self._rows = OwnRows(state.backend, solution, problem, state.penalties(), limits)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._again(self.state, self._absorbed), ()

    def _again(self, state: State, absorbed: AbsorbedRows | None) -> Callable[[], Diagnostics]:
        (heading, notes), numbers = self._report, self._row_numbers
        again = partial(Diagnostics, state, *self._given.values(), heading=heading, notes=notes)
        return partial(again, absorbed=absorbed, row_numbers=numbers().copy if numbers else None)

    @contextmanager
    def _working(self) -> Iterator[Any]:
        backend = self.state.backend
        with backend.scope():
            yield backend.xp

    def require_own_rows(self) -> None:
        """Other rows, or forgotten weights, would give plausible nonsense."""
        other = self._rows.accuracy.other_rows
        if self.state.backend.concrete(other) and host(other).any():
            raise ValueError(_OTHER_ROWS)

    def _used(self) -> Array:
        return row_pass.counted(self.state.backend.xp, self._problem)

    def _with_leverage(self) -> tuple[Array, Array, Array]:
        own = self._rows.with_leverage()
        if self._absorbed is None:
            return own
        return self._absorbed.with_dummies(Explicit(None, *own, *[None] * 4))[1:4]

    def _beside_effects(self, power: float) -> Callable[[Explicit], Explicit] | None:
        """What a sandwich must amend, if the statistics of the within columns will not do."""
        if self._absorbed is None:
            return None
        if power:
            return self._absorbed.with_dummies
        return None if self._absorbed.residuals is None else self._absorbed.sharpened

    def _by_leverage(self, function: Callable[..., Array], axes: int = 1) -> Array:
        state, problem = self.state, self._problem
        with self._working():
            given = (
                self._with_leverage(),
                self._used(),
                problem.weights,
                state.within._replace(residual=state.solution.residual),  # for the weights given
                state.absorbed,
            )
            return state.shown(state.backend.stage(_applied, given, function), axes)

    @property
    def used(self) -> ResultArray:
        """Whether each row counts: it has a positive weight and no NaN."""
        with self._working() as xp:
            return self.state.shown(self._used() | xp.zeros_like(self._problem.Y, dtype=xp.bool), 1)

    @property
    def fitted(self) -> ResultArray:
        """The fitted values."""
        with self._working():
            values, _ = predictions.values(self.state, self._problem.X)
            return self.state.shown(
                values + self._absorbed.explained() if self._absorbed else values, 1
            )

    @property
    def residuals(self) -> ResultArray:
        """`y - fitted`, unweighted."""
        with self._working():
            exact = self._absorbed.residuals if self._absorbed else None
            return self.state.shown(self._rows.residuals() if exact is None else exact.copy(), 1)

    @property
    def leverage(self) -> ResultArray:
        """The diagonal of the hat matrix."""
        return self._by_leverage(rowwise.leverage)

    @property
    def std_residuals(self) -> ResultArray:
        """Each residual over its own standard deviation, as R's `rstandard`."""
        return self._by_leverage(rowwise.std_residuals)

    @property
    def cooks_distance(self) -> ResultArray:
        """How far the fitted values move when each row is left out, as R's `cooks.distance`."""
        return self._by_leverage(rowwise.cooks_distance)

    @property
    def loo_residuals(self) -> ResultArray:
        """Each row's error when it is left out of the fit; NaN where its leverage is 1."""
        return self._by_leverage(rowwise.loo_residuals)

    @property
    def loo_mse(self) -> ResultArray:
        """The weighted mean square of `loo_residuals`: `(...)` or `(..., k)`."""
        return self._by_leverage(rowwise.loo_mse, 0)

    def robust(
        self,
        kind: Kind | None = None,
        *,
        cluster: KeysLike | None = None,
        lags: int | None = None,
        time: ArrayLike | None = None,
    ) -> Robust:
        """Sandwich errors, as in R's sandwich package.

        Parameters
        ----------
        kind : {"HC0", "HC1", "HC2", "HC3", "HAC"}, optional
            By default "HC3"; "HC1" with clusters, which take no higher one, or with absorbed
            effects; and "HAC" with `lags` or `time`.
        cluster : (n,) labels, or two such, optional
            Two ways come as a list, a dict or a table. Tests have one degree of freedom less
            than the fewest clusters.
        lags : int, optional
            How far the Bartlett weights of "HAC" reach. By default ⌊4 (T/100)^(2/9)⌋ for T times.
        time : (n,) labels, optional
            The rows' times, in any order. If rows share one, the errors are Driscoll and Kraay's,
            on T - 1 degrees of freedom. By default the rows are in the order of time.

        Returns
        -------
        Robust

        Examples
        --------
        >>> from gramfit import ols
        >>> X, y = [0, 1, 2, 3, 4, 5], [1.1, 2.9, 4.9, 7.1, 9.4, 10.6]
        >>> ols(X, y).diagnose(X, y).robust("HAC", lags=1).kind
        'HAC (Newey-West, 1 lag)'
        """
        if self._absorbed and (rest := self._absorbed.without_singletons()):
            return self._again(*rest)().robust(kind, cluster=cluster, lags=lags, time=time)
        estimator = self._estimator(kind, cluster, lags, time)
        state, spec, spared = self.state, estimator.spec, None
        with self._working():
            found = sandwich.estimate(self._rows, spec, self._beside_effects(spec.power))
            if self._absorbed and estimator.clustered:
                sets, used = spec.ways[: len(estimator.counted)], self._used()[..., 0]
                spared = estimators.nested_effects(state, self._absorbed.factors, sets, used)
        if found.alone is not None and state.backend.concrete(found.alone):
            self._name_lone_rows(host(found.alone), estimator.kind)
        return finished(state, estimator, found, self._report, spared)

    def _estimator(self, kind: Any, cluster: Any, lags: Any, time: Any) -> Estimator:
        timed, absorbed = lags is not None or time is not None, self._absorbed is not None
        kind = estimators.checked_kind(
            kind, clustered=cluster is not None, timed=timed, absorbed=absorbed
        )
        n, nobs = self._problem.X.shape[-2], self.state.solution.nobs
        if cluster is not None:
            ways = estimators.ways(cluster, n)
            require_aligned({f"cluster[{name!r}]": labels for name, labels in ways.items()})
            return estimators.by_clusters(kind, ways, self._keys, absorbed)
        if kind != "HAC":
            return estimators.by_rows(kind)
        count = int(host(nobs).max(initial=0)) if self.state.backend.concrete(nobs) else n
        keys = None if time is None else self._keys(time, "time")
        ordered = bool(getattr(getattr(time, "dtype", None), "ordered", False))
        return estimators.over_time(lags, keys, count, ordered)

    def _keys(self, labels: Any, name: str) -> Keys:
        """A row that counts for nothing may lack its label."""
        require_aligned(self._given | {name: labels}, self._axes)
        n = self._problem.X.shape[-2]
        keys = as_keys(labels, n, name)
        if keys.labels.min(initial=0) == 0:
            return keys
        absent, used = keys.labels < 0, self._used()
        if self.state.backend.concrete(used):
            absent &= host(used).reshape(-1, n).any(axis=0)
        if absent.any():
            raise ValueError(
                f"{name} is missing at row {self._number(int(absent.argmax()))}; give such rows "
                "a label, or leave them out of the fit"
            )
        return keys._replace(labels=np.maximum(keys.labels, 0))

    def _number(self, row: int) -> int:
        return row if self._row_numbers is None else int(self._row_numbers()[row])

    def _name_lone_rows(self, alone: Any, kind: str) -> None:
        if alone.any():
            *fit, row = (int(i) for i in np.unravel_index(alone.argmax(), alone.shape))
            of_fit = f" of fit {', '.join(map(str, fit))}" if fit else ""
            warn_of_lone_rows(kind, f"row {self._number(row)}{of_fit}", int(alone.sum()))


def _broadcast(state: State, X: Array, Y: Array, w: Array | None) -> Problem:
    xp, batch = state.backend.xp, tuple(state.solution.nobs.shape)
    shapes = [tuple(X.shape[:-2]), tuple(Y.shape[:-2]), () if w is None else tuple(w.shape[:-1])]
    try:
        common = common_shape(batch, *shapes)
    except ValueError:
        common = None
    # Many fits of the same rows differ in their penalty, or else they are groups or windows.
    if common != batch or (state.ridge is None and common_shape(*shapes) != batch):
        raise ValueError(_OTHER_ROWS)
    X, Y = (xp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in (X, Y))
    return Problem(X, Y, None if w is None else xp.broadcast_to(w, (*batch, w.shape[-1])), None)


def _applied(backend: Backend, inputs: Any, function: Callable[..., Array]) -> Array:
    xp, ((e, h, room), used, weights, solution, absorbed) = backend.xp, inputs
    roots = row_pass.root_weights(xp, weights, used, e.dtype)
    rank = xp.astype(inference.rank(xp, solution), e.dtype)
    rank = rank if absorbed is None else rank + xp.asarray(absorbed.rank)[..., None]
    values = function(xp, rowwise.RowTerms(e, h, room, roots, inference.sigma(xp, solution), rank))
    failed = solution.status >= int(Status.NONFINITE)
    return inference.blank(
        xp, failed if values.ndim == failed.ndim else failed[..., None, :], values
    )
