"""Seeded fits of every shape, layout, dtype and option that the kernels take, beside NumPy's QR."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.testing import assert_allclose

import gramfit as gf
from tests.libraries import host
from tests.promise import design

DTYPES = [*["float64"] * 4, "float32", "float32", "float16", "int64", "int32", "uint16", "int8"]
# Around the tiles, the teams and the panels.
COLUMNS = [1, 2, 3, 5, 6, 7, 14, 15, 22, 30, 38, 39, 62, 70, 71, 101, 128, 134, 135, 190, 257, 700]


class Drawn(NamedTuple):
    X: Any
    Y: Any
    weights: Any
    ridge: float
    intercept: bool

    def check(self, put):
        """`put` moves an array to the device."""
        X, Y, weights = (a if a is None else put(a) for a in self[:3])
        with warnings.catch_warnings(action="error"):
            fit = gf.ols(X, Y, weights=weights, ridge=self.ridge, intercept=self.intercept)
            coef = host(gf.solve(X, Y, weights=weights, ridge=self.ridge))
        digits = 1e-9 if coef.dtype == np.float64 else 1e-6
        for i in {0, len(coef) // 2, len(coef) - 1}:
            want, sigma, stderr = self.by_qr(i, self.intercept)
            assert_allclose(host(fit.coef)[i], want, digits, digits * np.abs(want).max())
            want = self.by_qr(i, False)[0]
            assert_allclose(coef[i], want, digits, digits * np.abs(want).max())
            if not self.ridge:
                assert_allclose(host(fit.sigma)[i], sigma, 100 * digits)
                assert_allclose(host(fit.stderr)[i], stderr, 100 * digits)

    def by_qr(self, i, intercept):
        w = np.ones(self.X.shape[1]) if self.weights is None else self.weights[i].astype(float)
        rows, roots = w > 0, np.sqrt(w[w > 0])[:, None]
        D, Y = design(self.X[i][rows].astype(float), intercept) * roots, self.Y[i][rows] * roots
        prior = self.ridge**0.5 * np.eye(D.shape[1])[int(intercept) :]
        Q, R = np.linalg.qr(np.vstack([D, prior]))
        coef = np.linalg.solve(R, Q[: len(D)].T @ Y)
        sigma = np.linalg.norm(Y - D @ coef, axis=0) / np.sqrt(len(D) - len(R))
        return coef, sigma, np.linalg.norm(np.linalg.inv(R), axis=1)[:, None] * sigma


def drawn(seed, cells, widest):
    """With at most about so many `cells` in X."""
    rng = np.random.default_rng(seed)
    p, k = rng.choice([p for p in COLUMNS if p <= widest]), rng.choice([1, 1, 1, 2, 9, 45, 150])
    fewest = 2 * p + 20
    n = int(fewest * max(1, cells / fewest / (p + k)) ** rng.random())
    fits = int(max(1, cells / n / (p + k)) ** rng.choice([0, 0.3, 1]))
    X = 8 * rng.normal(size=(fits, n, p))
    X += rng.choice([0, 0, 2]) * X[..., :1] + rng.choice([0, 30])
    intercept = bool(rng.integers(2))
    if not intercept and rng.random() < 0.4:
        X[..., rng.integers(p)] = 3
    X = np.abs(X) if (dtype := rng.choice(DTYPES)) == "uint16" else X
    X = X.clip(-127, 127).astype(dtype)
    Y = X @ rng.normal(size=(p, k)) + rng.choice([1e-3, 10]) * rng.normal(size=(fits, n, k))
    Y = Y.astype(rng.choice(["float64", "float64", "float32"]))
    weights = None
    if rng.random() < 0.4:
        weights = (0.1 + rng.random((fits, n))).astype(rng.choice(["float64", "float32"]))
        weights[:, ::7], Y[:, ::7] = 0, np.nan
    if rng.random() < 0.4:
        X, Y = (np.ascontiguousarray(a.mT).mT for a in (X, Y))
    return Drawn(X, Y, weights, float(rng.choice([0, 0, 0, 50])), intercept)


def last_columns(X):
    """Values for the last column of small integers, with the status of `ols` in a graph."""
    plain = X[:, -1].copy()
    yield plain, gf.Status.OK
    yield X[:, 0] + 1e-3 * plain, gf.Status.OK
    yield X[:, 0] + 2.0**-22 * plain, gf.Status.OK
    yield 0 * plain, gf.Status.RANK_DEFICIENT
    yield X[:, 0] - 2 * X[:, 1], gf.Status.RANK_DEFICIENT
    yield X[:, 0] / 4 + X[:, 1], gf.Status.ILL_CONDITIONED
    yield np.where(np.arange(len(X)) == 17, np.nan, plain), gf.Status.NONFINITE
    yield plain, gf.Status.OK


def assert_shortest(coef, X, y, status):
    """`solve` in a graph has no status, so it is NaN where it cannot give the minimum norm."""
    if status >= gf.Status.ILL_CONDITIONED:
        assert np.isnan(coef).all()
    else:
        want = np.linalg.lstsq(X, y, 1e-12)[0]
        assert_allclose(coef, want, atol=1e-6 * np.abs(want).max())
