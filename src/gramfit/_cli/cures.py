"""What to say of a line that does not belong in the table, and how to get a right fit."""

import re
import shlex
from collections.abc import Sequence

from gramfit._cli.cells import canonical, is_number
from gramfit._cli.delimited import BadLine
from gramfit._cli.header import Header, Row
from gramfit._cli.options import ReadOptions

NEARBY = 12  # lines on either side of a fault that may show what it is


def of_bytes(found: bytes, options: ReadOptions) -> str:
    """For bytes that do not decode. No encoding helps those that hold control codes."""
    if re.match(rb"(?s)(?!\xff\xfe|\xfe\xff).{0,1000}[\x01-\x08\x0e-\x19]", found):
        return (
            "is neither text nor Parquet, Feather, Stata or Excel; if it is compressed, unpack it, "
            "or else save the table in one of those forms"
        )
    return (
        f"is not {options.encoding.removesuffix('-sig')} text; name its encoding, as in "
        "--encoding cp1252 or --encoding utf-16"
    )


def of_line(fault: BadLine, header: Header, options: ReadOptions) -> str:
    line, skip = fault.line, options.skip_advice(fault.line)
    if fault.width is None:
        return (
            f"line {line} has a quote that is not closed at the end of its cell; write a quote "
            f'inside a quoted cell as "", or pass {skip} to leave the line out'
        )
    where = "no header" if header.line is None else f"header on line {header.line}"
    return (
        f"line {line} has {fault.width} cells where {len(header.names) - header.spare_cell} are "
        f"expected ({where}, separator {header.separator!r}); quote cells that hold the "
        f"separator, pass {skip} to leave the line out, or name the separator with --sep"
    )


def of_cell(
    line: int, name: str, cell: str, row: list[str], first: bool, options: ReadOptions
) -> str:
    """For a cell that is no number. `first`: its row is the table's first."""
    fault, skip = (
        f"line {line}, column {name!r}: {cell[:40]!r} is not a finite number",
        options.skip_advice(line),
    )
    if re.fullmatch(r"[-+]?[0-9.,]*[.,][0-9]+", cell):
        return f"{fault} like the column's others; mend it, or set --decimal if its marks are right"
    if re.search(r"\d", cell) and not cell.startswith("#"):
        return f"{fault}; write it as the column's others are, or pass {skip} to leave the line out"
    if first and not any(map(is_number, row)):
        return f"{fault}; if the line holds units or a second header, pass {skip}"
    return (
        f"{fault}; pass --na={shlex.quote(cell)} if it means missing, {skip} to leave the line "
        "out, or use factor() if the column holds labels"
    )


def of_second_table(
    line: int, nearby: Sequence[Row], header: Header, options: ReadOptions
) -> str | None:
    """If this line is among the titles and header of another table, which must not be pooled."""
    width = len(header.names)
    rows = [row for row in nearby if row.line >= header.first_line and not row.is_comment]
    data = [row.line for row in rows if len(row.cells) == width and _holds_data(row, header)]
    above = max((at for at in data if at < line), default=None)
    below = min((at for at in data if at > line), default=None)
    between = [row for row in rows if (above or line) < row.line < (below or line + NEARBY)]
    if above is None or line in data or not between:
        return None
    start, headers = between[0].line, [row for row in between if sum(map(bool, row.cells)) > 1]
    after_gap = start > above + 1 and not any(above < row.line < start for row in nearby)
    only_first = options.skip_advice(f"{start}-")
    if not after_gap and len(between) == 1 and _repeats(between[0], header):
        return (
            f"line {line} repeats the header; pass {only_first} to fit only the table above it, or "
            f"{options.skip_advice(line)} if the rows below belong to the same table"
        )
    if below is None and len(headers) < 2:  # a footnote
        return f"the table ends before line {start}; pass {only_first}" if after_gap else None
    if not after_gap and (len(between) < 2 or not any(len(row.cells) == width for row in headers)):
        return None
    # A title in place of a header leaves the first table's to serve.
    has_header = any(len(row.cells) >= width - 1 for row in headers) or below is None
    only_second = f"1-{start - 1}" if has_header else f"{header.first_line}-{between[-1].line}"
    return (
        f"a second table begins at line {start}; pass {only_first} to fit the first, or "
        f"{options.skip_advice(only_second)} to fit the second"
    )


def _holds_data(row: Row, header: Header) -> bool:
    return any(map(is_number, row.cells)) and not _repeats(row, header)


def _repeats(row: Row, header: Header) -> bool:
    cells = [canonical(cell).casefold() for cell in row.cells if cell]
    return cells == [name.casefold() for name in header.names if name]
