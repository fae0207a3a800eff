"""A model's regressors as the table gave them, which are the axes of its plots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gramfit._formula.coding import Levels
from gramfit._formula.design import Design
from gramfit._formula.expression import Call, Name
from gramfit._formula.functions import CATEGORICAL
from gramfit._formula.table import Table
from gramfit._formula.values import Factor, Mask, Matrix, as_factor

Inputs = Mapping[str, Any]


def snapshot(design: Design, table: Table) -> Inputs:
    """Copies of the input columns, if they are few enough to plot."""
    names = design.inputs
    values = [table.read(name) for name in names] if len(names) <= 2 else []
    if any(isinstance(value, Matrix) for value in values):
        return {}
    return {
        name: value.copy() if isinstance(value, np.ndarray) else value
        for name, value in zip(names, values, strict=False)
    }


def as_axes(design: Design, inputs: Inputs, rows: Mask) -> tuple[Inputs, dict[str, dict[str, Any]]]:
    """Each input's values in `rows`; a categorical one's are positions among its levels."""
    as_categories = {
        node.args[0].name
        for node in (variable.node for variable in design.terms.variables)
        if isinstance(node, Call) and node.function in CATEGORICAL
        if node.args and isinstance(node.args[0], Name)
    }
    values, levels = {}, {}
    for name, value in inputs.items():
        if not isinstance(value, Factor) and name not in as_categories:
            values[name] = value[rows]
            continue
        factor = replace(as_factor(value), kind="factor", contrasts="treatment")
        present = np.unique(factor.codes[rows])
        labels = factor.labels
        seen = {labels[i]: factor.levels[i] for i in present[present >= 0]}
        coding = Levels.of(seen, factor, name)
        values[name] = coding.codes(factor)[rows]
        levels[name] = {label: seen[label] for label in coding.labels}
    return values, levels
