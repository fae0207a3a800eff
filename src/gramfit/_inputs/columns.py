"""`columns=`: a choice among the columns of X."""

from __future__ import annotations

from typing import Any

import numpy as np

from gramfit._backends import backend_of
from gramfit._core.records import Array, Sums
from gramfit._core.seam import Backend


def checked_columns(columns: Any, p: int) -> list[int]:
    """Column numbers from 0, given numbers, a slice, a mask, or None for all."""
    if columns is None or isinstance(columns, slice):
        return list(range(p)[columns or slice(None)])
    chosen = np.atleast_1d(backend_of(columns).to_host(columns))
    if chosen.dtype.kind == "b" and chosen.shape == (p,):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise ValueError(
            f"columns must be column numbers, a slice or a mask of length {p}, not {columns!r}"
        )
    numbers: list[int] = chosen.tolist()
    outside = [j for j in numbers if not -p <= j < p]
    if outside:
        raise ValueError(f"columns has {outside[0]}, but X has {p} columns, numbered from 0")
    return [j % p for j in numbers]


def positions(backend: Backend, sums: Sums, columns: list[int]) -> Array:
    """Where the ones, these columns and the responses stand in `sums`."""
    q, m = sums.hi.shape[-2] - 1, sums.hi.shape[-1]
    kept = [0, *(1 + j for j in columns), *range(q, m)]
    return backend.xp.asarray(kept, device=backend.device(sums.hi))
