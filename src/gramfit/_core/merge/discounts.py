"""What rows are worth once they have faded, by a half-life or by a factor on their sums.

A weight w is a precision: its row has the variance σ²/w. A discount d multiplies that weight and
leaves the variance alone. With c = Σd²/Σd, and regressors that are spread alike at every age,

    E[RSS] = σ² c (Σd/c - rank)    and    cov(β) = σ² c (XᵀWDX)⁻¹.

These are the usual formulas for weights of w·d/c, on Kish's effective count of Σd/c rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gramfit._core.records import Array, Solution
from gramfit._core.seam import Backend
from gramfit._core.stored import stored


@stored
class Discounts(NamedTuple):
    """Σd and Σd² over the rows of positive weight, in a form that cannot overflow."""

    rows: Array  # (...): (Σd)²/Σd²
    root: Array  # (...): √c, above zero

    @classmethod
    def none(cls, xp: Any, nobs: Array, dtype: Any) -> Discounts:
        """Those of rows that have not faded."""
        rows = xp.astype(nobs, dtype)
        return cls(rows, xp.ones_like(rows))

    def applied(self, solution: Solution) -> Solution:
        """The solution for the weights w·d/c, with the effective count as its `nobs`."""
        root = self.root[..., None]
        return solution._replace(
            nobs=self.rows,
            root=solution.root * root[..., None],
            intercept_root=solution.intercept_root * root,
            residual=solution.residual / root,
            total=solution.total / root,
        )


def faded(backend: Backend, inputs: tuple[Discounts, Array], _: None = None) -> Discounts:
    """With every discount times a factor, `(...)`. Zero leaves no rows."""
    xp, ((rows, root), factor) = backend.xp, inputs
    limits, kept = xp.finfo(root.dtype), factor > 0
    root = root * xp.sqrt(xp.where(kept, factor, 1.0))
    return Discounts(xp.where(kept, rows, 0.0), xp.clip(root, limits.smallest_normal, limits.max))


def merged(backend: Backend, both: tuple[Discounts, Discounts], _: None = None) -> Discounts:
    """Those of the rows of both."""
    xp = backend.xp
    roots = [xp.where(side.rows > 0, side.root, 0.0) for side in both]
    empty = (both[0].rows == 0) & (both[1].rows == 0)
    unit = xp.where(empty, 1.0, xp.maximum(*roots))
    a, b = (xp.square(root / unit) for root in roots)
    total = both[0].rows * a + both[1].rows * b
    squares = both[0].rows * a * a + both[1].rows * b * b
    mean = xp.where(empty, 1.0, squares) / xp.where(empty, 1.0, total)
    return Discounts(total / mean, unit * xp.sqrt(mean))
