"""A table as numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit._core.stored import stored
from gramfit._formula.values import Floats, Mask


@stored
@dataclass(frozen=True)
class Rows:
    """The complete rows of one table, ready for the kernel."""

    X: Floats  # (m, p), without the column of ones
    y: Floats  # (m,) or (m, k), less the offset; empty when only predicting
    weights: Floats | None
    offset: Floats | None
    kept: Mask  # (n,): which of the table's rows these are

    @property
    def dropped(self) -> int:
        return len(self.kept) - len(self.X)

    def with_offset(self, values: Floats) -> Floats:
        """Values of `y`, with any further axes, on the response's own scale."""
        return values if self.offset is None else (values.T + self.offset).T

    def spread(self, values: Any, missing: Any) -> Any:
        """One entry for each of the table's rows, from one for each of these."""
        if not self.dropped:
            return values
        full = np.full((len(self.kept), *values.shape[1:]), missing)
        full[self.kept] = values
        return full

    @property
    def log_weights(self) -> float:
        """The weights' share of the likelihood."""
        return 0.0 if self.weights is None else float(np.log(self.weights[self.weights > 0]).sum())

    def require_finite(self, columns: Sequence[str], responses: Sequence[str], start: int) -> None:
        for values, names in (
            (self.weights, ("the weight",)),
            (self.X, columns),
            (self.y, responses),
            (self.offset, ("the offset",)),
        ):
            if values is not None and values.size:
                _require_finite(values, names, self, start)


def _require_finite(values: Floats, names: Sequence[str], rows: Rows, start: int) -> None:
    good = np.isfinite(values)
    if values is rows.weights:
        good &= values >= 0
    elif rows.weights is not None:
        good[rows.weights == 0] = True
    if np.count_nonzero(good) < good.size:
        at = np.argwhere(~good)[0]
        row = start + np.flatnonzero(rows.kept)[at[0]]
        raise ValueError(
            f"{names[at[-1] if values.ndim > 1 else 0]} is {values[tuple(at)]} at row {row}; "
            "correct it, or make it missing to drop the row"
        )
