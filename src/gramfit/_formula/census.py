"""The pass over a table that settles each variable's type and levels, and the design's width."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from gramfit._formula import numeric_text
from gramfit._formula.coding import Coding, Levels, Numeric, lay_out, widths
from gramfit._formula.model_frame import ModelFrame
from gramfit._formula.terms import Terms
from gramfit._formula.values import (
    Factor,
    Mask,
    Matrix,
    NotNumericError,
    Value,
    as_factor,
    is_missing,
    label,
)
from gramfit._results.display import printable

_PLAIN = Numeric()


class _Seen:
    """The levels of one factor that occur in complete rows."""

    def __init__(self, first: Factor) -> None:
        self.like = replace(first, codes=first.codes[:0], levels=())
        self.order: dict[str, Any] = {}
        self.used: set[str] = set()
        self.count = 0

    def add(self, factor: Factor, kept: Mask, most: int) -> None:
        """Past `most` levels the design is refused, so no more are looked at."""
        present = np.flatnonzero(np.bincount(factor.codes[kept]))
        used = {label(factor.levels[i]): factor.levels[i] for i in present[:most]}
        if factor.declared and len(present) <= most:
            self.order.update(zip(factor.labels, factor.levels, strict=True))
        self.order.update(used)
        self.used.update(used)
        self.count = max(len(self.used), len(present) * (len(present) > most))

    def levels(self, name: str) -> Levels:
        seen = {key: level for key, level in self.order.items() if key in self.used}
        return Levels.of(seen, self.like, name)


class Census:
    def __init__(self, terms: Terms, max_columns: int) -> None:
        self._terms, self._max_columns = terms, max_columns
        self._kinds: list[Numeric | _Seen] = []
        self._factors: dict[int, _Seen] = {}
        self._rows = self._complete = 0
        self._missing: Counter[str] = Counter()

    @property
    def settled(self) -> bool:
        """Whether further chunks have nothing to add."""
        return self._complete > 0 and not self._factors

    def add(self, frame: ModelFrame) -> None:
        complete = frame.missing.size - int(np.count_nonzero(frame.missing))
        self._rows += frame.missing.size
        if complete == 0:  # a column of nothing but nulls says nothing of its type
            self._count_missing(frame)
            return
        if self._complete == 0:
            self._kinds = [_kind(value) for value in frame.regressors]
            self._factors = {i: k for i, k in enumerate(self._kinds) if isinstance(k, _Seen)}
        self._complete += complete
        for i, seen in self._factors.items():
            seen.add(as_factor(frame.regressors[i]), ~frame.missing, self._max_columns + 1)
        if self._factors:
            self._refuse_early()

    def codings(self) -> tuple[Coding, ...]:
        if self._complete == 0:
            raise ValueError(self._why_empty())
        self._check_text()
        return tuple(
            kind.levels(printable(variable.label)) if isinstance(kind, _Seen) else kind
            for kind, variable in zip(self._kinds, self._terms.variables, strict=True)
        )

    def _refuse_early(self) -> None:
        """Levels only grow, so a design that is too wide now will stay so."""
        so_far = tuple(
            Levels(("",) * kind.count) if isinstance(kind, _Seen) else kind for kind in self._kinds
        )
        if sum(widths(lay_out(self._terms, so_far), so_far)) > self._max_columns:
            self._check_text()
            raise too_wide(self._terms, so_far, f"the limit is {self._max_columns:,}")

    def _check_text(self) -> None:
        for seen in self._factors.values():
            is_text = seen.like.kind == "text" and seen.like.column is not None
            if is_text and numeric_text.looks_numeric(seen.used, self._complete):
                raise NotNumericError(seen.like.column)

    def _count_missing(self, frame: ModelFrame) -> None:
        labels = [v.label for v in (*self._terms.variables, self._terms.response)]
        for name, value in zip(labels, (*frame.regressors, frame.response), strict=True):
            if value is not None:
                self._missing[name] += int(is_missing(value).sum())

    def _why_empty(self) -> str:
        if self._rows == 0:
            return "the data has no rows"
        name, count = self._missing.most_common(1)[0]
        if count == 0:
            terms = self._terms
            others = (*terms.offsets, *terms.absorbed_variables, *terms.removed)
            where = printable(", ".join(v.label for v in others)) or "weights or by"
            return f"no row is complete; look for missing values in {where}"
        return (
            f"no row is complete: {printable(name)} is missing in {count:,} of {self._rows:,} "
            "rows; fill it in or drop it from the data"
        )


def _kind(value: Value) -> Numeric | _Seen:
    if isinstance(value, Factor):
        return _Seen(value)
    return Numeric(value.suffixes) if isinstance(value, Matrix) else _PLAIN


def too_wide(terms: Terms, codings: tuple[Coding, ...], limit: str) -> ValueError:
    counts = widths(lay_out(terms, codings), codings)
    most = max(counts)
    widest = printable(terms.label(terms.terms[counts.index(most)]))
    share = f"{widest} alone makes {most:,}" if most > 1 else f"there are {len(counts):,} terms"
    return ValueError(
        f"the design is too wide: it has {sum(counts):,} columns or more, {share}, and {limit}; "
        "leave terms out, merge levels, or absorb a factor as in y ~ x | g"
    )
