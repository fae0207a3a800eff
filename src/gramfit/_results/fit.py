"""`Fit`: a solution, and its statistics on demand."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from gramfit._backends import plain_coef, trees
from gramfit._core.records import Array, Solution, Status
from gramfit._core.seam import Backend
from gramfit._core.stats import inference, rowwise
from gramfit._core.stored import reduced, restored
from gramfit._inputs.arrays import as_floats
from gramfit._results import rows
from gramfit._results.diagnostics import Diagnostics
from gramfit._results.display import Summary
from gramfit._results.state import Layout, State
from gramfit._results.summary import describe, frame

__all__ = ["Fit", "Layout"]

_TRACED = ("solution", "absorbed", "ridge", "penalty")  # the rest of a state is static
_ONE = Layout.ONE  # looking a member up would be a tenth of the cost of `coef`


@trees.compilable_members
class Fit:
    """The result of one fit or of many. It is immutable, holds no rows, and is a JAX pytree.

    With leading axes `...`, `q` coefficients (intercept first) and `k` responses, per-coefficient
    values are `(..., q)` or `(..., q, k)`, and the others `(...)` or `(..., k)`.

    >>> from gramfit import ols
    >>> fit = ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
    >>> fit.stderr.round(3).tolist(), fit.predict([10]).round(3).tolist()
    ([0.118, 0.063], [21.0])
    """

    __module__ = "gramfit"
    __slots__ = ("_fields",)
    _fields: tuple[Any, ...]  # the first few of `state`: a plain tuple is quicker to make

    def __init__(self, *fields: Any, **named: Any) -> None:
        """Takes the fields of a `State`. Fits are made by `ols` and its kin."""
        _set_fields(self, State(*fields, **named) if named else fields)
        trees.register()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self, self.state)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        Fit.__init__(self, *restored(pickled))

    def __repr__(self) -> str:
        if not hasattr(self.state.solution.coef, "mT"):  # a pytree's leaves may be placeholders
            return f"Fit({self.state.solution})"
        return f"Fit(coef={self.coef}, status={self.status})"

    @property
    def state(self) -> State:
        """The record behind the statistics. Its fields may change between releases."""
        return State(*self._fields)

    @property
    def coef(self) -> Array:
        """The coefficients, intercept first; NaN for an aliased column."""
        fields = self._fields
        if fields[1] is _ONE and fields[2] == 64 and (coef := plain_coef(fields[0])) is not None:
            return coef
        return self.state.coef()

    @property
    def groups(self) -> Any:
        """The sorted distinct keys of a grouped fit, else None."""
        return self.state.groups

    @property
    def status(self) -> Array:
        """Integers to compare with `Status`."""
        return self.state.shown(self.state.solution.status + 0)

    @property
    def stderr(self) -> Array:
        """The coefficients' standard errors."""
        return self.state.statistic(inference.stderr, 1)

    @property
    def tvalues(self) -> Array:
        """Each coefficient over its standard error."""
        return self.state.statistic(inference.tvalues, 1)

    @property
    def pvalues(self) -> Array:
        """Two-sided p-values of `tvalues`."""
        state = self.state
        with state.backend.scope():
            return state.shown(inference.pvalues(state.backend, state.within), 1)

    @property
    def rss(self) -> Array:
        """The weighted residual sum of squares, without the ridge penalty."""
        return self.state.statistic(inference.rss)

    @property
    def sigma(self) -> Array:
        """The residual standard deviation; NaN with no degrees of freedom."""
        return self.state.statistic(inference.sigma)

    @property
    def r2(self) -> Array:
        """R²: uncentred without an intercept, and NaN for a constant response."""
        return self.state.overall(inference.r2)

    @property
    def adj_r2(self) -> Array:
        """R² adjusted for the degrees of freedom."""
        return self.state.overall(inference.adj_r2)

    @property
    def within_r2(self) -> Array:
        """The share that X explains of what absorbed effects leave; `r2` if there are none."""
        return self.state.statistic(inference.r2)

    @property
    def fvalue(self) -> Array:
        """F for the hypothesis that all coefficients but the intercept are zero."""
        return self.state.statistic(inference.fvalue)

    @property
    def f_pvalue(self) -> Array:
        """The p-value of `fvalue`."""
        return self.state.f_pvalue()

    @property
    def loglik(self) -> Array:
        """The Gaussian log-likelihood. Having no rows, it omits the weights' constant ½Σ log w."""
        return self.state.overall(inference.loglik)

    @property
    def aic(self) -> Array:
        """Akaike's criterion, counting σ as a parameter as R does."""
        return self.state.overall(inference.aic_penalty) - 2 * self.loglik

    @property
    def bic(self) -> Array:
        """Schwarz's criterion, counting σ as a parameter as R does."""
        return self.state.overall(inference.bic_penalty) - 2 * self.loglik

    @property
    def nobs(self) -> Array:
        """The number of rows of positive weight."""
        return self.state.each_response(self.state.solution.nobs)

    @property
    def rank(self) -> Array:
        """The number of coefficients that are not aliased."""
        return self.state.statistic(inference.rank)

    @property
    def df_resid(self) -> Array:
        """`nobs - rank`, less the degrees of freedom of any absorbed effects."""
        return self.state.statistic(inference.df_resid)

    @property
    def cond(self) -> Array:
        """The kept columns' condition number: scaled, and centred if there is an intercept."""
        state = self.state
        with state.backend.scope():
            return state.each_response(state.backend.stage(_condition, state.solution, None))

    def cov(self) -> Array:
        """σ²(XᵀWX + ridge)⁻¹: `(..., q, q)` or `(..., q, q, k)`."""
        return self.state.statistic(inference.covariance, 2)

    def conf_int(self, level: float = 0.95) -> Array:
        """Confidence intervals: `coef`'s shape with a last axis of (lower, upper)."""
        state = self.state
        with state.backend.scope():
            errors = inference.stderr(state.backend.xp, state.within)
            return state.interval(state.solution.coef, errors, None, level)

    def predict(
        self, X: Any, *, interval: str | None = None, level: float = 0.95, weights: Any = None
    ) -> Array:
        """Fitted values for the rows of X, `(..., n, p)`. Aliased columns count for nothing.

        `interval="confidence"` (for the mean) or `"prediction"` (for a new observation, of weight
        1 unless `weights` says otherwise) adds a last axis of (fitted, lower, upper).
        """
        if interval not in (None, "confidence", "prediction"):
            raise ValueError(f'interval must be "confidence" or "prediction", not {interval!r}')
        state = rows.beside(self.state, X)
        backend, solution = state.backend, state.within
        xp, X = backend.xp, rows.design(state, X)
        with backend.scope():
            fitted = inference.predict(xp, solution, X)
            if interval is None:
                return state.shown(fitted, 1)
            noise = None
            if interval == "prediction":
                noise = 1 / xp.sqrt(rows.weights(state, weights, X))
            errors = rowwise.prediction_error(xp, solution, X, noise)
            ends = state.interval(fitted, errors, None, level)
            return xp.concat([state.shown(fitted, 1)[..., None], ends], axis=-1)

    def estimable(self, X: Any) -> Array:
        """For each of `predict`'s values: False if it depends on which columns were aliased."""
        state = self.state
        backend, solution = state.backend, state.solution
        xp, given = backend.xp, as_floats(backend, solution.coef, X, "X")
        limits = state.limits(xp.finfo(given.dtype).bits)
        with backend.scope():
            sound = rowwise.estimable(xp, solution, rows.design(state, given), limits)[..., None]
            return state.shown(sound & (solution.status[..., None, :] < int(Status.NONFINITE)), 1)

    def diagnose(self, X: Any, y: Any, *, weights: Any = None) -> Diagnostics:
        """Residuals, leverage, leave-one-out error and robust errors, from the rows of the fit."""
        diagnostics = Diagnostics(self.state, X, y, weights)
        diagnostics.require_own_rows()
        return diagnostics

    def summary(self, names: Sequence[str] | None = None) -> Summary:
        """A report to print, which a notebook shows as HTML. `names` are those of X's columns."""
        return Summary.of(describe(self.state, self, names))

    def table(self, names: Sequence[str] | None = None) -> Any:
        """Estimates, standard errors, t and p, as a pandas data frame."""
        return frame(self.state, self, names)


def _condition(backend: Backend, solution: Solution, _: None) -> Array:
    return inference.condition(backend, solution)


def _flatten(fit: Fit) -> tuple[list[Any], tuple[Any, ...]]:
    """The groups' keys may be text, so they are static: as bytes, which compare and hash."""
    state = fit.state
    groups = None if state.groups is None else pickle.dumps(state.groups)
    static = state._replace(groups=groups, **dict.fromkeys(_TRACED))
    return [getattr(state, name) for name in _TRACED], tuple(static)


def _unflatten(static: tuple[Any, ...], children: Sequence[Any]) -> Fit:
    state = State(*static)._replace(**dict(zip(_TRACED, children, strict=True)))
    fit = object.__new__(Fit)  # `torch.compile` traces this, and cannot follow `__init__`
    groups = state.groups and pickle.loads(state.groups)
    object.__setattr__(fit, "_fields", tuple(state._replace(groups=groups)))
    return fit


_set_fields = vars(Fit)["_fields"].__set__  # past `__setattr__`, which refuses
trees.declare(Fit, _flatten, _unflatten)
