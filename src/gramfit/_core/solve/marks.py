"""`Limits.coarse`: the text that marks which columns of a float64 X were rounded to float32."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gramfit._core.records import Options


def marks(coarse: Iterable[Any]) -> str:
    """`Limits.coarse`, from whether each column of X is."""
    text = "0" + "".join("1" if column else "0" for column in coarse)
    return text if "1" in text else ""


def marked(coarse: str) -> list[bool]:
    """The reverse of `marks`; empty if no column is marked."""
    return [mark == "1" for mark in coarse[1:]]


def marks_among(coarse: str, columns: Iterable[int]) -> str:
    """`Limits.coarse` for these of X's columns."""
    return coarse and marks(coarse[1 + j] == "1" for j in columns)


def with_marks(options: Options, coarse: str) -> Options:
    if coarse == options.limits.coarse:
        return options
    return options._replace(limits=options.limits._replace(coarse=coarse))
