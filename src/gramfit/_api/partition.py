"""Deal rows into folds, and sum each fold's rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial, reduce
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from gramfit._backends import backend_of
from gramfit._core.merge import sums as algebra
from gramfit._core.records import Array, Options, Problem, Sums
from gramfit._core.seam import Backend, each
from gramfit._core.solve import fitting

T = TypeVar("T")

_GATHERED_CELLS = 2**21  # copied out of X at a time


def deal(folds: Any, seed: Any, counted: Array) -> Array:
    """Each row's fold, numbered from 0, or -1 where `counted` is false. All on the host."""
    n = int(np.count_nonzero(counted))
    if n == 0:
        raise ValueError(
            "there are no rows to fit: X is empty, or all were dropped or have weight 0"
        )
    result = np.full(len(counted), -1)
    if isinstance(folds, Integral):
        if not 2 <= int(folds) <= n:
            raise ValueError(f"folds must lie between 2 and the {n} rows that count, not {folds}")
        result[counted] = _generator(seed).permutation(n) % int(folds)
        return result
    result[counted] = _numbered(folds, counted)
    if result.max() == 0:
        raise ValueError("folds puts every row in one fold; give at least two different labels")
    return result


def fold_sums(
    backend: Backend, home: Backend, problem: Problem, options: Options, folds: Array
) -> Sums:
    """The sums of each fold, along a new axis 0, as arrays of `home`. Every row is read once."""
    xp = home.xp
    order = np.argsort(folds.astype(np.min_scalar_type(-folds.max() - 1)), kind="stable")
    skipped, *_ = counts = np.bincount(folds + 1)
    sizes = counts[1:]
    starts = skipped + np.cumsum(sizes) - sizes
    problem = _compact(backend, problem)

    def summed(members: Array) -> Sums:
        slabs: Iterator[Sums] = (
            backend.stage(fitting.exact_sums, slab, options)
            for slab in _slabs(backend, problem, order, starts[members], sizes[members])
        )
        return reduce(partial(algebra.merge, xp), (moved(backend, home, s) for s in slabs))

    # Folds within a factor of two in size are padded to one length and summed as a batch.
    classes = np.frexp(sizes / sizes.max() * 0.75)[1]
    members = [np.flatnonzero(classes == c) for c in np.unique(classes)]
    parts = [summed(m) for m in members]
    place = xp.asarray(np.argsort(np.concatenate(members)), device=home.device(parts[0].hi))
    return each(lambda *a: xp.take(xp.concat(a, axis=0), place, axis=0), *parts)


def moved(backend: Backend, home: Backend, arrays: T) -> T:
    """Nested `arrays` of `backend` as those of `home`: itself, or NumPy with floats widened."""

    def widened(array: Array) -> Array:
        array = backend.to_host(array)
        return array.astype(np.float64) if array.dtype.kind == "f" else array

    return arrays if home is backend else each(widened, arrays)


def _compact(backend: Backend, problem: Problem) -> Problem:
    """The arrays in row order, and one copy of an X that separate responses share.

    NumPy's `take` would otherwise make such a copy for every slab.
    """
    xp = backend.xp
    X = problem.X[:1, ...] if problem.X.ndim > 2 else problem.X
    return Problem(*each(lambda a: xp.reshape(xp.reshape(a, (-1,)), a.shape), (X, *problem[1:])))


def _slabs(
    backend: Backend, problem: Problem, order: Array, starts: Array, sizes: Array
) -> Iterator[Problem]:
    """The rows `order[start : start + size]` of each fold, a few of every fold at a time."""
    xp, device = backend.xp, backend.device(problem.X)
    *batch, _, k = problem.Y.shape
    p = problem.X.shape[-1]
    step = max(p + 1, _GATHERED_CELLS // (math.prod(batch) * len(sizes) * (p + k)))
    for first in range(0, sizes.max(), step):
        offsets = np.arange(first, min(first + step, sizes.max()))
        rows = order[starts[:, None] + np.minimum(offsets, sizes[:, None] - 1)]
        gather = partial(_gathered, xp, xp.asarray(rows, device=device), len(batch))
        X, Y, weights = each(gather, problem[:3])
        inside = offsets < sizes[:, None]
        if not inside.all():
            mask = xp.asarray(inside.reshape(len(sizes), *(1 for _ in batch), -1), device=device)
            weights = xp.ones_like(Y[..., 0]) if weights is None else weights
            weights = xp.where(mask, weights, xp.zeros_like(weights))
        yield Problem(xp.broadcast_to(X, (*Y.shape[:-1], p)), Y, weights, None)


def _gathered(xp: Any, rows: Array, axis: int, array: Array) -> Array:
    """The `(folds, count)` `rows` of `axis`, with the folds along a new axis 0."""
    taken = xp.take(array, xp.reshape(rows, (-1,)), axis=axis)
    shape = (*array.shape[:axis], *rows.shape, *array.shape[axis + 1 :])
    return xp.moveaxis(xp.reshape(taken, shape), axis, 0)


def _generator(seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise ValueError(f"seed must be a whole number, zero or more, not {seed!r}") from error


def _numbered(folds: Any, counted: Array) -> Array:
    """The rank of each counted row's label among the distinct labels."""
    labels = backend_of(folds).to_host(folds)
    if labels.shape != counted.shape:
        given = f"shape {labels.shape}" if labels.ndim else repr(folds)
        raise ValueError(
            f"folds must be a whole number, or a label for each of the {len(counted)} rows, "
            f"not {given}"
        )
    if hasattr(folds, "isna"):
        absent = np.asarray(folds.isna())
    else:  # a list of text would turn NaN into "nan"
        cells = np.asarray(folds, dtype=object) if labels.dtype.kind in "OU" else labels
        absent = (cells != cells) | (
            np.equal(cells, np.array(None)) if cells.dtype == object else False
        )
    if (absent & counted).any():
        row = int(np.argmax(absent & counted))
        raise ValueError(f"folds has no label at row {row}; give it one, or a weight of 0")
    try:
        return np.unique(labels[counted], return_inverse=True)[1]
    except TypeError as error:
        raise TypeError("folds mixes kinds of label; pass all numbers or all text") from error
