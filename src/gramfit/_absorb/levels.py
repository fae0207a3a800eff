"""`absorb=`: the factors' keys, numbered; and new keys, found among a fit's levels."""

from __future__ import annotations

import datetime
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit._absorb.demean import Factors
from gramfit._backends.containers import opened
from gramfit._backends.named import host
from gramfit._inputs.keys import Keys, factorise
from gramfit._inputs.labels import column_names, listed, match_columns

Named = dict[str | int, Any]  # by each factor's name, or by its position if it has none


def factors_in(absorb: Any, n: int) -> Named:
    """Each factor's keys, from one column, a list or dict of columns, or a table."""
    if isinstance(absorb, Mapping):
        return dict(absorb)
    container, value = opened(absorb)
    names: Sequence[str | None]
    if len(getattr(value, "shape", ())) == 2:
        columns = container.columns(value)
        names = column_names(value) or [None] * len(columns)
    else:
        is_list = isinstance(value, list | tuple) and (len(value) != n or _is_column(value[0], n))
        if is_list and any(isinstance(item, str) for item in value):
            raise ValueError(
                f"absorb must hold a key for each of the {n} rows in each factor, such as "
                f"[data['firm'], data['year']]; it has {listed(value[:2])}. For names, use lm"
            )
        columns = list(value) if is_list else [value]
        names = [":".join(column_names(column) or ()) or None for column in columns]
    distinct = [name if list(names).count(name) == 1 else None for name in names]
    return {
        name or j: column for j, (name, column) in enumerate(zip(distinct, columns, strict=True))
    }


def _is_column(value: Any, n: int) -> bool:
    return (
        not isinstance(value, str | bytes | tuple) and hasattr(value, "__len__") and len(value) == n
    )


def title(name: str | int) -> str:
    """How messages call a factor."""
    return f"absorb[{name!r}]"


def numbered(factors: Named, n: int) -> dict[str | int, Keys]:
    return {name: factorise(keys, n, title(name)) for name, keys in factors.items()}


def packed(codes: Sequence[NDArray[Any]], sizes: Sequence[int]) -> Factors:
    return Factors(np.array(codes, np.int32), np.cumsum([0, *sizes], dtype=np.int64))


def in_order(factors: Named, names: Sequence[str | int]) -> list[Any]:
    """New keys in the order of the fit's factors: by name if all have one, else by position."""
    if len(factors) != len(names):
        raise ValueError(f"absorb has {len(factors)} factors, but the fit has {len(names)}")
    given, own = (
        list(map(str, keys)) if all(isinstance(key, str) for key in keys) else None
        for keys in (factors, names)
    )
    order = match_columns(given, own, "absorb") or range(len(names))
    columns = list(factors.values())
    return [columns[j] for j in order]


def located(keys: Keys, levels: NDArray[Any]) -> NDArray[np.intp]:
    """Each row's place among `levels`: -1 for a missing key, and -2 for one that is not there."""
    place = {key: i for i, key in enumerate(_comparable(levels))}
    found = [place.get(key, -2) for key in _comparable(host(keys.distinct))]
    return np.array([*found, -1], np.intp).take(np.asarray(keys.labels))


def _comparable(keys: NDArray[Any]) -> list[Hashable]:
    if keys.dtype.kind not in "mMO":
        return keys.tolist()
    return list(map(_instant, keys))


def _instant(key: Any) -> Any:
    """Equal times of any type and unit hash alike. Those with a time zone already do."""
    if isinstance(key, tuple):
        return tuple(map(_instant, key))
    if isinstance(key, datetime.date) and getattr(key, "tzinfo", None) is None:
        key = key.to_datetime64() if hasattr(key, "to_datetime64") else np.datetime64(key)
    elif isinstance(key, datetime.timedelta):
        key = key.to_timedelta64() if hasattr(key, "to_timedelta64") else np.timedelta64(key)
    if not isinstance(key, np.datetime64 | np.timedelta64):
        return key
    seconds = key.astype(f"{key.dtype.kind}8[s]")
    return (
        key.dtype.kind,
        int(seconds.astype(int)),
        int((key - seconds).astype("m8[ns]").astype(int)),
    )
