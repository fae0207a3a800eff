"""The accuracy promise as an assertion, and seeded problems that stretch it."""

from typing import NamedTuple

import numpy as np

from tests import reference


class Row(NamedTuple):
    """One row of the promise's table."""

    dtype: type
    a: float
    b: float
    statistics: float
    condition: float


FLOAT64 = Row(np.float64, 1e-11, 1e-13, 1e-8, 1e9)
FLOAT32 = Row(np.float32, 2e-7, 1e-7, 1e-3, 1e5)
FLOAT32_ONLY = Row(np.float32, 1e-4, 1e-5, 1e-3, 1e3)


def rows_for(lib):
    return [FLOAT64, FLOAT32] if lib.has_float64 else [FLOAT32_ONLY]


def design(X, intercept):
    X = np.asarray(X, dtype=np.float64).reshape(len(X), -1)
    return np.column_stack([np.ones(len(X)), X]) if intercept else X


def _weighted(A, w, centred):
    A, w = np.asarray(A, dtype=np.longdouble), np.asarray(w, dtype=np.longdouble)
    A, w = A[w > 0], w[w > 0, None]
    if centred:
        A = A - A[np.argmax(w)]
        A = A - (w * A).sum(0) / w.sum()
    return np.sqrt(w) * A


def _norms(A, w, centred):
    return np.hypot.reduce(_weighted(A, w, centred), axis=0)


def condition(X, weights, intercept):
    """The promise's condition number: columns scaled, and centred if there is an intercept."""
    w = np.ones(len(X)) if weights is None else weights
    A = _weighted(X, w, intercept)
    norms = np.hypot.reduce(A, axis=0)
    return np.linalg.cond((A / norms).astype(np.float64)) if norms.all() else np.inf


def assert_promise(coef, X, y, weights=None, *, intercept, row=FLOAT64, sigma=None, stderr=None):
    """Compare with exact arithmetic. The arguments are NumPy arrays."""
    D, y = design(X, intercept), np.asarray(y, dtype=np.float64)
    w = np.ones(len(y)) if weights is None else np.asarray(weights, dtype=np.float64)
    exact = reference.exact_fit(D[w > 0], y[w > 0], w[w > 0])
    y_norm = _norms(y[:, None], w, False)
    ratio = y_norm / _norms(D, w, False)
    if intercept:
        ratio[1:] = _norms(y[:, None], w, True) / _norms(D[:, 1:], w, True)
    allowed = row.a * np.abs(exact.coef) + row.b * ratio
    error = np.abs(np.asarray(coef, dtype=np.float64) - exact.coef)
    assert (error <= allowed).all(), f"error over allowance: {error / allowed}"
    if sigma is not None:
        # Below the rounding of y itself, σ need only be at that level.
        rounding = np.finfo(row.dtype).eps * float(y_norm[0]) / np.sqrt(np.count_nonzero(w))
        slack = row.statistics if exact.resid_sd > rounding else np.inf
        assert abs(sigma - exact.resid_sd) <= max(row.statistics * exact.resid_sd, 0) or (
            slack == np.inf and sigma <= 4 * rounding
        ), (sigma, exact.resid_sd)
        if stderr is not None and slack < np.inf:
            np.testing.assert_allclose(stderr, exact.se, rtol=row.statistics)


def unlike_residue(X):
    """X with other units for the columns that are as small as rounding residue."""
    sizes = np.abs(X).max(axis=0)
    small = (sizes > 1e-19) & (sizes < (1e-3 if X.dtype == np.float32 else 1e-8))
    return X * np.where(small, 2.0**54, 1).astype(X.dtype)


def hard_problem(rng, n, p, row, *, intercept, weighted):
    """`(X, y, weights)` of random conditioning, noise, offsets and units, inside the promise."""
    digits = np.log10(row.condition)
    while True:
        U = np.linalg.qr(rng.normal(size=(n, p)))[0]
        V = np.linalg.qr(rng.normal(size=(p, p)))[0]
        lost = rng.choice([0, rng.uniform(0, digits), rng.uniform(digits - 1, digits)])
        X = (U * np.logspace(0, -lost, p)) @ V.T * np.sqrt(n)
        if rng.random() < 0.2:
            X[:, 0] = 0.1 * rng.integers(0, 3, n)
        beta = rng.normal(size=p) * (rng.random(p) < 0.8)
        noise = rng.choice([0, 1, 10 ** rng.uniform(-1.7 * digits, 2)])
        y = X @ beta + noise * rng.normal(size=n)
        if intercept:
            # Offsets as large as the dtype can resolve beside this conditioning.
            room = max(0, -np.log10(np.finfo(row.dtype).eps) - 3 - lost)
            X = X + rng.normal(size=p) * 10 ** rng.uniform(-1, room, p)
            y = y + rng.normal() * 10 ** rng.uniform(-1, room)
        units = rng.choice([0, digits, 12 * digits if row is FLOAT64 else 12])
        X = (X * 10 ** rng.uniform(-units, units, p)).astype(row.dtype)
        y = (y * 10 ** rng.uniform(-units, units)).astype(row.dtype)
        w = None
        if weighted:
            w = 10 ** rng.uniform(0, rng.choice([1, digits]), n) * (rng.random(n) < 0.9)
            w = (w * 10 ** rng.uniform(-units, units)).astype(row.dtype)
        if (w is None or np.count_nonzero(w) > p + 1) and (
            condition(X, w, intercept) <= row.condition
        ):
            return X, y, w
