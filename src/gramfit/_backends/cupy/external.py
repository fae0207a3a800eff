"""The CUDA kernels on another library's arrays, on its stream and without a copy.

An array here is anything with `__cuda_array_interface__`. Inside `borrowed`, call `BACKEND` on
their `view`. `allocate(bytes)` gives memory as such an array; by default it comes from CuPy's pool.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import cupy

from gramfit._backends.cupy.device import BACKEND
from gramfit._core.records import Array
from gramfit._core.seam import each

__all__ = ["BACKEND", "borrowed", "view"]

T = TypeVar("T")
Allocate = Callable[[int], Array]


def view(arrays: T) -> T:
    """CuPy arrays over the memory of an array, or of nested tuples of them."""
    return each(cupy.asarray, arrays)


@contextmanager
def borrowed(device: int, stream: int, allocate: Allocate | None = None) -> Iterator[None]:
    """Put CuPy's work on this device and `cudaStream_t`, and its arrays in `allocate`'s memory."""
    with ExitStack() as stack:
        stack.enter_context(cupy.cuda.Device(device))
        stack.enter_context(cupy.cuda.Stream.from_external(_Handle(stream)))
        if allocate is not None:
            stack.enter_context(cupy.cuda.using_allocator(_allocator(device, allocate)))
        yield


class _Handle(NamedTuple):
    """A stream in the CUDA stream protocol, of version 0."""

    stream: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


def _allocator(device: int, allocate: Allocate) -> Callable[[int], Any]:
    def pointer(size: int) -> Any:
        owner = allocate(size)
        address = owner.__cuda_array_interface__["data"][0]
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, device), 0)

    return pointer
