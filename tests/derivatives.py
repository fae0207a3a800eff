"""An oracle for derivatives: textbook formulas in NumPy, differentiated by a complex step."""

import numpy as np
from scipy import stats


def factorial_design():
    """A ±1 design, whose columns are orthogonal and of one length, and a response."""
    X = np.array([[a, b, c] for a in (-1.0, 1) for b in (-1, 1) for c in (-1, 1)])
    return X, np.array([3.0, 1, 4, 1, 5, 9, 2, 6])


def gradient_of_sum(X, y):
    """The closed form for the gradient of `sum(β)` with respect to X."""
    beta, v = np.linalg.lstsq(X, y)[0], np.linalg.solve(X.T @ X, np.ones(X.shape[1]))
    return np.outer(y - X @ beta, v) - np.outer(X @ v, beta)


class Path:
    """Arguments that each move along a line: `at(s)` has one entry of `s` for each."""

    def __init__(self, *arguments, seed=0):
        rng = np.random.default_rng(seed)
        self.starts = [np.asarray(a, dtype=float) for a in arguments]
        self.directions = [rng.normal(size=a.shape) for a in self.starts]
        self.zero = np.zeros(len(arguments))

    def at(self, s, array=np.asarray):
        lines = zip(self.starts, self.directions, strict=True)
        return [array(start) + s[i] * array(along) for i, (start, along) in enumerate(lines)]

    def jacobian(self, function, s=0):
        steps = s + 1e-30j * np.eye(len(self.zero))
        return np.stack([function(*self.at(step)).imag * 1e30 for step in steps], axis=-1)

    def hessian(self, function):
        steps = 1e-5 * np.eye(len(self.zero))
        changes = [self.jacobian(function, h) - self.jacobian(function, -h) for h in steps]
        return np.stack(changes, axis=-1) / 2e-5


def weighted_ridge_path():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 3)) + [0, 5, -2]  # noqa: RUF005
    return Path(X, X[:, 0] + rng.normal(size=12), 0.5 + rng.random(12), 0.7)


def textbook_solve(X, y, w=1.0, ridge=0.0):
    return np.linalg.solve(X.T * w @ X + ridge * np.eye(X.shape[1]), X.T * w @ y)


def penalty_path():
    """For X, y, weights, and the D of a penalty DᵀD."""
    return Path(*weighted_ridge_path().starts[:3], [[1, -2, 1], [0, 1, 3]])


def textbook_penalised(X, y, w, D):
    return textbook_ols(X, y, w, 0.0, np.pad(D.T @ D, (1, 0)))


def _textbook_design(X, w, ridge, P=0.0):
    """The design, the inverse, and the residual degrees of freedom."""
    D = np.column_stack([np.ones(len(X)), X])
    inverse = np.linalg.inv(D.T * w @ D + P + ridge * np.diag(np.arange(D.shape[1]) > 0))
    return D, inverse, len(D) - np.trace(D @ inverse @ D.T * w)


def textbook_ols(X, y, w, ridge, P=0.0):
    """Coefficients, standard errors, σ and R², end to end."""
    D, inverse, df = _textbook_design(X, w, ridge, P)
    coef = inverse @ (D.T * w @ y)
    rss, tss = w @ (y - D @ coef) ** 2, w @ (y - w @ y / w.sum()) ** 2
    variance = rss / df
    return np.r_[coef, np.sqrt(np.diag(inverse) * variance), np.sqrt(variance), 1 - rss / tss]


def statistics(xp, fit):
    """What `textbook_ols` gives, from a Fit."""
    return xp.concat([fit.coef, fit.stderr, fit.sigma[None], fit.r2[None]])


def pvalue_jacobian(path):
    def tvalues(*arguments):
        coef, stderr = np.split(textbook_ols(*arguments)[:-2], 2)
        return coef / stderr

    def freedom(X, _, w, ridge):
        return _textbook_design(X, w, ridge)[2]

    t, df = tvalues(*path.starts), freedom(*path.starts)
    slope = -2 * np.sign(t) * stats.t.pdf(t, df)
    along_df = (stats.t.sf(abs(t), df + 1e-4) - stats.t.sf(abs(t), df - 1e-4)) / 1e-4
    return slope[:, None] * path.jacobian(tvalues) + np.outer(along_df, path.jacobian(freedom))


def low_rank_path():
    """For X = A B, of rank 2 with 4 columns, and y."""
    rng = np.random.default_rng(1)
    return Path(rng.normal(size=(9, 2)), rng.normal(size=(2, 4)), rng.normal(size=9))


def textbook_shortest(A, B, y):
    return B.T @ np.linalg.solve(B @ B.T, textbook_solve(A, y))
