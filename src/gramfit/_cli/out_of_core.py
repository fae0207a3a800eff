"""Fitting, scoring and sampling rows that do not fit in memory."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gramfit._api.gram import Gram
from gramfit._backends.containers import widened
from gramfit._backends.named import on_backend
from gramfit._cli.chunks import DESIGN_CELLS, slices
from gramfit._cli.source import PLACES
from gramfit._formula import Design, DesignRows, Model, model_text
from gramfit._results.faults import FitWarning, warn
from gramfit._results.fit import Fit
from gramfit._results.robust import Robust
from gramfit._results.robust_stream import RobustStream

SAMPLE_ROWS = 100_000
MOST_FOLDS = 100
_SUMS_BYTES = 400e6


@dataclass(frozen=True)
class Validation:
    """The weighted mean squared error of rows left out, and its standard error."""

    mse: Any
    stderr: Any


def most_columns(folds: int | None) -> int:
    """The widest design whose sums stay within `_SUMS_BYTES`.

    A merge works in about 180 bytes per pair of columns; each fold's sums and fit keep 48 more.
    """
    return math.isqrt(int(_SUMS_BYTES / (180 + 48 * (folds or 0))))


def check_folds(folds: int | None) -> None:
    if folds and folds > MOST_FOLDS:
        raise ValueError(f"--cv takes at most {MOST_FOLDS} folds when streaming, not {folds}")


def fit(
    design: Design, chunks: Iterable[pa.Table], backend: str, folds: int | None
) -> tuple[Model, Validation | None]:
    """One pass for the model, and one more to cross-validate it."""
    check_folds(folds)
    sums: dict[int, Gram] = {}
    dropped, log_weights = 0, 0.0
    with on_backend(backend) as move:
        for rows, parts in _dealt(design, chunks, folds or 1):
            dropped += rows.dropped
            log_weights += rows.log_weights
            for fold, part in parts:
                X, y, weights = map(move, part if backend == "numpy" else _padded(*part))
                gram = Gram.of(widened(X, rows.coarse), y, weights=weights)
                sums[fold] = sums[fold] + gram if fold in sums else gram
        if not sums:
            raise ValueError("there are no rows to fit: every complete row has weight 0")
        if folds and len(sums) < folds:
            raise ValueError(f"--cv {folds} needs as many rows, and there are {len(sums)}")
        grams = [sums[fold] for fold in sorted(sums)]
        whole = _solved(sum(grams[1:], grams[0]), design)
        model = Model.of(whole, design, dropped=dropped, log_weights=log_weights)
        if not folds:
            return model, None
        trained = [_solved(gram, design) for gram in _complements(grams)]
    return model, _validated(design, chunks, trained)


def robust(
    model: Model, chunks: Iterable[pa.Table], kind: str | None, cluster: Sequence[str]
) -> Robust:
    """One more pass, in which memory grows only with the number of clusters."""
    sums = RobustStream(model.state, kind, cluster)
    for start, table in slices(chunks, len(model.names)):
        rows = model.design.rows(table, start)
        labels = {name: table[name].filter(rows.kept) for name in cluster}
        sums.add(rows.X, rows.y, rows.weights, labels, rows.numbers)
    return sums.result([model_text.call(model.context)], model_text.notes(model.context))


def mean_squared_error(model: Model, chunks: Iterable[pa.Table]) -> tuple[Any, int, int]:
    """The unweighted mean over the complete rows, their count, and that of the others."""
    total: Any = 0.0
    count = seen = 0
    for start, table in slices(chunks, len(model.names)):
        squares, rows = model.squared_error(table, start)
        total, count, seen = total + squares, count + rows, seen + table.num_rows
    if not count:
        raise ValueError("there is no complete row to score")
    return total / count, count, seen - count


def sample(chunks: Iterable[pa.Table], width: int) -> pa.Table:
    """Rows from the whole file, with their numbers: those that drew the smallest random keys."""
    size = min(SAMPLE_ROWS, DESIGN_CELLS // max(1, width))
    random, keys = np.random.default_rng(0), np.empty(0)
    kept: list[pa.Table] = []
    for start, chunk in slices(chunks, 1):
        chunk = chunk.append_column(PLACES, pa.array(start + np.arange(len(chunk))))
        keys = np.concatenate([keys, random.random(chunk.num_rows)])
        chosen = np.sort(np.argpartition(keys, min(size, len(keys)) - 1)[:size])
        kept, keys = [pa.concat_tables([*kept, chunk]).take(chosen)], keys[chosen]
    return kept[0]


_Part = tuple[Any, Any, Any]  # X, y and weights


def _dealt(
    design: Design, chunks: Iterable[pa.Table], folds: int
) -> Iterator[tuple[DesignRows, Iterator[tuple[int, _Part]]]]:
    """Each slice's rows, dealt at random into folds of even size, the same way in every pass."""
    random, count = np.random.default_rng(0), 0
    for start, table in slices(chunks, len(design.names)):
        rows = design.rows(table, start)
        counted = np.arange(len(rows.y)) if rows.weights is None else np.flatnonzero(rows.weights)
        if folds > 1:
            counted = random.permutation(counted)
        yield rows, _parts(rows, counted, count, folds)
        count += len(counted)


def _parts(rows: DesignRows, order: Any, count: int, folds: int) -> Iterator[tuple[int, _Part]]:
    for first in range(min(folds, len(order))):
        at = slice(None) if folds == 1 else order[first::folds]
        weights = None if rows.weights is None else rows.weights[at]
        yield (count + first) % folds, (rows.X[at], rows.y[at], weights)


def _padded(X: Any, y: Any, weights: Any) -> _Part:
    """Rows of weight 0 up to a power of two, since JAX compiles anew for every shape."""
    extra = (1 << (len(y) - 1).bit_length()) - len(y)
    weights = np.ones(len(y)) if weights is None else weights
    X, y, weights = (np.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1)) for a in (X, y, weights))
    return X, y, weights


def _solved(gram: Gram, design: Design) -> Fit:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)  # the caller reports statuses, with names
        return Fit(*gram.ols(intercept=design.intercept).state.on_host())


def _complements(grams: list[Gram], others: Gram | None = None) -> Iterator[Gram]:
    """For each fold in turn, the sums of all the others: by halves, and never by subtraction."""
    if len(grams) == 1 and others is not None:
        yield others
        return
    left, right = grams[: len(grams) // 2], grams[len(grams) // 2 :]
    for inside, outside in ((left, right), (right, left)):
        rest = sum(outside[1:], outside[0])
        yield from _complements(inside, rest if others is None else rest + others)


def _validated(design: Design, chunks: Iterable[pa.Table], trained: list[Fit]) -> Validation:
    folds = len(trained)
    if unsound := sum(bool(np.any(fit.status)) for fit in trained):
        warn(f"{unsound} of {folds} training fits are aliased or ill-conditioned")
    squares, mass = np.zeros((folds, *np.shape(trained[0].rss))), np.zeros(folds)
    for _, parts in _dealt(design, chunks, folds):
        for fold, (X, y, weights) in parts:
            weights = np.ones(len(y)) if weights is None else weights
            squares[fold] += np.dot(weights, np.square(y - trained[fold].predict(X)))
            mass[fold] += weights.sum()
    errors = (squares.T / mass).T
    mse = np.average(errors, axis=0, weights=mass)
    variance = np.average(np.square(errors - mse), axis=0, weights=mass)
    return Validation(mse, np.sqrt(variance / (folds - 1)))
