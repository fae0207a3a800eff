"""Times that come as text are read as dates, or refused. They are never sorted as text."""

from __future__ import annotations

import datetime
import re
from contextlib import suppress
from typing import Any

import numpy as np

from gramfit._backends.named import host
from gramfit._backends.numbering import Keys

_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTHS = {
    word: number for number, name in enumerate(_MONTH_NAMES, 1) for word in (name, name[:3])
} | {"sept": 9}
# A month or a day has one digit only where no other digit touches it.
_SMALL = r"\d\d|(?<!\d)\d(?!\d)"
_FIELDS = {
    "Y": r"(?P<year>1[3-9]\d\d|2\d\d\d)",  # which no month and year, or month and day, look like
    "M": rf"m?(?P<month>{_SMALL}|{'|'.join(_MONTHS)})",
    "D": rf"(?P<day>{_SMALL})",
    "Q": r"[qh](?P<part>[1-4])",  # a quarter, or a half
    "W": r"w(?P<part>\d\d?)",
}
_CLOCK = r"(?:[ t_](?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)?"
_LAYOUTS = [
    re.compile(r"[-/.,_: ]*".join(map(_FIELDS.__getitem__, order)) + _CLOCK * ("D" in order))
    for order in ("Y", "YM", "MY", "YMD", "DMY", "MDY", "YQ", "QY", "YW")
]


def in_time_order(keys: Keys) -> Keys:
    """Keys that were sorted as text, numbered again by their dates. Others are left as they are.

    So is text that is not in alphabetical order, since its order was declared.
    """
    distinct = host(keys.distinct)
    if not len(distinct) or not _has_text(distinct[0]):
        return keys
    given = distinct.tolist()
    if given != sorted(given):
        return keys
    texts = [_text(key) for key in given]
    first, *others = _orders(texts)
    for other in others:
        if (differs := first != other).any():
            raise ValueError(
                f"time holds text, such as {texts[differs.argmax()]!r}, that can be read as dates "
                "in two ways; pass dates, as from pandas.to_datetime with a format"
            )
    return Keys(np.arange(first.max() + 1), np.append(first, -1)[keys.labels])


def _has_text(key: Any) -> bool:
    return any(map(_has_text, key)) if isinstance(key, tuple) else isinstance(key, str | bytes)


def _text(key: Any) -> str:
    if isinstance(key, tuple):  # such as a year beside a month's name
        return " ".join(map(_text, key))
    return key.decode(errors="replace") if isinstance(key, bytes) else str(key)


def _orders(texts: list[str]) -> list[Any]:
    """The ranks of the times, under each layout that reads them all."""
    readings: list[list[Any]] = []
    for layout in _LAYOUTS:
        with suppress(ValueError):
            readings.append([_read(layout, text) for text in texts])
    if not readings:
        with suppress(ValueError):
            readings.append(_instants(texts))
    if not readings:
        raise ValueError(
            f"time holds text, such as {texts[0]!r}, that is not dates of one layout, and whose "
            "alphabetical order need not be its order in time; pass dates, numbers or an ordered "
            "category"
        )
    return [
        np.unique(np.array(times), axis=0, return_inverse=True)[1].ravel() for times in readings
    ]


def _read(layout: re.Pattern[str], text: str) -> list[float]:
    """The fields of a date, from the largest unit down."""
    if (match := layout.fullmatch(text.strip().lower())) is None:
        raise ValueError(text)
    fields = match.groupdict("0")
    month = fields.get("month", "1")
    date = int(fields["year"]), _MONTHS.get(month) or int(month), int(fields.get("day", 1))
    rest = (float(fields.get(name, 0)) for name in ("part", "hour", "minute", "second"))
    return [datetime.date(*date).toordinal(), *rest]


def _instants(texts: list[str]) -> list[int]:
    """ISO 8601 in full, as microseconds. Times with a zone are compared in UTC."""
    if not all(re.match(r"\s*\d{4}-|\s*\d{8}T", text) for text in texts):
        raise ValueError(texts)
    times = [datetime.datetime.fromisoformat(text.strip()) for text in texts]
    if len({time.tzinfo is None for time in times}) > 1:
        raise ValueError(texts)
    return [(time - times[0]) // datetime.timedelta(microseconds=1) for time in times]
