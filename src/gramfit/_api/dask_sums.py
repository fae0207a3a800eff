"""The sums of Dask collections: one task for each block of rows, added by a tree."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit._api.gram_state import GramState, add, check_width, sum_rows
from gramfit._backends import backend_of, is_dask
from gramfit._core.records import Array, Detail
from gramfit._inputs.arrays import as_floats
from gramfit._inputs.door import prepare
from gramfit._kernels import threads
from gramfit._results.faults import Fault


class _Part(NamedTuple):
    """The sums of consecutive blocks."""

    summed: GramState
    rows: int
    fault: Fault | None  # the first bad value, with its row counted from the first block


def sum_blocks(
    X: Any,
    y: Any,
    weights: Any,
    missing: str,
    *,
    ridge: Any = 0.0,
    intercept: bool = True,
    allow_complex: bool = False,
) -> tuple[GramState, Fault | None]:
    """`sum_rows` where some argument is Dask's. Shapes and options are checked before the read."""
    from gramfit._backends import dask

    given = {"X": X, "y": y} | ({} if weights is None else {"weights": weights})
    values = {name: v if is_dask(v) else _floats(v, name) for name, v in given.items()}
    shapes = {n: dask.shape(v, n) if is_dask(v) else tuple(v.shape) for n, v in values.items()}
    rank = max(2, len(shapes["X"]))
    axes = {name: len(s) - 1 - (len(s) == rank and name != "weights") for name, s in shapes.items()}
    if all(None not in s[: axes[n]] + s[axes[n] + 1 :] for n, s in shapes.items()):
        _rehearse(shapes, axes, ridge, intercept)
    arguments = {name: (value, axes[name]) for name, value in values.items()}
    total = dask.reduce_blocks(partial(_part, axes, missing, allow_complex), _combine, arguments)
    return total.summed, total.fault


def _rehearse(
    shapes: dict[str, tuple[int | None, ...]], axes: dict[str, int], ridge: Any, intercept: bool
) -> None:
    """Raise what arrays of these shapes would raise, on stand-ins that take no memory."""
    n = next((s[axes[name]] for name, s in shapes.items() if s and None not in s), 0)
    X, y, *weights = (
        np.broadcast_to(0.0, [n or 0 if size is None else size for size in s])
        for s in shapes.values()
    )
    if backend_of(ridge) is not backend_of(X):
        ridge = backend_of(ridge).to_host(ridge)
    w = weights[0] if weights else None
    checked = prepare(X, y, w, ridge, intercept=intercept, detail=Detail.COEF)
    check_width(checked.problem)


def _part(axes: dict[str, int], missing: str, allow_complex: bool, *pieces: list[Any]) -> _Part:
    X, y, *weights = (_joined(p, *named) for p, named in zip(pieces, axes.items(), strict=True))
    with threads.limit(1):  # Dask's own tasks fill the cores
        summed, fault = sum_rows(X, y, weights[0] if weights else None, missing, allow_complex)
    return _Part(summed, X.shape[axes["X"]], fault)


def _combine(a: _Part, b: _Part) -> _Part:
    fault = a.fault
    if fault is None and b.fault is not None:
        fault = b.fault._replace(row=a.rows + b.fault.row)
    return _Part(add(a.summed, b.summed), a.rows + b.rows, fault)


def _joined(pieces: list[Any], name: str, axis: int) -> Array:
    arrays = [_floats(piece, name) for piece in pieces]
    return arrays[0] if len(arrays) == 1 else backend_of(*arrays).xp.concat(arrays, axis=axis)


def _floats(value: Any, name: str) -> Array:
    return as_floats(backend_of(value), value, value, name)
