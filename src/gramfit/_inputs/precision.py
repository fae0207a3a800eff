"""The precision in which each column of a table arrived, which is lost in making it one array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit._backends.containers import Widened, opened
from gramfit._core.records import Array
from gramfit._core.solve import tolerances

_SAMPLE = 256  # rows


def coarse_in(table: Any, values: Any) -> str:
    """`Limits.coarse` for a design as it was given, whose cells are `values`."""
    if type(table) is Widened:
        return table.coarse
    container, table = opened(table)
    narrow = container.narrow(table)
    return coarse_among(narrow, np.asarray(values)) if True in narrow else ""


def coarse_among(narrow: Sequence[bool], values: Array) -> str:
    """The same, given which columns were narrow floats.

    One that holds small whole numbers, such as years or dummies, was not rounded.
    """
    if values.dtype != np.float64:
        return ""
    sample = np.abs(values[:: 1 + len(values) // _SAMPLE])
    rounded = (sample > np.floor(sample)) | (sample * tolerances.UNIT[32] >= 1)
    return tolerances.marks(np.logical_and(narrow, rounded.any(axis=0) | ~sample.any(axis=0)))
