"""Dates written as text, whose format is known only if no other fits them all."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

ISO = "ISO8601"
# Two-digit years are left out, since they could be any century's, or the day.
FORMATS = (
    ISO,
    *(mark.join(order) for mark in "/.-" for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
    *(form.replace("%b", month) for month in ("%b", "%B") for form in ("%d %b %Y", "%d-%b-%Y")),
    *(form.replace("%b", month) for month in ("%b", "%B") for form in ("%b %d, %Y", "%b %d %Y")),
    "%d%b%Y",
)


def dates(texts: Sequence[str], format: str) -> pd.DatetimeIndex:
    times = pd.to_datetime(texts, format=format, errors="coerce", utc=True)
    if times.hasnans:
        raise ValueError(
            f"{texts[times.isna().argmax()]!r} is not a date in the format {format}; "
            'correct it, or name the format, as in as.Date(x, "%d/%m/%Y")'
        )
    return times


def fitting(texts: Sequence[str], formats: Sequence[str] = FORMATS) -> list[str]:
    """Those of `formats` that read every text. If none does, the error names a text at fault."""

    def reading(texts: Sequence[str], formats: Sequence[str]) -> list[str]:
        return [
            f
            for f in formats
            if not pd.to_datetime(texts, format=f, errors="coerce", utc=True).hasnans
        ]

    likely = reading(texts[:1], formats)
    if not (found := reading(texts, likely)):
        dates(texts, (likely or formats)[0])
    return found


def settled(texts: Sequence[str], formats: Sequence[str]) -> str:
    """The first of `formats`, if all of them give the same dates."""
    first, *others = formats
    for other in others:
        differs = dates(texts, first) != dates(texts, other)
        if differs.any():
            raise ValueError(
                f"{texts[differs.argmax()]!r} can be read in two ways; name the format, as in "
                f'as.Date(x, "{first}") or as.Date(x, "{other}")'
            )
    return first
