"""A formula's variables, evaluated on one table: R's model frame."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from gramfit._formula.evaluate import Scope
from gramfit._formula.expression import Variable, names_in
from gramfit._formula.functions import CONSTANTS
from gramfit._formula.table import Table, unknown_column
from gramfit._formula.terms import Terms
from gramfit._formula.values import Factor, Floats, Mask, Value, is_missing, numbers


@dataclass(frozen=True)
class Frame:
    regressors: list[Value]
    response: Value | None
    offset: Floats | None
    weights: Floats | None
    missing: Mask

    @classmethod
    def of(
        cls, terms: Terms, scope: Scope, table: Table, *, response: bool, weights: Any = None
    ) -> Frame:
        """`weights` is a column's name or its values."""
        regressors = [scope.value(variable, table) for variable in terms.variables]
        y = scope.value(terms.response, table) if response else None
        offsets = [numbers(scope.value(variable, table)) for variable in terms.offsets]
        if any(values.ndim > 1 for values in offsets):
            raise ValueError("an offset must be one column")
        offset = np.sum(offsets, axis=0) if offsets else None
        w = None if weights is None else numbers(table.weights(weights))
        missing = np.zeros(table.size or 0, dtype=bool)
        for value in (*regressors, y, offset, w):
            if value is not None:
                missing |= is_missing(value)
        return cls(regressors, y, offset, w, missing)

    def exclude_removed(self, terms: Terms, scope: Scope, table: Table) -> None:
        """As in R, `. - x` still drops the rows that lack x, so both models have the same rows.

        Text is exempt: R reads an empty text cell as a value, where other readers give a null.
        """
        for variable in terms.removed:
            value = scope.value(variable, table)
            if not isinstance(value, Factor) or value.kind != "text":
                np.logical_or(self.missing, is_missing(value), out=self.missing)


@dataclass(frozen=True)
class Tables:
    """Chunks as tables, as often as they are asked for."""

    chunks: Iterable[Any]
    columns: tuple[str, ...]

    def __iter__(self) -> Iterator[Table]:
        return (Table.of(chunk, self.columns) for chunk in self.chunks)


def resolve(terms: Terms, names: tuple[str, ...], env: Mapping[str, Any]) -> tuple[str, ...]:
    """The columns that a formula reads. A column hides a constant or an `env` entry."""
    return _resolve(terms, names, frozenset(env))


@lru_cache(maxsize=256)
def _resolve(terms: Terms, names: tuple[str, ...], env: frozenset[str]) -> tuple[str, ...]:
    available = set(names)
    variables = (terms.response, *terms.variables, *terms.offsets, *terms.removed)
    for variable in variables:
        for name in names_in(variable.node):
            known = name in env or (name in CONSTANTS and not variable.is_name)
            if name not in available and not known:
                raise unknown_column(name, names)
    return columns_of(variables, available)


def columns_of(variables: Iterable[Variable], available: Iterable[str]) -> tuple[str, ...]:
    known = set(available)
    return tuple(dict.fromkeys(n for v in variables for n in names_in(v.node) if n in known))
