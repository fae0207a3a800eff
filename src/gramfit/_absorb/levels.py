"""`absorb=`: the factors' keys, split up, named and numbered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit._absorb.demean import Factors
from gramfit._backends.containers import opened
from gramfit._backends.numbering import Keys
from gramfit._inputs.keys import as_keys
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
    return {name: as_keys(keys, n, title(name)) for name, keys in factors.items()}


def packed(codes: Sequence[NDArray[Any]], sizes: Sequence[int]) -> Factors:
    return Factors(np.array(codes, np.int32), np.cumsum([0, *sizes], dtype=np.int64))


def in_order(factors: Named, names: Sequence[str | int], order: Sequence[int] | None) -> list[Any]:
    """New keys in the order of the fit's factors: in `order`, by name, or else by position."""
    if len(factors) != len(names):
        raise ValueError(f"absorb has {len(factors)} factors, but the fit has {len(names)}")
    given, own = (
        list(map(str, keys)) if all(isinstance(key, str) for key in keys) else None
        for keys in (factors, names)
    )
    order = order or match_columns(given, own, "absorb") or range(len(names))
    columns = list(factors.values())
    return [columns[j] for j in order]
