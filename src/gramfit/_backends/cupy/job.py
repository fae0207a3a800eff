"""The one argument of every CUDA kernel: _kernels/cuda/job.cuh."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import Any

import numpy as np

from gramfit._core.records import Limits, Solution, Sums


class Step(IntEnum):
    """What a fit needs next."""

    DONE = 0
    START = 1
    FAST = 2
    EXACT = 3
    RESIDUAL = 4
    SURVEY = 5
    CHOLESKY = 6
    ELIMINATE = 7


class Goal(IntEnum):
    """What a job makes: fits from rows, exact sums from rows, or fits from exact sums."""

    FIT = 0
    SUM = 1
    SOLVE = 2


def _each(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


_INDEX, _POINTER = np.int64, np.uint64
_VIEW = [("data", _POINTER), *_each(_INDEX, "fit_stride", "row_stride", "column_stride", "single")]
_SPEC = [
    *_each(_INDEX, "p", "k"),
    *_each(np.int32, "intercept", "detail"),
    ("anchor", _INDEX),
    ("limits", _each(np.float64, *Limits._fields)),
]
_ADDRESSES = [
    *_each(_VIEW, "X", "Y", "weights", "ridge"),
    ("out", _each(_POINTER, *Solution._fields)),
    ("sums", _each(_POINTER, *Sums._fields)),
    *_each(_POINTER, "passes", "work", "partials", "waiting"),
]
_SETTINGS = [
    *_each(_INDEX, "fits", "n", "goal", "polish", "room", "chain"),
    *_each(_INDEX, "segments", "segment_rows", "grid_factor", "single", "tiny"),
    ("spec", _SPEC),
]
JOB = np.dtype(_ADDRESSES + _SETTINGS, align=True)
_WORDS = struct.Struct(f"{np.dtype(_ADDRESSES).itemsize // 8}q")


def settings(**fields: Any) -> bytes:
    """The part of the record that is the same for every call of one shape."""
    values = tuple(fields[name] for name, _ in _SETTINGS)
    return np.array(values, np.dtype(_SETTINGS, align=True)).tobytes()


def record(words: list[int], settings: bytes) -> Any:
    """The whole record, as a NumPy array of one entry, which CuPy passes by value."""
    return np.frombuffer(_WORDS.pack(*words) + settings, JOB)
