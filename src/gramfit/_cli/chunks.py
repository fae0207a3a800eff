"""A file's rows as tables that can be read again and again."""

import itertools
from collections.abc import Iterable, Iterator

import pyarrow as pa
from tqdm import tqdm

from gramfit._cli.source import Request, Source

HELD_BYTES = 64 << 20
DESIGN_CELLS = 1 << 22  # in the dense design of one slice: 32 MB
BAR_DELAY = 1.0  # seconds


class Chunks:
    """Each iteration is one pass over the file, with a progress bar on a terminal."""

    def __init__(self, source: Source, request: Request) -> None:
        self._source, self._request = source, request
        self._passes = itertools.count(1)

    def __iter__(self) -> Iterator[pa.Table]:
        with tqdm(
            desc=f"{self._source.label}, pass {next(self._passes)}",
            total=1,
            bar_format="{l_bar}{bar}| {elapsed}, {remaining} left",
            leave=False,
            delay=BAR_DELAY,
            disable=None,
            miniters=0,
        ) as bar:
            yield from self._source.chunks(self._request, lambda done: bar.update(done - bar.n))

    def whole(self) -> pa.Table | None:
        """All the rows, if they are few enough to hold."""
        tables, size = [], 0
        for table in self:
            tables.append(table)
            size += table.nbytes
            if size > HELD_BYTES:
                return None
        return pa.concat_tables(tables)


def slices(chunks: Iterable[pa.Table], width: int) -> Iterator[tuple[int, pa.Table]]:
    """Pieces short enough for a design of this width, each with its first row's number from 1."""
    step, start = max(1, DESIGN_CELLS // max(1, width)), 1
    for chunk in chunks:
        for offset in range(0, chunk.num_rows, step):
            yield start + offset, chunk.slice(offset, step)
        start += chunk.num_rows
