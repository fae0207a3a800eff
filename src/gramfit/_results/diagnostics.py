"""`Diagnostics`: what a fit can say once it is shown its rows again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from gramfit._core.records import Array
from gramfit._core.stats import inference, rowwise
from gramfit._results import rows
from gramfit._results.display import Part
from gramfit._results.robust import Robust, sandwich
from gramfit._results.state import State

_OTHER_ROWS = (
    "these are not the rows that were fitted; pass the same X, y and weights as to ols. "
    "For new rows use predict, and for one group or window fit it alone"
)


class Diagnostics:
    """Row-by-row statistics, from `Fit.diagnose`. Values are `(..., n)` or `(..., n, k)`, like y.

    A row with a NaN or a zero weight counts for nothing, and has no leverage.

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
        heading: Sequence[Part] = (),
        factors: Sequence[Array] = (),
    ) -> None:
        """`heading` opens a robust summary. `factors` are the codes of absorbed effects."""
        self.state, self._solution = state, state.within
        self._heading, self._factors = heading, factors
        self._given = X = rows.design(state, X)
        Y, w = rows.responses(state, y, X), rows.weights(state, weights, X)
        batch = np.broadcast_shapes(*(a.shape[:-2] for a in (X, Y, w)))
        if batch != tuple(state.solution.nobs.shape):
            raise ValueError(_OTHER_ROWS)
        with self._working() as xp:
            lost = xp.any(xp.isnan(X), axis=-1, keepdims=True) | xp.isnan(w)
            lost = lost | xp.all(xp.isnan(Y), axis=-1, keepdims=True) | (w == 0)
            self._used = ~lost
            self._w = xp.where(lost, xp.zeros_like(w), w)
            self._residuals = e = rowwise.residuals(self._solution, X, Y)
            self._weighted = xp.where(lost, xp.zeros_like(e), e * xp.sqrt(self._w))

    @contextmanager
    def _working(self) -> Iterator[Any]:
        backend = self.state.backend
        with backend.scope():
            yield backend.xp

    @property
    def used(self) -> Array:
        """Whether each row counts: it has a positive weight and no NaN."""
        with self._working() as xp:
            return self.state.shown(self._used | xp.zeros_like(self._residuals, dtype=xp.bool), 1)

    def require_own_rows(self) -> None:
        """Other rows, or forgotten weights, would give plausible nonsense."""
        if self.state.backend.concrete(self._weighted):
            with self._working() as xp:
                if self._differs(xp):
                    raise ValueError(_OTHER_ROWS)

    def _differs(self, xp: Any) -> bool:
        solution, limits = self.state.solution, self.state.limits()
        count = xp.count_nonzero(self._used[..., 0], axis=-1)
        gap = xp.abs(inference.row_norms(xp, self._weighted.mT) - solution.residual)
        # Residuals in the working precision are good to a share of the terms that make them.
        slopes = solution.coef[..., int(inference.has_intercept(solution)) :, :]
        terms = xp.abs(self._X - solution.origin[..., None, :]) @ xp.abs(slopes)
        terms = (terms + xp.abs(solution.level[..., None, :])) * xp.sqrt(self._w)
        rounding = limits.fast_noise * inference.row_norms(xp, terms.mT)
        residual: Array = solution.residual
        off = gap > limits.statistics * residual + rounding
        wrong_count = (count != solution.nobs)[..., None] & xp.isfinite(solution.residual)
        return bool(xp.any(off | wrong_count))

    @cached_property
    def _X(self) -> Array:
        """With harmless values in the rows that count for nothing."""
        origin = self._solution.origin[..., None, :]
        return self.state.backend.xp.where(self._used, self._given, origin)

    @cached_property
    def _leverage(self) -> Array:
        with self._working() as xp:
            return rowwise.leverage(xp, self._solution, self._X, self._w, self.state.limits())

    def _standardized(self, xp: Any) -> Array:
        scaled = self._weighted / inference.sigma(xp, self._solution)[..., None, :]
        return inference.blank(xp, ~self._used, rowwise.inflate(xp, scaled, self._leverage, 0.5))

    @property
    def fitted(self) -> Array:
        with self._working() as xp:
            return self.state.shown(inference.predict(xp, self._solution, self._given), 1)

    @property
    def residuals(self) -> Array:
        """`y - fitted`, unweighted."""
        return self.state.shown(self._residuals * 1, 1)  # a copy, which the caller may change

    @property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix."""
        with self._working() as xp:
            return self.state.shown(self._leverage + xp.zeros_like(self._residuals), 1)

    @property
    def std_residuals(self) -> Array:
        """Each residual over its own standard deviation, as R's `rstandard`."""
        with self._working() as xp:
            return self.state.shown(self._standardized(xp), 1)

    @property
    def cooks_distance(self) -> Array:
        with self._working() as xp:
            h = self._leverage
            rank = xp.astype(inference.rank(xp, self._solution), h.dtype)[..., None, :]
            distance = rowwise.inflate(xp, xp.square(self._standardized(xp)) * h, h, 1) / rank
            return self.state.shown(distance, 1)

    @property
    def loo_residuals(self) -> Array:
        """Each row's error when it is left out of the fit; NaN where its leverage is 1."""
        with self._working() as xp:
            return self.state.shown(rowwise.inflate(xp, self._residuals, self._leverage, 1), 1)

    @property
    def loo_mse(self) -> Array:
        """The weighted mean square of `loo_residuals`: `(...)` or `(..., k)`."""
        with self._working() as xp:
            errors = rowwise.inflate(xp, self._weighted, self._leverage, 1)
            return self.state.shown(xp.sum(errors * errors, axis=-2) / xp.sum(self._w, axis=-2))

    def robust(self, kind: str | None = None, *, cluster: Any = None) -> Robust:
        """Sandwich errors, as R's `vcovHC` and `vcovCL`.

        `kind` is "HC0" to "HC3" (the default). With `cluster`, `(n,)` labels of any type, it is
        "HC0" or "HC1" (the default), and tests have one degree of freedom less than the clusters.
        """
        kinds = ("HC0", "HC1", "HC2", "HC3") if cluster is None else ("HC0", "HC1")
        kind = kinds[-1] if kind is None else kind
        if not isinstance(kind, str) or kind not in kinds:
            clustered = "" if cluster is None else " with clusters"
            raise ValueError(f"kind must be one of {', '.join(kinds)}{clustered}, not {kind!r}")
        with self._working() as xp:
            e = self._weighted
            if kind in ("HC2", "HC3"):
                e = rowwise.inflate(xp, e, self._leverage, 0.5 if kind == "HC2" else 1)
            return sandwich(self.state, self._X, self._w, e, kind, cluster, self._heading)
