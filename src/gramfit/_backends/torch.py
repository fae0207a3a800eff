"""torch: the generic core, with autograd attached to its finished results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from array_api_compat import torch as xp
from torch.autograd import forward_ad

from gramfit._backends.generic import Generic
from gramfit._core.records import Array
from gramfit._core.seam import each

T = TypeVar("T")


class Torch(Generic):
    def to_host(self, array: Array) -> Any:
        if torch.func.debug_unwrap(array) is not array:  # inside torch.func, where it has no memory
            dtype = str(array.dtype).removeprefix("torch.")
            return np.array(array.tolist(), dtype).reshape(array.shape)
        return array.numpy(force=True)

    def is_sparse(self, array: Array) -> bool:
        return bool(array.layout != torch.strided)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Arithmetic is in float64 on the CPU and on CUDA, which neither autocast nor TF32 touches.

        On a device without float64, autocast would narrow the products.
        """
        with ExitStack() as stack:
            for kind in ("cpu", "mps", "xpu"):
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def derive(
        self, function: Callable[..., T], surrogate: Callable[..., T], inputs: Any, options: Any
    ) -> T:
        tracked: list[bool] = []
        each(lambda array: tracked.append(_tracked(array)), inputs)
        return (surrogate if any(tracked) else function)(self, inputs, options)

    def hold(self, array: Array) -> Array:
        return array.detach()


def _tracked(array: Array) -> bool:
    """Whether autograd follows this tensor, in either mode."""
    backward = array.requires_grad and torch.is_grad_enabled()
    return bool(backward or forward_ad.unpack_dual(array).tangent is not None)


BACKEND = Torch("torch", xp)
