"""One launch for each small operation on finished sums and fits: _kernels/cuda/results.cu.

Each takes any leading axes, and returns None for arrays that the core should have.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit._backends.cupy.driver import Driver
from gramfit._backends.cupy.plan import MOST_THREADS, pieces
from gramfit._core.records import Array, Solution, Sums, TripleSums
from gramfit._core.stats import inference

MERGE_WORDS = 18  # of scratch memory, for each column
MOST_BLOCKS = 2**11
# Past these, the array operations' own work outweighs their launches, and they share it out better.
LARGEST_MERGE = 2**17  # entries of one fit's sums
LARGEST_ERRORS = 2**26  # entries read

# The fields that the standard errors depend on.
_READ = {"status": np.int32, "aliased": np.bool_, "nobs": np.int64}
_READ |= dict.fromkeys(("root", "intercept_root", "residual"), np.float64)


def merge(driver: Driver, a: TripleSums, b: TripleSums) -> TripleSums | None:
    (*batch, rows, m), xp = a.guard.shape, driver.xp
    fits, sides = math.prod(batch), [(*side.sums, *side[1:]) for side in (a, b)]
    alike = a.guard.shape == b.guard.shape and a.guard.dtype == b.guard.dtype == np.float64
    if not (alike and fits and rows * m <= LARGEST_MERGE):
        return None
    kinds = [np.float64 if field.dtype.kind == "f" else np.int64 for field in sides[0]]
    given = [list(map(xp.ascontiguousarray, side, kinds)) for side in sides]
    out = [xp.empty(field.shape, kind) for field, kind in zip(sides[0], kinds, strict=True)]
    blocks = min(fits, MOST_BLOCKS)
    memory = xp.empty((blocks * MERGE_WORDS * m,), np.float64)
    records = (_pointers(driver, fields) for fields in (*given, out))
    threads = 32 if m <= 32 else MOST_THREADS
    driver.launch("merge_sums", blocks, threads, 0, *records, fits, rows, m, memory)
    count = len(Sums._fields)
    return TripleSums(Sums._make(out[:count]), *out[count:])


def standard_errors(driver: Driver, solution: Solution) -> Array | None:
    (*batch, q, k), xp, root = solution.coef.shape, driver.xp, solution.root
    fits, width = math.prod(batch), 0 if root is None else root.shape[-1]
    usual = solution.coef.dtype == np.float64 and solution.nobs.shape == tuple(batch)
    if not (usual and width and 0 < fits * q * k * (q + width) <= LARGEST_ERRORS):
        return None
    read = {name: xp.ascontiguousarray(getattr(solution, name), _READ[name]) for name in _READ}
    if not inference.has_intercept(solution):
        del read["intercept_root"]
    record = _pointers(driver, [read.get(name) for name in Solution._fields])
    errors = xp.empty(solution.coef.shape, np.float64)
    blocks = min(pieces(fits * q * k, MOST_THREADS), MOST_BLOCKS)
    driver.launch("standard_errors", blocks, MOST_THREADS, 0, record, fits, q, k, width, errors)
    return errors


def _pointers(driver: Driver, arrays: Sequence[Array | None]) -> Any:
    """A structure of pointers, as an array of one entry, which CuPy passes by value."""
    addresses = np.array([0 if a is None else driver.address(a) for a in arrays], np.uint64)
    return addresses.view([("pointers", np.uint64, len(arrays))])
