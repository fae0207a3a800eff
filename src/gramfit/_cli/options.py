"""The command line. It needs no optional library, so --help works in a bare install."""

import argparse
import codecs
import io
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gramfit._backends import TUNED

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_KINDS = ("", "HC0", "HC1", "HC2", "HC3", "HAC")  # the first stands for the default


@dataclass(frozen=True)
class ReadOptions:
    """What the user has settled about a text file; None leaves it to the file's content."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    missing: tuple[str, ...] = ()
    skip: tuple[range, ...] = ()
    skip_option: str = "--skip"
    """The option that sets `skip` for this file, to name in messages."""
    row_names: bool = False
    keep_totals: bool = False
    sheet: str | None = None

    def skips(self, line: int) -> bool:
        return any(line in lines for lines in self.skip)

    def skip_advice(self, more: int | str) -> str:
        """The option that skips `more` lines too."""
        return f"{self.skip_option} {','.join([*map(_spelt, self.skip), str(more)])}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gramfit: {message} (see {self.prog} --help)\n")


def parse(argv: list[str] | None, version: str) -> argparse.Namespace:
    parser = _Parser(prog="gramfit", description="Fast, accurate least squares.")
    parser.add_argument("--version", action="version", version=f"gramfit {version}")
    fit = parser.add_subparsers(dest="command", required=True).add_parser(
        "fit",
        help="fit a formula to a file and print the summary",
        description="Fit a linear model to a table in text, Parquet, Feather, Stata or Excel.",
        epilog='example: gramfit fit prostate.data "lpsa ~ . - train" --cv 10',
    )
    _add_model_options(fit)
    _add_file_options(fit.add_argument_group("text files and workbooks"))
    return parser.parse_args(argv)


def read_options(args: argparse.Namespace, *, test: bool = False) -> ReadOptions:
    return ReadOptions(
        separator=args.sep,
        decimal=args.decimal,
        encoding=args.encoding,
        missing=tuple(args.na),
        skip=args.test_skip if test else args.skip,
        skip_option="--test-skip" if test else "--skip",
        row_names=args.row_names,
        keep_totals=args.keep_totals,
        sheet=args.test_sheet if test else args.sheet,
    )


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the data; - reads standard input")
    add("formula", metavar="FORMULA", help='as in R, such as "y ~ x + factor(g)"; it is code')
    add("--weights", metavar="COLUMN", help="the column that holds the weights")
    add("--by", type=_names, default=(), metavar="COLUMNS", help="fit each group on its own")
    add(
        "--robust",
        nargs="?",
        const="",
        type=str.upper,
        choices=_KINDS,
        metavar="KIND",
        help=f"robust errors: {', '.join(_KINDS[1:])} (default: HC3)",
    )
    add("--cluster", type=_names, default=(), metavar="COLUMNS", help="cluster by one or two: a,b")
    add("--lags", type=int, metavar="L", help="the lags of HAC errors")
    add("--time", metavar="COLUMN", help="the times of HAC errors; by default the rows' order")
    add("--residuals", type=Path, metavar="NEW.csv", help="write each line's fit and residual")
    add("--test", type=Path, metavar="FILE", help="also report the error on this file's rows")
    add("--cv", type=_folds, metavar="K", help="also report the K-fold cross-validation error")
    add("--plot", type=Path, metavar="OUT.png", help="draw the fit and its residuals")
    add("--json", action="store_true", help="print JSON in place of the summary")
    add("--backend", choices=TUNED, default="numpy", help="where to fit (default: numpy)")
    add("--stream", action="store_true", help="read in chunks, as large files always are")


def _add_file_options(group: "argparse._ArgumentGroup") -> None:
    add = group.add_argument
    add("--sep", type=_separator, help="the separator: one character, tab or space")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    add("--encoding", type=_encoding, default="utf-8", help="such as cp1252 (default: utf-8)")
    add("--na", action="append", default=[], metavar="TEXT", help="one more missing-value marker")
    add("--skip", type=_lines, default=(), metavar="LINES", help="lines to ignore: 2,7-9,98-")
    add("--test-skip", type=_lines, default=(), metavar="LINES", help="the same for --test")
    add("--row-names", action="store_true", help="the first column holds row names")
    add("--keep-totals", action="store_true", help="rows that look like totals are data")
    add("--sheet", metavar="NAME", help="the workbook's sheet, if several have the columns")
    add("--test-sheet", metavar="NAME", help="the same for --test")


def _names(text: str) -> tuple[str, ...]:
    """Separated by commas, with backticks around a name that holds one."""
    return tuple(name.strip().strip("`") for name in re.findall(r"\s*`[^`]*`|[^,]+", text))


def _folds(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"expected a whole number of 2 or more, not {text!r}")
    return int(text)


def _separator(text: str) -> str:
    separator = _SEPARATOR_NAMES.get(text, text)
    if len(separator) != 1 or separator in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one character, tab or space, not {text!r}")
    return separator


def _encoding(text: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), text)  # unlike a look-up, refuses codecs such as hex
        name = codecs.lookup(text).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"unknown encoding {text!r}") from None
    return "utf-8-sig" if name == "utf-8" else name


def _lines(text: str) -> tuple[range, ...]:
    spans = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d+)\s*(?:(-)\s*(\d*))?\s*", part)
        last = found and (found[3] or (sys.maxsize - 1 if found[2] else found[1]))
        if not found or int(last or 0) < int(found[1]):
            raise argparse.ArgumentTypeError(f"expected lines such as 2,7-9,98-, not {text!r}")
        spans.append(range(int(found[1]), int(last or 0) + 1))
    return tuple(spans)


def _spelt(lines: range) -> str:
    last = "" if lines.stop == sys.maxsize else lines.stop - 1
    return f"{lines.start}-{last}".removesuffix(f"-{lines.start}")
