"""What the command needs of a data file, whatever its format."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

Progress = Callable[[float], None]
"""Told what fraction of the file has been read."""
PLACES = ""
"""The name, which no file's column has, of a chunk's column of line or row numbers."""


class FileError(ValueError):
    """A fault in a data file. The message starts with the file's name."""


@dataclass(frozen=True)
class Request:
    """The columns to read, and what is known of them beforehand."""

    columns: Sequence[str]
    factors: Collection[str] = ()
    """Columns that the formula treats as factors, in which numbers and text may mix."""
    removed: Collection[str] = ()
    """Columns that the formula names only to leave them out, so that any content will do."""
    is_text: dict[str, bool] = field(default_factory=dict)
    """Types to keep to, so that a test file is read as its training file was."""
    dates: dict[str, str] = field(default_factory=dict)
    """Columns under `as.Date` with no format, each with its training file's if there is one."""
    numbered: bool = False
    """Whether to add the column `PLACES`."""


class Source(Protocol):
    label: str
    """The file's name, for messages."""
    size: int
    """Its bytes on disk."""
    place: str
    """What `PLACES` counts: "line" or "row"."""
    names: list[str]
    """The named columns. Row names are not among them."""

    def chunks(self, request: Request, progress: Progress) -> Iterator[pa.Table]:
        """One pass over the rows. Each column has one type throughout."""


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def respell(names: Sequence[str], words: Iterable[str]) -> list[str]:
    """Give a name the formula's letter case, where only that one name can be meant."""
    spelled = list(names)
    folded = [name.casefold() for name in names]
    wanted = dict.fromkeys(words)
    for word in wanted:
        if word not in spelled and folded.count(word.casefold()) == 1:
            index = folded.index(word.casefold())
            if spelled[index] not in wanted:
                spelled[index] = word
    return spelled


def positions(names: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Where each of `columns` lies among `names`."""
    places: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        places.setdefault(name, []).append(index)
    for name in columns:
        if name not in places:
            raise ValueError(f"there is no column {name!r}, which the model needs")
        if len(places[name]) > 1:
            first, second = (index + 1 for index in places[name][:2])
            raise ValueError(f"columns {first} and {second} are both named {name!r}; rename one")
    return [places[name][0] for name in columns]
