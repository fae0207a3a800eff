"""CSV, TSV and whitespace tables, in chunks whose columns keep one type throughout."""

import itertools
import re
import shlex
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gramfit._cli import cells, layout, rows
from gramfit._cli.options import ReadOptions
from gramfit._cli.rows import Rows, TextFile
from gramfit._cli.source import FileError, Progress, Request, positions, respell
from gramfit._cli.survey import Survey
from gramfit._cli.totals import Totals


class TextSource:
    def __init__(
        self, path: Path, label: str, words: Collection[str], options: ReadOptions
    ) -> None:
        self.label = label
        self._path = path
        self._options = options
        with self._blamed(), TextFile(path, options.encoding) as file:
            self._layout = layout.find(layout.first_lines(file.text), words, options)
        self._names = respell(self._layout.names, words)
        self.names = [name for name in self._names if name]
        self._marks: dict[tuple[str, ...], list[str | None]] = {}

    def chunks(self, request: Request, progress: Progress) -> Iterator[pa.Table]:
        with self._blamed():
            places = positions(self._names, request.columns)
            key = tuple(request.columns)
            if key not in self._marks:
                self._marks[key] = self._survey(request, places, progress)
            totals = Totals()
            for block in self._blocks(progress):
                columns = map(self._column, itertools.repeat(block), places, self._marks[key])
                table = pa.table(list(columns), names=list(request.columns))
                totals.add(block, table)
                yield table
            if not self._options.keep_totals and (suspect := totals.suspect()):
                line, clue = suspect
                raise ValueError(
                    f"line {line} {clue}, like a row of totals; pass {self._skip(line)} to leave "
                    "it out, or --keep-totals if it is data"
                )

    def _survey(self, request: Request, places: list[int], progress: Progress) -> list[str | None]:
        """Each column's decimal mark, or None for text. Reads no further than it must."""
        survey = Survey(request, places, self._layout.separator, self._options)
        with closing(self._blocks(progress)) as blocks:
            for block in blocks:
                if survey.add(block):
                    break
        return survey.marks()

    def _blocks(self, progress: Progress) -> Generator[Rows, None, None]:
        size = max(1, self._path.stat().st_size)
        first_line = self._layout.first_line
        with TextFile(self._path, self._options.encoding) as file:
            for _ in range(first_line - 1):
                file.text.readline()
            for block in rows.blocks(file.text, self._layout.separator, first_line):
                progress(file.position / size)
                block = self._data_rows(block)
                if len(block):
                    yield block

    def _data_rows(self, block: Rows) -> Rows:
        """The block less skipped lines and comments. Every row left has a cell for each column."""
        if self._options.skip:
            block = block.where(~np.isin(block.lines, list(self._options.skip)))
        width = len(self._names)
        marked = pc.match_substring_regex(block.column(0), "^(#|```)").to_numpy(False)
        block = block.where(~(marked & (block.widths != width)))
        faulty = block.widths != width
        if self._layout.spare_cell and not faulty.any():
            faulty, width = pc.not_equal(block.column(width - 1), "").to_numpy(False), width - 1
        if faulty.any():
            line, count = block.lines[faulty][0], block.widths[faulty][0]
            raise ValueError(
                f"line {line} has {count} cells where {width} are expected (header on line "
                f"{self._layout.header_line}, separator {self._layout.separator!r}); quote cells "
                f"that hold the separator, pass {self._skip(line)} to leave the line out, or name "
                "the separator with --sep"
            )
        return block

    def _column(self, block: Rows, place: int, mark: str | None) -> pa.Array:
        column = block.column(place)
        if mark is None:
            return cells.labels(column, self._options.missing)
        try:
            return cells.numbers(column, mark, self._options.missing)
        except cells.BadCell as bad:
            line, cell = block.lines[bad.index], column[bad.index].as_py()[:40]
            raise ValueError(
                f"line {line}, column {self._names[place]!r}: {cell!r} is not a finite number; "
                + self._cure(cell, line, block.cells[bad.index].values)
            ) from None

    def _cure(self, cell: str, line: int, row: pa.StringArray) -> str:
        if re.fullmatch(r"[-+]?[0-9.,]*[.,][0-9]+", cell):
            return "its marks differ from those of the other cells; mend it, or set --decimal"
        if re.search(r"\d", cell) and not cell.startswith("#"):
            mend = "write it as plain digits, pass"
        elif line == self._layout.first_line and not cells.census(row, ()).numbers:
            return f"if the line holds units or a second header, pass {self._skip(line)}"
        else:
            mend = f"pass --na={shlex.quote(cell)} if it means missing,"
        return f"{mend} {self._skip(line)} to leave the line out, or use factor() for labels"

    def _skip(self, line: int) -> str:
        more = "...," if self._options.skip else ""
        return f"{self._options.skip_option} {more}{line}"

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Put the file's name before any message about its content."""
        try:
            yield
        except UnicodeError:
            encoding = self._options.encoding.removesuffix("-sig")
            raise FileError(
                f"{self.label} is not {encoding} text; name its encoding, as in --encoding cp1252 "
                "or --encoding utf-16"
            ) from None
        except (ValueError, OSError) as error:
            raise FileError(f"{self.label}: {error}") from None
