"""Opening a data file, whose format is told from its first bytes."""

import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from gramfit._cli import typed, workbook
from gramfit._cli.options import ReadOptions
from gramfit._cli.source import FileError, Source
from gramfit._cli.text import TextSource

_TYPED = {
    b"PAR1": typed.parquet,
    b"ARROW1": typed.feather,
    b"<stata_dta>|[\x68-\x73][\x01\x02]\x01": typed.stata,
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@contextmanager
def open_source(path: Path, words: Collection[str], options: ReadOptions) -> Iterator[Source]:
    """The table in a file or folder, whose header is expected to hold some of `words`."""
    label = "standard input" if str(path) == "-" else str(path)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if str(path) == "-" or not (path.is_file() or path.is_dir()):
                path = _spool(path, Path(scratch, "input"))
            start = b"PAR1" if path.is_dir() else _start(path)
        except OSError as error:
            raise FileError(f"{label}: {error.strerror}") from None
        read = next((read for mark, read in _TYPED.items() if re.match(mark, start)), None)
        if read:
            yield typed.TypedSource(read, path, label, words)
        elif start.startswith(_WORKBOOKS):
            workbook.save_sheet(path, label, options, words, copy := Path(scratch, "sheet"))
            yield TextSource(copy, label, words, replace(options, separator=",", encoding="utf-8"))
        else:
            yield TextSource(path, label, words, options)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _spool(pipe: Path, copy: Path) -> Path:
    """Copy a pipe to disk, since a fit may read its rows several times."""
    with ExitStack() as stack, copy.open("wb") as target:
        source = sys.stdin.buffer if str(pipe) == "-" else stack.enter_context(pipe.open("rb"))
        shutil.copyfileobj(source, target)
    return copy
