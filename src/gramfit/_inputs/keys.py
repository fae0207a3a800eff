"""Keys of groups, clusters, folds and factors: checked, numbered, and found among a fit's own."""

from __future__ import annotations

import datetime
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit._backends import NUMPY, backend_of, is_dask
from gramfit._backends.containers import opened
from gramfit._backends.named import host
from gramfit._backends.numbering import Keys, of_column
from gramfit._inputs.labels import as_names, column_names, match_columns


def as_keys(keys: Any, n: int, name: str = "by") -> Keys:
    """Number the keys of `n` rows. None, NaN, NaT, NA, null and masked keys are missing.

    Groups, clusters, folds and absorbed factors are all read here. `name` is the argument's.
    """
    if isinstance(keys, Keys):
        return keys
    _, keys = opened(keys)
    keys = keys.data if hasattr(type(keys), "dims") else keys  # xarray
    _check(keys, n, name)
    backend = backend_of(keys)
    if not backend.concrete(keys):
        raise TypeError(
            f"{name} is traced, but its values decide the number of groups; close over it as a "
            "NumPy array instead of passing it to the transformed function"
        )
    try:
        distinct, labels = of_column(keys if backend is NUMPY else backend.to_host(keys))
    except TypeError as error:
        raise TypeError(
            f"the keys in {name} cannot be sorted ({error}); pass all numbers or all text"
        ) from error
    if backend is not NUMPY and distinct.dtype != object:
        distinct = backend.xp.asarray(distinct, device=backend.device(keys))
    return Keys(distinct, np.ascontiguousarray(labels, np.int64))


def _check(keys: Any, n: int, name: str) -> None:
    if is_dask(keys):
        raise TypeError(f"{name} is a Dask collection; pass {name}.compute()")
    if isinstance(keys, dict | set | frozenset):
        kind = type(keys).__name__
        raise TypeError(f"{name} is a {kind}; pass a sequence with a key for each row")
    if isinstance(keys, str | bytes) or not (hasattr(keys, "shape") or hasattr(keys, "__len__")):
        raise ValueError(f"{name} must hold a key for each of the {n} rows, not {keys!r}")
    shape = tuple(keys.shape) if hasattr(keys, "shape") else (len(keys),)
    if shape[:1] != (n,) or len(shape) > 2 or 0 in shape[1:]:
        raise ValueError(f"{name} has shape {shape}, but needs a key for each of the {n} rows")


def key_names(keys: Any) -> tuple[str, ...] | None:
    """The names of the parts of each key, if it has several and they are named."""
    container, keys = opened(keys)
    if isinstance(keys, Mapping):
        return as_names(list(keys))
    if type(keys) not in (list, tuple):
        several = len(getattr(keys, "shape", ())) == 2
        return column_names(keys) if several else as_names(container.parts(keys))
    columns = []
    for column in keys:
        container, column = opened(column)
        names = container.names(column) if hasattr(column, "shape") else None
        if not names or names[0] is None:
            return None
        columns.append(names[0])
    return as_names(columns)


def key_order(
    given: tuple[str, ...] | None, fitted: tuple[str, ...] | None, name: str, count: int
) -> list[int] | None:
    """`match_columns` for keys of `count` parts, which go by position if all names are new."""
    if given and fitted and set(given).isdisjoint(fitted):
        return None
    return match_columns(given, fitted, name, count=count)


def as_fitted(keys: Keys, given: tuple[str, ...] | None, fitted: tuple[str, ...] | None) -> Keys:
    """New keys whose parts are named `given`, with those in the order of a fit's, for `located`."""
    if given is None or not len(keys.distinct) or not isinstance(keys.distinct[0], tuple):
        return keys
    if (order := key_order(given, fitted, "by", len(keys.distinct[0]))) is None:
        return keys
    turned = (tuple(key[j] for j in order) for key in keys.distinct)
    return keys._replace(distinct=np.fromiter(turned, object))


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
