"""`gramfit fit`: from the arguments to the text to print."""

import argparse
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from gramfit._backends.named import on_backend
from gramfit._cli import picture, report, request, stream
from gramfit._cli.cells import canonical
from gramfit._cli.chunks import Chunks
from gramfit._cli.files import open_source
from gramfit._cli.header import formula_words
from gramfit._cli.options import read_options
from gramfit._cli.source import FileError, Source
from gramfit._formula import Design, Model, lm
from gramfit._formula.census import too_wide
from gramfit._formula.design import MAX_COLUMNS

_QUICK_CELLS = 1 << 24  # a design of up to 128 MB is built whole
_MOST_CELLS = 1 << 27  # and one of up to 1 GB, if it is too wide to stream


def run(args: argparse.Namespace) -> str:
    formula = canonical(args.formula)
    weights = args.weights and canonical(args.weights)
    words = formula_words(formula) + ([weights] if weights else [])
    with ExitStack() as files:
        # Whatever can fail at once does so before the long read.
        files.enter_context(on_backend(args.backend))
        if args.plot:
            picture.check(args.plot)
        source = files.enter_context(open_source(args.file, words, read_options(args)))
        wanted = request.for_training(formula, weights, source.names)
        if args.test:
            options = read_options(args, test=True)
            test = files.enter_context(open_source(args.test, wanted.columns, options))
        chunks = Chunks(source, wanted)
        table = None if args.stream else chunks.whole()
        data = chunks if table is None else [table]
        design = _learned(formula, weights, data, args.cv)
        if args.plot and design.responses:
            raise ValueError("--plot draws one response; fit each in turn")
        in_memory = table is not None and _builds_whole(design, table.num_rows, args.cv)
        model, extras = _fitted(design, data, in_memory, args)
        if args.test:
            extras |= _tested(model, data, test)
        if args.plot:
            sample = None if in_memory else stream.sample(data, len(design.names))
            picture.save(model, sample, args.plot)
    return report.as_json(model, extras) if args.json else report.as_text(model, extras)


def _learned(
    formula: str, weights: str | None, data: Iterable[pa.Table], folds: int | None
) -> Design:
    limit = stream.most_columns(folds) if isinstance(data, Chunks) else MAX_COLUMNS
    return Design.learn(formula, data, weights=weights, max_columns=limit, first_row=1)


def _builds_whole(design: Design, rows: int, folds: int | None) -> bool:
    """Whether to build the design of a table in memory at once, rather than stream its slices."""
    width, limit = len(design.names), stream.most_columns(folds)
    if width <= limit:
        return rows * width <= _QUICK_CELLS
    if rows * width > _MOST_CELLS:
        raise too_wide(design.terms, design.codings, f"the limit for {rows:,} rows is {limit:,}")
    return True


def _fitted(
    design: Design, data: Iterable[pa.Table], in_memory: bool, args: argparse.Namespace
) -> tuple[Model, dict[str, Any]]:
    if in_memory:
        (table,) = data
        formula, weights = design.terms.formula, design.weights
        model = lm(formula, table, weights=weights, backend=args.backend, first_row=1)
        found = args.cv and model.cross_validate(args.cv)
        validation = found and stream.Validation(found.test_mse, found.test_stderr)
    else:
        model, validation = stream.fit(design, data, args.backend, args.cv)
    if not validation:
        return model, {}
    return model, {"cv_folds": args.cv, "cv_mse": validation.mse, "cv_stderr": validation.stderr}


def _tested(model: Model, training: Iterable[pa.Table], test: Source) -> dict[str, Any]:
    chunks = Chunks(test, request.for_testing(model.design, next(iter(training)).schema))
    try:
        test_mse, count, dropped = stream.mean_squared_error(model, chunks)
    except FileError:
        raise
    except ValueError as error:
        raise FileError(f"{test.label}: {error}") from None
    if model.design.weights is None:
        train_mse = model.rss / model.nobs
    else:
        train_mse, *_ = stream.mean_squared_error(model, training)
    return {
        "train_mse": train_mse,
        "test_mse": test_mse,
        "test_nobs": count,
        "test_dropped": dropped,
    }
