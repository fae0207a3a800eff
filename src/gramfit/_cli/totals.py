"""A spreadsheet's row of totals, which would pass for one very influential observation."""

import re

import numpy as np
import pyarrow as pa

from gramfit._cli.rows import Rows

_LABEL = re.compile(
    r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|summa|suma|somme|gesamt|insgesamt|average"
    r"|mean|итого|合计|合計|총계)\s*:?",
    re.IGNORECASE,
)
_LAST_ROWS = 3


class Totals:
    """Watches a table go by, to tell afterwards whether a row at either end sums up the others."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: dict[str, float] = {}
        self._last: dict[str, float] = {}
        self._first: list[tuple[int, list[str]]] = []
        self._tail: list[tuple[int, list[str]]] = []
        self._head: set[str] = set()

    def add(self, rows: Rows, table: pa.Table) -> None:
        if not self._count:
            self._first = [(rows.lines[0], rows.cells[0].as_py())]
            self._head = set(rows.cells[1:-_LAST_ROWS][:100].flatten().to_pylist())
        self._count += len(rows)
        tail = zip(rows.lines[-_LAST_ROWS:], rows.cells[-_LAST_ROWS:].to_pylist(), strict=True)
        self._tail = [*self._tail, *tail][-_LAST_ROWS:]
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_floating(column.type):
                values = column.to_numpy()
                with np.errstate(over="ignore", invalid="ignore"):
                    self._sums[name] = self._sums.get(name, 0.0) + float(np.nansum(values))
                self._last[name] = float(values[-1])

    def suspect(self) -> tuple[int, str] | None:
        """The line of a row of totals, and what gives it away."""
        for line, cells in self._first + self._tail:
            for cell in cells:
                # A word that other rows have too is a level, such as a brand named Total.
                if _LABEL.fullmatch(cell) and cell not in self._head:
                    return line, f"is labelled {cell!r}"
        summed = [name for name in self._last if self._is_sum(name)]
        filled = sum(not np.isnan(value) for value in self._last.values())
        if self._count > 4 and len(summed) > max(1, filled // 2):
            return self._tail[-1][0], f"holds the sums of {summed[0]!r} and {summed[1]!r}"
        return None

    def _is_sum(self, name: str) -> bool:
        # A spreadsheet sums unrounded values, so allow for the cells' display rounding.
        last = self._last[name]
        return last != 0 and abs(self._sums[name] - 2 * last) <= 1e-4 * abs(last)
