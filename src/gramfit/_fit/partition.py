"""Deal rows into folds, and sum each fold's rows."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

import numpy as np

from gramfit import _core
from gramfit._backends import backend_of
from gramfit._backends.records import Array, Options, Problem, Sums
from gramfit._backends.seam import Backend, each
from gramfit._core import sums as algebra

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


def fold_sums(backend: Backend, problem: Problem, options: Options, folds: Array) -> Sums:
    """The sums of each fold, along a new axis 0. Every row is read once."""
    xp = backend.xp
    order = np.argsort(folds.astype(np.min_scalar_type(-folds.max() - 1)), kind="stable")
    skipped, *_ = counts = np.bincount(folds + 1)
    sizes = counts[1:]
    starts = skipped + np.cumsum(sizes) - sizes
    # Folds within a factor of two in size are padded to one length and summed as a batch.
    classes = np.frexp(sizes / sizes.max() * 0.75)[1]
    members = [np.flatnonzero(classes == c) for c in np.unique(classes)]
    parts = [_batch(backend, problem, options, order, starts[m], sizes[m]) for m in members]
    place = xp.asarray(np.argsort(np.concatenate(members)), device=backend.device(problem.X))
    return each(lambda *a: xp.take(xp.concat(a, axis=0), place, axis=0), *parts)


def _batch(
    backend: Backend, problem: Problem, options: Options, order: Array, starts: Array, sizes: Array
) -> Sums:
    """The sums of the rows `order[start : start + size]`, for each start and size."""
    xp, device = backend.xp, backend.device(problem.X)
    *batch, _, p = problem.X.shape
    step = max(
        p + 1, _GATHERED_CELLS // (math.prod(batch) * len(sizes) * (p + problem.Y.shape[-1]))
    )

    def slab(first: int) -> Sums:
        offsets = np.arange(first, min(first + step, sizes.max()))
        inside = offsets < sizes[:, None]
        rows = order[starts[:, None] + np.minimum(offsets, sizes[:, None] - 1)]
        index = xp.asarray(rows.ravel(), device=device)

        def gather(array: Array) -> Array:
            taken = xp.take(array, index, axis=len(batch))
            shape = (*batch, *rows.shape, *array.shape[len(batch) + 1 :])
            return xp.moveaxis(xp.reshape(taken, shape), len(batch), 0)

        X, Y, weights = each(gather, problem[:3])
        if not inside.all():
            mask = xp.asarray(inside.reshape(len(sizes), *(1 for _ in batch), -1), device=device)
            weights = xp.ones_like(Y[..., 0]) if weights is None else weights
            weights = xp.where(mask, weights, xp.zeros_like(weights))
        return _core.exact_sums(backend, Problem(X, Y, weights, None), options)

    total = slab(0)
    for first in range(step, sizes.max(), step):
        total = algebra.merge(xp, total, slab(first))
    return total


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
