"""A model's rows, or another table's, in the form that plots take."""

from __future__ import annotations

from typing import Any

import numpy as np

from gramfit._fit.sample import Sample
from gramfit._formula.inputs import Inputs, as_axes, snapshot
from gramfit._formula.model import Model
from gramfit._formula.table import Table


def sample_of(model: Model, data: Any) -> Sample:
    design = model.design
    if data is None:
        rows, inputs, diagnostics = model._training, model._context.inputs, model._diagnostics
    else:
        table = Table(data)
        weights = design.weights if design.weights in table.names else None
        rows = design.new_rows(table, response=True, weights=weights)
        inputs, diagnostics = snapshot(design, table), model._diagnose(rows)
    used = diagnostics._used[:, 0]
    values, levels = as_axes(design, inputs, rows.spread(used, False))

    def interval(grid: Inputs, kind: str, level: float) -> Any:
        columns = dict(grid)
        for name, known in levels.items():
            columns[name] = np.array(list(known.values()), dtype=object)[grid[name]]
        new = design.new_rows(columns)
        ends = new.with_offset(model._plain.predict(new.X, interval=kind, level=level))
        ends[~model._estimable(new)] = np.nan
        return new.spread(ends, np.nan)

    observed, fitted = (rows.with_offset(a)[used] for a in (rows.y, diagnostics.fitted))
    labels = {name: list(known) for name, known in levels.items()}
    return Sample(design.response, observed, fitted, values, labels, interval, diagnostics, used)
