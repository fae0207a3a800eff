"""Whether each column of a text file holds numbers, and with which decimal mark.

Most columns are settled by the first block of rows. The finder reads on only for those that are
still empty, that could have either mark, or whose numbers a factor may yet mix with text.
"""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from gramfit._cli import cells
from gramfit._cli.cells import Notation
from gramfit._cli.delimited import Cells
from gramfit._cli.options import ReadOptions
from gramfit._cli.source import Request

_CLUE_CELLS = 50_000


@dataclass
class _Column:
    name: str
    place: int
    is_text: bool | None
    """None until it is known."""
    is_factor: bool
    is_removed: bool
    mark: str | None
    unit: str = ""
    is_long: bool = False
    seen: bool = False
    ambiguous: tuple[int, str] | None = None
    """The first line and cell, such as 1,234, that the mark would change."""


class NotationFinder:
    def __init__(
        self, request: Request, places: list[int], separator: str, options: ReadOptions
    ) -> None:
        self._separator = separator
        self._missing = options.missing
        self._usual: str | None = None
        self._started = False
        self._columns = [
            _Column(
                name,
                at,
                is_text=request.is_text.get(name),
                is_factor=name in request.factors,
                is_removed=name in request.removed,
                mark=options.decimal,
            )
            for name, at in zip(request.columns, places, strict=True)
        ]

    def add(self, block: Cells) -> bool:
        """Take in a block, and say whether every column is settled."""
        if not self._started:
            self._usual = self._usual_mark(block)
            self._started = True
        for column in self._columns:
            if not self._settled(column):
                self._examine(column, block)
        return all(map(self._settled, self._columns))

    def notations(self) -> list[Notation | None]:
        """How each column writes its numbers, or None for a column of text."""
        if not self._started:
            raise ValueError("there are no rows below the header")
        return [self._notation(column) for column in self._columns]

    def _usual_mark(self, block: Cells) -> str | None:
        """The file's decimal mark, unless its cells disagree or give no clue."""
        head = block.table[: max(1, _CLUE_CELLS // block.table.num_columns)]
        clues = pa.concat_arrays([column.combine_chunks() for column in head.columns])
        found = cells.counts(clues, self._missing)
        if found.point and found.comma:
            return None
        # Semicolons are what a spreadsheet writes where 1.234 is a thousand.
        return found.mark or (None if self._separator == ";" else ".")

    def _examine(self, column: _Column, block: Cells) -> None:
        content = block.column(column.place)
        if not (column.seen or column.is_factor):
            column.unit = cells.usual_unit(content[:_CLUE_CELLS], self._missing)
            column.is_long = cells.are_long(content, self._missing)
        found = cells.counts(content, self._missing, column.unit)
        if not found.values:
            return
        column.seen = True
        if column.is_text is None:
            if not (column.is_factor or column.is_removed):
                column.is_text = 2 * found.numbers < found.values
            elif found.numbers < found.values or (column.is_factor and _has_long_code(content)):
                column.is_text = True
        column.mark = column.mark or found.mark
        if column.mark or column.ambiguous:
            return
        if (index := cells.first_ambiguous(content, column.unit)) is not None:
            column.ambiguous = int(block.lines[index]), content[index].as_py()

    def _settled(self, column: _Column) -> bool:
        if not column.seen or column.is_text is None:
            return False
        return bool(column.is_text or column.mark or self._point_is_safe(column))

    def _point_is_safe(self, column: _Column) -> bool:
        """Whether to read on with the point unconfirmed, which refuses a later comma."""
        return self._usual == "." and (not column.ambiguous or "." in column.ambiguous[1])

    def _notation(self, column: _Column) -> Notation | None:
        if column.is_removed:
            # Only its gaps matter, and only if it is numeric.
            return None if column.is_text or not column.seen else Notation(only_gaps=True)
        if not column.seen:
            raise ValueError(f"column {column.name!r} has no values; leave it out of the formula")
        if column.is_text:
            return None
        if column.mark or not column.ambiguous:
            return Notation(
                column.mark or ".", bool(column.mark), column.unit, is_long=column.is_long
            )
        line, cell = column.ambiguous
        if self._usual and self._usual in cell:
            return Notation(self._usual, self._usual == ",", column.unit)
        mark = "." if "." in cell else ","
        raise ValueError(
            f"line {line}, column {column.name!r}: {cell!r} can be read in two ways; pass "
            f"--decimal '{mark}' if it is {cell.replace(',', '.')}, or --decimal "
            f"'{cells.OTHER_MARK[mark]}' if it is {cell.replace(mark, '')}"
        )


def _has_long_code(content: pa.StringArray) -> bool:
    """Whether there is a whole number too long for float64 to tell from its neighbours."""
    return bool(pc.any(pc.match_substring_regex(content, r"^-?\d{16,}$")).as_py())
