"""Dates, times and durations as numbers, in the unit that a model was fitted in."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from gramfit._core.solve import tolerances
from gramfit._core.stored import stored
from gramfit._formula.expression import Call, Name, Node
from gramfit._formula.values import Floats

_WORDS = {"number": "numbers", "date": "dates", "time": "times", "duration": "durations"}
# These need their arguments in one unit. The first give their result in it too.
_KEEP_UNIT = {"(", "I", "+", "-", "pmin", "pmax", "min", "max", "mean", "median", "ifelse"}
_COMPARE = {"==", "!=", "<", "<=", ">", ">="}


@stored
class Unit(NamedTuple):
    """What a column's numbers count. As in R, dates are in days, and the other two in seconds."""

    kind: Literal["number", "date", "time", "duration"]
    zone: datetime.tzinfo | None = None

    def __str__(self) -> str:
        zone = "" if self.kind != "time" else f" with{'out' * (self.zone is None)} a time zone"
        return _WORDS[self.kind] + zone


class Times(NamedTuple):
    seconds: Floats  # since 1970, unless they are durations
    unit: Unit

    @classmethod
    def of(cls, values: Any, zone: datetime.tzinfo | None = None) -> Times:
        """From NumPy's times of any resolution, which are in UTC if there is a `zone`."""
        if values.dtype.kind == "m":
            return cls(values / np.timedelta64(1, "s"), Unit("duration"))
        is_date = np.datetime_data(values.dtype)[0] in ("Y", "M", "W", "D")
        seconds = (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return cls(seconds, Unit("date" if is_date else "time", zone))

    @classmethod
    def of_series(cls, series: pd.Series, inferred: str, name: str) -> Times:
        if inferred.startswith("timedelta"):
            return cls.of(pd.to_timedelta(series).to_numpy())
        zones = [series.dt.tz] if series.dtype.kind == "M" else _zones(series)
        if None in zones and len(zones) > 1:
            raise ValueError(f"column {name!r} has times with and without a zone; give each one")
        times = cls.of(pd.to_datetime(series, utc=True).dt.tz_localize(None).to_numpy(), zones[0])
        return times._replace(unit=Unit("date")) if inferred == "date" else times

    def in_unit(self, fitted: Unit, name: str) -> Floats:
        kinds = {fitted.kind, self.unit.kind}
        if (fitted.zone is None) != (self.unit.zone is None) and kinds <= {"date", "time"}:
            cure = "add or remove the zone, as tz_localize does"
        elif len(kinds) == 1 or kinds == {"date", "time"}:
            return self.seconds / 86400 if fitted.kind == "date" else self.seconds
        else:
            cure = "convert it"
        raise ValueError(
            f"column {name!r} holds {self.unit}, but the model was fitted on {fitted}; {cure}"
        )


def require_resolved(seconds: Floats, name: str) -> None:
    """Seconds since 1970 are rounded to about 1e-7, which must be small beside the times' range."""
    first, last = np.fmin.reduce(seconds), np.fmax.reduce(seconds)
    if 0 < last - first < np.spacing(max(last, -first)) / tolerances.TIME_BLUR:
        raise ValueError(
            f"{name} has times that vary too little for float64 to hold their digits; subtract "
            "their offset first, as in t - t.min()"
        )


def _zones(cells: pd.Series) -> list[datetime.tzinfo | None]:
    zones = (getattr(cell, "tzinfo", None) for cell in cells.dropna())
    return list({zone is None: zone for zone in zones}.values())


def unit_of(node: Node, units: Mapping[str, Unit]) -> Unit | None:
    """The unit of time that an expression keeps. To add or compare two of them is an error."""
    if isinstance(node, Name):
        unit = units.get(node.name)
        return None if unit is None or unit.kind == "number" else unit
    if not isinstance(node, Call):
        return None
    found = [unit for arg in node.args if (unit := unit_of(arg, units)) is not None]
    if node.function == "as.Date":
        return Unit("date")
    if node.function not in _KEEP_UNIT | _COMPARE or not found:
        return None
    first = min(found, key=lambda unit: unit.kind == "duration")
    for other in found:
        if (first.kind == "date") != (other.kind == "date"):
            raise ValueError(
                f"it mixes dates, which count days, with {_WORDS[max(first.kind, other.kind)]}, "
                "which count seconds; use as.Date() on a time, or divide it by 86400"
            )
        if other.kind == "time" and (first.zone is None) != (other.zone is None):
            raise ValueError("it mixes times with and without a time zone; give each one")
    if node.function in _COMPARE:
        return None
    is_gap = node.function == "-" and [unit.kind for unit in found] == ["time", "time"]
    return Unit("duration") if is_gap else first
