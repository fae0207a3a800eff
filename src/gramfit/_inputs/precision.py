"""The precision in which each column of a table arrived, which is lost in making it one array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit._backends.containers import Widened, opened
from gramfit._backends.numpy import may_hold_floats
from gramfit._core.records import Array
from gramfit._core.solve import tolerances
from gramfit._core.solve.marks import marks

_SAMPLE = 64  # rows


def coarse_in(table: Any, values: Any) -> str:
    """`Limits.coarse` for a design as it was given, whose cells are `values`."""
    if type(table) is Widened:
        return table.coarse
    # pandas takes as long to give its dtypes as a small fit does.
    if type(values) is not np.ndarray or not values.ndim:
        return ""
    if not may_hold_floats(values, 1 + len(values) // _SAMPLE):
        return ""
    container, table = opened(table)
    narrow = container.narrow(table)
    return coarse_among(narrow, values) if True in narrow else ""


def coarse_among(narrow: Sequence[bool], values: Array) -> str:
    """The same, given which columns were narrow floats.

    One that holds small whole numbers, such as years or dummies, was not rounded.
    """
    if values.dtype not in (np.float64, object):
        return ""
    sample = np.abs(values[:: 1 + len(values) // _SAMPLE].astype(np.float64))
    rounded = (sample > np.floor(sample)) | (sample * tolerances.UNIT[32] >= 1)
    return marks(np.logical_and(narrow, rounded.any(axis=0) | ~sample.any(axis=0)))
