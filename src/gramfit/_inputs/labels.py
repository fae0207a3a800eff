"""Column names and row indexes: an answer respects them, or the call is refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gramfit._backends.containers import Axis, opened
from gramfit._core.stored import stored
from gramfit._inputs.indexes import REORDERED, mismatch

_MOST_NAMED = 12


@stored
class Names(NamedTuple):
    """Those of X's columns and of the responses, where the containers have any."""

    columns: tuple[str, ...] | None = None
    responses: tuple[str, ...] | None = None


def column_names(value: Any) -> tuple[str, ...] | None:
    """The names of a table's columns, or of a series. The default 0, 1, 2, ... count as none."""
    container, value = opened(value)
    names = container.names(value)
    if names is None or all(name is None for name in names):
        return None
    if all(type(name) is int for name in names) and list(names) == list(range(len(names))):
        return None
    return tuple(map(str, names))


def match_columns(
    given: Sequence[str] | None,
    expected: Sequence[str] | None,
    name: str = "X",
    other: str = "the fit",
) -> list[int] | None:
    """Where each expected column stands among those given; None if they go by position."""
    if given is None or expected is None or tuple(given) == tuple(expected):
        return None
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
