"""Row statistics by their textbook formulas, in rational arithmetic."""

from fractions import Fraction
from functools import partial

import numpy as np

rational = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


@partial(np.vectorize, otypes=[object])
def shortened(value):
    """Rounded to 400 bits, which no test can tell from exact, and which adds quickly."""
    unit = Fraction(2) ** (value.numerator.bit_length() - value.denominator.bit_length() - 400)
    return round(value / unit) * unit


def inverse(A):
    both = np.hstack([A, np.eye(len(A), dtype=int).astype(object)])
    for i in range(len(A)):
        both[i] = both[i] / both[i, i]
        for j in set(range(len(A))) - {i}:
            both[j] = both[j] - both[j, i] * both[i]
    return both[:, len(A) :]


def root(values):
    """Square roots of rationals whose squares may be out of a float's range."""

    def one(value):
        half = (value.numerator.bit_length() - value.denominator.bit_length()) // 2
        return np.ldexp(float(value / Fraction(4) ** half) ** 0.5, half) if value >= 0 else np.nan

    return np.vectorize(one, otypes=[float])(values)


class Exact:
    def __init__(self, X, y, weights=None, intercept=True, ridge=0.0):
        n = len(y)
        D = np.reshape(X, (n, -1))
        self.D = D = rational(np.column_stack([np.ones((n, int(intercept))), D]))
        self.w = w = rational(np.ones(n) if weights is None else weights)
        y, self.q = rational(y), D.shape[1]
        penalty = np.diag(rational([0] * intercept + [ridge] * (self.q - intercept)))
        self.bread = shortened(inverse(D.T @ (w[:, None] * D) + penalty))
        self.coef = self.bread @ (D.T @ (w * y))
        self.e, self.pull = y - D @ self.coef, D @ self.bread
        self.h = w * (self.pull * D).sum(axis=1)
        self.n = int(np.count_nonzero(w))
        self.variance = (w * self.e**2).sum() / (self.n - self.h.sum())
        centred = y - (w * y).sum() / w.sum() if intercept else y
        explained = (w * centred**2).sum() - (w * self.e**2).sum()
        self.f = float(explained / (self.q - intercept) / self.variance)
        self.scores = shortened(self.pull * (w * self.e)[:, None])

    def by_rows(self, power):
        return self.scores.T @ (self.scores * shortened((1 - self.h) ** -power)[:, None])

    def by_clusters(self, labels):
        """With the factor G / (G - 1)."""
        sets = np.unique(labels[self.w > 0])
        totals = np.array([self.scores[labels == label].sum(axis=0) for label in sets])
        return totals.T @ totals * Fraction(len(sets), len(sets) - 1)

    def over_time(self, lags, time=None):
        time = np.arange(len(self.w)) if time is None else time
        S = np.array([self.scores[time == t].sum(axis=0) for t in np.unique(time[self.w > 0])])
        covariance = S.T @ S
        for lag in range(1, lags + 1):
            cross = S[lag:].T @ S[:-lag]
            covariance = covariance + (cross + cross.T) * (1 - Fraction(lag, lags + 1))
        return covariance

    def wald(self, R, value, covariance):
        """The estimates, their errors, and F."""
        R = rational(R)
        gaps, V = R @ self.coef - rational(value), R @ covariance @ R.T
        f = gaps @ inverse(V) @ gaps / len(R)
        return (R @ self.coef).astype(float), root(np.diag(V)), float(f)
