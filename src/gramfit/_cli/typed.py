"""Files whose columns carry their types: Parquet, Feather and Stata."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from gramfit._cli.cells import canonical
from gramfit._cli.source import PLACES, FileError, Progress, Request, positions, respell

CHUNK_CELLS = 1 << 20
_NO_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: \d+|")


def parquet(path: Path) -> ds.Dataset:
    """A file, or a folder of them, in which a subfolder such as `year=2024` is a column."""
    # Without a buffer size, or with pre-buffering, whole row groups are held in memory.
    scan = ds.ParquetFragmentScanOptions(
        use_buffered_stream=True, buffer_size=1 << 16, pre_buffer=False
    )
    kind = ds.ParquetFileFormat(default_fragment_scan_options=scan)
    if not path.is_dir():
        return ds.dataset(path, format=kind)
    files = ds.dataset(path, schema=pa.schema([]), format=kind).files
    if not files:
        raise ValueError("this folder holds no Parquet files")
    files.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))
    options = {"format": kind, "partitioning": "hive", "partition_base_dir": str(path)}
    found = ds.dataset(files, **options)
    schemas = [found.schema, *(part.physical_schema for part in found.get_fragments())]
    # pandas stores an index of row numbers only where they have gaps or are out of order.
    own = max(schemas[1:], key=lambda schema: len(_index_names(schema)))
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    return ds.dataset(files, schema.with_metadata(own.metadata or {}), **options)


def _index_names(schema: pa.Schema) -> list[str]:
    """The columns that hold a pandas index."""
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in index if isinstance(name, str)]


def feather(path: Path) -> ds.Dataset:
    return ds.dataset(path, format="feather")


def stata(path: Path) -> ds.Dataset:
    """As in R, a column is a factor only if all its values have labels. Empty text is missing."""
    with pd.read_stata(path, order_categoricals=False, iterator=True) as reader:
        for labels in reader.value_labels().values():  # pandas refuses codes that share a label
            uses = Counter(labels.values())
            labels |= {code: f"{text} ({code})" for code, text in labels.items() if uses[text] > 1}
        frame = reader.read().replace("", None)
    mixed = [
        name
        for name, column in frame.select_dtypes("category").items()
        if not all(isinstance(level, str) for level in column.cat.categories)
    ]
    if mixed:
        frame[mixed] = pd.read_stata(path, columns=mixed, convert_categoricals=False)
    return ds.dataset(pa.Table.from_pandas(frame, preserve_index=False))


class TypedSource:
    place = "row"

    def __init__(
        self, read: Callable[[Path], ds.Dataset], path: Path, label: str, words: Collection[str]
    ) -> None:
        self.label = label
        with self._blamed():
            self._data = read(path)
        self.size = sum(part.stat().st_size for part in (path, *path.rglob("*")))
        schema = self._data.schema
        # An index that pandas stored is a regressor only for a formula that names it.
        index = _index_names(schema)
        named = {word.casefold() for word in words}
        self._stored = [
            name
            for name in schema.names
            if not _NO_NAME.fullmatch(name) and (name not in index or name.casefold() in named)
        ]
        self.names = respell([canonical(name) for name in self._stored], words)

    def chunks(self, request: Request, progress: Progress) -> Iterator[pa.Table]:
        with self._blamed():
            stored = [self._stored[index] for index in positions(self.names, request.columns)]
            done, rows = 0, self._data.count_rows()
            if not rows:
                raise ValueError("there are no rows")
            for batch in self._batches(stored):
                table = pa.table(batch.columns, schema=_renamed(batch.schema, request.columns))
                if request.numbered:
                    table = table.append_column(PLACES, pa.array(done + 1 + np.arange(len(table))))
                done += len(table)
                progress(done / rows)
                yield table

    def _batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """A file at a time and with no reading ahead, which would hold many chunks."""
        size = max(1, CHUNK_CELLS // len(columns))
        for part in self._data.get_fragments():
            batches = part.to_batches(
                self._data.schema, columns, batch_size=size, batch_readahead=0, use_threads=False
            )
            yield from filter(len, batches)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError) as error:
            raise FileError(f"{self.label}: {error}") from None


def _renamed(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    """Each field keeps its metadata, by which a polars Enum is known."""
    fields = (field.with_name(name) for field, name in zip(schema, names, strict=True))
    # pyarrow cannot filter the string views that polars writes, so they become plain strings.
    return pa.schema(f.with_type(pa.string()) if f.type == pa.string_view() else f for f in fields)
