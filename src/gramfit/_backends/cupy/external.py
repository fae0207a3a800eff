"""The CUDA kernels on another library's arrays, on its stream and without a copy.

An array here is anything with `__cuda_array_interface__`. The caller allocates `out`, in C order.
`allocate(bytes)` gives scratch memory as such an array; by default it comes from CuPy's pool.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import cupy

from gramfit._backends.cupy.device import BACKEND
from gramfit._core.records import Array, Options, Problem, Solution, Sums
from gramfit._core.seam import each

T = TypeVar("T")
Allocate = Callable[[int], Array]


def fit_columns(problem: Problem, options: Options, out: Solution, **where: Any) -> None:
    """`Backend.fit_columns`. `where` holds the arguments of `borrowed`."""
    _step(BACKEND.launcher.fit, BACKEND.fit_columns, (problem,), options, out, where)


def exact_sums(problem: Problem, options: Options, out: Sums, **where: Any) -> None:
    _step(BACKEND.launcher.exact_sums, BACKEND.exact_sums, (problem,), options, out, where)


def solve_sums(
    sums: Sums, ridge: Array | None, options: Options, out: Solution, **where: Any
) -> None:
    _step(BACKEND.launcher.solve_sums, BACKEND.solve_sums, (sums, ridge), options, out, where)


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


def _step(
    kernel: Callable[..., Any],
    core: Callable[..., Any],
    inputs: tuple[Any, ...],
    options: Options,
    out: Solution | Sums,
    where: dict[str, Any],
) -> None:
    with borrowed(**where):
        inputs, out = view((inputs, out))
        if kernel(*inputs, options, out) is None:
            each(cupy.copyto, out, core(*inputs, options))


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
