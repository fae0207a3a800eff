"""Delimited text in blocks of whole rows, each parsed by `pyarrow.csv`.

What it does not read is first put in its terms: cells between blanks, and padding around quotes.
It also passes over stray quotes and keeps no line numbers, so those are seen to here.
"""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

WHITESPACE = " "
"""The separator that stands for any run of spaces and tabs."""
BLOCK_CHARACTERS = 8 << 20
LONGEST_ROW = 1 << 20  # in characters; past it, an open quote is taken for a stray one

_COMPRESSION = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_STAND_IN = "\x1f"  # ASCII's unit separator, for one that is not a single byte
_ERROR_CELL = r"^(#[A-Z/0]+[!?]|#N/A|#{3,})$"  # as a spreadsheet writes them
_QUOTED = '"[^"]*(?:""[^"]*)*"'


class BadLine(Exception):
    """A line that cannot be cut into the table's cells. `width` is None for a stray quote."""

    def __init__(self, line: int, width: int | None) -> None:
        self.line, self.width = line, width


@contextmanager
def opened_text(path: Path, encoding: str) -> Iterator[tuple[io.TextIOWrapper, BinaryIO]]:
    """The text, decompressed if the extension asks for that, and the file beneath it."""
    with path.open("rb") as raw:
        stream = pa.input_stream(raw, _COMPRESSION.get(path.suffix.lower()), buffer_size=1 << 18)
        with io.TextIOWrapper(stream, encoding=encoding) as text:
            yield text, raw


def delimiter(separator: str) -> str:
    """What stands between the cells of `regular` text."""
    return separator if separator.isascii() and separator != WHITESPACE else _STAND_IN


def regular(text: str, separator: str) -> tuple[str, bool]:
    """Lines in pyarrow's terms, up to any row with a quote left open; and whether that is all."""
    gap = delimiter(separator)
    if separator == WHITESPACE:
        text = _between_blanks(text)
    elif gap != separator:
        text = text.replace(separator, gap)
    if '"' not in text:
        return text, True
    gap = rf"\x{ord(gap):02x}"
    cell = rf'(?:{_QUOTED}| *(?:[^ "{gap}\n][^{gap}\n]*)?)'
    row = rf"{cell}(?:{gap}{cell})*\n"
    if pc.match_substring_regex(text, f"^(?:{row})*$").as_py():  # many times quicker than `re`
        return text, True
    text = re.sub(rf"(?<![^{gap}\n]) *({_QUOTED}) *(?=[{gap}\n])", r"\1", text)
    sound = re.match(f"(?:{row})*+", text)[0]  # type: ignore[index]
    return sound, len(sound) == len(text)


def _between_blanks(text: str) -> str:
    # Web pages align with no-break spaces, and R's write.table puts a backslash before a quote.
    lines = pc.split_pattern(pa.array([text.replace("\u00a0", " ").replace('\\"', '""')]), "\n")
    lines = pc.ascii_trim_whitespace(lines.values)
    if (
        '"' in text
        and pc.any(pc.match_substring_regex(lines, r'(^|\s)"([^"\s]|"")*(\s|$)')).as_py()
    ):
        whole = "\n".join(lines.to_pylist())
        return re.sub(rf"((?<!\S){_QUOTED})|[ \t]+", lambda found: found[1] or _STAND_IN, whole)
    return "\n".join(pc.binary_join(pc.ascii_split_whitespace(lines), _STAND_IN).to_pylist())


@dataclass(frozen=True)
class Cells:
    """Rows as text, with the line on which each starts."""

    table: pa.Table
    lines: NDArray[np.int64]

    def column(self, index: int) -> pa.StringArray:
        return self.table.column(index).combine_chunks()

    def row(self, index: int) -> list[str]:
        return [column[index].as_py() for column in self.table.columns]


@dataclass(frozen=True)
class Block:
    """Whole rows of `regular` text, which ought to have `width` cells each."""

    text: bytes
    separator: str
    width: int
    first_line: int
    starts_with_digits: bool = False
    """Whether the first column holds numbers or dates, so that a `#` there is no label."""

    @property
    def may_hide_comments(self) -> bool:
        """Whether a comment could pass for a row, by having as many cells."""
        if not self.starts_with_digits or b"#" not in self.text:
            return False
        return bool(pc.match_substring_regex(self.text, r"(?m)^ *#").as_py())

    @cached_property
    def line_count(self) -> int:
        return int(np.count_nonzero(np.frombuffer(self.text, np.uint8) == ord("\n")))

    def typed(self, types: Mapping[int, pa.DataType], **conversion: Any) -> pa.Table | None:
        """Some columns, if pyarrow's own conversion suits every row. This is the quick way."""
        try:
            return self._parsed(types, None, **conversion)
        except pa.ArrowInvalid:
            return None

    def trimmed(self, cells: pa.ChunkedArray) -> pa.StringArray:
        """A column of text as the file has it, less its padding."""
        if not self.separator.isascii():
            cells = pc.replace_substring(cells, _STAND_IN, self.separator)
        return pc.utf8_trim_whitespace(cells).combine_chunks()

    def starts(self, rows: int) -> NDArray[np.int64]:
        """The line on which each row starts, given how many rows there are."""
        if rows == self.line_count:
            return self.first_line + np.arange(rows)
        gap = rf"\x{ord(delimiter(self.separator)):02x}"
        found = re.findall(rf"(?:(?<![^{gap}\n]){_QUOTED}|[^\n])*+\n".encode(), self.text)
        return np.cumsum(
            [self.first_line, *(row.count(b"\n") for row in found[:-1])], dtype=np.int64
        )

    @cached_property
    def cells(self) -> Cells:
        """Every cell without its padding, less comments and empty rows. Raises BadLine."""
        passed: list[int] = []

        def misshapen(row: csv.InvalidRow) -> str:
            text = row.text.replace(delimiter(self.separator), " ").replace('"', "").strip()
            if text and not text.startswith(("#", "```")):
                faults.append(BadLine(self.starts(-1)[row.number - 1], row.actual_columns))
                return "error"
            passed.append(row.number - 1)
            return "skip"

        faults: list[BadLine] = []
        try:
            table = self._parsed(dict.fromkeys(range(self.width), pa.string()), misshapen)
        except pa.ArrowInvalid as error:
            raise (faults[0] if faults else error) from None
        columns = [self.trimmed(column) for column in table.columns]
        filled = np.zeros(len(table), bool)
        for column in columns:
            filled |= pc.binary_length(column).to_numpy() > 0
        if self.may_hide_comments:
            comment = pc.and_not(
                pc.starts_with(columns[0], "#"), pc.match_substring_regex(columns[0], _ERROR_CELL)
            )
            filled &= ~comment.to_numpy(zero_copy_only=False)
        lines = np.delete(self.starts(len(table) + len(passed)), passed)
        table = pa.table(columns, table.column_names)
        return Cells(table if filled.all() else table.filter(filled), lines[filled])

    def _parsed(
        self, types: Mapping[int, pa.DataType], handler: Any, **conversion: Any
    ) -> pa.Table:
        """A handler is told which row it has only if there is one thread."""
        names = list(map(str, range(self.width)))
        return csv.read_csv(
            pa.py_buffer(self.text),
            csv.ReadOptions(
                use_threads=handler is None,
                block_size=len(self.text) + 1 if handler else LONGEST_ROW,
                column_names=names,
            ),
            csv.ParseOptions(
                delimiter=delimiter(self.separator),
                newlines_in_values=b'"' in self.text,
                ignore_empty_lines=False,
                invalid_row_handler=handler,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types={names[at]: kind for at, kind in types.items()},
                include_columns=[names[at] for at in types],
                **conversion,
            ),
        )


def blocks(
    file: io.TextIOBase, separator: str, width: int, first_line: int, skip: Sequence[range]
) -> Iterator[Block]:
    """The rest of `file`, whose next line is number `first_line`. Skipped lines become empty."""
    pending = ""  # a row whose quoted cell runs on
    while (fresh := file.read(BLOCK_CHARACTERS) + file.readline()) or pending:
        text = pending + fresh + "\n" * (fresh[-1:] not in "\n")
        text = _blanked(text, first_line, skip) if skip else text
        sound, whole = regular(text, separator)
        block = Block(sound.encode(), separator, width, first_line)
        if sound:
            yield block
        first_line += block.line_count
        pending = "" if whole else text.split("\n", block.line_count)[-1]
        if pending and (not fresh or len(pending) > LONGEST_ROW):
            raise BadLine(first_line, None)


def _blanked(text: str, first_line: int, skip: Sequence[range]) -> str:
    count = text.count("\n")
    spans = [(max(r.start - first_line, 0), min(r.stop - first_line, count)) for r in skip]
    if not (spans := [(start, stop) for start, stop in spans if start < stop]):
        return text
    lines = text.split("\n")
    for start, stop in spans:
        lines[start:stop] = [""] * (stop - start)
    return "\n".join(lines)
