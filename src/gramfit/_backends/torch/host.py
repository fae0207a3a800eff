"""CPU tensors as NumPy's arrays and back, without a copy, so that they reach the CPU kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gramfit._core.records import Options, Problem, Solution


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` on NumPy's views of the tensors in these records, with tensors for results."""
    return converted(_to_torch, function(*converted(_to_numpy, arguments)))


def fit(function: Callable[..., Solution], problem: Problem, options: Options) -> Solution:
    """`call` for a fit, without the recursion, which would cost more than a small one."""
    arrays = [None if tensor is None else tensor.numpy(force=True) for tensor in problem]
    solution = function(tuple.__new__(Problem, arrays), _in_float64(options))
    return tuple.__new__(Solution, [None if a is None else _to_torch(a) for a in solution])


def converted(convert: Callable[[Any], Any], value: Any) -> Any:
    """Nested tuples with `convert` applied to their leaves, and NumPy's float64 in any Options."""
    if type(value) is Options:
        return _in_float64(value)
    if not isinstance(value, tuple):
        return value if value is None else convert(value)
    items = [item if item is None else converted(convert, item) for item in value]
    return tuple.__new__(type(value), items)


@cache
def _in_float64(options: Options) -> Options:
    return options._replace(dtype=np.float64)


def _to_numpy(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _to_torch(array: Any) -> Tensor:
    shareable = type(array) is np.ndarray and array.flags.carray
    return torch.from_numpy(array if shareable else np.array(array, order="C"))
