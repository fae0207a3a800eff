"""CUDA arrays on CuPy's kernels: on XLA's stream and buffers.

The launcher is in Python, so this is a callback where the CPU's is a custom call.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

from gramfit._backends.jax import callback
from gramfit._core.records import Options, Problem


@cache
def refusal() -> str | None:
    """Why the kernels cannot be used, if they cannot."""
    try:
        _external()
    except ImportError:
        return "CuPy is not installed"
    return None


def launch(options: Options, context: Any, outputs: list[Any], buffers: Problem) -> None:
    """`fit_columns`, for `callback.call`."""
    external = _external()
    backend, (problem, arrays) = external.BACKEND, external.view((buffers, tuple(outputs)))
    with external.borrowed(problem.X.device.id, context.stream):
        callback.fill(backend.xp, backend.fit_columns, problem, options, arrays)


def _external() -> Any:
    return import_module("gramfit._backends.cupy.external")
