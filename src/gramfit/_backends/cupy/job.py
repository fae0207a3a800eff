"""The one argument of every CUDA kernel, and how its work is cut up: _kernels/cuda/job.cuh."""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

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
JOB = np.dtype(
    [
        *_each(_VIEW, "X", "Y", "weights", "ridge"),
        *_each(_INDEX, "fits", "n", "goal", "polish", "chain"),
        ("spec", _SPEC),
        ("out", _each(_POINTER, *Solution._fields)),
        ("sums", _each(_POINTER, *Sums._fields)),
        *_each(_POINTER, "passes", "work"),
        *_each(_INDEX, "room", "segments", "segment_rows"),
        *_each(_POINTER, "partials", "waiting"),
    ],
    align=True,
)

CHAIN = 256  # the longest chain of plain additions that the core's error model allows
MOST_THREADS = 192
SCRATCH_BYTES = 24 * 8  # of shared memory, for each thread
SHARED_BYTES = 48 * 1024  # what any card gives a block without being asked


class Tuning(NamedTuple):
    """Where one route gives way to another. Nothing is asked of the card, so that the order of
    summation depends on the shapes alone."""

    wave: int = 264  # the blocks that an H100 runs at once: two on each multiprocessor
    # A block alone does this much `_work` in about the time of the launches that it spares.
    solo_work: int = 4_000_000
    solo_fits: int = 264  # so many fits fill the card at one block each
    segment_rows: int = 1024  # the fewest that pay for a segment's own sums
    # Up to here the columns make four panels. Past it cuBLAS's tensor cores should make up for
    # the rows being written out and read again.
    widest_fused: int = 262
    # Past this the small solve, being the work of one block, would hold the card for seconds.
    widest: int = 2048
    spare_bytes: int = 2**24  # of scratch memory, or a fiftieth of the data if that is more


class Plan(NamedTuple):
    """How a job is launched."""

    threads: int
    blocks: int  # of the kernel `advance`
    room: int  # doubles in a fit's workspace
    workspaces: int  # in global memory; 0 if each block's is in shared memory
    segments: int  # of each fit's rows; 0 if one block does a whole fit
    segment_rows: int
    packed_blocks: int  # of CHAIN rows, given to cuBLAS at a time; 0 for the fused pass


def pieces(count: int, size: int) -> int:
    return -(-count // size)


@lru_cache(maxsize=256)
def plan(tuning: Tuning, fits: int, n: int, p: int, k: int, itemsize: int) -> Plan:
    """The plan for `fits` designs of `n` rows, or with `n = 0` for as many finished sums."""
    q, m = p + 1, p + 1 + k
    entries = (q + 1) * m
    # Fit's layout in job.cuh, ending in a double-double Estimate. The kernel checks the total.
    room = 8 + 3 * m + 4 * entries + 2 * q * (2 * q + k + 2) + 4 * q * k + 5 * q + 7 * k + 1
    spare = max(tuning.spare_bytes, fits * n * (p + k) * itemsize // 50)
    if n == 0 or fits >= tuning.solo_fits or _work(n, q, m) <= tuning.solo_work:
        # A warp is enough for a fit of a few rows and columns, and then more fits run at once.
        threads = 32 if m <= 24 and n <= 256 else MOST_THREADS
        blocks = min(fits, 32 * tuning.wave)
        if SCRATCH_BYTES * threads + 8 * room <= SHARED_BYTES:
            return Plan(threads, blocks, room, 0, 0, 0, 0)
        blocks = min(blocks, max(tuning.wave // 2, spare // (8 * room), 1))
        return Plan(threads, blocks, room, blocks, 0, 0, 0)

    # Eight waves, so that the last being short matters little, and whole ones if memory is short.
    others = fits * product_tasks(q, m)
    blocks = min(8 * tuning.wave, others * (spare // (16 * entries * fits)))
    blocks -= blocks % tuning.wave if blocks > tuning.wave else 0
    rows = max(tuning.segment_rows, pieces(n, max(1, blocks // others)))
    packed = 0
    if p > tuning.widest_fused and fits == 1 and k <= p:
        packed = min(pieces(n, CHAIN), max(1, spare // (8 * m * (2 * CHAIN + m))))
    return Plan(MOST_THREADS, fits, room, fits, pieces(n, rows), rows, packed)


def product_tasks(q: int, m: int) -> int:
    """The fast pass's pairs of panels (products.cuh). It sizes grids, which may be any size."""
    across = pieces(m, 6)
    panels = 1 if across <= 19 else pieces(across, 13)
    rows = pieces(q, 6 * pieces(across, panels))
    return rows * panels - rows * (rows - 1) // 2 + panels - rows


def _work(n: int, q: int, m: int) -> int:
    """In multiply-adds, of which a multiprocessor does about 40 while it reads one number."""
    return n * m * (q // 2 + 40)
