"""Complex NumPy arrays, fitted as they lie: as real ones of twice the columns."""

from __future__ import annotations

from typing import Any

import numpy as np

from gramfit._core.records import Array, Options, Problem, Solution
from gramfit._core.seam import Backend
from gramfit._core.solve import fitting

_COPIED_CELLS = 2000  # up to here, the kernel's copy into the real form is quicker than the views


def fit(backend: Backend, kernel: Any, problem: Problem, options: Options) -> Solution | None:
    """`Backend.fit_complex`."""
    X, Y, weights, ridge = problem
    *batch, n, p = X.shape
    if not 0 < p <= n or Y.size == 0:
        return None
    plain = not batch and weights is None and X.dtype == Y.dtype == np.complex128
    if plain and X.size + Y.size <= _COPIED_CELLS:
        return None
    if X.dtype.kind != "c":  # the two parts of each response are then two responses
        real = options._replace(limits=options.limits._replace(residue_parts=1.0))
        solution = backend.fit(Problem(X, _side_by_side(Y), weights, ridge), real)
        parts = solution.coef.reshape(*batch, p, -1, 2).mT.reshape(*batch, 2 * p, -1)
        return solution._replace(coef=parts) if backend.all_ok(solution.status) else None

    def flat(viewed: Problem) -> Solution | None:
        fields = kernel.fit_complex(viewed, options)
        return fields and Solution._make(fields)

    viewed = Problem(_side_by_side(X), _side_by_side(Y), weights, ridge)
    fitting.require_room(backend, viewed, options, rows=False)
    if batch:
        return fitting.with_one_batch_axis(backend, flat, viewed, tuple(batch))
    return flat(viewed)


def _side_by_side(array: Array) -> Array:
    """Column j as columns 2j and 2j + 1: a view if its rows have no gaps, else a copy in order."""
    *batch, n, width = array.shape
    if array.dtype.kind == "c" and (width == 1 or array.strides[-1] == array.itemsize):
        return array.view(array.real.dtype)
    if abs(array.strides[-2]) < abs(array.strides[-1]):
        return np.stack([array.real.mT, array.imag.mT], axis=-2).reshape(*batch, -1, n).mT
    return array.astype(np.result_type(array, np.complex64), order="C").view(array.real.dtype)
