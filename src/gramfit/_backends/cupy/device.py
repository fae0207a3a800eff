"""CuPy, on the CUDA kernels."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import cupy
from array_api_compat import cupy as xp

from gramfit._backends.cupy.launch import Cuda, Launcher
from gramfit._core.records import Array, Status
from gramfit._kernels import cuda


@cache
def _kernel(name: str) -> Any:
    """CuPy compiles its file at the first launch on each device, and keeps the result on disk."""
    return cupy.RawKernel(cuda.source(cuda.FILES[name]), name, cuda.OPTIONS)


class Gpu:
    """The `Driver` of a real card. CuPy puts each of these on the device's current stream."""

    xp = cupy

    def beside(self, *arrays: Array) -> AbstractContextManager[Any]:
        devices = {array.device.id for array in arrays}
        if len(devices) > 1:
            raise ValueError(
                f"got CuPy arrays on devices {sorted(devices)}; make the call inside "
                "`with X.device:`, and move the others there with cupy.asarray"
            )
        device: AbstractContextManager[Any] = cupy.cuda.Device(devices.pop())
        return device

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def launch(self, name: str, blocks: int, threads: int, shared: int, *arguments: Any) -> None:
        _kernel(name)((blocks,), (threads,), arguments, shared_mem=shared)

    def read(self, array: Array) -> Any:
        return cupy.asnumpy(array)


def _on_device(status: Status) -> Array:
    return cupy.full((), int(status), cupy.int32)


# CuPy refuses an enum as an operand, as in `fit.status == Status.OK`, unless it has this method.
Status.__cupy_get_ndarray__ = _on_device  # type: ignore[attr-defined]

# Each array operation is a launch, so the generic passes take larger chunks than on a CPU.
BACKEND = Cuda("cupy", xp, chunk=2**22, launcher=Launcher(Gpu()))
