"""A model and its errors, as text or JSON."""

import json
import math
from typing import Any

import numpy as np

from gramfit._formula import Model

_ATTRIBUTES = (
    *("formula", "names", "coef", "stderr", "tvalues", "pvalues", "aliased"),
    *("rss", "sigma", "r2", "adj_r2", "fvalue", "f_pvalue", "aic", "bic"),
    *("nobs", "dropped", "df_resid", "rank", "cond", "status"),
)


def as_json(model: Model, extras: dict[str, Any]) -> str:
    values = {name: getattr(model, name) for name in _ATTRIBUTES} | extras
    if model.design.responses:
        values["responses"] = model.design.responses
    return json.dumps({name: _plain(value) for name, value in values.items()}, indent=2)


def as_text(model: Model, extras: dict[str, Any]) -> str:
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
    return "\n\n".join(filter(None, [str(model.summary()).rstrip(), "\n".join(lines)]))


def _plain(value: Any) -> Any:
    """Lists and Python scalars. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _shown(values: Any) -> str:
    return ", ".join(f"{value:.6g}" for value in np.atleast_1d(values))
