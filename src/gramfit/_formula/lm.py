"""`lm`: fit a formula to a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gramfit._api.ols import fit_of
from gramfit._backends.named import on_backend
from gramfit._core.records import Detail
from gramfit._formula.design import MAX_COLUMNS, Design
from gramfit._formula.inputs import snapshot
from gramfit._formula.model import Model, on_host
from gramfit._formula.table import Table
from gramfit._inputs.door import prepare


def lm(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    backend: str | None = None,
    env: Mapping[str, Any] | None = None,
    max_columns: int = MAX_COLUMNS,
    first_row: int = 0,
) -> Model:
    """Fit a linear model, as R's `lm` does. A formula is code: take none from a stranger.

    `data` is a pandas or polars data frame, an Arrow table or a dict of columns, of `n` rows; rows
    with missing values are dropped and counted. `weights` is a column's name or `(n,)` numbers.
    `backend` ("cupy", "jax" or "torch") does the fit there; the model holds NumPy arrays. `env`
    gives the formula your own values and functions. A design wider than `max_columns` is refused.
    Messages count rows from `first_row`.

    >>> model = lm("y ~ x + g", {"x": [0, 1, 2, 3], "g": list("abab"), "y": [1, 4, 5, 8]})
    >>> model.names, model.coef.round(3).tolist()
    (('(Intercept)', 'x', 'gb'), [1.0, 2.0, 1.0])
    """
    table = Table(data)
    design = Design.learn(
        formula, [table], weights=weights, env=env, max_columns=max_columns, first_row=first_row
    )
    rows = design.rows(table, first_row, weights=weights)
    if backend is None:
        fit = fit_of(
            prepare(rows.X, rows.y, rows.weights, 0.0, design.intercept, Detail.STATISTICS)
        )
    else:
        with on_backend(backend) as move:
            X, y, w = move(rows.X), move(rows.y), move(rows.weights)
            fit = on_host(fit_of(prepare(X, y, w, 0.0, design.intercept, Detail.STATISTICS)))
    return Model.of(fit, design, rows=rows, inputs=snapshot(design, table))
