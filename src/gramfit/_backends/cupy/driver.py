"""What launching needs of a device: a real card, or an emulation of one."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

from gramfit._core.records import Array


class Driver(Protocol):
    xp: Any  # with NumPy's empty, asarray, ascontiguousarray and matmul

    def device_of(self, arrays: list[Array]) -> int:
        """The one device that holds these arrays."""

    def on(self, device: int) -> AbstractContextManager[Any]:
        """Make a device the current one."""

    def memory(self) -> float:
        """The current device's bytes."""

    def address(self, array: Array) -> int:
        """Where the first entry is."""

    def launch(
        self,
        name: str,
        blocks: int,
        threads: int,
        shared: int,
        *arguments: Any,
        options: tuple[str, ...] = (),
    ) -> None:
        """Queue a kernel, compiled with `options`, with `shared` bytes for each block."""

    def cholesky(self, matrices: Array, sides: Array) -> tuple[Array, Array]:
        """L, and `(L⁻¹ sidesᵀ)ᵀ`, both in C order. A failed factor may hold anything.

        The shapes are `(fits, q, q)` and `(fits, m, q)`, and `sides` may be overwritten.
        """

    def read(self, array: Array) -> Any:
        """Wait for the array, and copy it to the host."""
