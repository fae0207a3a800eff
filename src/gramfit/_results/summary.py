"""A fit's report, laid out as R's `summary.lm`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from gramfit._backends.named import host
from gramfit._core.records import Status
from gramfit._core.stats import inference
from gramfit._results.display import Grid, Part, column, number, p_value

if TYPE_CHECKING:
    from gramfit._results.fit import Fit

_HEADINGS = {
    "coef": "Estimate",
    "stderr": "Std. Error",
    "tvalues": "t value",
    "pvalues": "Pr(>|t|)",
}
_OVERALL = ("status", "nobs", "rank", "df_resid", "sigma", "r2", "adj_r2", "fvalue", "f_pvalue")
_STARS = ((0.001, "***"), (0.01, "** "), (0.05, "*  "), (0.1, ".  "))
_IN_FULL, _LISTED, _COLUMNS = 4, 10, 6  # fits reported in full; else fits and coefficients listed
_TROUBLE = {
    Status.ILL_CONDITIONED: "ILL_CONDITIONED: these digits cannot be vouched for",
    Status.NONFINITE: "NONFINITE: the data hold NaN, inf or a negative weight",
    Status.EMPTY: "EMPTY: there were no rows to fit",
}


def describe(
    fit: Fit,
    names: Sequence[str] | None,
    *,
    responses: Sequence[str] = (),
    notes: Sequence[str] = (),
    robust: Any = None,
) -> list[Part]:
    """A block for each fit or response, or one line each when they are many."""
    names = _names(fit, names)
    shape = tuple(fit.status.shape)
    count, tests = math.prod(shape), robust or fit
    if not 0 < count <= _IN_FULL and not responses:
        return _listing(fit, tests, names, shape)
    values = _flattened(fit, tests, _HEADINGS) | {
        n: host(getattr(fit, n)).ravel() for n in _OVERALL
    }
    parts: list[Part] = []
    for i in range(count):
        one = SimpleNamespace(**{key: value[i] for key, value in values.items()})
        if shape:
            parts.append(f"Response {responses[i]}:" if responses else f"{_label(fit, shape, i)}:")
        parts.append(_coefficients(one, names))
        if robust is None:
            parts.append(_overall(one, inference.has_intercept(fit._solution), notes))
        else:
            parts.append(f"Tests on {host(robust.df).ravel()[i]} degrees of freedom")
        if one.status in _TROUBLE:
            parts.append(f"Status {_TROUBLE[one.status]}")
    return parts


def frame(fit: Fit, tests: Any, names: Sequence[str] | None, responses: Sequence[str] = ()) -> Any:
    """One row for each coefficient, under its fit or response if there are several."""
    import pandas as pd

    index, shape = pd.Index(_names(fit, names)), tuple(fit.status.shape)
    if shape:
        fits = responses or [_label(fit, shape, i) for i in range(math.prod(shape))]
        index = pd.MultiIndex.from_product([fits, index])
    values = _flattened(fit, tests, _HEADINGS)
    return pd.DataFrame({title: values[key].ravel() for key, title in _HEADINGS.items()}, index)


def _names(fit: Fit, names: Sequence[str] | None) -> list[str]:
    q, p = fit._solution.coef.shape[-2], fit._solution.origin.shape[-1]
    given = [f"x{j}" for j in range(p)] if names is None else [str(name) for name in names]
    if len(given) not in (p, q):
        raise ValueError(f"names must have one entry for each of the {p} columns, not {len(given)}")
    return ["(Intercept)"] * (q - len(given)) + given


def _flattened(fit: Fit, tests: Any, keys: Any) -> dict[str, Any]:
    """Per-coefficient values as `(fits, q)`, with responses counted as fits."""
    axis = -2 if fit._has_responses else -1
    shape = math.prod(fit.status.shape), fit._solution.coef.shape[-2]
    return {key: np.moveaxis(host(getattr(tests, key)), axis, -1).reshape(shape) for key in keys}


def _label(fit: Fit, shape: tuple[int, ...], i: int) -> str:
    index = [int(j) for j in np.unravel_index(i, shape)]
    words = [f"response {index.pop()}"] if fit._has_responses else []
    if fit.groups is not None and index:
        words.insert(0, f"group {host(fit.groups)[index.pop()]}")
    if index:
        words.insert(0, f"fit {', '.join(map(str, index))}")
    return ", ".join(words)


def _coefficients(one: Any, names: list[str]) -> Part:
    if not names:
        return "No coefficients"
    aliased = np.isnan(one.coef) & (one.status < Status.NONFINITE)
    rows = [["", *_HEADINGS.values(), ""]]
    columns = zip(
        names, column(one.coef), column(one.stderr), one.tvalues, one.pvalues, strict=True
    )
    for (name, estimate, error, t, p), absent in zip(columns, aliased, strict=True):
        stars = next((mark for level, mark in _STARS if p < level), "")
        tested = [estimate, error, number(t, ".3f" if abs(t) < 1e5 else ".3e"), p_value(p), stars]
        rows.append([name, "aliased", "", "", "", ""] if absent else [name, *tested])
    note = f" ({aliased.sum()} not defined because of singularities)" if aliased.any() else ""
    return Grid(f"Coefficients:{note}", rows)


def _overall(one: Any, intercept: bool, notes: Sequence[str]) -> list[str]:
    lines = [
        "Signif. codes: *** 0.001, ** 0.01, * 0.05, . 0.1",
        f"Residual standard error: {number(one.sigma)} on {one.df_resid} degrees of freedom",
        *(f"  ({note})" for note in notes),
    ]
    if one.rank > intercept:
        lines += [
            f"Multiple R-squared: {number(one.r2)}, Adjusted R-squared: {number(one.adj_r2)}",
            f"F-statistic: {number(one.fvalue)} on {one.rank - intercept} and {one.df_resid} DF, "
            f"p-value: {p_value(one.f_pvalue)}",
        ]
    return lines


def _listing(fit: Fit, tests: Any, names: list[str], shape: tuple[int, ...]) -> list[Part]:
    count, status = math.prod(shape), host(fit.status).ravel()
    tally = np.bincount(status, minlength=len(Status))
    title = f"{count:,} fits: " + ", ".join(f"{tally[s]:,} {s.name}" for s in Status if tally[s])
    half = _LISTED // 2
    shown = list(range(count)) if count <= _LISTED else [*range(half), *range(count - half, count)]
    values = _flattened(fit, tests, ("coef", "stderr"))
    overall = [host(getattr(fit, name)).ravel() for name in ("sigma", "r2", "nobs")]
    more = ["..."] * (len(names) > _COLUMNS)
    rows = [["", *names[:_COLUMNS], *more, "sigma", "R-squared", "nobs", "status"]]
    for i in shown:
        pairs = zip(values["coef"][i, :_COLUMNS], values["stderr"][i, :_COLUMNS], strict=True)
        cells = [f"{number(coef)} ({number(error, '.3g')})" for coef, error in pairs]
        sigma, r2, nobs = (statistic[i] for statistic in overall)
        ending = [number(sigma), number(r2), str(nobs), Status(status[i]).name]
        rows.append([_label(fit, shape, i), *cells, *more, *ending])
    if count > _LISTED:
        rows.insert(1 + half, ["..."] + [""] * (len(rows[0]) - 1))
    return [title, Grid("Estimates (standard errors):", rows)] if count else ["0 fits"]
