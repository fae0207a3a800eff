"""A model and its errors, as text or JSON."""

import json
import math
from typing import Any

import numpy as np

from gramfit._formula import Model
from gramfit._results.robust import Robust

_ATTRIBUTES = (
    *("formula", "names", "coef", "stderr", "tvalues", "pvalues", "aliased"),
    *("rss", "sigma", "r2", "adj_r2", "fvalue", "f_pvalue", "aic", "bic"),
    *("nobs", "dropped", "df_resid", "rank", "cond", "status"),
)


def as_json(model: Model, errors: list[Robust], extras: dict[str, Any]) -> str:
    """`errors` are the model's robust ones, or each group's, or none."""
    values = {name: getattr(model, name) for name in _ATTRIBUTES} | extras
    if errors:
        for name in ("stderr", "tvalues", "pvalues", "df"):
            each = [getattr(robust, name) for robust in errors]
            values[name] = each[0] if model.groups is None else each
        values["robust"] = errors[0].kind
    if model.design.responses:
        values["responses"] = model.design.responses
    if model.design.absorbed:
        values |= {"absorbed": model.design.absorbed, "within_r2": model.within_r2}
    if model.groups is not None:
        values["groups"] = model.groups
    plain = {name: _plain(value) for name, value in values.items()}
    return json.dumps(plain, indent=2, default=str)


def as_text(model: Model, errors: list[Robust], extras: dict[str, Any]) -> str:
    summaries = [robust.summary().rstrip() for robust in errors] or [model.summary().rstrip()]
    if errors and model.groups is not None:
        keys = model.groups.tolist()
        summaries = [f"Group {key!r}\n\n{text}" for key, text in zip(keys, summaries, strict=True)]
    lines = []
    if "test_mse" in extras:
        rows = f"{extras['test_nobs']:,} rows"
        if extras["test_dropped"]:
            rows += f" ({extras['test_dropped']:,} more had missing values)"
        lines.append(f"Training MSE: {_shown(extras['train_mse'])}")
        lines.append(f"Test MSE: {_shown(extras['test_mse'])} on {rows}")
    if "cv_mse" in extras:
        lines.append(
            f"Cross-validation MSE: {_shown(extras['cv_mse'])} "
            f"({extras['cv_folds']} folds, standard error {_shown(extras['cv_stderr'])})"
        )
    return "\n\n".join(filter(None, [*summaries, "\n".join(lines)]))


def _plain(value: Any) -> Any:
    """Lists and Python scalars. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _shown(values: Any) -> str:
    return ", ".join(f"{value:.6g}" for value in np.atleast_1d(values))
