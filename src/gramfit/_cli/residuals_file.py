"""The file that --residuals writes: a line for each row of the data."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from gramfit._cli.chunks import slices
from gramfit._cli.source import PLACES
from gramfit._formula import Model, row_values


def check(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise ValueError(f"--residuals {path}: that file exists; name a new one")
    if not path.parent.is_dir():
        raise ValueError(f"--residuals {path}: there is no folder {path.parent}")


def save(model: Model, chunks: Iterable[pa.Table], place: str, path: Path) -> None:
    """`chunks` are numbered. A row with a missing value gets empty cells."""
    suffixes = [f" {name}" for name in model.design.responses] or [""]
    names = [place, *(kind + suffix for kind in ("fitted", "residual") for suffix in suffixes)]
    schema = pa.schema([(place, pa.int64()), *((name, pa.float64()) for name in names[1:])])
    with path.open("xb") as file:
        try:
            with csv.CSVWriter(file, schema) as writer:
                for places, values in _values(model, chunks):
                    columns = (pa.array(column, from_pandas=True) for column in values.T)
                    writer.write(pa.table([places, *columns], schema=schema))
        except BaseException:
            path.unlink()
            raise


def _values(model: Model, chunks: Iterable[pa.Table]) -> Iterator[tuple[Any, Any]]:
    """Each slice's line numbers, with its fitted values beside its residuals."""
    kept = None
    if model.context.rows is not None:
        kept = model.pad(np.column_stack([model.fitted, model.residuals]))
    for start, table in slices(chunks, len(model.names)):
        if kept is not None:
            yield table[PLACES], kept[start - 1 :][: len(table)]
        else:
            rows = model.design.rows(table, start)
            found = row_values.diagnosed(model.state, rows)
            values = np.column_stack([rows.with_offset(found.fitted), found.residuals])
            yield table[PLACES], rows.spread(values, np.nan)
