"""`grouped`: one fit for each key."""

from __future__ import annotations

from typing import Any

import numpy as np

from gramfit._api.groups import fit_groups
from gramfit._api.many import fit_many
from gramfit._core.records import Array, Detail
from gramfit._core.solve import tolerances
from gramfit._inputs.door import Inputs, check_missing, prepare
from gramfit._inputs.keys import factorise
from gramfit._results.faults import announce
from gramfit._results.fit import Fit


def grouped(
    X: Any,
    y: Any,
    by: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    ridge: Any = 0.0,
    missing: str = "raise",
) -> Fit:
    """Fit `ols` to the rows of each distinct key in `by`.

    X is `(..., n, p)`, y is `(..., n)` or `(..., n, k)`, and `by` holds `n` keys in any order:
    numbers, text, categories, dates, or tuples, which the columns of an `(n, c)` table also make.
    The sorted keys are `fit.groups`, `(g,)`, and the coefficients `(..., g, q)` or
    `(..., g, q, k)`. A missing key is an error, unless `missing="drop"` skips its row. A group
    that cannot be fitted gets NaN and a status.

    >>> fit = grouped([0, 0, 1, 1, 2, 2], [5, 1, 4, 3, 3, 5], ["b", "a", "b", "a", "b", "a"])
    >>> fit.groups.tolist(), fit.coef.round(9).tolist()
    (['a', 'b'], [[1.0, 2.0], [5.0, -1.0]])
    """
    check_missing(missing)
    inputs = prepare(X, y, weights, ridge, intercept, Detail.STATISTICS, labelled={"by": by})
    backend, options, (n, p) = inputs.backend, inputs.options, inputs.problem.X.shape[-2:]
    groups, labels = factorise(by, n)
    if missing == "raise" and labels.min(initial=0) < 0:
        _refuse_missing_keys(inputs, labels < 0)
    count = groups.shape[0]
    rows = n // max(count, 1)
    solution, layout = fit_many(
        inputs,
        missing,
        lambda problem: fit_groups(backend, problem, labels, count, options),
        count=count,
        matrix_columns=rows + 1 if tolerances.is_wide(rows, p) else 2 * (p + 1),
        cure="fit some of the groups at a time, or use fewer columns",
    )
    announce(backend, solution)
    return Fit(solution, layout, inputs.bits, groups, *inputs.names)


def _refuse_missing_keys(inputs: Inputs, absent: Array) -> None:
    """A row of zero weight may hold anything, a missing key included."""
    backend, weights = inputs.backend, inputs.problem.weights
    if weights is not None and backend.concrete(weights):
        absent = absent & (backend.to_host(weights) != 0).reshape(-1, len(absent)).any(axis=0)
    if absent.any():
        raise ValueError(
            f'by has no key at row {np.argmax(absent)}; pass missing="drop" to skip such rows, '
            "or give them a key of their own"
        )
