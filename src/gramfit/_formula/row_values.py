"""One fit's values for the rows of a design, whether or not it absorbs effects."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gramfit._formula.design_rows import DesignRows
from gramfit._formula.values import Floats, Mask
from gramfit._results import effects
from gramfit._results.diagnostics import Diagnostics
from gramfit._results.fit import Fit
from gramfit._results.in_groups import InGroups
from gramfit._results.state import State


def predicted(state: State, rows: DesignRows, interval: Any = None, level: float = 0.95) -> Floats:
    """On the response's own scale. `rows.weights` are those of new observations."""
    if state.effects is None:
        values = Fit(*state).predict(
            rows.X, interval=interval, level=level, weights=rows.weights, by=_keys(state, rows)
        )
    else:
        values = effects.predict(
            state, rows.X, dict(enumerate(rows.absorbed)), interval, rows.numbers
        )
    return rows.with_offset(values)


def estimable(state: State, rows: DesignRows) -> Mask:
    if state.effects is None:
        sound = Fit(*state).estimable(rows.X, by=_keys(state, rows))
    else:
        sound = effects.estimable(state, rows.X, dict(enumerate(rows.absorbed)))
    return sound[:, 0] if sound.ndim > 1 else sound


def unaffected(state: State, rows: DesignRows) -> Mask:
    """`estimable`, but for the faults that a prediction reports on its own."""
    if not state.solution.aliased.any():
        return np.ones(len(rows.X), bool)
    if state.effects is not None:
        effects.require_known(state, dict(enumerate(rows.absorbed)), rows.numbers)
    return estimable(state, rows)


def errors(state: State, rows: DesignRows) -> Floats:
    """The response less its prediction."""
    return rows.y - predicted(state, replace(rows, offset=None))


def statistic(name: str, state: State, rows: DesignRows) -> Floats:
    """One of `Diagnostics`, for the fit's own rows."""
    if state.groups is None:
        return getattr(diagnosed(state, rows), name)
    return getattr(InGroups(state, rows.X, rows.y, rows.weights, rows.groups), name)


def _keys(state: State, rows: DesignRows) -> Any:
    return None if state.groups is None else rows.groups


def diagnosed(state: State, rows: DesignRows, fitted: bool = True, **report: Any) -> Diagnostics:
    """`fitted` says that these are the fit's own rows."""
    report["row_numbers"] = lambda: rows.numbers
    if state.effects is None:
        return Diagnostics(state, rows.X, rows.y, rows.weights, **report)
    absorb = None if fitted else dict(enumerate(rows.absorbed))
    return effects.diagnose(state, rows.X, rows.y, rows.weights, absorb, **report)
