"""One column of any library, as numbers, times, a matrix or a factor."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from gramfit._backends import containers
from gramfit._formula.times import Times
from gramfit._formula.values import Factor, Floats, Matrix, Value, factor_of_cells, logical
from gramfit._inputs.keys import as_keys

_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_TIMES = {"datetime64", "datetime", "date", "timedelta64", "timedelta"}


def is_scalar(column: Any) -> bool:
    sized = hasattr(column, "__len__") and getattr(column, "ndim", 1) > 0
    return isinstance(column, str) or not sized


def repeated(scalar: Any, count: int) -> Any:
    """A column of one value, which keeps its type."""
    if scalar is np.ma.masked or np.ma.is_masked(scalar):
        return [None] * count
    value = np.asarray(scalar)
    return np.repeat(value, count) if value.dtype.kind in "mM" else [value.item()] * count


def unmasked(cells: Any) -> Any:
    """A list with None for its masked values, such as `list()` makes of a masked array."""
    if type(np.ma.masked) not in set(map(type, cells)):
        return cells
    return [None if cell is np.ma.masked else cell for cell in cells]


def read_column(column: Any, name: str) -> Value | Times:
    if type(column) is np.ndarray or isinstance(column, pd.Series):
        dtype = column.dtype
        if isinstance(dtype, np.dtype) and dtype.kind in "fiu" and column.ndim == 1:
            return _floats(column.to_numpy() if isinstance(column, pd.Series) else column)
    if not isinstance(column, pd.Series | nw.Series):
        column = nw.from_native(column, series_only=True, pass_through=True)
    if isinstance(column, nw.Series):
        return _from_narwhals(column, name)
    if not isinstance(column, pd.Series | pd.Categorical | pd.Index | np.ndarray):
        column = np.asarray(column) if hasattr(column, "__array__") else unmasked(list(column))
    if isinstance(column, np.ndarray):
        if column.ndim == 2 and column.dtype.kind in "biufO":
            return Matrix.numbered(np.asarray(np.ma.filled(column.astype(np.float64), np.nan)))
        if column.ndim != 1:
            raise TypeError(f"column {name!r} must be one column, or a matrix of real numbers")
        if column.dtype.kind in "mM":
            return Times.of(np.ma.filled(column, column.dtype.type("NaT")))
        if np.ma.isMaskedArray(column) and column.dtype.kind not in "fiu":
            column = column.tolist()
    return _from_pandas(pd.Series(column), name)


def _floats(values: Any) -> Floats:
    return values if values.dtype == np.float32 else np.asarray(values, dtype=np.float64)


def _from_pandas(series: pd.Series, name: str) -> Value | Times:
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes, levels = series.cat.codes.to_numpy(np.intp), tuple(series.cat.categories.tolist())
        contrasts = "poly" if series.cat.ordered else "treatment"
        return Factor(codes, levels, "factor", True, contrasts, column=name)
    if isinstance(series.dtype, pd.ArrowDtype):
        import pyarrow as pa

        column = nw.from_native(pa.chunked_array(pa.array(series)), series_only=True)
        return _from_narwhals(column, name)
    kind = pd.api.types.infer_dtype(series.dropna() if series.dtype == object else series)
    if kind in _NUMBERS:
        return np.asarray(series.to_numpy(dtype=np.float64, na_value=np.nan))
    if kind == "boolean":
        return logical(series.to_numpy(dtype=bool, na_value=False), series.isna().to_numpy())
    if kind in _TIMES:
        return Times.of_series(series, kind, name)
    if kind == "complex" or not all(map(pd.api.types.is_hashable, series.dropna().head(1))):
        raise TypeError(f"column {name!r} must hold real numbers, text, booleans or dates")
    return factor_of_cells(series, "text", name)


def _from_narwhals(series: Any, name: str) -> Value | Times:
    native, dtype = series.to_native(), series.dtype
    if hasattr(getattr(native, "type", None), "index_type"):
        return _dictionary(native, name)
    if str(getattr(native, "type", "")) == "string_view":  # which older Arrow can hardly compute on
        return factor_of_cells(np.array(native.to_pylist(), object), "text", name)
    if dtype == nw.Float32:
        return np.asarray(series.to_numpy())
    if dtype.is_numeric():
        return np.asarray(containers.cells(native), dtype=np.float64)
    if dtype == nw.Boolean:
        return logical(series.fill_null(False).to_numpy(), series.is_null().to_numpy())
    if dtype in (nw.Date, nw.Datetime, nw.Duration):
        zone = getattr(dtype, "time_zone", None)
        return Times.of(series.to_numpy(), zone and pd.Timestamp(0, tz=zone).tzinfo)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return _from_pandas(pd.Series(series.to_list()), name)
    return _text(series, name)


def _dictionary(column: Any, name: str) -> Factor:
    """An Arrow dictionary, in the order of its levels. Each chunk has its own."""
    places: dict[Any, int] = {}
    codes = [np.empty(0, np.intp)]
    for chunk in column.chunks:
        levels = chunk.dictionary.to_pylist()
        own = [-1 if pd.isna(level) else places.setdefault(level, len(places)) for level in levels]
        codes.append(np.array([*own, -1])[chunk.indices.cast("int64").fill_null(-1).to_numpy()])
    contrasts = "poly" if column.type.ordered else "treatment"
    return Factor(np.concatenate(codes), tuple(places), "factor", True, contrasts, column=name)


def _text(series: Any, name: str) -> Factor:
    found, codes = as_keys(series, len(series), name)
    factor = Factor(codes, tuple(found.tolist()), "text", column=name)
    if series.dtype != nw.Enum:
        return factor if series.dtype == nw.String else replace(factor, kind="factor")
    return _in_order(replace(factor, kind="factor", declared=True), series.dtype.categories)


def _in_order(factor: Factor, levels: Iterable[Any]) -> Factor:
    places = {level: i for i, level in enumerate(dict.fromkeys([*levels, *factor.levels]))}
    codes = factor.spread([places[level] for level in factor.levels], -1)
    return replace(factor, codes=codes, levels=tuple(places))


def as_enum(factor: Factor, metadata: dict[bytes, bytes]) -> Factor:
    """A polars `Enum` reaches Arrow as an ordered dictionary, with its levels in the metadata.

    Each is written after its length in bytes and a semicolon.
    """
    text = next((v for key, v in metadata.items() if key.startswith(b"_PL_ENUM_VALUES")), None)
    if text is None:
        return factor
    levels, start, length = [], 0, re.compile(rb"(\d+);")
    while found := length.match(text, start):
        start = found.end() + int(found[1])
        levels.append(text[found.end() : start].decode(errors="replace"))
    return _in_order(replace(factor, contrasts="treatment"), levels)
