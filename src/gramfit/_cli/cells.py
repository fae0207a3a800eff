"""Cells as numbers or labels. A cell that can be read in two ways is never guessed at."""

from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from gramfit._cli.layout import canonical

# A label such as "None" or "-" is a level like any other; in place of a number it is a gap.
_MISSING_LABELS = ("", "NA")
_MISSING_NUMBERS = (
    *_MISSING_LABELS,
    *("na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "-nan"),
    *("NULL", "null", "None", "\\N", "."),
)
OTHER_MARK = {".": ",", ",": "."}
PLAIN = "plain"
"""In place of a mark that no cell has confirmed: the point, with no commas between thousands."""
GAPS = "gaps"
"""In place of a mark, for numbers whose values do not matter: each is read as 0."""
_GROUPING = " \u00a0\u202f\u2009'\u2019"


def _number(mark: str, grouping: str) -> str:
    group = f"[{grouping}]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    return rf"^[-+\x{{2212}}]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?$"


_NUMBER = {
    ".": _number(".", "," + _GROUPING),
    ",": _number(",", "." + _GROUPING),
    PLAIN: _number(".", _GROUPING),
}
_TWO_READINGS = r"^[-+\x{2212}]?[1-9]\d{0,2}[.,]\d{3}$"


class BadCell(Exception):
    """The cell at this index of a column is not a finite number."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass(frozen=True)
class Census:
    """What a stretch of one column holds."""

    values: int
    """Cells that are not missing."""
    numbers: int
    point: int
    """Numbers that can be read with a decimal point only."""
    comma: int

    @property
    def mark(self) -> str | None:
        """The decimal mark that most of the telling cells have, if there are any."""
        return None if not self.point + self.comma else "." if self.point >= self.comma else ","


def census(cells: pa.StringArray, missing: Collection[str]) -> Census:
    values = _blank(cells, (*_MISSING_NUMBERS, *missing)).drop_null()
    point, comma = (pc.match_substring_regex(values, _NUMBER[mark]) for mark in ".,")
    return Census(
        values=len(values),
        numbers=pc.or_(point, comma).true_count,
        point=pc.and_not(point, comma).true_count,
        comma=pc.and_not(comma, point).true_count,
    )


def first_ambiguous(cells: pa.StringArray) -> int | None:
    """The index of the first cell like 1.234 or 1,234, which is a fraction or a thousand."""
    index: int = pc.index(pc.match_substring_regex(cells, _TWO_READINGS), True).as_py()
    return None if index < 0 else index


def labels(cells: pa.StringArray, missing: Collection[str]) -> pa.StringArray:
    """Text, with null for a missing cell. An empty marker keeps NA as a label."""
    cells = pc.utf8_rtrim(cells, "\0 ")  # fixed-width exports pad with NUL
    cells = _blank(cells, missing if "" in missing else (*_MISSING_LABELS, *missing))
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    coded = cells.dictionary_encode()
    levels = [canonical(level) for level in coded.dictionary.to_pylist()]
    return pa.array(levels, pa.string()).take(coded.indices)


def numbers(cells: pa.StringArray, mark: str, missing: Collection[str]) -> pa.DoubleArray:
    """Correctly rounded float64, with null for a missing cell. Raises BadCell."""
    cells = _blank(cells, (*_MISSING_NUMBERS, *missing))
    if mark == GAPS:
        return pc.if_else(cells.is_valid(), 0.0, None)
    values = _plain_numbers(cells, mark)
    if values is None:
        _require(pc.match_substring_regex(cells, _NUMBER[mark]))
        mark = "." if mark == PLAIN else mark
        cells = pc.replace_substring_regex(cells, f"[{OTHER_MARK[mark]}{_GROUPING}]", "")
        cells = pc.replace_substring(pc.replace_substring(cells, "\u2212", "-"), mark, ".")
        values = cells.cast(pa.float64())
    _require(pc.is_finite(values))
    return values


def _plain_numbers(cells: pa.StringArray, mark: str) -> pa.DoubleArray | None:
    """The usual case, with no grouping to check or remove."""
    if mark == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _require(good: pa.BooleanArray) -> None:
    if good.false_count:
        raise BadCell(pc.index(good, False).as_py())


def _blank(cells: pa.StringArray, markers: Collection[str]) -> pa.StringArray:
    gaps = pc.is_in(cells, pa.array(list(markers), pa.string()))
    return pc.if_else(gaps, None, cells) if gaps.true_count else cells
