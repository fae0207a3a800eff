"""For the tests of `grouped` and `rolling`: one fit of many, against exact arithmetic."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gramfit import Status
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from tests import reference
from tests.libraries import host
from tests.promise import FLOAT64, assert_promise, condition, design

quiet = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")


class Results(NamedTuple):
    coef: np.ndarray
    stderr: np.ndarray
    sigma: np.ndarray
    status: np.ndarray
    nobs: np.ndarray

    @classmethod
    def of(cls, fit):
        return cls(*(host(getattr(fit, name)) for name in cls._fields))

    def at(self, *index):
        return Results(*(field[index] for field in self))

    def response(self, j):
        return Results(*(field[..., j] for field in self))

    def undiscounted(self, d):
        """As if the rows of positive weight had these discounts as precisions."""
        d, q = d[d > 0], len(self.coef)
        df = d.sum() ** 2 / (d @ d) - q
        more = np.sqrt(df / (len(d) - q))
        sigma = self.sigma * more * np.sqrt(d @ d / d.sum())
        return self._replace(sigma=sigma, stderr=self.stderr * more, nobs=len(d))


def sample(n, p, k=()):
    rng = np.random.default_rng([n, p])
    X = rng.normal(size=(n, p))
    return X, 1 + X @ rng.normal(size=(p, *k)) + rng.normal(size=(n, *k))


def for_kernel(X, y):
    return prepare(X[None], y[None], intercept=True, detail=Detail.STATISTICS)[:3:2]


def assert_same_bits(got, want):
    for a, b in zip(got, want, strict=True):
        assert_array_equal(a, b)


def assert_exact(got, X, y, weights=None, *, intercept=True, row=FLOAT64):
    """One member keeps the promise on these rows, or is flagged and lies outside it."""
    if got.status != Status.OK and condition(X, weights, intercept) > row.condition:
        return
    assert got.status == Status.OK
    assert got.nobs == (len(y) if weights is None else np.count_nonzero(weights))
    assert got.coef.dtype == row.dtype
    more = {"sigma": got.sigma, "stderr": got.stderr} if got.nobs > len(got.coef) else {}
    assert_promise(got.coef, X, y, weights, intercept=intercept, row=row, **more)


def assert_ridge(got, X, y, weights, ridge, rtol):
    """Ridge is least squares with a row of that weight for each slope."""
    kept, p = weights > 0, X.shape[1]
    D = np.r_[design(X[kept], True), np.eye(p + 1)[1:]]
    want = reference.exact_lstsq(D, np.r_[y[kept], np.zeros(p)], np.r_[weights[kept], [ridge] * p])
    assert (got.status, got.nobs) == (Status.OK, kept.sum())
    assert_allclose(got.coef, want, rtol=rtol, atol=rtol)
