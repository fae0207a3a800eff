"""Panels, and their exact fit with all the dummies."""

from fractions import Fraction

import numpy as np

from tests import promise, reference


def dummies(factors):
    """A basis of the dummies: those that earlier ones do not explain, in exact arithmetic."""
    D = np.column_stack([keys[:, None] == np.unique(keys) for keys in factors]).astype(int)
    gram, kept = (D.T @ D).astype(object) * Fraction(1), []
    for j in range(len(gram)):
        if gram[j, j]:
            kept.append(j)
            gram = gram - np.outer(gram[:, j], gram[j] / gram[j, j])
    return D[:, kept].astype(float)


def assert_promise(fit, X, y, factors, w=None, row=promise.FLOAT64):
    """The slopes, σ, errors and degrees of freedom of one response, against exact arithmetic."""
    w = np.ones(len(y)) if w is None else np.asarray(w, float)
    used = w > 0
    X, y, w = np.asarray(X, float)[used], np.asarray(y, float)[used], w[used]
    D, p = dummies([keys[used] for keys in factors]), X.shape[1]
    exact = reference.exact_fit(np.column_stack([X, D]), y, w)
    lengths = promise._norms(np.column_stack([X, y]), w, True).astype(float)
    allowed = row.a * np.abs(exact.coef[:p]) + row.b * lengths[p] / lengths[:p]
    error = np.abs(fit.coef - exact.coef[:p])
    assert (error <= allowed).all(), f"error over allowance: {error / allowed}"
    assert fit.df_resid == len(y) - p - D.shape[1]
    rounding = np.finfo(row.dtype).eps * lengths[p] / np.sqrt(len(y))
    if exact.resid_sd > rounding / 10:
        np.testing.assert_allclose(fit.sigma, exact.resid_sd, rtol=row.statistics)
        np.testing.assert_allclose(fit.stderr, exact.se[:p], rtol=row.statistics)
    else:
        assert fit.sigma <= rounding


def exact_residuals(X, y, factors):
    """By Gram-Schmidt in fractions."""
    columns = np.vectorize(Fraction, [object])(np.column_stack([dummies(factors), X, y]))
    while columns.shape[1] > 1:
        first, columns = columns[:, 0], columns[:, 1:]
        columns = columns - np.outer(first, first @ columns / (first @ first))
    return columns[:, 0].astype(float)


def random_factors(rng, n):
    """One to four, which may be nested, disconnected, chained or linear in the others."""
    factors = [rng.integers(0, rng.integers(1, 12), n)]
    for _ in range(rng.integers(0, 4)):
        other, own = factors[rng.integers(len(factors))], rng.integers(0, rng.integers(1, 5), n)
        choices = own, other // 2, other % 2 * 9 + own, other + own % 2, factors[0] - factors[-1]
        factors.append(choices[rng.choice(5, p=[0.4, 0.1, 0.2, 0.2, 0.1])])
    return factors


def hard_panel(rng, row):
    """`(X, y, factors, weights)`, whose within columns are those of a hard problem."""
    while True:
        n, p = rng.integers(50, 80), rng.integers(1, 4)
        X, y, w = promise.hard_problem(rng, n, p, row, intercept=True, weighted=rng.random() < 0.5)
        factors, Z = random_factors(rng, n), np.column_stack([X, y]).astype(float)
        for keys in factors:
            size = np.ptp(Z, axis=0) * rng.choice([0, 1, row.condition**0.5], p + 1)
            Z += (rng.normal(size=(np.ptp(keys) + 1, p + 1)) * size)[keys - keys.min()]
        X, y = Z[:, :p].astype(row.dtype), Z[:, p].astype(row.dtype)
        weights = np.ones(n) if w is None else w
        D = dummies([keys[weights > 0] for keys in factors])
        design = np.column_stack([X[weights > 0], D[:, 1:]])
        spare = len(design) - design.shape[1] - 1
        condition = promise.condition(design, weights[weights > 0], True)
        offset = (np.abs(X).max(axis=0) / X.std(axis=0, dtype=np.longdouble)).max()
        resolved = condition * offset * np.finfo(row.dtype).eps < 0.1
        if spare > 0 and condition <= row.condition and resolved:
            return X, y, factors, w


def chain(firms, stayers=2, rng=None):
    """Workers and firms: each firm has its own workers, and one who moves to the next firm."""
    movers = np.arange(firms - 1)
    stay = np.arange(firms * stayers)
    worker = np.concatenate([movers, movers, np.repeat(firms + stay, 2)])
    firm = np.concatenate([movers, movers + 1, np.repeat(stay % firms, 2)])
    return worker, firm if rng is None else rng.permutation(firms)[firm]
