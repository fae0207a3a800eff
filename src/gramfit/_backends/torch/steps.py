"""The seam for torch, all but `fit`: each step goes to its device's kernel, or to the core."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from array_api_compat import torch as compat

from gramfit._backends import numpy as numpy_backend
from gramfit._backends.cupy.plan import GPU_CHUNK
from gramfit._backends.generic import Generic
from gramfit._backends.torch import cuda, host
from gramfit._backends.torch.tensors import followed, plain, readable, tracked
from gramfit._core.records import Array, Options
from gramfit._core.seam import each
from gramfit._core.solve.tolerances import RESIDUE_ROWS

T = TypeVar("T")
_NO_SCOPE = nullcontext()


def namespace() -> Any:
    """array-api-compat's, with stand-ins for two functions that `vmap` may have no rule for."""

    def count_nonzero(x: Array, /, **axes: Any) -> Array:
        return compat.sum(x != 0, **axes)

    xp = ModuleType(compat.__name__)
    vars(xp).update(vars(compat), count_nonzero=count_nonzero, moveaxis=torch.movedim)
    return xp


def _step(name: str, *, on_cuda: bool = False) -> Any:
    """A method of the seam that goes to a kernel if it can. None can be differentiated."""

    def method(self: Steps, *arguments: Any) -> Any:
        tensors = _tensors(arguments)
        if self.use_kernels and tensors and plain(tensors) and not tracked(tensors):
            if tensors[0].is_cpu:
                return host.call(getattr(numpy_backend.BACKEND, name), *arguments)
            if on_cuda and tensors[0].is_cuda and not cuda.refusal():
                return cuda.call(tensors[0].device, name, *arguments)
        backend = replace(self, chunk=GPU_CHUNK) if tensors and tensors[0].is_cuda else self
        return getattr(Generic, name)(backend, *arguments)

    return method


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple) and type(value) is not Options:
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


@dataclass(eq=False)
class Steps(Generic):
    use_kernels: bool = True  # otherwise every device runs the generic core

    fit_columns = _step("fit_columns", on_cuda=True)
    exact_sums = _step("exact_sums", on_cuda=True)
    solve_sums = _step("solve_sums", on_cuda=True)
    fast_sums = _step("fast_sums")
    solve_fast_sums = _step("solve_fast_sums")
    residual_sums = _step("residual_sums")
    merge_sums = _step("merge_sums", on_cuda=True)
    reweight_sums = _step("reweight_sums")
    triple_sums = _step("triple_sums")
    solve_columns = _step("solve_columns")
    grouped_sums = _step("grouped_sums")
    grouped = _step("grouped")
    rolling = _step("rolling")
    row_pass = _step("row_pass")
    lstsq = _step("lstsq")

    def add_by_label(self, values: Array, labels: Array, count: int) -> Array:
        return values.new_zeros((len(values), count, values.shape[2])).index_add(1, labels, values)

    def describe(self) -> dict[str, str]:
        runs = {"cpu": "generic core" if numpy_backend.KERNEL is None else "CPU kernel"}
        if torch.cuda.is_available():
            runs["cuda"] = f"generic core ({cuda.refusal()})" if cuda.refusal() else "CUDA kernels"
        return runs

    def widest_float(self, array: Array) -> Any:
        if array.is_cpu or array.is_cuda or array.is_meta:
            return torch.float64
        return super().widest_float(array)

    def concrete(self, array: Array) -> bool:
        return not isinstance(array, torch.Tensor) or plain([array]) or readable(array)

    def to_host(self, array: Array) -> Any:
        if torch._C._are_functorch_transforms_active():  # where a tensor has no memory
            dtype = str(array.dtype).removeprefix("torch.")
            return np.array(array.tolist(), dtype).reshape(array.shape)
        return array.numpy(force=True)

    def ends_in_tiny_column(self, X: Array) -> bool:
        if X.ndim != 2 or not self.concrete(X):
            return False
        in_place = X.is_cpu and plain([X])  # a slice costs more than the search
        return numpy_backend.tiny_at_end(self.to_host(X if in_place else X[-RESIDUE_ROWS:]).real)

    def all_ok(self, status: Array) -> bool:
        if status.shape == (1,) and plain([status]):  # the commonest case, at half the cost
            return not status.item()
        return self.concrete(status) and numpy_backend.BACKEND.all_ok(self.to_host(status))

    def is_sparse(self, array: Array) -> bool:
        return bool(array.layout != torch.strided)

    def squeezed(self, array: Array) -> Array:
        return array.squeeze(-1)

    def to_float32(self, array: Array) -> Array:
        return array.float()

    def scope(self) -> AbstractContextManager[Any]:
        """Arithmetic is in float64 on the CPU and on CUDA, which neither autocast nor TF32 touches.

        On a device without float64, autocast would narrow the products.
        """
        kinds = [kind for kind in ("cpu", "mps", "xpu") if torch.is_autocast_enabled(kind)]
        if not kinds:
            return _NO_SCOPE
        stack = ExitStack()
        for kind in kinds:
            stack.enter_context(torch.autocast(kind, enabled=False))
        return stack

    def redo(self, needed: Array, function: Callable[..., T], inputs: Any, kept: T) -> T:
        """Where it cannot be known which fits need it, all are redone."""
        if self.concrete(needed):
            return super().redo(needed, function, inputs, kept)

        def merge(new: Array, old: Array) -> Array:
            return torch.where(needed.reshape((-1,) + (1,) * (old.ndim - 1)), new, old)

        return each(merge, function(*inputs), kept)

    def derive(
        self, function: Callable[..., T], surrogate: Callable[..., T], inputs: Any, options: Any
    ) -> T:
        flags: list[bool] = []
        each(lambda array: flags.append(followed(array)), inputs)
        return (surrogate if any(flags) else function)(self, inputs, options)

    def hold(self, array: Array) -> Array:
        return array.detach()
