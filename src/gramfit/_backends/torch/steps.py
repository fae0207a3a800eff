"""The seam for torch, all but `fit`: each step goes to its device's kernel, or to the core."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from gramfit._backends import numpy as numpy_backend
from gramfit._backends.generic import Generic
from gramfit._backends.torch import cuda, host
from gramfit._backends.torch.tensors import followed, plain, readable, tracked
from gramfit._core.records import Array, Options, Problem, Solution, Sums, Windows
from gramfit._core.row_records import Plane, RowResults, Wanted
from gramfit._core.seam import each

T = TypeVar("T")
_NO_SCOPE = nullcontext()


@dataclass(eq=False)
class Steps(Generic):
    use_kernels: bool = True  # otherwise every device runs the generic core

    def on_host(self, tensor: Array, options: Options) -> bool:
        """Whether NumPy's backend does the arithmetic for a plain tensor."""
        return tensor.is_cpu and self.use_kernels and options.dtype == torch.float64

    def _kernels(self, tensors: Any, options: Options) -> Any:
        """What takes the steps for these tensors, or None. No kernel can be differentiated."""
        if not plain(tensors) or tracked(tensors):
            return None
        if self.on_host(tensors[0], options):
            return _HOST
        return cuda if tensors[0].is_cuda and self.use_kernels and not cuda.refusal() else None

    def fit_columns(self, problem: Problem, options: Options) -> Solution:
        return (self._kernels(problem, options) or super()).fit_columns(problem, options)

    def exact_sums(self, problem: Problem, options: Options) -> Sums:
        return (self._kernels(problem, options) or super()).exact_sums(problem, options)

    def solve_sums(self, sums: Sums, ridge: Array | None, options: Options) -> Solution:
        return (self._kernels((*sums, ridge), options) or super()).solve_sums(sums, ridge, options)

    def grouped(
        self, problem: Problem, labels: Array, count: int, options: Options
    ) -> Solution | None:
        if self._kernels(problem, options) is not _HOST:
            return None
        return _HOST.grouped(problem, labels, count, options)

    def rolling(self, problem: Problem, windows: Windows, options: Options) -> Solution | None:
        if self._kernels(problem, options) is not _HOST:
            return None
        return _HOST.rolling(problem, windows, options)

    def row_pass(
        self, problem: Problem, plane: Plane, labels: Array | None, wanted: Wanted
    ) -> RowResults:
        tensors = (*problem, *plane)
        if self.use_kernels and problem.X.is_cpu and plain(tensors) and not tracked(tensors):
            return _HOST.row_pass(problem, plane, labels, wanted)  # type: ignore[no-any-return]
        return super().row_pass(problem, plane, labels, wanted)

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

    def all_ok(self, status: Array) -> bool:
        return self.concrete(status) and numpy_backend.BACKEND.all_ok(self.to_host(status))

    def is_sparse(self, array: Array) -> bool:
        return bool(array.layout != torch.strided)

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


class _Host:
    """NumPy's backend, taking and giving tensors."""

    def __getattr__(self, step: str) -> Callable[..., Any]:
        return partial(host.call, getattr(numpy_backend.BACKEND, step))


_HOST = _Host()
