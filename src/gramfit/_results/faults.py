"""Say what went wrong: an error for one fit, one warning for many, nothing under jit."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gramfit._core.records import Array, Problem, Solution, Status
from gramfit._core.seam import Backend, each

_PACKAGE = str(Path(__file__).parent.parent / "_")[:-1]
_MOST_NAMED = 12
_SEARCH_CELLS = 2**20
_ILL = "the accuracy promised cannot be vouched for (status ILL_CONDITIONED)"


class FitWarning(UserWarning):
    """A fit has aliased columns, is ill-conditioned, or is one of many and failed."""


def warn(message: str) -> None:
    """Warn at the caller's line, however deep in gramfit this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def announce(
    backend: Backend,
    solution: Solution,
    problem: Problem | None = None,
    *,
    aliasing: str | None = "their coefficients are NaN",
    names: Sequence[str] | None = None,
    advice: str = '; pass missing="drop" to ols to skip such rows',
) -> bool:
    """Raise or warn about every status that is not OK. True if all are known to be OK.

    `problem` lets an error name the cell at fault. `aliasing` says what became of aliased
    columns, or is None to pass them over; `names` are those of X's columns.
    """
    if not backend.concrete(solution.status):
        return False
    status = backend.to_host(solution.status)
    if not status.any():
        return True
    if status.ndim > 1:
        _warn_of_many(status)
        return False
    if status.min() == Status.EMPTY:
        raise ValueError(
            "there are no rows to fit: X is empty, or all were dropped or have weight 0"
        )
    if status.min() == Status.NONFINITE:
        fault = None if problem is None else find_fault(backend, problem, status.size == 1)
        if fault is not None:
            raise ValueError(fault + (advice if "NaN" in fault else ""))
        if status.size == 1:
            raise ValueError("the data hold NaN, inf or a negative weight")
    notes = []
    aliased = backend.to_host(solution.aliased)[
        solution.coef.shape[-2] - solution.origin.shape[-1] :
    ]
    if aliasing is not None and aliased.any():
        notes.append(
            f"{_listed(np.flatnonzero(aliased), names)} aliased with earlier ones; {aliasing}"
        )
    if status.size > 1 and status.max() > Status.RANK_DEFICIENT:
        notes.append(_counts(status))
    elif status.max() == Status.ILL_CONDITIONED:
        notes.append(f"the columns are nearly dependent, or the result is out of range: {_ILL}")
    if notes:
        warn("; also, ".join(notes))
    return False


def find_fault(backend: Backend, problem: Problem, with_y: bool = True) -> str | None:
    """Describe the first bad value in the rows of one fit that count."""
    X, Y, weights = each(backend.hold, problem[:3])
    if not all(backend.concrete(a) for a in (X, Y, weights)):
        return None
    n = X.shape[0]
    rows = max(1, _SEARCH_CELLS // (1 + X.shape[1] + Y.shape[1]))
    for start in range(0, n, rows):
        span = slice(start, min(start + rows, n))
        w = np.ones(span.stop - start) if weights is None else backend.to_host(weights[span])
        found = [_first("weights", w[:, None], ~(np.isfinite(w) & (w >= 0))[:, None], start)]
        for name, array in (("X", X), ("y", Y))[: 1 + with_y]:
            values = backend.to_host(array[span, :])
            found.append(_first(name, values, ~np.isfinite(values) & (w != 0)[:, None], start))
        faults = [fault for fault in found if fault is not None]
        if faults:
            return min(faults, key=lambda fault: fault[0])[1]
    return None


def _first(name: str, values: Array, bad: Array, start: int) -> tuple[int, str] | None:
    if not bad.any():
        return None
    row, column = divmod(int(bad.argmax()), bad.shape[1])
    value = values[row, column]
    what = (
        "NaN"
        if np.isnan(value)
        else f"{value:g}"
        if np.isinf(value)
        else f"a negative value, {value:g},"
    )
    place = f", column {column}" if name == "X" or values.shape[1] > 1 else ""
    return start + row, f"{name} has {what} at row {start + row}{place}"


def _listed(columns: Any, names: Sequence[str] | None) -> str:
    shown = [str(j) if names is None else repr(names[j]) for j in columns[:_MOST_NAMED]]
    more = f" and {len(columns) - _MOST_NAMED} more" if len(columns) > _MOST_NAMED else ""
    if len(columns) == 1:
        return f"column {shown[0]} is"
    return f"columns {', '.join(shown)}{more} are"


def _counts(status: Any) -> str:
    counts = np.bincount(status.ravel(), minlength=len(Status))
    kinds = ", ".join(f"{counts[s]} {s.name}" for s in Status if s and counts[s])
    return f"{counts[1:].sum()} of {math.prod(status.shape)} fits are not OK: {kinds}"


def _warn_of_many(status: Any) -> None:
    warn(f"{_counts(status)}; a Fit's .status says which")
