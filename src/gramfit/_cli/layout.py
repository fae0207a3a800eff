"""Where the table lies in a text file: its separator, header line and row names.

The formula says what the header must hold, so the header is the line that has the formula's
names and as many cells as the rows below it. Titles and export details above it are passed over.
"""

import itertools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gramfit._cli import rows
from gramfit._cli.options import ReadOptions
from gramfit._cli.rows import WHITESPACE

# A semicolon file may be full of decimal commas, and any file of spaces, so those come last.
_SEPARATORS = ("\t", ";", "|", ",", WHITESPACE)
_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 1 << 20
# Text copied from web pages: no-break and thin spaces, then zero-width ones and the soft hyphen.
_AS_SEEN = str.maketrans("\u00a0\u2007\u2009\u202f", "    ", "\u200b\u2060\ufeff\u00ad")

_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    separator: str
    header_line: int
    first_line: int
    """The first line below the header."""
    names: tuple[str, ...]
    """One for each cell of a row; empty for row names and other unnamed columns."""
    spare_cell: bool
    """Whether the rows end with a separator that the header lacks."""


def canonical(name: str) -> str:
    """A name or label as it looks, however its accents and spaces are stored."""
    return unicodedata.normalize("NFC", name.translate(_AS_SEEN))


def formula_words(formula: str) -> list[str]:
    """The words of a formula that may be column names, in order."""
    tokens = re.findall(r"`([^`]*)`|\"([^\"]*)\"|'([^']*)'|([\w.]+)(\s*\()?", formula)
    quoted_or_bare = (
        backticked or double or single or ("" if call or re.fullmatch(r"[\d.]+", bare) else bare)
        for backticked, double, single, bare, call in tokens
    )
    return [word for word in quoted_or_bare if word]


def first_lines(text: Iterator[str]) -> list[str]:
    """Enough lines to show the layout; fewer if they are very long."""
    lines: list[str] = []
    filled = characters = 0
    for line in text:
        lines.append(line)
        filled += not line.isspace()
        characters += len(line)
        if filled >= _SAMPLE_LINES or (characters > _SAMPLE_CHARACTERS and filled >= 10):
            break
    return lines


def find(lines: list[str], words: Collection[str], options: ReadOptions) -> Layout:
    """The layout of a file that starts with `lines`, for a formula that has these `words`."""
    if lines and 4 * lines[0].count("\0") > len(lines[0]):
        raise ValueError("this is not text; if it is UTF-16, pass --encoding utf-16")
    folded = {word.casefold() for word in words}
    best: tuple[tuple[int, bool], str, list[_Row]] | None = None
    for separator in (options.separator,) if options.separator else _SEPARATORS:
        sample = _sample(lines, separator, options.skip)
        for start in range(len(sample)):
            score = _score(sample[start:], folded)
            if best is None or score > best[0]:
                best = score, separator, sample[start:]
    if best is None:
        raise ValueError("the file is empty")
    _, separator, (header, *body) = best
    line, cells = header
    as_r_writes = all(lines[at - 1].startswith('"') for at, _ in [header, *body])
    names = _names(cells, body, options, may_split=separator == "," and not as_r_writes)
    _warn_of_unnamed(names, body)
    first_line = line + 1 + sum(cell.count("\n") for cell in cells)
    return Layout(separator, line, first_line, names, len(names) > len(cells) and not names[-1])


def _sample(lines: list[str], separator: str, skip: Collection[int]) -> list[_Row]:
    """The rows that `lines` make with this separator, less those that do not parse with it."""
    sample: list[_Row] = []
    at = 0
    while at < len(lines):
        rest: Iterator[str] = itertools.islice(lines, at + 1, None)
        try:
            found, used = rows.split([lines[at]], separator, at + 1, rest)
        except ValueError:
            at += 1
            continue
        if len(found) and at + 1 not in skip:
            sample.append((at + 1, found.cells[0].as_py()))
        at += used
    return sample


def _usual_width(body: list[_Row]) -> int:
    return Counter(len(cells) for _, cells in body).most_common(1)[0][0]


def _score(table: list[_Row], words: set[str]) -> tuple[int, bool]:
    """How well the first row serves as the header: names found, then agreement in width."""
    (_, header), *body = table
    found = len(words & {canonical(cell).casefold() for cell in header})
    if not body:
        return found, found > 0
    filled = sum(map(bool, header))
    width = _usual_width(body)
    used = max(sum(map(bool, cells)) for _, cells in body[:20] + body[-1:])
    fits = filled >= min(used, width) - 1 and filled <= width and (filled > 1 or found > 0)
    if fits:
        return found, True
    # A title may mention every name, so a line of the wrong width counts for little.
    return min(found, 1), False


def _names(
    header: list[str], body: list[_Row], options: ReadOptions, *, may_split: bool
) -> tuple[str, ...]:
    """The header's names, one for each cell of a row. `may_split`: at a decimal comma."""
    names = [" ".join(canonical(cell).split("\n")) for cell in header]
    names = ["" if re.fullmatch(r"Unnamed: \d+", name) else name for name in names]
    width = _usual_width(body) if body else len(names)
    while len(names) > width and not names[-1]:
        names.pop()
    full = [row for row in body if len(row[1]) == width]
    if width == len(names) + 1 and not any(cells[-1] for _, cells in full):
        names.append("")
    elif width == len(names) + 1:
        if not options.row_names:
            _check_row_names(full, may_split)
        return ("", *names)
    return ("", *names[1:]) if options.row_names else tuple(names)


def _warn_of_unnamed(names: tuple[str, ...], body: list[_Row]) -> None:
    for at, name in enumerate(names):
        if not name and any(names[:at]) and any(any(cells[at : at + 1]) for _, cells in body):
            warnings.warn(f"column {at + 1} has no name, and is left out", stacklevel=1)


def _check_row_names(body: list[_Row], may_split: bool) -> None:
    """R leaves row names without a header cell, but a split cell also makes rows one too long."""
    firsts = [cells[0] for _, cells in body]
    looks_split = may_split and any(
        re.fullmatch(r"[-+]?\d+", left) and re.fullmatch(r"\d+", right)
        for _, cells in body[:1]
        for left, right in itertools.pairwise(cells)
    )
    if looks_split or len(set(firsts)) < len(firsts):
        line, cells = body[0]
        raise ValueError(
            f"line {line} has {len(cells)} cells and the header {len(cells) - 1}; pass --row-names "
            "if the first column holds row names, or else quote the cells that hold the separator"
        )
