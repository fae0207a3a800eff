"""`Robust`: tests and intervals from a sandwich covariance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gramfit._core.records import Array, ArrayLike, Solution
from gramfit._core.seam import Backend
from gramfit._core.stats import inference, tails, wald
from gramfit._core.stats.wald import Covariance
from gramfit._results.contrasts import WaldTest, wald_test
from gramfit._results.display import Part, Summary
from gramfit._results.state import State
from gramfit._results.summary import describe, frame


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
            return backend.stage(function, (self.state.solution, self._covariance, self._df), None)

    @property
    def coef(self) -> Array:
        """The fit's own."""
        return self.state.coef()

    @property
    def df(self) -> Array:
        """The degrees of freedom of the tests and intervals."""
        return self.state.shown(self._df + 0)

    @property
    def stderr(self) -> Array:
        """The coefficients' standard errors."""
        return self.state.shown(self._staged(_errors), 1)

    @property
    def tvalues(self) -> Array:
        """Each coefficient over its standard error."""
        return self.state.shown(self._staged(_tvalues), 1)

    @property
    def pvalues(self) -> Array:
        """Two-sided p-values of `tvalues`."""
        return self.state.shown(self._staged(_pvalues), 1)

    def cov(self) -> Array:
        """The coefficients' covariance: `(..., q, q)` or `(..., q, q, k)`."""
        return self.state.shown(self._staged(_covariance), 2)

    def conf_int(self, level: float = 0.95) -> Array:
        """Confidence intervals: `coef`'s shape with a last axis of (lower, upper)."""
        state = self.state
        with state.backend.scope():
            return state.interval(state.solution.coef, self._staged(_errors), self._df, level)

    def test(self, R: ArrayLike | str, value: ArrayLike = 0) -> WaldTest:
        """`Fit.test`, under these errors."""
        return wald_test(self.state, R, value, self._covariance, self._df)

    def table(self) -> Any:
        """Estimates, errors, t and p, as a pandas data frame."""
        return frame(self.state, self)

    def summary(self) -> Summary:
        """A report to print, which a notebook shows as HTML."""
        state = self.state
        counts = [(title, state.each_response(count)) for title, count in self._counts]
        parts = describe(state, self, notes=self._notes, df=self.df, counts=counts)
        return Summary.of([*self._heading, f"Standard errors: {self.kind}", *parts])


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
