"""Deal rows into folds, and sum each fold's rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from gramfit._api import ragged
from gramfit._backends import backend_of
from gramfit._core.merge import sums as algebra
from gramfit._core.merge.subsets import padded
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
    series = _as_series(backend, problem)
    row_cells = series.Y.shape[0] * (series.X.shape[-1] + series.Y.shape[-1])

    def slabs(batch: ragged.Batch) -> Iterator[Sums]:
        """A few rows of every fold at a time."""
        count, length = batch.members.shape
        step = max(series.X.shape[-1] + 1, _GATHERED_CELLS // (count * row_cells))
        for span in (slice(first, first + step) for first in range(0, length, step)):
            slab = padded(backend, series, batch.members[:, span], batch.inside[:, span])
            yield moved(backend, home, backend.stage(fitting.exact_sums, slab, options))

    plan = ragged.batches(folds)
    parts = [reduce(partial(algebra.merge, home.xp), slabs(batch)) for batch in plan]
    sums = ragged.in_order(home, parts, [batch.sets for batch in plan], axis=1)
    return each(lambda a: home.xp.moveaxis(a, 0, 1) if problem.X.ndim > 2 else a[0, ...], sums)


def moved(backend: Backend, home: Backend, arrays: T) -> T:
    """Nested `arrays` of `backend` as those of `home`: itself, or NumPy with floats widened."""

    def widened(array: Array) -> Array:
        array = backend.to_host(array)
        return array.astype(np.float64) if array.dtype.kind == "f" else array

    return arrays if home is backend else each(widened, arrays)


def _as_series(backend: Backend, problem: Problem) -> Problem:
    """One batch axis, arrays in row order, and one copy of an X that separate responses share.

    NumPy's `take` would otherwise make such a copy for every slab.
    """
    xp = backend.xp
    X, Y, weights = problem[:3] if problem.X.ndim > 2 else each(lambda a: a[None, ...], problem[:3])
    arrays = X[:1, ...], Y, weights, None
    return Problem(*each(lambda a: xp.reshape(xp.reshape(a, (-1,)), a.shape), arrays))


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
