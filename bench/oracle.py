"""Reference coefficients, computed without gramfit."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_solve, qr

from tests import reference

Floats = NDArray[np.float64]

RATIONAL_WORK = 50_000  # n·p² up to which exact rational arithmetic is quick
BLOCK = 2048  # rows, so that 2·BITS + log2(BLOCK) ≤ 53 and a block's dot products are exact
BITS = 21


def solution(X: Floats, y: Floats, weights: Floats | None = None) -> Floats:
    """The least-squares solution for a full-rank X: exact when small, else refined."""
    n, p = X.shape
    if n * p * p <= RATIONAL_WORK:
        return reference.exact_lstsq(X, y, weights)
    return refined(X, y, weights)


def refined(X: Floats, y: Floats, weights: Floats | None = None) -> Floats:
    """Iterative refinement, with the gradient carried about 20 bits beyond float64."""
    w = np.ones(len(y)) if weights is None else weights
    gram = (X.T if weights is None else X.T * w) @ X
    norms = np.sqrt(np.diag(gram))
    if np.linalg.cond(gram / np.outer(norms, norms)) < 1e10:
        factor = np.linalg.cholesky(gram).T
    else:
        factor = qr(X if weights is None else X * np.sqrt(w)[:, None], mode="raw")[1]
    coef: Floats = cho_solve((factor, False), (w * y) @ X)
    for _ in range(6):
        step = cho_solve((factor, False), _gradient(X, y, w, coef))
        coef = coef + step
        if np.all(np.abs(step) <= 1e-11 * np.abs(coef)):  # a step gains at least 5 digits
            break
    return coef


def _gradient(X: Floats, y: Floats, w: Floats, coef: Floats) -> Floats:
    """XᵀW(y − Xβ). Products of leading bits are exact, so only the small remainders round."""
    coef_high, coef_low = _split(coef)
    total, lost = np.zeros_like(coef), np.zeros_like(coef)
    for start in range(0, len(y), BLOCK):
        rows = slice(start, start + BLOCK)
        high, low = _split(X[rows])
        lead, rest = _two_sum(y[rows], -(high @ coef_high))  # the residual is lead + rest
        lead, rest = _two_sum(lead, rest - (high @ coef_low + low @ coef))
        (r_high, r_low), (w_high, w_low) = _split(lead), _split(w[rows])
        lead, tail = _split(w_high * r_high)  # and now the weighted residual
        rest = tail + w_low * r_high + w[rows] * (r_low + rest)
        total, error = _two_sum(total, lead @ high)
        lost += error + lead @ low + rest @ X[rows]
    return total + lost


def _two_sum(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """The rounded sum, and exactly what the rounding lost."""
    total = a + b
    added = total - a
    return total, (a - (total - added)) + (b - added)


def _split(a: Floats) -> tuple[Floats, Floats]:
    """a = high + low, with all of `high` on one grid, BITS bits below the largest entry."""
    _, exponent = np.frexp(max(a.max(), -a.min()))
    magic = np.ldexp(1.5, int(exponent) + 52 - BITS)
    high = a + magic
    high -= magic
    return high, a - high
