"""Parquet files, in chunks."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gramfit._cli.layout import canonical
from gramfit._cli.source import FileError, Progress, Request, positions, respell

CHUNK_CELLS = 1 << 20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+|")


class ParquetSource:
    def __init__(self, path: Path, label: str, words: Collection[str]) -> None:
        self.label = label
        self._path = path
        try:
            stored = pq.read_schema(path).names
        except (pa.ArrowException, OSError) as error:
            raise FileError(f"{label}: {error}") from None
        self._stored = [name for name in stored if not _PANDAS_INDEX.fullmatch(name)]
        self.names = respell([canonical(name) for name in self._stored], words)

    def chunks(self, request: Request, progress: Progress) -> Iterator[pa.Table]:
        try:
            yield from self._chunks(request, progress)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise FileError(f"{self.label}: {error}") from None

    def _chunks(self, request: Request, progress: Progress) -> Iterator[pa.Table]:
        stored = [self._stored[index] for index in positions(self.names, request.columns)]
        # Without a buffer size, or with pre-buffering, whole row groups are held in memory.
        with pq.ParquetFile(self._path, buffer_size=1 << 16, pre_buffer=False) as file:
            if not file.metadata.num_rows:
                raise ValueError("there are no rows")
            done = 0
            size = max(1, CHUNK_CELLS // len(stored))
            for batch in file.iter_batches(size, columns=stored, use_threads=False):
                done += batch.num_rows
                progress(done / file.metadata.num_rows)
                yield pa.table([batch[name] for name in stored], names=list(request.columns))
