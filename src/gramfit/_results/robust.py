"""`Robust`: tests and intervals from a sandwich covariance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit._backends.named import host
from gramfit._backends.public_types import ArrayLike, ResultArray
from gramfit._core.records import Array, Solution
from gramfit._core.seam import Backend
from gramfit._core.stats import inference, tails, wald
from gramfit._core.stats.sandwich import Sandwich
from gramfit._core.stats.wald import Covariance
from gramfit._inputs.labels import listed
from gramfit._results.contrasts import WaldTest, wald_test, warn_of_rounding
from gramfit._results.display import Part, Summary
from gramfit._results.estimators import Estimator, small_sample
from gramfit._results.faults import warn
from gramfit._results.state import State
from gramfit._results.summary import coefficient_names, describe, frame


@dataclass(frozen=True, eq=False, repr=False)
class Robust:
    """A fit's coefficients with robust errors, from `robust`. Shapes are those of `Fit`.

    Examples
    --------
    >>> from gramfit import ols
    >>> X, y = [0, 1, 2, 3, 4, 5], [1.1, 2.9, 4.9, 7.1, 9.4, 10.6]
    >>> robust = ols(X, y).diagnose(X, y).robust(cluster=list("aabbcc"))
    >>> robust.stderr.shape, int(robust.df)
    ((2,), 2)
    """

    kind: str
    state: State
    _solution: Solution  # with the root that the covariance is for
    _covariance: Covariance
    _df: Array  # (..., k)
    _heading: Sequence[Part] = ()
    _notes: Sequence[str] = ()
    _counts: Sequence[tuple[str, Array]] = ()  # of clusters or times, each (...) with its title

    def __repr__(self) -> str:
        return self.summary()

    def _staged(self, function: Callable[..., Array]) -> Array:
        backend = self.state.backend
        with backend.scope():
            return backend.stage(function, (self._solution, self._covariance, self._df), None)

    @property
    def coef(self) -> ResultArray:
        """The fit's own."""
        return self.state.coef()

    @property
    def df(self) -> ResultArray:
        """The degrees of freedom of the tests and intervals."""
        return self.state.shown(self._df + 0)

    @property
    def stderr(self) -> ResultArray:
        """The coefficients' standard errors."""
        return self.state.shown(self._staged(_errors), 1)

    @property
    def tvalues(self) -> ResultArray:
        """Each coefficient over its standard error."""
        return self.state.shown(self._staged(_tvalues), 1)

    @property
    def pvalues(self) -> ResultArray:
        """Two-sided p-values of `tvalues`."""
        return self.state.shown(self._staged(_pvalues), 1)

    def cov(self) -> ResultArray:
        """The coefficients' covariance: `(..., q, q)` or `(..., q, q, k)`."""
        return self.state.shown(self._staged(_covariance), 2)

    def conf_int(self, level: float = 0.95) -> ResultArray:
        """Confidence intervals: `coef`'s shape with a last axis of (lower, upper)."""
        state = self.state
        with state.backend.scope():
            return state.interval(state.solution.coef, self._staged(_errors), self._df, level)

    def test(self, R: ArrayLike | str, value: ArrayLike = 0) -> WaldTest:
        """`Fit.test`, under these errors."""
        return wald_test(self.state, R, value, (self._solution, self._covariance, self._df))

    def table(self) -> Any:
        """Estimates, errors, t and p, as a pandas data frame."""
        return frame(self.state, self)

    def summary(self) -> Summary:
        """A report to print, which a notebook shows as HTML."""
        state = self.state
        counts = [(title, state.each_response(count)) for title, count in self._counts]
        parts = describe(state, self, notes=self._notes, df=self.df, counts=counts)
        return Summary.of([*self._heading, f"Standard errors: {self.kind}", *parts])


def finished(
    state: State,
    estimator: Estimator,
    found: Sandwich,
    report: tuple[Sequence[Part], Sequence[str]],
    spared: Array | None = None,
) -> Robust:
    """With the small-sample rule applied. `report` is a summary's heading and its notes."""
    backend, solution = state.backend, found.beside(state.solution)
    xp = backend.xp
    with backend.scope():
        factor, df = small_sample(state, estimator, found.counts, spared)
        if found.alone is not None:
            factor = inference.blank(xp, xp.any(found.alone, axis=-1, keepdims=True), factor)
        covariance = found.covariance._replace(scale=found.covariance.scale * xp.sqrt(factor))
        counts = list(zip(estimator.counted, found.counts, strict=False))
        two = len(estimator.counted) > 1
        if (two or covariance.floor is not None) and backend.concrete(covariance.meat):
            _warn_of_lost_errors(state, (solution, covariance, df), two)
    return Robust(estimator.title, state, solution, covariance, df, *report, counts)


def _warn_of_lost_errors(
    state: State, inputs: tuple[Solution, Covariance, Array], two: bool
) -> None:
    backend, (solution, covariance, df) = state.backend, inputs
    xp = backend.xp
    expected = xp.isfinite(covariance.scale * solution.residual)[..., None, :]
    expected = expected & xp.all(xp.isfinite(solution.root), axis=-1, keepdims=True)
    lost = xp.isnan(backend.stage(_errors, inputs, None)) & expected & ~solution.aliased[..., None]
    if not xp.any(lost):
        return
    signed = solution, covariance._replace(floor=None), df
    negative = lost & xp.isnan(backend.stage(_errors, signed, None)) & two
    if xp.any(negative):
        warn(
            "the two-way covariance has a negative variance, as can happen with few clusters, "
            "and that error is NaN; cluster one way"
        )
    if len(at := np.unique(np.nonzero(host(lost & ~negative))[-2])):
        names = coefficient_names(state)
        warn_of_rounding(listed([names[j] for j in at]))


def warn_of_lone_rows(kind: str, place: str, count: int) -> None:
    others = f", as have {count - 1:,} more" * (count > 1)
    warn(
        f"{kind} errors are NaN: {place} has leverage 1{others}, as when a level has one row; "
        "use HC1, or leave such rows out"
    )


def _errors(backend: Backend, inputs: tuple[Solution, Covariance, Array], _: None) -> Array:
    xp, (solution, covariance, _df) = backend.xp, inputs
    errors = wald.errors(xp, inference.coef_root(solution, xp), covariance)
    return inference.blank(xp, solution.aliased[..., None], errors)


def _tvalues(backend: Backend, inputs: tuple[Solution, Covariance, Array], _: None) -> Array:
    return inference.tvalues(backend.xp, inputs[0], _errors(backend, inputs, None))


def _pvalues(backend: Backend, inputs: tuple[Solution, Covariance, Array], _: None) -> Array:
    return tails.two_sided_p(backend, _tvalues(backend, inputs, None), inputs[2][..., None, :])


def _covariance(backend: Backend, inputs: tuple[Solution, Covariance, Array], _: None) -> Array:
    xp, (solution, covariance, _df) = backend.xp, inputs
    absent = solution.aliased[..., None] | solution.aliased[..., None, :]
    matrix = wald.matrix(xp, inference.coef_root(solution, xp), covariance)
    return inference.blank(xp, absent[..., None], matrix)
