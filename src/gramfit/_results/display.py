"""Paragraphs and tables, as aligned text and as HTML. Users' text is escaped in both."""

from __future__ import annotations

import html
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_WIDEST_FIXED = 12


@dataclass(frozen=True)
class Grid:
    """A table of text, whose first row is its header and whose first column names the rows."""

    caption: str
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
        lines = [printable(self.caption)] if self.caption else []
        for row in rows:
            gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
            rest = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
            lines.append("  ".join([row[0] + gaps[0], *rest]).rstrip())
        return "\n".join(lines)

    def html(self) -> str:
        header, *body = ([_escape(cell) for cell in row] for row in self.rows)
        head = "".join(f"<th>{cell}</th>" for cell in header)
        lines = [
            f'<tr><th style="text-align:left">{name}</th><td>{"</td><td>".join(cells)}</td></tr>'
            for name, *cells in body
        ]
        caption = f"<p>{_escape(self.caption)}</p>" if self.caption else ""
        return (
            f"{caption}<table><thead><tr>{head}</tr></thead><tbody>{''.join(lines)}</tbody></table>"
        )


Part = str | list[str] | Grid  # a line, a paragraph of lines, or a table


class Summary(str):
    """A report: a string that prints as it is, and shows as HTML in a notebook."""

    _html: str

    @classmethod
    def of(cls, parts: Sequence[Part]) -> Summary:
        texts, blocks = [], []
        for part in filter(None, parts):
            if isinstance(part, Grid):
                texts.append(part.text())
                blocks.append(part.html())
            else:
                lines = [part] if isinstance(part, str) else part
                texts.append("\n".join(map(printable, lines)))
                blocks.append(f"<p>{'<br>'.join(map(_escape, lines))}</p>")
        summary = cls("\n\n".join(texts))
        # The classes keep a notebook from typesetting what lies between two dollar signs.
        summary._html = f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def printable(text: str) -> str:
    """With line breaks and terminal controls spelled out."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


class _Label(str):
    """Text that compares as it is and prints with its controls spelled out."""

    __slots__ = ()

    def __str__(self) -> str:
        return printable(self[:])


def index(labels: Any) -> Any:
    """A pandas index of these labels, which sends no control character to a terminal."""
    import pandas as pd

    if getattr(labels, "dtype", np.dtype(object)).kind not in "OUT":
        return pd.Index(labels)
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    safe = [_Label(x) if isinstance(x, str) and not x.isprintable() else x for x in labels]
    dtype = object if any(isinstance(x, _Label) for x in safe) else None
    return pd.Index(safe, dtype=dtype, tupleize_cols=False)


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))


def number(value: Any, spec: str = ".4g") -> str:
    return "NaN" if np.isnan(value) else format(float(value), spec)


def column(values: Any, digits: int = 4, of_largest: bool = False) -> list[str]:
    """Numbers with their points aligned, showing `digits` digits of the smallest or largest."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if sizes.size == 0:
        return [number(value) for value in values]
    decimals = max(
        0, digits - 1 - math.floor(math.log10(sizes.max() if of_largest else sizes.min()))
    )
    fits = decimals + max(1, math.floor(math.log10(sizes.max())) + 1) < _WIDEST_FIXED
    return [number(value, f".{decimals}f" if fits else f".{digits - 1}e") for value in values]


def p_value(p: Any) -> str:
    return "<2e-16" if p < 2e-16 else number(p, ".2e" if p < 1e-4 else "#.3g")
