"""Columns of pandas, polars, Arrow and dict tables, read on demand into one form."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from gramfit._formula.values import (
    Factor,
    Floats,
    Matrix,
    Value,
    as_factor,
    factorize,
    length,
    logical,
)

_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}


class Table:
    """Any supported table. Numbers become float64 before any product, so none overflows."""

    def __init__(self, data: Any) -> None:
        self.size: int | None
        self.frame: Any = None  # the formula's variables, once they are evaluated
        self.float32: set[str] = set()  # of the columns read so far
        self._read: dict[str, Value] = {}
        if isinstance(data, pd.DataFrame):
            keys, self.size = data.columns.tolist(), len(data.index)
        elif isinstance(data, Mapping):
            keys, self.size = list(data), None
        else:
            data = _eager(data)
            keys, self.size = data.columns, len(data)
        self.names = tuple(map(str, keys))
        self._keys = dict(zip(self.names, keys, strict=True))
        self._data = data
        if len(self._keys) < len(keys):
            twice = Counter(self.names).most_common(1)[0][0]
            raise ValueError(f"the data has more than one column named {twice!r}; rename one")

    @classmethod
    def of(cls, data: Any, used: Iterable[str] | None = None) -> Table:
        table = data if isinstance(data, Table) else cls(data)
        if used is not None:
            table.rows(used)
        return table

    def rows(self, names: Iterable[str]) -> int:
        """The row count. A dict's is set by the columns in use, and its scalars are repeated."""
        if self.size is not None:
            return self.size
        used = list(names) or self.names[:1]
        sizes = {name: len(c) for name in used if not _is_scalar(c := self._column(name))}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"the columns differ in length: {sizes}")
        self.size = next(iter(sizes.values()), 1)
        return self.size

    def read(self, name: str) -> Value:
        if name not in self._read:
            column = self._column(name)
            if _is_scalar(column) and isinstance(self._data, Mapping):
                column = [np.asarray(column).item()] * (1 if self.size is None else self.size)
            value = read_column(column, name)
            if isinstance(value, np.ndarray) and value.dtype == np.float32:
                self.float32.add(name)
                value = value.astype(np.float64)
            self._read[name] = value
        return self._read[name]

    def factor(self, name: str) -> Factor:
        """A column as categories, keeping dates and integers past 2**53 as they are."""
        value, column = self.read(name), self._column(name)
        if isinstance(value, Factor | Matrix) or _is_scalar(column):
            return as_factor(value)
        if isinstance(column, nw.Series):
            column = pd.Series(column.to_list(), dtype=object)
        return factorize(pd.Series(column), "factor")

    def weights(self, weights: Any) -> Value:
        if isinstance(weights, str):
            value = self.read(weights)
        else:
            _require_same_order(self._data, weights)
            value = read_column([] if _is_scalar(weights) else weights, "weights")
        if isinstance(value, Matrix) or length(value) != self.size:
            raise ValueError(f"weights must be a column's name, or {self.size} numbers: one a row")
        if isinstance(value, Factor) and not isinstance(weights, str):
            return replace(value, column=None)
        return value

    def _column(self, name: str) -> Any:
        if name not in self._keys:
            raise unknown_column(name, self.names)
        if isinstance(self._data, nw.DataFrame):
            return self._data.get_column(name)
        column = self._data[self._keys[name]]
        return list(column.values()) if isinstance(column, dict) else column  # pandas' to_dict()


def unknown_column(name: str, names: tuple[str, ...]) -> ValueError:
    close = difflib.get_close_matches(name, names, n=1)
    listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    hint = f"did you mean {close[0]!r}?" if close else f"its columns are {listed}"
    return ValueError(f"the data has no column {name!r}; {hint}")


def _require_same_order(data: Any, weights: Any) -> None:
    """Weights go by position, where a pandas user may expect them to go by index."""
    if isinstance(data, pd.DataFrame) and isinstance(weights, pd.Series):
        own, other = data.index, weights.index
        if len(own) == len(other) and not own.equals(other) and other.isin(own).all():
            raise ValueError(
                "weights has the data's index in another order; pass weights.loc[data.index] "
                "to match rows by index, or weights.to_numpy() to match them by position"
            )


def _floats(values: Any) -> Floats:
    return values if values.dtype == np.float32 else np.asarray(values, dtype=np.float64)


def read_column(column: Any, name: str) -> Value:
    if type(column) is np.ndarray or isinstance(column, pd.Series):
        dtype = column.dtype
        if isinstance(dtype, np.dtype) and dtype.kind in "fiu" and column.ndim == 1:
            return _floats(column.to_numpy() if isinstance(column, pd.Series) else column)
    if not isinstance(column, pd.Series | nw.Series):
        column = nw.from_native(column, series_only=True, pass_through=True)
    if isinstance(column, nw.Series):
        return _from_narwhals(column, name)
    if not isinstance(column, pd.Series | pd.Categorical | pd.Index | list | np.ndarray):
        column = np.asarray(column) if hasattr(column, "__array__") else list(column)
    if getattr(column, "ndim", 1) == 2:
        return Matrix.numbered(np.asarray(column, dtype=np.float64))
    return _from_pandas(pd.Series(column), name)


def _is_scalar(column: Any) -> bool:
    sized = hasattr(column, "__len__") and getattr(column, "ndim", 1) > 0
    return isinstance(column, str) or not sized


def _eager(data: Any) -> Any:
    frame = nw.from_native(data, pass_through=True)
    if frame is data and hasattr(data, "schema") and hasattr(data, "__arrow_c_stream__"):
        return nw.from_arrow(data, backend="pyarrow")  # record batches, and their readers
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            "data must be a pandas or polars data frame, an Arrow table or a dict of columns, "
            f"not {type(data).__name__}; for arrays use gramfit.ols(X, y)"
        )
    return frame


def _from_pandas(series: pd.Series, name: str) -> Value:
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
    if kind in ("datetime64", "datetime", "date"):
        # R's units: days for dates, seconds for times.
        elapsed = pd.to_datetime(series, utc=True) - pd.Timestamp("1970-01-01", tz="UTC")
        return np.asarray(elapsed.dt.total_seconds().to_numpy() / (86400 if kind == "date" else 1))
    if kind in ("timedelta64", "timedelta"):
        return np.asarray(pd.to_timedelta(series).dt.total_seconds().to_numpy())
    if kind == "complex" or not all(map(pd.api.types.is_hashable, series.dropna().head(1))):
        raise TypeError(f"column {name!r} must hold real numbers, text, booleans or dates")
    return factorize(series, "text", name)


def _from_narwhals(series: Any, name: str) -> Value:
    if hasattr(getattr(series.to_native(), "type", None), "index_type"):
        return _from_pandas(
            series.to_native().to_pandas(), name
        )  # a dictionary, whose order pandas keeps
    dtype = series.dtype
    if dtype == nw.Float32:
        return np.asarray(series.to_numpy())
    if dtype.is_numeric():
        return np.asarray(series.to_numpy(), dtype=np.float64)
    if dtype == nw.Boolean:
        return logical(series.fill_null(False).to_numpy(), series.is_null().to_numpy())
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return _from_pandas(pd.Series(series.to_list()), name)
    text = series.cast(nw.String)
    levels = tuple(dtype.categories if dtype == nw.Enum else text.drop_nulls().unique().to_list())
    codes = np.full(len(series), -1, dtype=np.intp)
    if levels:
        found = text.replace_strict(levels, range(len(levels)), return_dtype=nw.Int64)
        codes = found.fill_null(-1).to_numpy()
    factor = Factor(codes, levels, "text", column=name)
    if dtype == nw.String:
        return factor
    return replace(factor, kind="factor", declared=dtype == nw.Enum)
