"""Wide and nearly dependent designs, with oracles for the promise's second and third clauses."""

from fractions import Fraction

import numpy as np

_exact = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


def exact_shortest(X, y, weights=None, ridge=0.0, intercept=False):
    """The ridge or minimum-norm coefficients of any design, in rational arithmetic."""
    w = _exact(np.ones(len(X)) if weights is None else weights)
    X, y, w = _exact(X)[w > 0], _exact(y)[w > 0], w[w > 0]
    x_mean, y_mean = (w @ a / w.sum() if intercept else 0 * a[0] for a in (X, y))
    X, y = X - x_mean, y - y_mean
    if ridge:
        K = w[:, None] * (X @ X.T) + np.diag(_exact(np.full(len(X), ridge)))
        slopes = X.T @ _any_solution(K, w * y)
    elif len(X) <= X.shape[1]:
        K = X @ X.T
        slopes = X.T @ _any_solution(K * w @ K, K @ (w * y))
    else:
        G = X.T * w @ X
        slopes = G @ _any_solution(G @ G, X.T @ (w * y))
    return np.array([y_mean - x_mean @ slopes] * intercept + list(slopes), dtype=float)


def _any_solution(A, b):
    """Of a consistent system whose matrix is semidefinite up to the scales of its rows."""
    A = np.column_stack([A, b])
    for i in range(len(A)):
        if A[i, i]:
            row = A[i] / A[i, i]
            A -= A[:, i, None] * row
            A[i] = row
    return A[:, -1]


def relative_error(got, want):
    size = np.abs(want).max()
    return np.linalg.norm((got - want) / size) / np.linalg.norm(want / size)


def share_of_svd_bound(X, y, coef):
    """The residual of `coef` over the most that the third clause allows."""
    eps, c = np.finfo(X.dtype).eps, 1e-7 if X.dtype == np.float64 else 1e-4
    X, y = X.astype(float), y.astype(float)
    x, _, _, s = np.linalg.lstsq(X, y, rcond=eps * max(X.shape))
    norm = np.linalg.norm
    allowed = 1.5 * norm(X @ x - y) + 8 * eps * s[0] * norm(x) + c * norm(y)
    return float(norm(X.astype(np.longdouble) @ coef - y) / allowed)


def smooth_basis(rng, n, p, dtype):
    """A design with no gap in its spectrum, in any order and units, and a response."""
    t, c = np.linspace(0, 1, n)[:, None], np.linspace(0, 1, p)
    t = t if rng.random() < 0.5 else rng.random((n, 1))
    width = 10 ** rng.uniform(-1.5, 0.3)
    X = [
        lambda: np.exp(-(((t - c) / width) ** 2)),
        lambda: t ** np.arange(p),
        lambda: (t * 10 ** (rng.uniform(0, 12) / p)) ** np.arange(p),
        lambda: 1 / (t + c + width),
        lambda: np.exp(-t * c / width),
        lambda: np.cos(t * c / width),
        lambda: np.tanh((t - c) / width),
        lambda: np.exp(-(((3 * t - c) / (width + 0.3)) ** 2)),  # some rows are tiny
        lambda: np.exp(-(((t - 3 * c) / width) ** 2)),  # some columns are tiny
    ][rng.integers(9)]()
    if rng.random() < 0.3:
        X = X[:, rng.permutation(p)]
    if rng.random() < 0.3:
        X = X * 10 ** (rng.uniform(-1, 1, p) * rng.choice([1, 3, 8]))
    if rng.random() < 0.2:
        X[:, rng.integers(p, size=3)] = [1, 0.1, 1]
    X = X.astype(dtype)
    U, s, _ = np.linalg.svd(X.astype(float), full_matrices=False)
    last = np.count_nonzero(s > np.finfo(dtype).eps * max(n, p) * s[0]) - 1
    noise = rng.normal(size=n) * rng.choice([0, 1e-6, 0.01, 1])
    signal = [np.sin(6 * t[:, 0]) + t[:, 0], X @ rng.normal(size=p), U[:, last]][rng.integers(3)]
    return X, (signal + noise * np.abs(signal).max()).astype(dtype)


def independent_rows(rng, n, p, condition, dtype):
    """A design with similar neighbouring columns, whose scaled rows have about this condition."""
    basis = np.cos(np.pi * np.arange(n)[:, None] * (np.arange(p) + 0.5) / p)
    basis = basis if rng.random() < 0.5 else rng.normal(size=(n, p))
    if rng.random() < 0.3:  # the columns' units alone make the condition
        X = basis * np.geomspace(1, 1 / condition, p)[rng.permutation(p)]
    else:
        turn = np.linalg.qr(rng.normal(size=(n, n)))[0]
        X = turn * np.geomspace(1, 1 / condition, n) @ np.linalg.qr(basis.T)[0].T
    return X.astype(dtype)


def row_condition(X):
    X = X.astype(float) / np.abs(X).max(axis=1, keepdims=True)
    return np.linalg.cond(X / np.linalg.norm(X, axis=1, keepdims=True))


def exactly_dependent(rng, n, p, rank, dtype):
    """Whole combinations of `rank` columns of small integers, in units that are powers of two."""
    basis = rng.integers(-20, 21, size=(n, rank))
    mix = rng.integers(-3, 4, size=(rank, p - rank)) * (rng.random((rank, p - rank)) < 0.6)
    X = np.column_stack([basis, basis @ mix])[:, rng.permutation(p)]
    return (X * 2.0 ** (rng.integers(-1, 2, p) * rng.choice([0, 2, 12, 30]))).astype(dtype)
