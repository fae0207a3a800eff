"""What `env` lends a formula serves new rows only where it can be shown to hold for them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gramfit._core.solve import tolerances
from gramfit._core.stored import stored
from gramfit._formula.table import Table
from gramfit._formula.values import Factor, Matrix

_SAMPLE_ROWS = 64


def digest(arrays: Iterable[Any]) -> int:
    """A checksum of these columns, and of the order of their rows."""
    total = 0
    for array in arrays:
        plain = pd.util.hash_array(array.ravel()) if array.dtype == object else array
        total = zlib.crc32(np.ascontiguousarray(plain).view(np.uint8).data, total)
    return total


@stored
class FittedRows(NamedTuple):
    """How to know the rows again to which the columns in `env` belong."""

    size: int
    columns: Mapping[str, int]  # the digest of each that the formula reads
    labels: int | None  # the digest of their index

    @classmethod
    def of(cls, table: Table, columns: Iterable[str]) -> FittedRows:
        digests = {name: _of_column(table, name) for name in columns}
        return cls(table.size or 0, digests, _of_index(table))

    def are(self, table: Table) -> bool:
        """Whether something shows the table to have these rows, and nothing that it has others."""
        present = [name for name in self.columns if name in table.names]
        same = [_of_column(table, name) == self.columns[name] for name in present]
        index = _of_index(table)
        return any(same) and all(same) and (None in (index, self.labels) or index == self.labels)


def _of_column(table: Table, name: str) -> int:
    value = table.read(name)
    if isinstance(value, Factor):
        return digest([value.spread([zlib.crc32(ascii(t).encode()) for t in value.labels], -1)])
    values = value.values if isinstance(value, Matrix) else value
    return digest([np.where(np.isnan(values), np.nan, values)])


def _of_index(table: Table) -> int | None:
    index = table.index()
    return None if index is None else digest([index])


@stored
class Witness(NamedTuple):
    """A function's call on the fitted rows, to tell later whether it treats each row alone."""

    digest: int  # of its columns
    arguments: list[Any]  # a few of their rows, and None in the place of a fixed value
    result: Any  # for those rows; or all of it, if it summarises them as a mean does

    @classmethod
    def of(cls, arguments: Sequence[Any], result: Any, size: int) -> Witness:
        rows = np.linspace(size - 1, 0, min(size, _SAMPLE_ROWS)).astype(np.intp)
        columns = [a if _is_column(a, size) else None for a in arguments]
        sample = [None if column is None else column[rows] for column in columns]
        kept = np.asanyarray(result)[rows] if _is_column(result, size) else (result,)
        return cls(digest(c for c in columns if c is not None), sample, kept)

    def repeated(self, function: Callable[..., Any], arguments: Sequence[Any], name: str) -> Any:
        """The function's result for new rows, which the fitted ones beside them must not change."""
        pairs = list(zip(self.arguments, arguments, strict=True))
        columns = [np.asanyarray(new) for old, new in pairs if old is not None]
        if isinstance(self.result, tuple):
            return self.result[0]
        if columns and digest(columns) == self.digest:
            return function(*arguments)
        try:
            result = function(*arguments)
            both = function(*(b if a is None else np.concatenate([a, b]) for a, b in pairs))
        except (ValueError, IndexError) as error:
            raise ValueError(f"{error}; {_cure(name)}") from error
        if not _agree(both, [self.result, result]):
            raise ValueError(
                f"{name} gives a row a value that depends on the others; {_cure(name)}"
            )
        return result


def _cure(name: str) -> str:
    return (
        f"new rows need env[{name!r}] to treat each row alone, so compute the column beforehand, "
        "or use scale(), mean() and their kin, which remember the fitted rows"
    )


def _is_column(value: Any, size: int) -> bool:
    return np.ndim(value) > 0 and len(value) == size if hasattr(value, "__array__") else False


def _filled(values: Any) -> Any:
    """As floats or as objects, with NaN for what is masked."""
    array = np.atleast_1d(values)
    return np.ma.filled(array.astype(np.float64 if array.dtype.kind in "biuf" else object), np.nan)


def _agree(whole: Any, parts: list[Any]) -> bool:
    a, *pieces = (_filled(values) for values in (whole, *parts))
    b = np.concatenate(pieces)
    if a.shape != b.shape:
        return False
    if a.dtype == object or b.dtype == object:
        return bool(((a == b) | (pd.isna(a) & pd.isna(b))).all())
    typical = np.median(np.abs(a[np.isfinite(a)])) if np.isfinite(a).any() else 0
    return bool(
        np.allclose(
            a,
            b,
            tolerances.FUNCTION_ROUNDING,
            tolerances.FUNCTION_ROUNDING * typical,
            equal_nan=True,
        )
    )
