"""Find the CPU kernel for this machine, or the one that GRAMFIT_ISA names."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def available() -> dict[str, Any]:
    """The kernels that this CPU can run, by instruction set, best first."""
    if find_spec("gramfit._kernels._omitted"):  # written by a build with GRAMFIT_KERNEL=OFF
        return {}
    try:
        module = import_module("gramfit._kernels._cpu")
    except ImportError as error:
        raise ImportError(
            f"gramfit's compiled kernel did not load ({error}); reinstall gramfit with a C++ "
            "compiler, or set GRAMFIT_ISA=generic to run without it, many times slower"
        ) from error
    return {kernel.name: kernel for kernel in module.kernels()}


def chosen() -> Any:
    """The kernel to use, or None for the generic core."""
    name = os.environ.get("GRAMFIT_ISA", "").strip().lower()
    if name == "generic":
        return None
    kernels = available()
    if name and name not in kernels:
        choices = ", ".join([*kernels, "generic"])
        raise ValueError(f"GRAMFIT_ISA is {name!r}, but this machine and build offer: {choices}")
    return kernels[name] if name else next(iter(kernels.values()), None)
