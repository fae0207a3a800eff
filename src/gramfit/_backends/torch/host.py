"""CPU tensors as NumPy's arrays and back, without a copy, so that they reach the CPU kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gramfit._core.records import Options


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` on NumPy's views of the tensors in these records, with tensors for results."""
    return _to_torch(function(*map(_to_numpy, arguments)))


def _to_numpy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    if type(value) is Options:
        return _in_numpy(value)
    return _within(value, _to_numpy) if isinstance(value, tuple) else value


def _to_torch(value: Any) -> Any:
    if value is None or isinstance(value, tuple):
        return value and _within(value, _to_torch)
    if type(value) is np.ndarray and value.flags.carray:
        return torch.from_numpy(value)
    return torch.from_numpy(np.array(value, order="C"))


def _within(record: tuple[Any, ...], convert: Callable[[Any], Any]) -> tuple[Any, ...]:
    return tuple.__new__(type(record), [item if item is None else convert(item) for item in record])


@cache
def _in_numpy(options: Options) -> Options:
    return options._replace(dtype=np.float64)
