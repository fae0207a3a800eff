"""CuPy, on the CUDA kernels. Only `device` and `external` import CuPy, so the rest can drive an
emulation of a GPU."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name == "BACKEND":
        return import_module(f"{__name__}.device").BACKEND
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
