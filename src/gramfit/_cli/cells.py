"""Cells as numbers or labels. A cell that can be read in two ways is never guessed at."""

import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

# A label such as "None" or "-" is a level like any other; in place of a number it is a gap.
_MISSING_LABELS = ("", "NA")
_MISSING_NUMBERS = (
    *_MISSING_LABELS,
    *("na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "-nan"),
    *("NULL", "null", "None", "\\N", "."),
)
OTHER_MARK = {".": ",", ",": "."}
_GROUPING = " \u00a0\u202f\u2009'\u2019"


def _number(mark: str, grouping: str) -> str:
    group = f"[{grouping}]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    return rf"^[-+\x{{2212}}]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?$"


_NUMBER = {
    ".": _number(".", "," + _GROUPING),
    ",": _number(",", "." + _GROUPING),
}
_UNCONFIRMED = _number(".", _GROUPING)
_UNITS = "$€£¥₹%"
_ANY_NUMBER = re.compile(
    rf"[-+\u2212{_UNITS}]*[.,]?\d[\d.,{_GROUPING}]*([eE][-+]?\d+)? ?[{_UNITS}]?"
)
# Text copied from web pages: no-break and thin spaces, then zero-width ones and the soft hyphen.
_AS_SEEN = str.maketrans("\u00a0\u2007\u2009\u202f", "    ", "\u200b\u2060\ufeff\u00ad")
_INT64 = r"^-?[1-8]?\d{1,18}$"
_TWO_READINGS = r"^[-+\x{2212}]?[1-9]\d{0,2}[.,]\d{3}$"


@dataclass(frozen=True)
class Notation:
    """How a column writes its numbers."""

    mark: str = "."
    confirmed: bool = False
    """Whether a cell has shown the mark. If not, a comma is refused rather than misread."""
    unit: str = ""
    only_gaps: bool = False
    """The values do not matter, so each is read as 0."""
    is_long: bool = False
    """They are whole numbers that float64 may round, so they are read as int64."""

    @property
    def is_plain(self) -> bool:
        return not (self.unit or self.only_gaps or self.is_long)


def canonical(name: str) -> str:
    """A name or label as it looks, however its accents and spaces are stored."""
    return unicodedata.normalize("NFC", name.translate(_AS_SEEN))


def markers(missing: Collection[str]) -> list[str]:
    """What stands for a missing number."""
    return [*_MISSING_NUMBERS, *missing]


def is_number(cell: str, missing: bool = False) -> bool:
    """Whether a cell has the look of a number in any notation, or of a `missing` one."""
    return bool(_ANY_NUMBER.fullmatch(cell)) or (missing and cell in _MISSING_NUMBERS)


class BadCell(Exception):
    """The cell at this index of a column is not a finite number."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass(frozen=True)
class Counts:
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


def counts(cells: pa.StringArray, missing: Collection[str], unit: str = "") -> Counts:
    values = _without(unit, _blank(cells, markers(missing)).drop_null())
    point, comma = (pc.match_substring_regex(values, _NUMBER[mark]) for mark in ".,")
    return Counts(
        values=len(values),
        numbers=pc.or_(point, comma).true_count,
        point=pc.and_not(point, comma).true_count,
        comma=pc.and_not(comma, point).true_count,
    )


def are_long(cells: pa.StringArray, missing: Collection[str]) -> bool:
    """Whether all are whole numbers of 16 digits or more that int64 holds, as timestamps are."""
    values = _blank(cells, markers(missing)).drop_null()
    lengths = pc.min(pc.binary_length(values)).as_py() or 0
    return lengths >= 16 and not pc.match_substring_regex(values, _INT64).false_count


def usual_unit(cells: pa.StringArray, missing: Collection[str]) -> str:
    """The currency sign or percent sign that most of the cells have, or none."""
    values = _blank(cells, markers(missing)).drop_null()
    shares = {unit: pc.match_substring(values, unit).true_count for unit in _UNITS}
    unit = max(shares, key=lambda unit: shares[unit])
    return unit if 2 * shares[unit] > len(values) else ""


def first_ambiguous(cells: pa.StringArray, unit: str) -> int | None:
    """The index of the first cell like 1.234 or 1,234, which is a fraction or a thousand."""
    index: int = pc.index(
        pc.match_substring_regex(_without(unit, cells), _TWO_READINGS), True
    ).as_py()
    return None if index < 0 else index


def read(cells: pa.StringArray, notation: Notation | None, missing: Collection[str]) -> pa.Array:
    """Numbers in this notation, or else labels. Raises BadCell."""
    if notation is None:
        return _labels(cells, missing)
    cells = _blank(cells, markers(missing))
    if notation.only_gaps:
        return pc.if_else(cells.is_valid(), 0.0, None)
    values = _numbers(_without(notation.unit, cells), notation)
    for marker in filter(is_number, missing):  # -999 stands for -999.0 too
        with suppress(BadCell):
            code = _numbers(pa.array([marker]), notation)[0]
            values = pc.if_else(pc.equal(values, code), None, values)
    return pc.divide(values, 100.0) if notation.unit == "%" else values


def _without(unit: str, cells: pa.StringArray) -> pa.StringArray:
    """A cell that lacks the unit, and so may be in another, is left as no number at all."""
    if not unit:
        return cells
    sign = rf"[{_GROUPING}]*[{unit}][{_GROUPING}]*"
    bare = pc.replace_substring_regex(
        cells, rf"^([-+\x{{2212}}]?){sign}|{sign}$", r"\1", max_replacements=1
    )
    return pc.if_else(pc.equal(bare, cells), "?", bare)


def _labels(cells: pa.StringArray, missing: Collection[str]) -> pa.StringArray:
    """Text, with null for a missing cell. An empty marker keeps NA as a label."""
    cells = pc.utf8_rtrim(cells, "\0 ")  # fixed-width exports pad with NUL
    cells = _blank(cells, missing if "" in missing else (*_MISSING_LABELS, *missing))
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    coded = cells.dictionary_encode()
    levels = [canonical(level) for level in coded.dictionary.to_pylist()]
    return pa.array(levels, pa.string()).take(coded.indices)


def _numbers(cells: pa.StringArray, notation: Notation) -> pa.Array:
    """Correctly rounded float64, unless they are long."""
    if notation.is_long:
        _require(pc.match_substring_regex(cells, _INT64))
        return cells.cast(pa.int64())
    mark = notation.mark
    values = _plain_numbers(cells, mark)
    if values is None:
        _require(
            pc.match_substring_regex(cells, _NUMBER[mark] if notation.confirmed else _UNCONFIRMED)
        )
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
