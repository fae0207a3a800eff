"""CUDA tensors on CuPy's kernels: on torch's current stream, in torch's memory, without a copy."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gramfit._backends.torch.recipe import as_dtype
from gramfit._core.records import Array, Options, Problem, Solution, Sums, solution_layout
from gramfit._core.seam import each


@cache
def refusal() -> str | None:
    """Why the kernels cannot be used, if they cannot."""
    if torch.version.hip:
        return "the kernels are for NVIDIA's cards"
    try:
        _external()
    except ImportError:
        return "CuPy is not installed"
    return None


def fit_columns(problem: Problem, options: Options) -> Solution:
    out = _solution(problem.X, problem.X.shape[-1], problem.Y.shape[-1], options)
    return _launch("fit_columns", (problem,), options, out)  # type: ignore[no-any-return]


def exact_sums(problem: Problem, options: Options) -> Sums:
    X, p = problem.X, problem.X.shape[-1]
    m = 1 + p + problem.Y.shape[-1]
    floats = [_empty(X, shape, "float64") for shape in [(p + 2, m), (p + 2, m), (m,), (m,), ()]]
    out = Sums._make([*floats, _empty(X, (), "int64")])
    return _launch("exact_sums", (problem,), options, out)  # type: ignore[no-any-return]


def solve_sums(sums: Sums, ridge: Array | None, options: Options) -> Solution:
    _, rows, m = sums.hi.shape
    out = _solution(sums.hi, rows - 2, m - rows + 1, options)
    return _launch("solve_sums", (sums, ridge), options, out)  # type: ignore[no-any-return]


def _external() -> Any:
    return import_module("gramfit._backends.cupy.external")


def _empty(like: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
    return like.new_empty((len(like), *shape), dtype=as_dtype(dtype))


def _solution(like: Tensor, p: int, k: int, options: Options) -> Solution:
    return Solution._make(
        field and _empty(like, *field) for field in solution_layout(p, k, options)
    )


def _launch(step: str, inputs: tuple[Any, ...], options: Options, out: Any) -> Any:
    device = out[0].device
    getattr(_external(), step)(
        *each(lambda a: a.detach().resolve_neg(), inputs),
        options._replace(dtype=np.float64),
        out,
        device=device.index,
        stream=torch.cuda.current_stream(device).cuda_stream,
        allocate=lambda size: torch.empty(size, dtype=torch.uint8, device=device),
    )
    return out
