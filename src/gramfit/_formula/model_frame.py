"""A formula's variables, evaluated on one table: R's model frame."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from gramfit._backends.numbering import Keys, combined
from gramfit._formula.evaluate import Scope
from gramfit._formula.expression import Name, Variable, names_in
from gramfit._formula.functions import CONSTANTS
from gramfit._formula.table import Table, unknown_column
from gramfit._formula.terms import Terms
from gramfit._formula.times import Unit
from gramfit._formula.values import Factor, Floats, Mask, Value, as_factor, is_missing, numbers
from gramfit._inputs.keys import as_keys, key_names


@dataclass(frozen=True)
class ModelFrame:
    regressors: list[Value]
    response: Value | None
    offset: Floats | None
    weights: Floats | None
    absorbed: tuple[Keys, ...]
    groups: Keys | None
    missing: Mask

    @classmethod
    def of(
        cls,
        terms: Terms,
        scope: Scope,
        table: Table,
        *,
        response: bool,
        weights: Any = None,
        by: Any = None,
    ) -> ModelFrame:
        """`weights` and `by` are as `lm` takes them."""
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
        absorbed = tuple(
            combined([_keys(scope, variable, table) for variable in term])
            for term in terms.absorbed
        )
        groups = None if by is None else _groups(by, table)
        for keys in absorbed if groups is None else (*absorbed, groups):
            missing |= keys.labels < 0
        return cls(regressors, y, offset, w, absorbed, groups, missing)

    def exclude_removed(self, terms: Terms, scope: Scope, table: Table) -> None:
        """As in R, `. - x` still drops the rows that lack x, so both models have the same rows.

        Text is exempt: R reads an empty text cell as a value, where other readers give a null.
        """
        for variable in terms.removed:
            value = scope.value(variable, table)
            if not isinstance(value, Factor) or value.kind != "text":
                np.logical_or(self.missing, is_missing(value), out=self.missing)


def _keys(scope: Scope, variable: Variable, table: Table) -> Keys:
    node = variable.node
    if isinstance(node, Name) and node.name in scope.columns:
        return table.keys(node.name)
    factor = as_factor(scope.categories(node, scope.value(variable, table), table))
    levels, places = as_keys(list(factor.levels), len(factor.levels), variable.label)
    return Keys(levels, np.append(places, -1)[factor.codes])


def by_names(by: Any, table: Table) -> tuple[str, ...]:
    """The columns that `by` names, or none if it holds the keys themselves."""
    if isinstance(by, str):
        return (by,)
    if not isinstance(by, list | tuple) or not all(isinstance(name, str) for name in by):
        return ()
    # Keys repeat, so distinct words of which one is a column's name are all meant as names.
    return tuple(by) if len(set(by)) == len(by) and not set(by).isdisjoint(table.names) else ()


def by_parts(by: Any, table: Table) -> tuple[str, ...] | None:
    """The names of the parts of each group's key."""
    return by_names(by, table) or key_names(by)


def _groups(by: Any, table: Table) -> Keys:
    if names := by_names(by, table):
        return combined([table.keys(name) for name in names])
    table.require_aligned("by", by)
    return as_keys(by, table.size or 0)


@dataclass(frozen=True)
class Tables:
    """Chunks as tables, as often as they are asked for."""

    chunks: Iterable[Any]
    columns: tuple[str, ...]
    units: dict[str, Unit]

    def __iter__(self) -> Iterator[Table]:
        return (Table.of(chunk, self.columns, self.units) for chunk in self.chunks)


def resolve(terms: Terms, names: tuple[str, ...], env: Mapping[str, Any]) -> tuple[str, ...]:
    """The columns that a formula reads. A column hides a constant or an `env` entry."""
    return _resolve(terms, names, frozenset(env))


@lru_cache(maxsize=256)
def _resolve(terms: Terms, names: tuple[str, ...], env: frozenset[str]) -> tuple[str, ...]:
    available = set(names)
    for variable in terms.every:
        for name in names_in(variable.node):
            known = name in env or (name in CONSTANTS and not variable.is_name)
            if name not in available and not known:
                raise unknown_column(name, names)
    return columns_of(terms.every, available)


def columns_of(variables: Iterable[Variable], available: Iterable[str]) -> tuple[str, ...]:
    known = set(available)
    return tuple(dict.fromkeys(n for v in variables for n in names_in(v.node) if n in known))
