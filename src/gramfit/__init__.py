"""Fast, accurate least squares through the normal equations."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gramfit._backends.records import Status

if TYPE_CHECKING:
    from gramfit._config import show_config
    from gramfit._fit.cross_validate import CrossValidation, cross_validate
    from gramfit._fit.gram import Gram
    from gramfit._fit.grouped import grouped
    from gramfit._fit.lstsq import lstsq
    from gramfit._fit.ols import ols
    from gramfit._fit.result import Fit
    from gramfit._fit.rolling import rolling
    from gramfit._fit.solve import solve
    from gramfit._fit.verdict import FitWarning
    from gramfit._formula.anova import anova
    from gramfit._formula.lm import lm
    from gramfit._formula.model import Model

__version__ = "0.1.0"
__all__ = [
    "CrossValidation",
    "Fit",
    "FitWarning",
    "Gram",
    "Model",
    "Status",
    "anova",
    "cross_validate",
    "grouped",
    "lm",
    "lstsq",
    "ols",
    "rolling",
    "show_config",
    "solve",
]

# Loaded on first use, which keeps `import gramfit` quick and the extras optional.
_HOMES = {
    "CrossValidation": "_fit.cross_validate",
    "Fit": "_fit.result",
    "FitWarning": "_fit.verdict",
    "Gram": "_fit.gram",
    "Model": "_formula",
    "anova": "_formula",
    "cross_validate": "_fit.cross_validate",
    "grouped": "_fit.grouped",
    "lm": "_formula",
    "lstsq": "_fit.lstsq",
    "ols": "_fit.ols",
    "rolling": "_fit.rolling",
    "show_config": "_config",
    "solve": "_fit.solve",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gramfit' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gramfit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
