"""torch: the generic core, with autograd attached to its finished results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as xp
from torch.autograd import forward_ad

from gramfit._backends.records import Array
from gramfit._backends.seam import Backend, each


@contextmanager
def _scope() -> Iterator[None]:
    """Arithmetic is in float64 on the CPU and on CUDA, which neither autocast nor TF32 touches.

    On a device without float64, autocast would narrow the products.
    """
    with ExitStack() as stack:
        for kind in ("cpu", "mps", "xpu"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _to_host(array: Array) -> Any:
    if torch.func.debug_unwrap(array) is not array:  # inside torch.func, where it has no memory
        dtype = str(array.dtype).removeprefix("torch.")
        return np.array(array.tolist(), dtype).reshape(array.shape)
    return array.numpy(force=True)


def _derive(
    function: Callable[..., Any],
    surrogate: Callable[..., Any],
    backend: Backend,
    inputs: Any,
    options: Any,
) -> Any:
    tracked: list[bool] = []
    each(lambda array: tracked.append(_tracked(array)), inputs)
    return (surrogate if any(tracked) else function)(backend, inputs, options)


def _tracked(array: Array) -> bool:
    """Whether autograd follows this tensor, in either mode."""
    backward = array.requires_grad and torch.is_grad_enabled()
    return bool(backward or forward_ad.unpack_dual(array).tangent is not None)


BACKEND = Backend(
    "torch",
    xp,
    to_host=_to_host,
    scope=_scope,
    hold=torch.Tensor.detach,
    derive=_derive,
)
