"""Text files as blocks of rows of cells, each row with its line number."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

WHITESPACE = " "
"""The separator that stands for any run of spaces and tabs."""

# At worst a block is 2 million cells, about 150 MB while they are Python strings.
BLOCK_CHARACTERS = 4 << 20

_COMPRESSION = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


@dataclass(frozen=True)
class Rows:
    """Rows of any length, with the line on which each starts. Cells carry no padding."""

    cells: pa.ListArray
    lines: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def widths(self) -> NDArray[np.int64]:
        return np.asarray(np.diff(self.cells.offsets.to_numpy()), np.int64)

    def where(self, keep: NDArray[np.bool_]) -> "Rows":
        return self if keep.all() else Rows(self.cells.filter(pa.array(keep)), self.lines[keep])

    def column(self, index: int) -> pa.StringArray:
        """Every row must be long enough. This is faster than `list_element`."""
        return self.cells.values.take(self.cells.offsets.to_numpy()[:-1] + index)


class TextFile:
    """An open text file, which is decompressed if its extension asks for that."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._raw = path.open("rb")
        compression = _COMPRESSION.get(path.suffix.lower())
        stream = pa.input_stream(self._raw, compression, buffer_size=1 << 18)
        self.text = io.TextIOWrapper(stream, encoding=encoding)

    def __enter__(self) -> "TextFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.text.close()
        self._raw.close()

    @property
    def position(self) -> int:
        """How many bytes of the file have been read."""
        return self._raw.tell()


def blocks(text: io.TextIOBase, separator: str, first_line: int) -> Iterator[Rows]:
    """The rest of `text`, whose next line is number `first_line`, less its empty rows."""
    while lines := text.readlines(BLOCK_CHARACTERS):
        rows, used = split(lines, separator, first_line, more=text)
        first_line += used
        if len(rows):
            yield rows


def split(
    lines: list[str], separator: str, first_line: int, more: Iterator[str]
) -> tuple[Rows, int]:
    """Cut lines into cells; also count the lines used, as a quoted cell may run on into `more`."""
    if separator == WHITESPACE:
        lines = [line.replace("\u00a0", " ") for line in lines]  # as web pages align their tables
    cells = _split_plain(lines, separator)
    if cells is None:
        cells, starts, used = _split_quoted(lines, separator, first_line, more)
    else:
        starts, used = np.arange(len(lines)), len(lines)
    values = pc.utf8_trim_whitespace(cells.values)
    offsets = cells.offsets.to_numpy()
    characters = np.frombuffer(values.buffers()[1], np.int32)[offsets]
    rows = Rows(pa.ListArray.from_arrays(offsets, values), first_line + starts)
    return rows.where(np.diff(characters) > 0), used


def _split_plain(text: list[str], separator: str) -> pa.ListArray | None:
    """Split in Arrow, which is several times faster, unless a quote protects something."""
    lines, aligned = pa.array(text, pa.string()), separator == WHITESPACE
    if aligned:
        lines = pc.ascii_trim_whitespace(lines)
    if '"' in "".join(text):
        gap = r"\s" if aligned else rf"\x{{{ord(separator):x}}}"
        bare = f'[^"{gap}]'
        cell = f'(?:"{bare}{"+" if aligned else "*"}"|{bare}*)'
        if not pc.all(pc.match_substring_regex(lines, rf"^{cell}(?:{gap}{cell})*\n?$")).as_py():
            return None
        lines = pc.replace_substring(lines, '"', "")
    return pc.ascii_split_whitespace(lines) if aligned else pc.split_pattern(lines, separator)


def _split_quoted(
    lines: list[str], separator: str, first_line: int, more: Iterator[str]
) -> tuple[pa.ListArray, NDArray[np.int64], int]:
    source: Iterator[str] = itertools.chain(lines, more)
    if separator == WHITESPACE:
        # R's write.table puts a backslash before a quote within a cell.
        source = (line.replace("\t", " ").replace('\\"', '""').strip() + "\n" for line in source)
    else:
        padding = re.compile(f'" +(?={re.escape(separator)}|$)')
        source = (padding.sub('"', line) if '" ' in line else line for line in source)
    # Without `strict`, two stray quotes would swallow the rows between them.
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    rows, starts = [], []
    try:
        while reader.line_num < len(lines):
            starts.append(reader.line_num)
            rows.append(next(reader))
    except csv.Error as error:
        raise ValueError(
            f"line {first_line + starts[-1]} has a quote that is not closed at the end of its "
            f'cell ({error}); write a quote inside a quoted cell as ""'
        ) from None
    return pa.array(rows, pa.list_(pa.string())), np.array(starts), reader.line_num
