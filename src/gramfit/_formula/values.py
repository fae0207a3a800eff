"""What a variable evaluates to: a float64 vector, a `Matrix` or a `Factor`."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gramfit._core.stored import stored

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

# The spellings that R's read.table takes for logical values.
TRUTH = {
    **dict.fromkeys(("F", "FALSE", "False", "false"), False),
    **dict.fromkeys(("T", "TRUE", "True", "true"), True),
}


@stored
@dataclass(frozen=True)
class Matrix:
    """Several numeric columns from one variable, such as `poly(x, 3)`."""

    values: Floats  # (n, k)
    suffixes: tuple[str, ...]

    @classmethod
    def numbered(cls, values: Floats) -> Matrix:
        count = values.shape[1]
        return cls(values, tuple(str(j + 1) for j in range(count)) if count > 1 else ("",))


@stored
@dataclass(frozen=True)
class Factor:
    """Positions in `levels`, with -1 for a missing value."""

    codes: Indices
    levels: tuple[Any, ...]
    kind: Literal["text", "logical", "factor"]  # "text" was not declared categorical by anyone
    declared: bool = False  # the levels' order was given; otherwise they are sorted
    contrasts: str = "treatment"
    reference: str | int | None = None  # the baseline's label, or its position from 1
    titles: tuple[str, ...] | None = None  # new labels, for the levels of all the rows in order
    column: str | None = None  # where text came from, to name a faulty cell

    @property
    def labels(self) -> list[str]:
        return [label(level) for level in self.levels]

    @property
    def final_labels(self) -> list[str]:
        """`labels`, for comparing with what the user wrote."""
        if self.titles is not None:
            raise ValueError("labels need levels too here, to say which label is whose")
        return self.labels

    def spread(self, per_level: Sequence[Any], missing: Any) -> NDArray[Any]:
        """One entry per row, from one per level."""
        return np.array([*per_level, missing])[self.codes]


Value = Floats | Matrix | Factor


class NotNumericError(ValueError):
    """Text or categories where numbers are needed."""

    def __init__(self, column: str | None) -> None:
        super().__init__("it needs numbers but was given text or a factor")
        self.column = column


def label(level: Any) -> str:
    """A level or a number, written as R writes it."""
    if isinstance(level, str):
        return str(level)
    if isinstance(level, bool | np.bool_):
        return "TRUE" if level else "FALSE"
    if isinstance(level, datetime.datetime | np.datetime64):
        time = pd.Timestamp(level)
        return str(time.date() if time == time.normalize() else time)
    if isinstance(level, datetime.timedelta | np.timedelta64):
        return str(pd.Timedelta(level))
    if not isinstance(level, float | np.floating):
        return str(level)
    if float(level).is_integer() and abs(float(level)) < 2**64:
        return str(int(level))
    return f"{level:.15g}"


def logical(truth: Any, missing: Any = False) -> Factor:
    codes = np.where(missing, -1, truth).astype(np.intp)
    return Factor(codes, (False, True), "logical", declared=True)


def factor_of_cells(
    cells: Any, kind: Literal["text", "factor"], column: str | None = None
) -> Factor:
    codes, levels = pd.factorize(cells)
    return Factor(codes, tuple(levels.tolist()), kind, column=column)


def as_factor(value: Any) -> Factor:
    if isinstance(value, Factor):
        return value
    if isinstance(value, Matrix):
        raise ValueError("a factor needs one column, not several")
    return factor_of_cells(np.atleast_1d(value), "factor")


def as_value(result: Any) -> Any:
    """Bring the result of any function into the three forms. Options pass through."""
    if isinstance(result, pd.Series):
        result = result.to_numpy()
    if not isinstance(result, np.ndarray) or result.ndim == 0:
        return result
    if np.ma.isMaskedArray(result):
        absent: Any = None if result.dtype.kind in "OU" else np.nan
        result = np.where(np.ma.getmaskarray(result), absent, result.data)
    if result.dtype.kind in "OU":
        return factor_of_cells(result, "text")
    if result.dtype.kind == "b" and result.ndim == 1:
        return logical(result)
    values = result.astype(np.float64, casting="same_kind", copy=False)
    return Matrix.numbered(values) if values.ndim == 2 else values


def numbers(value: Any) -> Floats:
    """`value` for arithmetic: logical values count as 0 and 1, and text is refused."""
    if isinstance(value, Matrix):
        return value.values[:, 0] if len(value.suffixes) == 1 else value.values
    if isinstance(value, Factor):
        labels = value.labels
        if labels and (value.kind == "factor" or not TRUTH.keys() >= set(labels)):
            raise NotNumericError(value.column)
        return value.spread([TRUTH[name] for name in labels], np.nan)
    if isinstance(value, str):
        raise NotNumericError(None)
    return np.asarray(value, dtype=np.float64)


def is_missing(value: Value) -> Mask:
    if isinstance(value, Factor):
        return value.codes < 0
    if isinstance(value, Matrix):
        return np.asarray(np.isnan(value.values).any(axis=1))
    return np.isnan(value)


def length(value: Any) -> int | None:
    """The number of rows, or None for what is not a column."""
    if isinstance(value, Factor):
        value = value.codes
    elif isinstance(value, Matrix):
        value = value.values
    return len(value) if isinstance(value, np.ndarray) and value.ndim else None
