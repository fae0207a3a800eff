"""A table as numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gramfit._backends.containers import widened
from gramfit._backends.numbering import Keys
from gramfit._core.stored import stored
from gramfit._formula.values import Floats, Indices, Mask
from gramfit._inputs.keys import as_keys
from gramfit._results.display import printable


@stored
@dataclass(frozen=True)
class DesignRows:
    """The complete rows of one table, ready for the kernel."""

    X: Floats  # (m, p), without the column of ones
    y: Floats  # (m,) or (m, k), less the offset; empty when only predicting
    weights: Floats | None
    offset: Floats | None
    kept: Mask  # (n,): which of the table's rows these are
    absorbed: tuple[Keys, ...] = ()
    groups: Keys | None = None
    start: int = 0  # the number of the table's first row
    row_numbers: Indices | None = None  # if these are only some of the complete rows
    coarse: str = ""  # as in `Limits`

    @property
    def design(self) -> Any:
        """X, for a fit."""
        return widened(self.X, self.coarse)

    @cached_property
    def numbers(self) -> Indices:
        """How messages number each row."""
        return (
            self.start + np.flatnonzero(self.kept) if self.row_numbers is None else self.row_numbers
        )

    def take(self, at: Indices) -> DesignRows:
        """These rows, as those of one fit."""
        arrays: tuple[Any, ...] = self.X, self.y, self.weights, self.offset
        X, y, weights, offset = (
            values if values is None or len(values) != len(self.X) else values[at]
            for values in arrays
        )
        absorbed = tuple(
            without_unused(keys._replace(labels=keys.labels[at])) for keys in self.absorbed
        )
        kept, numbers = np.ones(len(at), bool), self.numbers[at]
        return DesignRows(
            X, y, weights, offset, kept, absorbed, None, self.start, numbers, self.coarse
        )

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
    def log_weights(self) -> Any:
        """The weights' share of the likelihood: of each group's, if there are groups."""
        if self.weights is None:
            return 0.0
        logs = np.log(np.where(self.weights > 0, self.weights, 1))
        return float(logs.sum()) if self.groups is None else np.bincount(self.groups.labels, logs)

    def require_finite(self, columns: Sequence[str], responses: Sequence[str]) -> None:
        for values, names in (
            (self.weights, ("the weight",)),
            (self.X, columns),
            (self.y, responses),
            (self.offset, ("the offset",)),
        ):
            if values is not None and values.size:
                _require_finite(values, names, self)


def without_unused(keys: Keys) -> Keys:
    used, labels = as_keys(keys.labels, len(keys.labels))
    lacking = int(len(used) > 0 and used[0] < 0)
    return Keys(keys.distinct[used[lacking:]], labels - lacking)


def _require_finite(values: Floats, names: Sequence[str], rows: DesignRows) -> None:
    good = np.isfinite(values)
    if values is rows.weights:
        good &= values >= 0
    elif rows.weights is not None:
        good[rows.weights == 0] = True
    if np.count_nonzero(good) < good.size:
        at = np.argwhere(~good)[0]
        row = rows.numbers[at[0]]
        name = printable(names[at[-1] if values.ndim > 1 else 0])
        raise ValueError(
            f"{name} is {values[tuple(at)]} at row {row}; "
            "correct it, or make it missing to drop the row"
        )
