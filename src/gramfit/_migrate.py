"""Pickles from gramfit 0.1.0, which had no version and named private classes by their modules.

Each such module that is gone gets a stand-in, which finds the class that now plays the part.
Nothing is imported until a pickle asks. `_core/stored.py` has the present format.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

# Module and name then -> where it is now. Their fields have only grown, with defaults.
_MOVED = {
    "_backends.records": {
        "Solution": "_core.records:Solution",
        "Status": "_core.records:Status",
        "Sums": "_core.records:Sums",
    },
    "_core.tally": {"Tally": "_core.records:TripleSums"},
    "_fit": {},
    "_fit.chunk": {"Summed": "_routes.gram_state:GramState"},
    "_fit.cross_validate": {"CrossValidation": "_api.cross_validate:CrossValidation"},
    "_fit.gram": {"Gram": "_api.gram:Gram"},
    "_formula.rows": {"Rows": "_formula.design_rows:DesignRows"},
    "_fit.result": {"Fit": "_results.fit:Fit", "Layout": "_results.state:Layout"},
}
_PRESENT = {  # modules that only lost a name
    "_formula.model": {"_assemble": "_migrate:model", "_Context": "_formula.context:Context"}
}


def model(fields: tuple[Any, ...], context: Any) -> Any:
    """A `Model`, from what its `__reduce__` gave."""
    home = import_module("gramfit._formula.model")
    return home.Model.assembled(home.Fit(*fields).state, context)


def old_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module`."""
    homes = (_MOVED | _PRESENT)[module.removeprefix("gramfit.")]

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, now = homes[name].partition(":")
        return getattr(import_module(f"gramfit.{home}"), now)

    return find


def install() -> None:
    for name in (f"gramfit.{module}" for module in _MOVED):
        stand_in = sys.modules[name] = ModuleType(name)
        vars(stand_in)["__getattr__"] = old_names(name)
