"""`gramfit fit`: from the arguments to the text to print."""

import argparse
import unicodedata
import warnings
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gramfit._backends import memory
from gramfit._backends.named import on_backend
from gramfit._cli import chunks, out_of_core, output, picture, request, residuals_file
from gramfit._cli.arguments import Job
from gramfit._cli.chunks import Chunks
from gramfit._cli.files import open_source
from gramfit._cli.header import formula_words
from gramfit._cli.options import read_options
from gramfit._cli.source import FileError, Source, is_text
from gramfit._formula import Design, Model, lm
from gramfit._formula.census import too_wide
from gramfit._formula.design import MAX_COLUMNS
from gramfit._formula.terms import parse
from gramfit._results.robust import Robust

_QUICK_CELLS = 1 << 24  # a design of up to 128 MB is built whole
_MOST_CELLS = 1 << 27  # and one of up to 1 GB, if it is too wide to stream
_HELD_SHARE = 1 / 4  # of the memory, for rows that cannot stream; the fit needs copies of them


def run(args: argparse.Namespace) -> str:
    job = Job.of(args)
    words = [*formula_words(job.formula), *filter(None, [job.weights]), *job.keys]
    with ExitStack() as files:
        # Whatever can fail at once does so before the long read.
        files.enter_context(on_backend(job.backend))
        if job.plot:
            picture.check(job.plot)
        if args.residuals:
            residuals_file.check(args.residuals)
        source = files.enter_context(open_source(args.file, words, read_options(args)))
        wanted = request.for_training(job, source.names)
        terms = parse(job.formula, tuple(dict.fromkeys(source.names)), MAX_COLUMNS, job.by)
        job.check(terms)
        out_of_core.check_folds(job.folds if args.stream else None)
        if args.test:
            options = read_options(args, test=True)
            test = files.enter_context(open_source(args.test, wanted.columns, options))

        rows, unstreamable = Chunks(source, wanted), job.needs_all_rows(terms)
        table = _held(source, rows, unstreamable, args.stream)
        data: Iterable[pa.Table] = rows if table is None else [table]
        limit = out_of_core.most_columns(job.folds) if table is None else MAX_COLUMNS
        design = Design.learn(
            job.formula,
            data,
            weights=job.weights,
            by=job.by or None,
            max_columns=limit,
            first_row=1,
        )
        _warn_of_letter_case(design, pa.table({}) if table is None else table, wanted.factors)
        if job.plot and design.responses:
            raise ValueError("--plot draws one response; fit each in turn")
        in_memory = table is not None and bool(
            unstreamable or _builds_whole(design, len(table), job.folds)
        )
        model, extras = _fitted(design, data, in_memory, job)
        errors = _robust(model, data, in_memory, job)

        if args.test:
            extras |= _tested(
                model, data, Chunks(test, request.for_testing(design, rows)), test.label
            )
        if job.plot:
            picture.save(
                model, None if in_memory else out_of_core.sample(data, len(design.names)), job.plot
            )
        if args.residuals:
            numbered = Chunks(source, replace(wanted, numbered=True))
            residuals_file.save(model, numbered, source.place, args.residuals)
    return (output.as_json if args.json else output.as_text)(model, errors, extras)


def _held(source: Source, rows: Chunks, unstreamable: str | None, streams: bool) -> pa.Table | None:
    """All the rows, unless they are to be streamed."""
    if unstreamable is None:
        return None if streams else rows.whole(chunks.HELD_BYTES)
    if streams:
        raise ValueError(f"{unstreamable} cannot be streamed; leave out --stream")
    room = memory.limit()
    if source.size > room or (table := rows.whole(_HELD_SHARE * room)) is None:
        raise ValueError(
            f"{unstreamable} cannot be streamed, and {source.label} is too large to fit in this "
            f"process's {room / 2**30:,.1f} GiB of memory; fit part of it, or do without"
        )
    return table


def _warn_of_letter_case(design: Design, table: pa.Table, factors: Collection[str]) -> None:
    """Levels such as Oslo and OSLO stay apart, as they do in R, but may be meant as one."""
    codings = zip(design.terms.variables, design.codings, strict=True)
    levels = {variable.label: getattr(coding, "labels", ()) for variable, coding in codings}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in factors and is_text(column.type):  # groups, clusters and absorbed factors too
            levels[name] = column.unique().drop_null().to_pylist()
    for labels in levels.values():
        first: dict[str, str] = {}
        for label in sorted(labels):
            look = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
            if (twin := first.setdefault(look, label)) != label:
                warnings.warn(
                    f"the levels {twin!r} and {label!r} differ only in case or form, and are "
                    "fitted as two; if they are one, spell them alike in the file",
                    stacklevel=1,
                )
                break


def _builds_whole(design: Design, rows: int, folds: int | None) -> bool:
    """Whether to build the design of a table in memory at once, rather than stream its slices."""
    width, limit = len(design.names), out_of_core.most_columns(folds)
    if width <= limit:
        return rows * width <= _QUICK_CELLS
    if rows * width > _MOST_CELLS:
        raise too_wide(design.terms, design.codings, f"the limit for {rows:,} rows is {limit:,}")
    return True


def _fitted(
    design: Design, data: Iterable[pa.Table], in_memory: bool, job: Job
) -> tuple[Model, dict[str, Any]]:
    if in_memory:
        (table,) = data
        by = job.by or None
        model = lm(job.formula, table, weights=job.weights, by=by, backend=job.backend, first_row=1)
        found = model.cross_validate(job.folds) if job.folds else None
        validation = found and out_of_core.Validation(found.test_mse, found.test_stderr)
    else:
        model, validation = out_of_core.fit(design, data, job.backend, job.folds)
    if not validation:
        return model, {}
    return model, {"cv_folds": job.folds, "cv_mse": validation.mse, "cv_stderr": validation.stderr}


def _robust(model: Model, data: Iterable[pa.Table], in_memory: bool, job: Job) -> list[Robust]:
    """The robust errors of the model, or of each of its groups; none if they are not asked for."""
    if job.kind is None:
        return []
    if not in_memory:
        return [out_of_core.robust(model, data, job.kind or None, job.cluster)]
    models = [model] if model.groups is None else map(model.group, model.groups)
    options: Any = {"cluster": list(job.cluster) or None, "lags": job.lags, "time": job.time}
    return [one.robust(job.kind or None, **options) for one in models]


def _tested(model: Model, training: Iterable[pa.Table], test: Chunks, label: str) -> dict[str, Any]:
    try:
        test_mse, count, dropped = out_of_core.mean_squared_error(model, test)
    except FileError:
        raise
    except ValueError as error:
        raise FileError(f"{label}: {error}") from None
    if model.design.weights is None and model.groups is None:
        train_mse = model.rss / model.nobs
    else:
        train_mse, *_ = out_of_core.mean_squared_error(model, training)
    return {
        "train_mse": train_mse,
        "test_mse": test_mse,
        "test_nobs": count,
        "test_dropped": dropped,
    }
