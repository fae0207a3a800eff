"""Where the table lies in a text file: its separator, header line and row names.

The formula says what the header must hold, so the header is the line that has the formula's
names and as many cells as the rows below it. Titles and export details above it are passed over.
"""

import csv
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gramfit._cli import delimited
from gramfit._cli.cells import canonical, is_number
from gramfit._cli.delimited import WHITESPACE
from gramfit._cli.options import ReadOptions

# A semicolon file may be full of decimal commas, and any file of spaces, so those come last.
_SEPARATORS = ("\t", ";", "|", ",", WHITESPACE)
_SAMPLE_LINES = 100
_MOST_COMMENTS = 1000
_SAMPLE_CHARACTERS = 1 << 20
_TALLEST_ROW = 20  # lines


class Row(NamedTuple):
    line: int
    cells: list[str]
    text: str  # its first line, as written

    @property
    def is_comment(self) -> bool:
        return self.text.lstrip().startswith("#")


@dataclass(frozen=True)
class Header:
    separator: str
    line: int | None
    """None if the columns have no names of their own."""
    first_line: int
    """The first line below it."""
    names: tuple[str, ...]
    """One for each cell of a row; empty for row names and other unnamed columns."""
    spare_cell: bool = False
    """Whether the rows end with a separator that the header lacks."""
    starts_with_digits: bool = False
    """Whether the first column holds numbers or dates."""


def formula_words(formula: str) -> list[str]:
    """The words of a formula that may be column names, in order."""
    tokens = re.findall(r"`([^`]*)`|\"([^\"]*)\"|'([^']*)'|([\w.]+)(\s*\()?", formula)
    quoted_or_bare = (
        backticked or double or single or ("" if call or re.fullmatch(r"[\d.]+", bare) else bare)
        for backticked, double, single, bare, call in tokens
    )
    return [word for word in quoted_or_bare if word]


def first_lines(text: Iterable[str], options: ReadOptions) -> dict[int, str]:
    """Enough lines, by number, to show the layout; fewer if they are very long."""
    lines: dict[int, str] = {}
    filled = characters = 0
    for number, line in enumerate(text, 1):
        if not options.skips(number):
            lines[number] = line
            filled += not line.isspace() and (line[0] != "#" or len(lines) > _MOST_COMMENTS)
            characters += len(line)
        if filled >= _SAMPLE_LINES or (characters > _SAMPLE_CHARACTERS and filled >= 10):
            break
    return lines


def rows_of(lines: dict[int, str], separator: str) -> Iterator[Row]:
    """The rows of any length that `lines` make, less the empty ones and those with stray quotes."""
    taken = 0
    for first in lines:
        text = ""
        for number in range(first, first + _TALLEST_ROW * (first > taken)):
            text += lines.get(number, "").removesuffix("\n") + "\n"
            sound, whole = delimited.regular(text, separator)
            if whole:
                (cells,) = csv.reader([sound], delimiter=delimited.delimiter(separator))
                cells, taken = [cell.strip() for cell in cells], number
                if any(cells):
                    yield Row(first, cells, lines[first])
                break


def find(lines: dict[int, str], words: Collection[str], options: ReadOptions) -> Header:
    """The header of a file that starts with `lines`, for a formula that has these `words`."""
    if (first := next(iter(lines.values()), "")) and 4 * first.count("\0") > len(first):
        order = "be" if first.startswith("\0") else "le"
        raise ValueError(f"this is not text; if it is UTF-16, pass --encoding utf-16-{order}")
    folded = {word.casefold() for word in words}
    separators = (options.separator,) if options.separator else _SEPARATORS
    samples = {separator: list(rows_of(lines, separator)) for separator in separators}
    candidates = [(sep, rows[i:]) for sep, rows in samples.items() for i in range(len(rows))]
    if not candidates:
        raise ValueError("the file is empty")
    separator, table = max(candidates, key=lambda c: _score(c[1], c[0], folded))
    named = folded & _folded(_uncommented(table[0], separator, folded))
    numbered = {word for word in folded if re.fullmatch(r"v\d+", word)}
    if (not named or not numbered <= named) and (
        bare := _without_header(samples, options, asked=bool(numbered))
    ):
        return bare
    header, body = table[0], [row for row in table[1:] if not row.is_comment] or table[1:]
    cells = _uncommented(header, separator, folded)
    names = _names(header._replace(cells=cells), body, separator, options, cells != header.cells)
    _warn_of_unnamed(names, body)
    first_line = header.line + 1 + sum(cell.count("\n") for cell in cells)
    spare_cell = len(names) > len(cells) and not names[-1]
    return Header(separator, header.line, first_line, names, spare_cell, _has_digits_first(body))


def _has_digits_first(body: list[Row]) -> bool:
    """In most rows, since titles and a second table may follow."""
    return 2 * sum(bool(re.match(r"[-+.]*\d", row.cells[0])) for row in body) > len(body)


def _folded(cells: Iterable[str]) -> set[str]:
    return {canonical(cell).casefold() for cell in cells}


def _uncommented(row: Row, separator: str, words: set[str]) -> list[str]:
    """The cells without the `#` that NumPy puts before a header. In `#,name` it is a name."""
    first, *rest = row.cells
    if not row.is_comment or first.casefold() in words:
        return row.cells
    if bare := first.lstrip("# "):
        return [bare, *rest]
    return rest if separator == WHITESPACE else row.cells


def _usual_width(body: list[Row]) -> int:
    rows = [row for row in body if not row.is_comment] or body
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _score(table: list[Row], separator: str, words: set[str]) -> tuple[int, bool, bool, bool]:
    """How well the first row serves as the header: names found, then agreement in width."""
    header, body = _uncommented(table[0], separator, words), table[1:]
    found, plain = len(words & _folded(header)), not table[0].is_comment
    if not body:
        return found, found > 0, plain, True
    last = found < 2 or len(words & _folded(body[0].cells)) < found  # else this is a title
    filled, width = sum(map(bool, header)), _usual_width(body)
    rows = [row for row in body if not row.is_comment] or body
    used = max(sum(map(bool, row.cells)) for row in rows[:20] + rows[-1:])
    if filled >= min(used, width) - 1 and filled <= width and (filled > 1 or found > 0):
        return found, True, plain, last
    # A title may mention every name, so a line of the wrong width counts for little.
    return min(found, 1), False, plain, last


def _without_header(
    samples: dict[str, list[Row]], options: ReadOptions, *, asked: bool
) -> Header | None:
    """R's names, if the table's first row has numbers wherever the rows below it do.

    If the formula has `asked` for such names, one number will do.
    """
    tables = {}
    for separator, sample in samples.items():
        if sample := [row for row in sample if not row.is_comment]:
            width = _usual_width(sample)
            start = next(i for i, row in enumerate(sample) if len(row.cells) == width)
            if not asked and start and len(sample[start - 1].cells) == width - 1 > 1:
                return None  # as above R's row names
            tables[separator] = [row for row in sample if len(row.cells) == width]
    if not tables:
        return None
    separator = next((sep for sep, rows in tables.items() if len(rows[0].cells) > 1), WHITESPACE)
    first, *others = tables.get(separator) or next(iter(tables.values()))
    columns = zip(*(row.cells for row in others or [first]), strict=True)
    numeric = [any(map(is_number, column)) for column in columns]
    own = list(itertools.compress(first.cells, numeric))
    if not any(map(is_number, own)) or not (asked or all(is_number(c, missing=True) for c in own)):
        return None
    _warn_of_doubtful_rows(samples.get(separator, []), first, options)
    names = [f"V{j + 1}" for j in range(len(first.cells))]
    names = ["", *names[1:]] if options.row_names else names
    while not any(row.cells[len(names) - 1] for row in (first, *others)):  # trailing separators
        names.pop()
    names += [""] * (len(first.cells) - len(names))
    digits = _has_digits_first([first, *others])
    return Header(separator, None, first.line, tuple(names), starts_with_digits=digits)


def _warn_of_doubtful_rows(rows: list[Row], first: Row, options: ReadOptions) -> None:
    for row in rows:
        if row.line < first.line and all(map(is_number, row.cells)):
            warnings.warn(
                f"line {row.line} has {len(row.cells)} cells where the table has "
                f"{len(first.cells)}, and is left out",
                stacklevel=1,
            )
    if first.cells == list(map(str, range(max(3, len(first.cells))))):
        warnings.warn(
            f"line {first.line} is read as data; if it numbers the columns, as pandas does, pass "
            f"{options.skip_advice(first.line)}",
            stacklevel=1,
        )


def _names(
    header: Row, body: list[Row], separator: str, options: ReadOptions, commented: bool
) -> tuple[str, ...]:
    """The header's names, one for each cell of a row."""
    names = [" ".join(canonical(cell).split("\n")) for cell in header.cells]
    names = ["" if re.fullmatch(r"Unnamed: \d+", name) else name for name in names]
    width = _usual_width(body) if body else len(names)
    while len(names) > width and not names[-1]:
        names.pop()
    full = [row for row in body if len(row.cells) == width]
    if width == len(names) + 1 and not any(row.cells[-1] for row in full):
        names.append("")
    elif commented and width != len(names) and not (options.row_names and width == len(names) + 1):
        raise ValueError(
            f"the comment on line {header.line} does not name every column: it has {len(names)} "
            f"names, and the rows have {width} cells; call the columns V1 to V{width} in the "
            "formula, or give the file a header"
        )
    elif width == len(names) + 1:
        if not options.row_names:
            as_r_writes = all(row.text.startswith('"') for row in [header, *body])
            _check_row_names(full, may_split=separator == "," and not as_r_writes)
        return ("", *names)
    return ("", *names[1:]) if options.row_names else tuple(names)


def _warn_of_unnamed(names: tuple[str, ...], body: list[Row]) -> None:
    for at, name in enumerate(names):
        if not name and any(names[:at]) and any(any(row.cells[at : at + 1]) for row in body):
            warnings.warn(f"column {at + 1} has no name, and is left out", stacklevel=1)


def _check_row_names(body: list[Row], *, may_split: bool) -> None:
    """R leaves row names without a header cell, but a decimal comma also adds a cell to rows."""
    line, cells, _ = body[0]
    looks_split = may_split and any(
        re.fullmatch(r"[-+]?\d+", left) and re.fullmatch(r"\d+", right)
        for left, right in itertools.pairwise(cells)
    )
    if looks_split or len({row.cells[0] for row in body}) < len(body):
        raise ValueError(
            f"line {line} has {len(cells)} cells and the header {len(cells) - 1}; pass --row-names "
            "if the first column holds row names, or else quote the cells that hold the separator"
        )
