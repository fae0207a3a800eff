"""The smooth curve of a residual plot."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d

_BINS = 100
_ROUNDS = 4


def trend(x: Any, y: Any) -> tuple[Any, Any]:
    """Points on a local mean of y that a few outliers do not move.

    Neighbours are counted by rank, so a lone point far out in x cannot have the curve to itself.
    Each round weighs the points by Tukey's biweight of their distance from the last curve, as in
    LOWESS (Cleveland, 1979); the first curve is the median.
    """
    order = np.argsort(x)
    x, y, count = x[order], y[order], min(len(x), _BINS)
    bins = np.arange(len(x)) * count // len(x)
    width = count * len(x) ** -0.2 / 5  # the usual rate for a kernel's bandwidth
    curve = np.full(count, np.median(y))
    for _ in range(_ROUNDS):
        gaps = np.abs(y - curve[bins])
        reach = 6 * np.median(gaps)
        weights = np.square(1 - np.square(np.minimum(gaps, reach) / reach)) if reach else gaps == 0
        mass, total = (
            gaussian_filter1d(np.bincount(bins, w), width) for w in (weights, weights * y)
        )
        curve = np.divide(total, mass, out=curve, where=mass > 0)
    return np.bincount(bins, x) / np.bincount(bins), curve
