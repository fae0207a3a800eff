"""Text that should have been numbers, and the cell to blame."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

import numpy as np

from gramfit._formula.expression import quote
from gramfit._formula.table import Table
from gramfit._formula.values import Factor, NotNumericError
from gramfit._results.display import printable

MAX_CODES = 20  # so few distinct whole numbers, kept as text, are taken for category codes
MANY_NUMBERS = 100  # so many distinct numbers are never categories, whatever else is there
_LONGEST = 100  # characters in a number; the patterns would be slow on a long passage

_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[iI]nf)")
# As people write them: 1,234.5 or 1,5 or $12 or 40% or (7) or <0.1.
_WRITTEN = re.compile(r"\s*[-+−(<>]?\s?[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[%$€£)]?\s*")
# With a unit: 53.8 kg or 12ms or USD 4.50. A word before a whole number is an identifier: A17.
_MEASURED = re.compile(r"\s*(?:[-+−]?\d[\d.,]*\D{1,10}|\D{1,5}[\d,]*\d[.,]\d+)\s*")


def looks_numeric(labels: Collection[str], rows: int) -> bool:
    """Whether a text column with these distinct values is a numeric one gone wrong."""
    if len(labels) <= min(MAX_CODES, rows // 2) and all(name.isdecimal() for name in labels):
        return False
    # A few doses, such as 10mg and 20mg, are categories.
    patterns = (_WRITTEN, _MEASURED) if len(labels) > MAX_CODES else (_WRITTEN,)
    short = (name for name in labels if len(name) <= _LONGEST)
    count = sum(any(pattern.fullmatch(name) for pattern in patterns) for name in short)
    return 2 * count > len(labels) or count >= MANY_NUMBERS


def blame(error: NotNumericError, tables: Iterable[Table], start: int) -> ValueError:
    """The error for a column that must be numeric, naming its first cell that is not."""
    column, first = error.column, None
    if column is None:
        return ValueError("the response and the weights must be numbers, not text or a factor")
    written = printable(quote(column))
    for table in tables:
        value = table.read(column)
        if isinstance(value, Factor):
            labels = value.labels
            faulty = value.spread([not _NUMBER.fullmatch(name.strip()) for name in labels], False)
            if faulty.any():
                row = int(np.argmax(faulty))
                return ValueError(
                    f"column {column!r} has {labels[value.codes[row]]!r} at row {start + row}, "
                    "which is not a number; correct it or make it missing, or write "
                    f"factor({written}) if the column is a categorical regressor"
                )
            if first is None and (value.codes >= 0).any():
                padded = value.spread([name != name.strip() for name in labels], False)
                row = int(np.argmax(padded if padded.any() else value.codes >= 0))
                first = f"{labels[value.codes[row]]!r} at row {start + row}"
        start += table.rows([column])
    return ValueError(
        f"column {column!r} holds numbers as text or categories, such as {first}; convert it, or "
        f"write as.numeric({written}) for numbers or factor({written}) for categories"
    )
