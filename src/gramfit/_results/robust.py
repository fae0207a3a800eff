"""`Robust`: tests and intervals from a sandwich covariance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit._backends.named import host
from gramfit._core.records import Array
from gramfit._core.stats import inference, rowwise
from gramfit._results.display import Part, Summary
from gramfit._results.state import State
from gramfit._results.summary import describe, frame


@dataclass(frozen=True, eq=False, repr=False)
class Robust:
    """A fit's coefficients with robust errors. Shapes are those of `Fit`.

    >>> from gramfit import ols
    >>> X, y = [0, 1, 2, 3, 4, 5], [1.1, 2.9, 4.9, 7.1, 9.4, 10.6]
    >>> robust = ols(X, y).diagnose(X, y).robust(cluster=list("aabbcc"))
    >>> robust.stderr.shape, int(robust.df)
    ((2,), 2)
    """

    kind: str
    state: State
    _heading: Sequence[Part]
    _correlated: Array  # (..., k, q, q): the covariance over the products of `_units`
    _units: Array  # (..., q, k)
    _df: Array  # (..., k)

    def __repr__(self) -> str:
        return self.summary()

    def _shown(self, function: Callable[[Any], Array], axes: int) -> Array:
        backend = self.state.backend
        with backend.scope():
            return self.state.shown(function(backend.xp), axes)

    def _errors(self, xp: Any) -> Array:
        return xp.sqrt(xp.linalg.diagonal(self._correlated)).mT * self._units

    def _t(self, xp: Any) -> Array:
        return inference.tvalues(xp, self.state.solution, self._errors(xp))

    @property
    def coef(self) -> Array:
        return self.state.coef()

    @property
    def df(self) -> Array:
        """The degrees of freedom of the tests and intervals."""
        return self.state.shown(self._df)

    @property
    def stderr(self) -> Array:
        return self._shown(lambda xp: self._errors(xp), 1)

    @property
    def tvalues(self) -> Array:
        return self._shown(lambda xp: self._t(xp), 1)

    @property
    def pvalues(self) -> Array:
        backend, df = self.state.backend, self._df[..., None, :]
        return self._shown(lambda xp: inference.two_sided_p(backend, self._t(xp), df), 1)

    def cov(self) -> Array:
        def covariance(xp: Any) -> Array:
            units = self._units
            return (
                xp.moveaxis(self._correlated, -3, -1) * units[..., None, :] * units[..., None, :, :]
            )

        return self._shown(covariance, 2)

    def conf_int(self, level: float = 0.95) -> Array:
        backend = self.state.backend
        with backend.scope():
            errors = self._errors(backend.xp)
            return self.state.interval(self.state.solution.coef, errors, self._df, level)

    def table(self) -> Any:
        """Estimates, errors, t and p, as a pandas data frame."""
        return frame(self.state, self)

    def summary(self) -> Summary:
        parts = describe(self.state, self, df=self.df)
        return Summary.of([*self._heading, f"Standard errors: {self.kind}", *parts])


def sandwich(
    state: State, X: Array, w: Array, e: Array, kind: str, cluster: Any, heading: Sequence[Part]
) -> Robust:
    """From residuals `e` that are weighted, and inflated by leverage if `kind` asks for it."""
    solution, xp = state.solution, state.backend.xp
    pull, lengths = rowwise.influence(xp, solution, X, w)
    size: Array = solution.residual
    size = xp.where(size == 0, xp.ones_like(size), size)[..., None, :]
    e, df = e / size, inference.df_resid(xp, state.within)
    n, spare = xp.astype(solution.nobs[..., None], e.dtype), xp.astype(df, e.dtype)
    # One response at a time, so that memory stays near the size of X.
    scores = (pull * e[..., j : j + 1] for j in range(e.shape[-1]))
    factor = n / spare if kind == "HC1" else xp.ones_like(spare)
    if cluster is not None:
        order, ends = _sort_clusters(state, cluster, X.shape[-2])
        scores = (rowwise.cluster_totals(xp, score, order, ends) for score in scores)
        sizes = rowwise.cluster_totals(xp, xp.astype(w > 0, order.dtype), order, ends)
        df = xp.zeros_like(df) + xp.astype(xp.count_nonzero(sizes, axis=-2), df.dtype) - 1
        factor = (n - 1) / spare if kind == "HC1" else factor
        factor = factor * (1 + 1 / xp.astype(df, e.dtype))
        kind = f"clustered ({kind})"
    meat = xp.stack([score.mT @ score for score in scores], axis=-3)
    factor = inference.blank(xp, (spare == 0) | (df <= 0), factor)
    units = inference.blank(xp, solution.aliased[..., None], lengths * size)
    return Robust(kind, state, heading, meat * factor[..., None, None], units, df)


def as_labels(cluster: Any) -> Any:
    """As objects if a list holds text, lest NumPy turn its NaN into the word "nan"."""
    labels = host(cluster)
    is_text = labels.dtype.kind == "U" and isinstance(cluster, list | tuple)
    return np.array(cluster, dtype=object) if is_text else labels


def _sort_clusters(state: State, cluster: Any, n: int) -> tuple[Array, Array]:
    labels = as_labels(cluster)
    if labels.shape != (n,):
        raise ValueError(
            f"cluster must hold one label for each of the {n} rows, not {labels.shape}"
        )
    try:
        # NaN and NaT differ from themselves, and None and NA fail to compare.
        if (labels != labels).any():
            raise TypeError
        order = np.argsort(labels, kind="stable")
    except TypeError:
        raise ValueError("cluster has missing labels, or mixes text and numbers") from None
    ordered = labels[order]
    ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))
    if len(ends) < 2:
        raise ValueError("clustered errors need at least two clusters")
    backend = state.backend
    device = backend.device(state.solution.coef)
    order, ends = (backend.xp.asarray(a, device=device) for a in (order, ends))
    return order, ends
