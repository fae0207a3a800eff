"""Column names and row indexes: an answer respects them, or the call is refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gramfit._backends.containers import Axes, Axis, opened
from gramfit._core.stored import stored
from gramfit._inputs.indexes import REORDERED, mismatch

_MOST_NAMED = 12


@stored
class Names(NamedTuple):
    """Those of X's columns and of the responses, as `as_names` gives them."""

    columns: tuple[str, ...] | None = None
    responses: tuple[str, ...] | None = None

    def either(self, other: Names) -> Names:
        """The names of two sets of rows, once the other's columns are in this order."""
        pairs = zip(self, other, strict=True)
        return Names(*(b if a is None or not (a or are_numbers(b)) else a for a, b in pairs))


def as_names(labels: Sequence[Hashable] | None) -> tuple[str, ...] | None:
    """Labels as text; None if there are none, and `()` for the default 0, 1, 2, ...

    Those are not shown, and are matched only with the same numbers in another order.
    """
    if labels is None or all(label is None for label in labels):
        return None
    if all(type(label) is int for label in labels) and list(labels) == list(range(len(labels))):
        return ()
    return tuple(map(str, labels))


def column_names(value: Any) -> tuple[str, ...] | None:
    """The names of a table's columns, or of a series."""
    container, value = opened(value)
    return as_names(container.names(value))


def entry_names(value: Any) -> tuple[str, ...] | None:
    """The index of an argument whose entries go with columns or responses, and not with rows."""
    container, value = opened(value)
    index = next((own.index for own in container.axes(value)), None)
    return None if index is None else as_names(index.tolist())


def are_numbers(names: Sequence[str] | None) -> bool:
    """Whether these are 0, 1, 2, ... in some order."""
    return not names or set(names) == set(map(str, range(len(names))))


def match_columns(
    given: Sequence[str] | None,
    expected: Sequence[str] | None,
    name: str = "X",
    other: str = "the fit",
    count: int | None = None,
) -> list[int] | None:
    """Where each expected column stands among those given; None if they go by position.

    `count` is the number given, unless that is known to be right.
    """
    if given is None or expected is None or tuple(given) == tuple(expected):
        return None
    if not (given and expected):
        numbers = given or expected
        if not are_numbers(numbers) or count not in (None, len(numbers)):
            return None
        default = [*map(str, range(len(numbers)))]
        given, expected = given or default, expected or default
    have, want = Counter(given), Counter(expected)
    if have != want:
        faults = [f"lacks {listed(list(want - have))}"] if want - have else []
        faults += [f"has {listed(list(have - want))} besides"] if have - want else []
        raise ValueError(
            f"{name} does not have the columns of {other}: it {' and '.join(faults)}; select or "
            "rename its columns, or pass a plain array to match them by position"
        )
    if len(want) < len(expected):
        raise ValueError(
            f"{name} has the columns of {other} in another order, and more than one is named "
            f"{want.most_common(1)[0][0]!r}; give each its own name"
        )
    place = {column: j for j, column in enumerate(given)}
    return [place[column] for column in expected]


def value_order(values: Any, R: Any, picked: Sequence[str] | None) -> list[int] | None:
    """`match_columns` for the values of restrictions, which may be known by the index of the table
    R, or else by the one coefficient that each has `picked`."""
    given, own = entry_names(values), entry_names(R) if np.ndim(R) == 2 else None
    if given and not own and picked and Counter(given) == Counter(picked):
        own = tuple(picked)
    return match_columns(given, own, "value", "R's rows")


def listed(names: Sequence[Any]) -> str:
    """The first few, quoted so that no control character reaches a terminal."""
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more


def require_aligned(values: Mapping[str, Any], row_axes: Mapping[str, int] | None = None) -> None:
    """Refuse arguments whose indexes show that matching their rows by position is a mistake.

    `row_axes` gives the axis of the rows where it is not 0. The axes before it are compared too,
    as they broadcast.
    """
    labelled = []
    for name, value in values.items():
        container, value = opened(value)
        if axes := container.axes(value):
            labelled.append(
                (name, axes, row_axes.get(name, 0) if row_axes and len(axes) > 1 else 0)
            )
    for (first, own, i), (second, other, j) in combinations(labelled, 2):
        for a, b in zip(own[i::-1], other[j::-1], strict=False):
            if a.name != b.name and (_has(own, b.name) or _has(other, a.name)):
                raise ValueError(
                    f"the dimension {a.name!r} of {first} would be matched with {b.name!r} of "
                    f"{second}; transpose them so that X is (..., rows, columns)"
                )
            if a.index is None or b.index is None:
                continue
            if fault := mismatch(a.index, b.index):
                cures = _cures(first, second, b, fault)
                raise ValueError(f"{second} has {first}'s {fault}; {cures}")


def require_same_fits(X: Any, ridge: Any) -> None:
    """`require_aligned` for a ridge, whose axes go with the leading ones of X."""
    container, X = opened(X)
    if leading := container.axes(X)[:-2]:
        require_aligned({"X": Axes(leading), "ridge": ridge}, {"X": -1, "ridge": -1})


def _has(axes: Sequence[Axis], name: Any) -> bool:
    """xarray numbers the dimensions that it was given no names for."""
    return name is not None and not str(name).startswith("dim_") and name in (a.name for a in axes)


def _cures(first: str, second: str, axis: Axis, fault: str) -> str:
    if fault == REORDERED:
        method = f".loc[{first}.index]" if axis.name is None else f".reindex_like({first})"
        by_index = f"pass {second}{method}"
    elif axis.name is None:
        by_index = f'take {first}.align({second}, join="inner", axis=0)'
    else:
        by_index = f"take xarray.align({first}, {second})"
    return f"{by_index} to match rows by index, or {second}.to_numpy() to match them by position"
