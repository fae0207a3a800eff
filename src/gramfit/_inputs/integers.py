"""Integers past 2⁵³, such as nanosecond timestamps: refused where float64 would blur them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit._backends import NUMPY, backend_of
from gramfit._backends.containers import cells, opened
from gramfit._backends.numbering import of_column
from gramfit._core.records import Array
from gramfit._core.solve import tolerances

EXACT = 2**53  # float64 holds every integer up to here
_FEW = 64  # Python looks through this many numbers sooner than NumPy starts to


def require_held(given: Any, values: Any, name: str, axis: int = -2, parts: bool = False) -> None:
    """Refuse an argument of a fit, with rows along `axis` from the end, if rounding would cost it.

    `values` are its cells, rounded or not. Rows that are fitted in `parts` must vary within each.
    """
    backend = backend_of(values)
    if backend is not NUMPY:
        if values.dtype not in (backend.xp.int64, backend.xp.uint64) or not backend.concrete(
            values
        ):
            return
    elif type(values) is not np.ndarray:
        if isinstance(values, Sequence) and values:  # spare it a second conversion
            row = np.asarray(values[0])
            if row.ndim < -axis and not _may_be_rounded(row):
                return
        values = np.asarray(values)
    elif values is given and values.dtype.kind not in "iuO":
        return
    if values.ndim == 0 or 0 in values.shape:
        return
    axis = max(0, values.ndim + axis)
    # A column that is blurred is large in every row, so one row rules out nearly every call.
    if not _may_be_rounded(backend.to_host(values[(slice(None),) * axis + (0, ...)])):
        return
    floats = np.moveaxis(backend.to_host(values).astype(np.float64, copy=False), axis, -1)
    for at in map(tuple, np.argwhere(is_coarse(floats, parts)).tolist()):
        refuse_rounded(_column(given, axis, at), name)


def is_coarse(floats: Array, parts: bool = False) -> Array:
    """For each column along the last axis, whether it has no room for integers between values."""
    with np.errstate(all="ignore"):
        top, bottom = np.fmax.reduce(floats, -1), np.fmin.reduce(floats, -1)
        size, spread = np.maximum(top, -bottom), top - bottom
        if parts and floats.shape[-1] > 1:  # the median step, which gaps between groups leave alone
            steps = np.sort(np.abs(np.diff(floats)))
            counts = np.count_nonzero(steps == 0, -1), np.count_nonzero(steps >= 0, -1)
            middle = np.minimum(sum(counts) // 2, steps.shape[-1] - 1)
            step = np.take_along_axis(steps, np.expand_dims(middle, -1), -1)[..., 0]
            spread = np.fmin(spread, tolerances.SHORT_WINDOW * step)
        return (size >= EXACT) & (np.spacing(size) / 2 > tolerances.INTEGER_BLUR * spread)


def refuse_rounded(column: Any, name: str) -> None:
    """For a column that `is_coarse`, which does no harm if it is constant or is held exactly."""
    distinct = of_column(opened(column)[1]).distinct.tolist()
    if len(distinct) > 1 and any(value != float(value) for value in distinct):
        raise ValueError(
            f"{name} has integers near {float(distinct[0]):.3g} that vary too little for float64 "
            "to hold their digits; subtract their offset first, as in t - t.min()"
        )


def _may_be_rounded(row: Array) -> bool:
    """Whether any number is large, or is missing and so tells nothing."""
    if row.dtype.kind not in "iufO":
        return False
    if row.size > _FEW or row.dtype.kind == "O":
        return not np.abs(row.astype(np.float64)).max(initial=0) < EXACT
    return not sum(map(abs, row.ravel().tolist())) < EXACT


def _column(given: Any, axis: int, at: tuple[int, ...]) -> Any:
    """One column with its own type, which a table loses in becoming an array."""
    container, value = opened(given)
    if container.is_table and axis == 0 and (not at or len(value.shape) == 2):
        return container.columns(value)[at[0]] if at else value
    array = np.array(value, object) if isinstance(value, list | tuple) else cells(value)
    return np.moveaxis(backend_of(array).to_host(array), axis, -1)[at]
