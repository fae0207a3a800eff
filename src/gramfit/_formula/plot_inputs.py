"""A model's regressors as the table gave them, which are the axes of its plots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from gramfit._formula.coding import Levels
from gramfit._formula.design import Design
from gramfit._formula.expression import Call, Name, walk
from gramfit._formula.functions import CATEGORICAL
from gramfit._formula.table import Table
from gramfit._formula.terms import Terms
from gramfit._formula.values import Factor, Mask, Matrix

PlotInputs = Mapping[str, Any]


def snapshot(design: Design, table: Table) -> PlotInputs:
    """Copies of the input columns, if they are few enough to plot."""
    design = replace(design, by=()) if design.by else design
    if len(design.inputs) > 2 or design.terms.absorbed:
        return {}
    categorical, inputs = _made_factors(design.terms), {}
    for name in design.inputs:
        value = table.factor(name) if name in categorical else table.read(name)
        if isinstance(value, Matrix):
            return {}
        inputs[name] = value if isinstance(value, Factor) else value.copy()
    return inputs


@lru_cache(maxsize=64)
def _made_factors(terms: Terms) -> frozenset[str]:
    nodes = (node for variable in terms.variables for node in walk(variable.node))
    calls = (node for node in nodes if isinstance(node, Call) and node.function in CATEGORICAL)
    return frozenset(arg.name for call in calls for arg in call.args[:1] if isinstance(arg, Name))


def as_axes(inputs: PlotInputs, rows: Mask) -> tuple[PlotInputs, dict[str, dict[str, Any]]]:
    """Each input's values in `rows`; a categorical one's are positions among its levels."""
    values, levels = {}, {}
    for name, value in inputs.items():
        if not isinstance(value, Factor):
            values[name] = value[rows]
            continue
        factor = replace(value, kind="factor", contrasts="treatment")
        present = np.unique(factor.codes[rows])
        labels = factor.labels
        seen = {labels[i]: factor.levels[i] for i in present[present >= 0]}
        coding = Levels.of(seen, factor, name)
        values[name] = coding.codes(factor)[rows]
        levels[name] = {label: seen[label] for label in coding.labels}
    return values, levels
