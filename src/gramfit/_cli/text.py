"""CSV, TSV and whitespace tables, in chunks whose columns keep one type throughout."""

import itertools
import warnings
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gramfit._cli import cells, cures, delimited, header
from gramfit._cli.cells import Notation
from gramfit._cli.delimited import BadLine, Block, opened_text
from gramfit._cli.notations import NotationFinder
from gramfit._cli.options import ReadOptions
from gramfit._cli.source import PLACES, FileError, Progress, Request, positions, respell
from gramfit._cli.totals import Totals

_Reading = tuple[int, Notation | None]  # a column's place, and None if it holds text


class TextSource:
    place = "line"

    def __init__(
        self, path: Path, label: str, words: Collection[str], options: ReadOptions
    ) -> None:
        self.label, self.size = label, path.stat().st_size
        self._path, self._options = path, options
        with self._blamed(), opened_text(path, options.encoding) as (text, _):
            self._header = header.find(header.first_lines(text, options), words, options)
        self._names = respell(self._header.names, words)
        self.names = [name for name in self._names if name]
        self._readings: dict[tuple[str, ...], list[_Reading]] = {}

    def chunks(self, request: Request, progress: Progress) -> Iterator[pa.Table]:
        with self._blamed():
            key = tuple(request.columns)
            if key not in self._readings:
                self._readings[key] = self._find_readings(request, progress)
            readings, totals = self._readings[key], Totals()
            for block in self._blocks(progress):
                columns = self._quickly(block, readings)
                quick = columns is not None
                table = pa.table(columns or self._carefully(block, readings), list(request.columns))
                if len(table):
                    totals.add(block, table)
                    if request.numbered:
                        lines = block.starts(len(table)) if quick else block.cells.lines
                        table = table.append_column(PLACES, pa.array(lines))
                    yield table
            if not self._options.keep_totals and (suspect := totals.suspect()):
                line, clue = suspect
                raise ValueError(
                    f"line {line} {clue}, like a row of totals; pass "
                    f"{self._options.skip_advice(line)} to leave it out, or --keep-totals if it "
                    "is data"
                )

    def _find_readings(self, request: Request, progress: Progress) -> list[_Reading]:
        """Reads no further than it must."""
        places = positions(self._names, request.columns)
        finder = NotationFinder(request, places, self._header.separator, self._options)
        with closing(self._blocks(progress)) as blocks:
            for block in blocks:
                if len(block.cells.lines) and finder.add(block.cells):
                    break
        notations = finder.notations()
        for name, notation in zip(request.columns, notations, strict=True):
            if notation and notation.unit:
                how = (
                    "as fractions, so that 5% is 0.05"
                    if notation.unit == "%"
                    else f"without its {notation.unit}"
                )
                warnings.warn(f"column {name!r} is read {how}", stacklevel=1)
        return list(zip(places, notations, strict=True))

    def _blocks(self, progress: Progress) -> Generator[Block, None, None]:
        separator, first_line = self._header.separator, self._header.first_line
        with opened_text(self._path, self._options.encoding) as (text, file):
            for _ in range(first_line - 1):
                text.readline()
            width, skip = len(self._names), self._options.skip
            for block in delimited.blocks(text, separator, width, first_line, skip):
                progress(file.tell() / max(1, self.size))
                yield replace(block, starts_with_digits=self._header.starts_with_digits)

    def _quickly(self, block: Block, readings: Sequence[_Reading]) -> list[pa.Array] | None:
        """By pyarrow's conversion to numbers, unless anything in the block needs a closer look."""
        if block.may_hide_comments:
            return None
        missing = self._options.missing
        plain = [notation.mark for _, notation in readings if notation and notation.is_plain]
        mark = plain[0] if plain and not any(map(cells.is_number, missing)) else None
        types = {
            place: pa.float64()
            if notation and notation.is_plain and notation.mark == mark
            else pa.string()
            for place, notation in readings
        }
        types |= {len(self._names) - 1: pa.null()} if self._header.spare_cell else {}
        markers = cells.markers(missing) if not self._header.spare_cell else [""]
        table = block.typed(types, decimal_point=mark or ".", null_values=markers)
        if table is None:
            return None
        columns, empty = [], np.ones(len(table), bool)
        for (place, notation), column in zip(readings, table.columns, strict=False):
            if types[place] == pa.string():
                try:
                    column = cells.read(block.trimmed(column), notation, missing)
                except cells.BadCell:
                    return None
            elif pc.all(pc.is_finite(column)).as_py() is False:
                return None
            empty &= column.is_null().to_numpy(False) if column.null_count else False
            columns.append(column)
        return None if empty.any() else columns  # an empty row is no row

    def _carefully(self, block: Block, readings: Sequence[_Reading]) -> list[pa.Array]:
        found, width = block.cells, len(self._names)
        if (
            self._header.spare_cell
            and (spoilt := pc.not_equal(found.column(width - 1), "")).true_count
        ):
            raise BadLine(found.lines[pc.index(spoilt, True).as_py()], width)
        columns, faults = [], []
        for place, notation in readings:
            try:
                columns.append(cells.read(found.column(place), notation, self._options.missing))
            except cells.BadCell as bad:
                faults.append((bad.index, place))
        if faults:
            index, place = min(faults)
            line, row = found.lines[index], found.row(index)
            first = line == self._header.first_line
            self._refuse(
                line, cures.of_cell(line, self._names[place], row[place], row, first, self._options)
            )
        return columns

    def _refuse(self, line: int, message: str) -> NoReturn:
        """With `message`, unless the lines around show that the table has ended."""
        with opened_text(self._path, self._options.encoding) as (text, _):
            span = max(0, line - cures.NEARBY), line + cures.NEARBY
            lines = dict(itertools.islice(enumerate(text, 1), *span))
        lines = {at: text for at, text in lines.items() if not self._options.skips(at)}
        nearby = list(header.rows_of(lines, self._header.separator))
        message = cures.of_second_table(line, nearby, self._header, self._options) or message
        raise FileError(f"{self.label}: {message}") from None

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Put the file's name before any message about its content."""
        try:
            yield
        except FileError:
            raise
        except BadLine as fault:
            self._refuse(fault.line, cures.of_line(fault, self._header, self._options))
        except UnicodeError as error:
            found = getattr(error, "object", b"")
            raise FileError(f"{self.label} {cures.of_bytes(found, self._options)}") from None
        except (ValueError, OSError) as error:
            raise FileError(f"{self.label}: {error}") from None
