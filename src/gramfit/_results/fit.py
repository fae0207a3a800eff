"""`Fit`: a solution, and its statistics on demand."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from gramfit._backends import backend_of, plain_coef, trees
from gramfit._core.records import Array, Limits, Solution, Status
from gramfit._core.seam import Backend, each
from gramfit._core.solve import tolerances
from gramfit._core.stats import inference, rowwise, tails
from gramfit._inputs.arrays import as_floats
from gramfit._results.diagnostics import Diagnostics
from gramfit._results.display import Summary
from gramfit._results.summary import describe, frame


class Layout(Enum):
    """How a solution's axes map to the caller's."""

    ONE = 0  # y had no responses axis
    SHARED = 1  # the responses share one design
    SEPARATE = 2  # each response is its own fit, along the last batch axis


_ONE = Layout.ONE  # looking a member up would be a tenth of the cost of `coef`


class Fit:
    """The result of one fit or of many. It is immutable, holds no rows, and is a JAX pytree.

    With leading axes `...`, `q` coefficients (intercept first) and `k` responses, per-coefficient
    values are `(..., q)` or `(..., q, k)`, and the others `(...)` or `(..., k)`.

    >>> from gramfit import ols
    >>> fit = ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
    >>> fit.stderr.round(3).tolist(), fit.predict([10]).round(3).tolist()
    ([0.118, 0.063], [21.0])
    """

    __slots__ = ("_state",)
    _state: tuple[Solution, Layout, int, Any]

    def __init__(self, solution: Solution, layout: Layout, bits: int, groups: Any = None) -> None:
        _set_state(self, (solution, layout, bits, groups))
        trees.register()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return Fit, self._state

    def __repr__(self) -> str:
        if not hasattr(self._solution.coef, "mT"):  # a pytree's leaves may be placeholders
            return f"Fit({self._solution})"
        return f"Fit(coef={self.coef}, status={self.status})"

    @property
    def _solution(self) -> Solution:
        return self._state[0]

    @property
    def _backend(self) -> Backend:
        return backend_of(self._state[0].coef)

    def _shown(self, values: Array, axes: int = 0) -> Array:
        """`(..., *axes, k)` values in the caller's layout and dtype."""
        xp, (_, layout, bits, _) = self._backend.xp, self._state
        if bits == 32 and values.dtype == xp.float64:
            values = xp.astype(values, xp.float32)
        if layout is not Layout.SHARED:
            values = values[..., 0]
        if layout is Layout.SEPARATE:
            values = xp.moveaxis(values, -1 - axes, -1)
        return values[()] if values.ndim == 0 else values

    def _statistic(self, function: Callable[[Any, Solution], Array], axes: int = 0) -> Array:
        backend = self._backend
        with backend.scope():
            return self._shown(function(backend.xp, self._solution), axes)

    def _staged(self, function: Callable[[Any, Solution], Array], axes: int = 0) -> Array:
        """`_statistic` of a module's own function, compiled whole where the backend compiles."""
        backend = self._backend
        with backend.scope():
            return self._shown(backend.stage(_applied, self._solution, function), axes)

    def _each_response(self, values: Array) -> Array:
        xp = self._backend.xp
        return self._shown(
            values[..., None] + xp.zeros_like(self._solution.status, dtype=values.dtype)
        )

    @property
    def coef(self) -> Array:
        """The coefficients, intercept first; NaN for an aliased column."""
        solution, layout, bits, _ = self._state
        if layout is _ONE and bits == 64 and (coef := plain_coef(solution)) is not None:
            return coef
        xp = backend_of(solution.coef).xp
        return self._shown(xp.where(solution.aliased[..., None], xp.nan, solution.coef), 1)

    @property
    def groups(self) -> Any:
        """The sorted distinct keys of a grouped fit, else None."""
        return self._state[3]

    @property
    def status(self) -> Array:
        """Integers to compare with `Status`."""
        return self._shown(self._solution.status + 0)

    @property
    def stderr(self) -> Array:
        """The coefficients' standard errors."""
        return self._staged(inference.stderr, 1)

    @property
    def tvalues(self) -> Array:
        """Each coefficient over its standard error."""
        return self._staged(inference.tvalues, 1)

    @property
    def pvalues(self) -> Array:
        """Two-sided p-values of `tvalues`."""
        return self._statistic(lambda _, solution: inference.pvalues(self._backend, solution), 1)

    @property
    def rss(self) -> Array:
        """The weighted residual sum of squares, without the ridge penalty."""
        return self._statistic(lambda xp, solution: xp.square(solution.residual))

    @property
    def sigma(self) -> Array:
        """The residual standard deviation; NaN with no degrees of freedom."""
        return self._staged(inference.sigma)

    @property
    def r2(self) -> Array:
        """R²: uncentred without an intercept, and NaN for a constant response."""
        return self._staged(inference.r2)

    @property
    def adj_r2(self) -> Array:
        """R² adjusted for the degrees of freedom."""
        return self._staged(inference.adj_r2)

    @property
    def fvalue(self) -> Array:
        """F for the hypothesis that all coefficients but the intercept are zero."""
        return self._staged(inference.fvalue)

    @property
    def f_pvalue(self) -> Array:
        """The p-value of `fvalue`."""
        return self._statistic(lambda _, solution: inference.f_pvalue(self._backend, solution))

    @property
    def loglik(self) -> Array:
        """The Gaussian log-likelihood. Having no rows, it omits the weights' constant ½Σ log w."""
        return self._staged(inference.loglik)

    @property
    def aic(self) -> Array:
        """Akaike's criterion, counting σ as a parameter as R does."""
        return self._staged(inference.aic_penalty) - 2 * self.loglik

    @property
    def bic(self) -> Array:
        """Schwarz's criterion, counting σ as a parameter as R does."""
        return self._staged(inference.bic_penalty) - 2 * self.loglik

    @property
    def nobs(self) -> Array:
        """The number of rows of positive weight."""
        return self._each_response(self._solution.nobs)

    @property
    def rank(self) -> Array:
        """The number of coefficients that are not aliased."""
        return self._staged(inference.rank)

    @property
    def df_resid(self) -> Array:
        """`nobs - rank`."""
        return self._staged(inference.df_resid)

    @property
    def cond(self) -> Array:
        """The kept columns' condition number: scaled, and centred if there is an intercept."""
        backend = self._backend
        with backend.scope():
            return self._each_response(backend.stage(_condition, self._solution, None))

    def cov(self) -> Array:
        """σ²(XᵀWX + ridge)⁻¹: `(..., q, q)` or `(..., q, q, k)`."""
        return self._staged(inference.covariance, 2)

    def conf_int(self, level: float = 0.95) -> Array:
        """Confidence intervals: `coef`'s shape with a last axis of (lower, upper)."""
        backend, solution = self._backend, self._solution
        with backend.scope():
            errors = inference.stderr(backend.xp, solution)
            return self._around(solution.coef, errors, None, level)

    def predict(
        self, X: Any, *, interval: str | None = None, level: float = 0.95, weights: Any = None
    ) -> Array:
        """Fitted values for the rows of X, `(..., n, p)`. Aliased columns count for nothing.

        `interval="confidence"` (for the mean) or `"prediction"` (for a new observation, of weight
        1 unless `weights` says otherwise) adds a last axis of (fitted, lower, upper).
        """
        if interval not in (None, "confidence", "prediction"):
            raise ValueError(f'interval must be "confidence" or "prediction", not {interval!r}')
        backend, solution = self._backend, self._solution
        if backend_of(solution.coef, X) is not backend:
            return self._beside(X).predict(X, interval=interval, level=level, weights=weights)
        xp, X = backend.xp, self._rows(X)
        with backend.scope():
            fitted = inference.predict(xp, solution, X)
            if interval is None:
                return self._shown(fitted, 1)
            noise = 1 / xp.sqrt(self._row_weights(weights, X)) if interval == "prediction" else None
            ends = self._around(
                fitted, rowwise.prediction_error(xp, solution, X, noise), None, level
            )
            return xp.concat([self._shown(fitted, 1)[..., None], ends], axis=-1)

    def estimable(self, X: Any) -> Array:
        """For each of `predict`'s values: False if it depends on which columns were aliased."""
        backend, solution = self._backend, self._solution
        xp, given = backend.xp, as_floats(backend, solution.coef, X, "X")
        limits = self._limits(xp.finfo(given.dtype).bits)
        with backend.scope():
            sound = rowwise.estimable(xp, solution, self._rows(given), limits)[..., None]
            return self._shown(sound & (solution.status[..., None, :] < int(Status.NONFINITE)), 1)

    def diagnose(self, X: Any, y: Any, *, weights: Any = None) -> Diagnostics:
        """Residuals, leverage, leave-one-out error and robust errors, from the rows of the fit."""
        diagnostics = Diagnostics(self, X, y, weights)
        diagnostics.require_own_rows()
        return diagnostics

    def summary(self, names: Sequence[str] | None = None) -> Summary:
        """A report to print, which a notebook shows as HTML. `names` are those of X's columns."""
        return Summary.of(describe(self, names))

    def table(self, names: Sequence[str] | None = None) -> Any:
        """Estimates, standard errors, t and p, as a pandas data frame."""
        return frame(self, self, names)

    @property
    def _has_responses(self) -> bool:
        return self._state[1] is not Layout.ONE

    def _limits(self, design_bits: int = 64) -> Limits:
        bits, work = self._state[2], self._backend.xp.finfo(self._solution.coef.dtype).bits
        return tolerances.limits(min(design_bits, bits), bits, work)

    def _around(self, centre: Array, errors: Array, df: Array | None, level: float) -> Array:
        """Student's intervals for `(..., m, k)` values, with a last axis of (lower, upper)."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level}")
        backend, solution = self._backend, self._solution
        df = inference.df_resid(backend.xp, solution) if df is None else df
        t = tails.t_quantile(backend, df, (1 - level) / 2, solution.coef)
        ends = [self._shown(centre + sign * t[..., None, :] * errors, 1) for sign in (-1, 1)]
        return backend.xp.stack(ends, axis=-1)

    def _beside(self, X: Array) -> Fit:
        """This fit, made in NumPy, in X's library and on its device."""
        backend, (solution, layout, bits, groups) = backend_of(X), self._state

        def moved(field: Array) -> Array:
            if field.dtype.kind == "f":
                return as_floats(backend, X, field, "the fit")
            return backend.xp.asarray(field.copy(), device=backend.device(X))

        return Fit(each(moved, solution), layout, bits, groups)

    def _rows(self, X: Any) -> Array:
        """New rows as `(..., n, p)` in the working dtype, aligned with the solution's axes."""
        solution = self._solution
        backend, p = backend_of(solution.coef, X), solution.origin.shape[-1]
        X = as_floats(backend, solution.coef, X, "X")
        shape = tuple(X.shape)
        if X.ndim == 1:
            X = X[:, None]
        if X.ndim == 0 or X.shape[-1] != p:
            raise ValueError(
                f"X has shape {shape}, but the fit has {p} columns; pass (..., n, {p})"
            )
        X = backend.xp.astype(X, solution.coef.dtype, copy=False)
        return X[..., None, :, :] if self._state[1] is Layout.SEPARATE else X

    def _floats(self, value: Any, name: str) -> Array:
        like = self._solution.coef
        backend = backend_of(like, value)
        return backend.xp.astype(as_floats(backend, like, value, name), like.dtype, copy=False)

    def _responses(self, y: Any, X: Array) -> Array:
        """y as `(..., n, k)`, to go with `_rows`."""
        y, n = self._floats(y, "y"), X.shape[-2]
        tail = (n, self.status.shape[-1]) if self._has_responses else (n,)
        if tuple(y.shape[-len(tail) :]) != tail:
            raise ValueError(f"y has shape {tuple(y.shape)}, but it must end in {tail}")
        if self._state[1] is Layout.SHARED:
            return y
        return (y.mT if self._has_responses else y)[..., None]

    def _row_weights(self, weights: Any, X: Array) -> Array:
        """Weights as `(..., n, 1)`, to go with `_rows`."""
        backend, n = self._backend, X.shape[-2]
        if weights is None:
            return backend.xp.ones((n, 1), dtype=X.dtype, device=backend.device(X))
        w = self._floats(weights, "weights")
        if w.ndim == 0 or w.shape[-1] != n:
            raise ValueError(f"weights has shape {tuple(w.shape)}, but X has {n} rows")
        if backend.concrete(w) and bool(backend.xp.any(w < 0)):
            raise ValueError("weights has a negative value; pass numbers that are zero or more")
        return w[..., None, :, None] if self._state[1] is Layout.SEPARATE else w[..., None]


def _applied(backend: Backend, solution: Solution, function: Callable[..., Array]) -> Array:
    return function(backend.xp, solution)


def _condition(backend: Backend, solution: Solution, _: None) -> Array:
    return inference.condition(backend, solution)


def _flatten(fit: Fit) -> tuple[tuple[Solution], tuple[Layout, int, bytes]]:
    """The groups' keys may be text, so they are static: as bytes, which compare and hash."""
    solution, layout, bits, groups = fit._state
    return (solution,), (layout, bits, pickle.dumps(groups))


def _unflatten(static: tuple[Layout, int, bytes], children: Sequence[Solution]) -> Fit:
    return Fit(children[0], static[0], static[1], pickle.loads(static[2]))


_set_state = vars(Fit)["_state"].__set__  # past `__setattr__`, which refuses
trees.declare(Fit, _flatten, _unflatten)
