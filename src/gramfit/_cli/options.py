"""The command line. It needs no optional library, so --help works in a bare install."""

import argparse
import codecs
import io
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gramfit._backends import TUNED

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class ReadOptions:
    """What the user has settled about a text file; None leaves it to the file's content."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    missing: tuple[str, ...] = ()
    skip: frozenset[int] = frozenset()
    skip_option: str = "--skip"
    """The option that sets `skip` for this file, to name in messages."""
    row_names: bool = False
    keep_totals: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gramfit: {message} (see {self.prog} --help)\n")


def parse(argv: list[str] | None, version: str) -> argparse.Namespace:
    parser = _Parser(prog="gramfit", description="Fast, accurate least squares.")
    parser.add_argument("--version", action="version", version=f"gramfit {version}")
    fit = parser.add_subparsers(dest="command", required=True).add_parser(
        "fit",
        help="fit a formula to a file and print the summary",
        description="Fit a linear model to a CSV, TSV, Parquet or whitespace-aligned file.",
        epilog='example: gramfit fit prostate.data "lpsa ~ . - train" --cv 10',
    )
    _add_model_options(fit)
    _add_file_options(fit.add_argument_group("text files"))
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
    )


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the data; - reads standard input")
    add("formula", metavar="FORMULA", help='as in R, such as "y ~ x + factor(g)"; it is code')
    add("--weights", metavar="COLUMN", help="the column that holds the weights")
    add("--test", type=Path, metavar="FILE", help="also report the error on this file's rows")
    add("--cv", type=_folds, metavar="K", help="also report the K-fold cross-validation error")
    add("--plot", type=Path, metavar="OUT.png", help="draw the fit and its residuals")
    add("--json", action="store_true", help="print JSON in place of the summary")
    add("--backend", choices=TUNED, default="numpy", help="where to fit (default: numpy)")
    add("--stream", action="store_true", help="read in chunks, as large files always are")


def _add_file_options(group: "argparse._ArgumentGroup") -> None:
    add = group.add_argument
    nothing: frozenset[int] = frozenset()
    add("--sep", type=_separator, help="the separator: one character, tab or space")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    add("--encoding", type=_encoding, default="utf-8", help="such as cp1252 (default: utf-8)")
    add("--na", action="append", default=[], metavar="TEXT", help="one more missing-value marker")
    add("--skip", type=_lines, default=nothing, metavar="LINES", help="lines to ignore: 2,98-99")
    add("--test-skip", type=_lines, default=nothing, metavar="LINES", help="the same for --test")
    add("--row-names", action="store_true", help="the first column holds row names")
    add("--keep-totals", action="store_true", help="rows that look like totals are data")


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


def _lines(text: str) -> frozenset[int]:
    lines: set[int] = set()
    for part in text.split(","):
        first, _, last = (bound.strip() for bound in part.partition("-"))
        last = last or first
        if not (first.isdecimal() and last.isdecimal() and 0 <= int(last) - int(first) < 10**6):
            raise argparse.ArgumentTypeError(
                f"expected lines, or ranges of under a million, such as 2,98-99, not {text!r}"
            )
        lines.update(range(int(first), int(last) + 1))
    return frozenset(lines)
