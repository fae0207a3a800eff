"""Opening a data file."""

import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gramfit._cli.options import ReadOptions
from gramfit._cli.parquet import ParquetSource
from gramfit._cli.source import FileError, Source
from gramfit._cli.text import TextSource

_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@contextmanager
def open_source(path: Path, words: Collection[str], options: ReadOptions) -> Iterator[Source]:
    """The table in a file, whose header is expected to hold some of `words`."""
    label = "standard input" if str(path) == "-" else str(path)
    with ExitStack() as stack:
        try:
            if str(path) == "-" or not path.is_file():
                path = _spool(path, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            with path.open("rb") as file:
                start = file.read(4)
        except OSError as error:
            raise FileError(f"{label}: {error.strerror}") from None
        if start in _WORKBOOKS:
            raise FileError(f"{label} is a workbook or a zip archive; save the table as CSV")
        if start == _PARQUET:
            yield ParquetSource(path, label, words)
        else:
            yield TextSource(path, label, words, options)


def _spool(pipe: Path, folder: Path) -> Path:
    """Copy a pipe to disk, since a fit may read its rows several times."""
    copy = folder / "input"
    with ExitStack() as stack, copy.open("wb") as target:
        source = sys.stdin.buffer if str(pipe) == "-" else stack.enter_context(pipe.open("rb"))
        shutil.copyfileobj(source, target)
    return copy
