"""A workbook's sheet as CSV, so that its titles, totals and gaps are treated as a text file's."""

import datetime
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from gramfit._cli.cells import canonical
from gramfit._cli.options import ReadOptions
from gramfit._cli.source import FileError
from gramfit._inputs.labels import listed

_HEAD_ROWS = 100


def save_sheet(
    path: Path, label: str, options: ReadOptions, words: Collection[str], copy: Path
) -> None:
    """Write the sheet so named, or the only one that has the formula's names, a row to a line."""
    try:
        with path.open("rb") as file, pd.ExcelFile(file) as book:
            sheet = _chosen(book, options.sheet, {word.casefold() for word in words})
            cells = pd.read_excel(book, sheet, header=None, dtype=object, na_filter=False)
    except (KeyError, OSError, zipfile.BadZipFile, pd.errors.OptionError):
        raise FileError(
            f"{label} is an archive but no workbook; unpack it, or save the table as CSV"
        ) from None
    except ValueError as error:
        raise FileError(f"{label}: {error}") from None
    cells.map(_as_text, mark=options.decimal or ".").to_csv(copy, header=False, index=False)


def _chosen(book: pd.ExcelFile, sheet: str | None, words: set[str]) -> str:
    def found(name: str) -> int:
        head = pd.read_excel(book, name, header=None, nrows=_HEAD_ROWS).to_numpy().flat
        return len(words & {canonical(str(cell)).strip().casefold() for cell in head})

    names: list[str] = book.sheet_names
    if sheet is not None and sheet not in names:
        raise ValueError(f"there is no sheet {sheet!r}; the sheets are {listed(names)}")
    if sheet is not None or len(names) == 1:
        return sheet or names[0]
    counts = {name: found(name) for name in names}
    best = [name for name in names if counts[name] == max(counts.values())]
    if len(best) > 1:
        raise ValueError(
            f"the table may be in any of the sheets {listed(best)}; name one with --sheet"
        )
    return best[0]


def _as_text(cell: Any, mark: str) -> Any:
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(cell, float):  # with a fourth decimal, no one can take it for a thousand
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(cell)).replace(".", mark)
    return " ".join(cell.splitlines()) if isinstance(cell, str) else cell
