"""A file's rows as tables that can be read again and again."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from gramfit._cli.source import FileError, Request, Source, is_text
from gramfit._formula import date_text

HELD_BYTES = 64 << 20
DESIGN_CELLS = 1 << 22  # in the dense design of one slice: 32 MB
BAR_DELAY = 1.0  # seconds


class Chunks:
    """Each iteration is one pass over the file, with a progress bar on a terminal."""

    def __init__(self, source: Source, request: Request) -> None:
        self._source, self.request = source, request
        self._passes = itertools.count(1)

    def __iter__(self) -> Iterator[pa.Table]:
        formats = {name: f for name, f in self.date_formats.items() if f != date_text.ISO}
        for table in self._pass():
            for name, format in formats.items():
                table = self._as_iso(table, name, format)
            yield table

    def _pass(self) -> Iterator[pa.Table]:
        with tqdm(
            desc=f"{self._source.label}, pass {next(self._passes)}",
            total=1,
            bar_format="{l_bar}{bar}| {elapsed}, {remaining} left",
            leave=False,
            delay=BAR_DELAY,
            disable=None,
            miniters=0,
        ) as bar:
            yield from self._source.chunks(self.request, lambda done: bar.update(done - bar.n))

    @cached_property
    def date_formats(self) -> dict[str, str]:
        """The one format of each column of dates as text, which a single chunk may not show."""
        formats: dict[str, Sequence[str]] = dict.fromkeys(self.request.dates, date_text.FORMATS)
        seen: dict[str, dict[str, None]] = {name: {} for name in formats}
        for table in self._pass() if formats else ():
            for name in list(formats):
                if not is_text(table[name].type):
                    del formats[name]
                    continue
                seen[name] |= dict.fromkeys(texts := _distinct(table[name]))
                with self._naming(name):
                    formats[name] = date_text.fitting(texts, formats[name])
            if all(len(left) == 1 for left in formats.values()):
                break
        settled = {}
        for name, left in formats.items():
            known = self.request.dates[name]
            with self._naming(name):
                settled[name] = known if known in left else date_text.settled([*seen[name]], left)
        return settled

    def _as_iso(self, table: pa.Table, name: str, format: str) -> pa.Table:
        column = table[name].cast(pa.string())
        with self._naming(name):
            days = date_text.dates(texts := _distinct(column), format).strftime("%Y-%m-%d")
        places = pc.index_in(column, pa.array(texts, pa.string()))
        return table.set_column(
            table.column_names.index(name), name, pa.array(days.tolist(), pa.string()).take(places)
        )

    @contextmanager
    def _naming(self, column: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise FileError(f"{self._source.label}: column {column!r}: {error}") from None

    def whole(self, most_bytes: float) -> pa.Table | None:
        """All the rows, if they are few enough to hold."""
        tables, size = [], 0
        for table in self:
            tables.append(table)
            size += table.nbytes
            if size > most_bytes:
                return None
        return pa.concat_tables(tables)


def _distinct(column: pa.ChunkedArray) -> list[str]:
    return column.cast(pa.string()).unique().drop_null().to_pylist()


def slices(chunks: Iterable[pa.Table], width: int) -> Iterator[tuple[int, pa.Table]]:
    """Pieces short enough for a design of this width, each with its first row's number from 1."""
    step, start = max(1, DESIGN_CELLS // max(1, width)), 1
    for chunk in chunks:
        for offset in range(0, chunk.num_rows, step):
            yield start + offset, chunk.slice(offset, step)
        start += chunk.num_rows
