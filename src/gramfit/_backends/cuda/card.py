"""One GPU, and the kernels that have been loaded and checked on it."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from typing import Any

from gramfit._backends.cuda import compiler, program
from gramfit._backends.cuda.program import Launch, Variant
from gramfit._backends.cuda.variants import Hardware
from gramfit._kernels import cuda

# `Backend.chunk` on a GPU, where each array operation is a launch.
GPU_CHUNK = 2**22

# The driver's numbers for a device's attributes.
_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_BYTES, _FLOAT_RATIO, _WATCHDOG = 75, 76, 16, 97, 87, 17


class Card:
    """Once anything has failed on it, its `refusal` says what, and the generic core takes over."""

    def __init__(
        self,
        number: int,
        open_driver: Callable[[], Any],
        compiled: Callable[[str, Sequence[str]], bytes] = compiler.compiled,
    ) -> None:
        self.number, self.compiled = number, compiled
        self.refusal: str | None = None
        self._trusted: set[frozenset[tuple[Variant, str]]] = set()
        self._loaded: set[tuple[Variant, str]] = set()
        self._lock, self._has_warned = threading.RLock(), False
        try:
            self.driver = open_driver()
            self.hardware = self._measured()
            self.memory: int = self.driver.memory(number)
        except (ImportError, RuntimeError) as error:
            self.refusal = str(error)

    def describe(self) -> str:
        """For `show_config`."""
        try:
            if not self.refusal:
                way = "tensor cores" if self.hardware.tensor_cores else "no tensor cores"
                target = f"sm_{self.hardware.architecture}, NVRTC {compiler.version()}"
                return f"CUDA kernels ({way}, {target})"
        except (ImportError, OSError, RuntimeError) as error:
            return f"generic core ({error})".partition("\n")[0]
        return f"generic core ({self.refusal})"

    def is_usable(self) -> bool:
        """The first time that it is not, a warning says why."""
        if self.refusal and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"gramfit's CUDA kernels are not used on GPU {self.number}, so fits there take the "
                f"generic core, which is as accurate but many times slower: {self.refusal}",
                RuntimeWarning,
                stacklevel=2,
            )
        return not self.refusal

    def trusts(self, launches: Sequence[Launch], check: Callable[[], None]) -> bool:
        """Whether these kernels can be used. `check` raises RuntimeError if they are wrong."""
        kernels = frozenset((launch.variant, launch.kernel) for launch in launches)
        with self._lock:
            if not self.refusal and kernels not in self._trusted:
                try:
                    self.load(launches)
                    check()
                    self._trusted.add(kernels)
                except (ImportError, OSError, RuntimeError) as error:
                    self.refusal = " ".join(str(error).split())[:500]
            return self.is_usable()

    def require_room(self, size: int, what: str, cure: str) -> None:
        if hasattr(self, "memory") and size > self.memory / 2:
            raise MemoryError(
                f"{what} would take {size / 2**30:,.1f} GiB, over half of this GPU's "
                f"{self.memory / 2**30:,.1f} GiB; {cure}"
            )

    def _measured(self) -> Hardware:
        def read(code: int) -> int:
            return int(self.driver.attribute(self.number, code))

        return Hardware(
            architecture=10 * read(_MAJOR) + read(_MINOR),
            multiprocessors=read(_MULTIPROCESSORS),
            shared=read(_SHARED_BYTES) // 8,
            fast_float64=read(_FLOAT_RATIO) <= 4,
            watchdog=bool(read(_WATCHDOG)),
        )

    def load(self, launches: Sequence[Launch]) -> None:
        kernels = {(launch.variant, launch.kernel) for launch in launches} - self._loaded
        architecture, variants = self.hardware.architecture, list({v for v, _ in kernels})

        def image(variant: Variant) -> bytes:
            return self.compiled(cuda.source(variant.file), program.options(variant, architecture))

        with ThreadPoolExecutor() as pool:
            images = dict(zip(variants, pool.map(image, variants), strict=True))
        for variant, name in kernels:
            key = program.key(variant, name, architecture)
            self.driver.load(self.number, key, images[variant], name, 8 * self.hardware.shared)
        self._loaded |= kernels


@cache
def card(number: int) -> Card:
    return Card(number, _driver)


def launcher() -> Any:
    """The compiled module."""
    try:
        return import_module("gramfit._kernels._launcher")
    except ImportError as error:
        raise ImportError(f"this gramfit was built without its launcher ({error})") from error


@cache
def _driver() -> Any:
    return launcher().open("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
