"""CUDA tensors on CuPy's kernels: on torch's current stream, in torch's memory, without a copy."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

from gramfit._backends.torch.host import converted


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


def call(device: torch.device, step: str, *arguments: Any) -> Any:
    """A step of CuPy's backend on views of the tensors in these records."""
    external = _external()

    def view(value: Any) -> Any:
        return external.view(value.detach().resolve_neg()) if isinstance(value, Tensor) else value

    def allocate(size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    function: Callable[..., Any] = getattr(external.BACKEND, step)
    with external.borrowed(device.index, torch.cuda.current_stream(device).cuda_stream, allocate):
        return converted(dlpack.from_dlpack, function(*converted(view, arguments)))


def _external() -> Any:
    return import_module("gramfit._backends.cupy.external")
