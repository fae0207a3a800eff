"""R's regression splines, `bs` and `ns`, as learners (see `learned`)."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from gramfit._core.stored import stored
from gramfit._formula.learned import Learner, Passes, quantiles
from gramfit._formula.values import Floats, Matrix

MAX_DF = 1000


def _knots(count: Any, inner: Any, boundary: Any, degree: int) -> Passes[Floats]:
    """The full knot vector: the data's range at the ends, and `count` quantiles between."""
    if boundary is None:
        ranges = yield lambda x: (x.min(), x.max())
        boundary = np.min(ranges), np.max(ranges)
    low, high = sorted(boundary)
    if inner is None:
        if not 0 <= count <= MAX_DF:
            raise ValueError(f"df leaves {count:g} inner knots; it must leave 0 to {MAX_DF}")
        shares = np.linspace(0, 1, int(count) + 2)[1:-1]
        inner = (
            (yield from quantiles(shares, lambda x: x[(low <= x) & (x <= high)])) if count else []
        )
    inner = np.sort(np.atleast_1d(inner))
    if low == high or ((inner <= low) | (inner >= high)).any():
        raise ValueError("its knots must lie strictly inside the range; lower df or give knots")
    return np.concatenate([[low] * (degree + 1), inner, [high] * (degree + 1)])


def _spline(knots: Floats, coefficients: Floats, degree: int) -> Any:
    from scipy.interpolate import BSpline  # slow to import, and seldom needed

    return BSpline(knots, coefficients, degree)


@stored
def _polynomial_tails(spline: Any, x: Floats) -> Matrix:
    return Matrix.numbered(spline(x))


@stored
def _linear_tails(spline: Any, x: Floats) -> Matrix:
    inside = np.clip(x, spline.t[0], spline.t[-1])
    return Matrix.numbered(spline(inside) + (x - inside)[:, None] * spline(inside, 1))


def bs(df: Any = None, knots: Any = None, degree: Any = 3, Boundary_knots: Any = None) -> Learner:
    if degree not in range(1, 21):
        raise ValueError("the degree must be 1, 2, ... 20")
    degree = int(degree)
    t = yield from _knots(0 if df is None else df - degree, knots, Boundary_knots, degree)
    return partial(_polynomial_tails, _spline(t, np.eye(len(t) - degree - 1)[:, 1:], degree))


def ns(df: Any = 1, knots: Any = None, Boundary_knots: Any = None) -> Learner:
    t = yield from _knots(df - 1, knots, Boundary_knots, 3)
    basis = np.eye(len(t) - 4)[:, 1:]
    # R's choice among the bases whose second derivatives vanish at both ends.
    straight = np.linalg.qr(_spline(t, basis, 3)(t[[0, -1]], 2).T, mode="complete").Q[:, 2:]
    return partial(_linear_tails, _spline(t, np.vstack([0 * straight[:1], straight]), 3))
