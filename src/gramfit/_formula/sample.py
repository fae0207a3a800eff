"""A model's rows, or another table's, in the form that plots take."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gramfit._formula.coding import Levels
from gramfit._formula.design import Design
from gramfit._formula.frame import Frame
from gramfit._formula.inputs import Inputs, as_axes, snapshot
from gramfit._formula.model import Model
from gramfit._formula.table import Table
from gramfit._formula.values import Mask, as_factor, numbers
from gramfit._results.sample import Sample


def sample_of(model: Model, data: Any) -> Sample:
    design = model.design
    if data is None:
        rows, inputs, diagnostics = model._training, model._context.inputs, model._diagnostics
    else:
        table = Table(data)
        weights = design.weights if design.weights in table.names else None
        rows = design.new_rows(table, response=True, weights=weights)
        inputs, diagnostics = snapshot(design, table), model._diagnose(rows)
    used = diagnostics.used
    values, levels = as_axes(inputs, rows.spread(used, False))

    def interval(grid: Inputs, kind: str, level: float) -> Any:
        columns = dict(grid)
        for name, known in levels.items():
            columns[name] = np.array(list(known.values()), dtype=object)[grid[name]]
        with np.errstate(invalid="ignore"):
            defined = _defined(design, columns)
        new = design.new_rows({name: values[defined] for name, values in columns.items()})
        ends = new.with_offset(model._plain.predict(new.X, interval=kind, level=level))
        ends[~model._estimable(new)] = np.nan
        return replace(new, kept=defined).spread(ends, np.nan)

    observed, fitted = (rows.with_offset(a)[used] for a in (rows.y, diagnostics.fitted))
    labels = {name: list(known) for name, known in levels.items()}
    return Sample(design.response, observed, fitted, values, labels, interval, diagnostics, used)


def _defined(design: Design, grid: Inputs) -> Mask:
    """A grid may cross a pole, or a bin that held no rows: the curve has a gap there."""
    frame = Frame.of(design.terms, design.scope, Table.of(grid, grid), response=False)
    defined = ~frame.missing if frame.offset is None else ~frame.missing & np.isfinite(frame.offset)
    for coding, value in zip(design.codings, frame.regressors, strict=True):
        if isinstance(coding, Levels):
            defined &= coding.codes(as_factor(value)) >= 0
        else:
            defined &= np.isfinite(np.column_stack([numbers(value)])).all(axis=1)
    return defined
