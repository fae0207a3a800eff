"""The only calls to CuPy's kernel interface and to its linear algebra."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import cupy
import cupyx
from array_api_compat import cupy as xp

from gramfit._backends.cupy.backend import Cuda, Launcher
from gramfit._backends.cupy.plan import GPU_CHUNK
from gramfit._core.records import Array, Status
from gramfit._kernels import cuda


@cache
def _kernel(name: str, options: tuple[str, ...]) -> Any:
    """CuPy compiles its file at the first launch on each device, and keeps the result on disk."""
    return cupy.RawKernel(cuda.source(cuda.FILES[name]), name, cuda.OPTIONS + options)


class Gpu:
    """The `Driver` of a real card. CuPy puts each of these on the device's current stream."""

    xp = cupy

    def device_of(self, arrays: list[Array]) -> int:
        devices = {array.device.id for array in arrays}
        if len(devices) > 1:
            raise ValueError(
                f"got CuPy arrays on devices {sorted(devices)}; make the call inside "
                "`with X.device:`, and move the others there with cupy.asarray"
            )
        return int(devices.pop())

    def on(self, device: int) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(device)

    def memory(self) -> float:
        return _total_memory(cupy.cuda.Device().id)

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def launch(
        self,
        name: str,
        blocks: int,
        threads: int,
        shared: int,
        *arguments: Any,
        options: tuple[str, ...] = (),
    ) -> None:
        _kernel(name, options)((blocks,), (threads,), arguments, shared_mem=shared)

    def cholesky(self, matrices: Array, sides: Array) -> tuple[Array, Array]:
        from cupyx.scipy.linalg import solve_triangular  # this loads cuBLAS

        if len(matrices) == 1:  # the batched routines are made for small matrices
            matrices, sides = matrices[0], sides[0]
        with cupyx.errstate(linalg="ignore"):
            L = cupy.linalg.cholesky(matrices)
        solved = solve_triangular(L, sides.mT, lower=True, overwrite_b=True, check_finite=False)
        return cupy.ascontiguousarray(L), cupy.ascontiguousarray(solved.mT)

    def read(self, array: Array) -> Any:
        return cupy.asnumpy(array)


@cache
def _total_memory(device: int) -> float:
    return float(cupy.cuda.Device(device).mem_info[1])


def _on_device(status: Status) -> Array:
    return cupy.full((), int(status), cupy.int32)


# CuPy refuses an enum as an operand, as in `fit.status == Status.OK`, unless it has this method.
Status.__cupy_get_ndarray__ = _on_device  # type: ignore[attr-defined]

BACKEND = Cuda("cupy", xp, chunk=GPU_CHUNK, launcher=Launcher(Gpu()))
