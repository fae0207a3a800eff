"""A spreadsheet's row of totals, which would pass for one very influential observation."""

import re
from collections import deque

import pyarrow as pa
import pyarrow.compute as pc

from gramfit._cli.delimited import Block

_LABEL = re.compile(
    r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|summa|suma|somme|gesamt|insgesamt|average"
    r"|mean|итого|合计|合計|총계)\s*:?",
    re.IGNORECASE,
)
_HEAD_ROWS, _LAST_ROWS = 100, 3


class Totals:
    """Watches a table go by, to tell afterwards whether a row at either end sums up the others."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: dict[str, float] = {}
        self._last: dict[str, float | None] = {}
        self._blocks: deque[Block] = deque(maxlen=_LAST_ROWS)  # only the ends are ever parsed
        self._first: list[tuple[int, list[str]]] = []
        self._head: set[str] = set()

    def add(self, block: Block, table: pa.Table) -> None:
        if not self._count:
            rows = _rows(block, slice(_HEAD_ROWS + _LAST_ROWS + 1))
            self._first, self._head = (
                rows[:1],
                {cell for _, row in rows[1:-_LAST_ROWS] for cell in row},
            )
        self._count += len(table)
        self._blocks.append(block)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_floating(column.type):
                self._sums[name] = self._sums.get(name, 0.0) + pc.sum(column, min_count=0).as_py()
                self._last[name] = column[-1].as_py()

    def suspect(self) -> tuple[int, str] | None:
        """The line of a row of totals, and what gives it away."""
        tail: list[tuple[int, list[str]]] = []
        while self._blocks and len(tail) < _LAST_ROWS:
            tail = _rows(self._blocks.pop(), slice(len(tail) - _LAST_ROWS, None)) + tail
        for line, cells in self._first + tail:
            for cell in cells:
                # A word that other rows have too is a level, such as a brand named Total.
                if _LABEL.fullmatch(cell) and cell not in self._head:
                    return line, f"is labelled {cell!r}"
        summed = [name for name in self._last if self._is_sum(name)]
        filled = sum(value is not None for value in self._last.values())
        if self._count > 4 and len(summed) > max(1, filled // 2):
            return tail[-1][0], f"holds the sums of {summed[0]!r} and {summed[1]!r}"
        return None

    def _is_sum(self, name: str) -> bool:
        # A spreadsheet sums unrounded values, so allow for the cells' display rounding.
        last = self._last[name] or 0.0
        return last != 0 and abs(self._sums[name] - 2 * last) <= 1e-4 * abs(last)


def _rows(block: Block, span: slice) -> list[tuple[int, list[str]]]:
    cells = block.cells
    return [(cells.lines[i], cells.row(i)) for i in range(len(cells.lines))[span]]
