"""Between the host and a backend that was asked for by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from gramfit._backends import backend_named, backend_of
from gramfit._core.records import Array


def host(array: Any) -> Any:
    """Any library's array, or a list, as NumPy's."""
    return backend_of(array).to_host(array)


@contextmanager
def on_backend(name: str) -> Iterator[Callable[[Any], Array]]:
    """Yield a function that moves a NumPy array, or None, to the backend's default device.

    JAX keeps float64 inside the block: otherwise it would round the data on the way in.
    """
    with ExitStack() as stack:
        try:
            xp = backend_named(name).xp
        except ImportError as error:
            extra = "cuda13" if name == "cupy" else name
            raise ImportError(
                f'backend {name!r} is missing; install it with: pip install "gramfit[{extra}]"'
            ) from error
        if name == "jax":
            stack.enter_context(import_module("jax").enable_x64(True))
        if name == "cupy" and not import_module("cupy").is_available():
            raise ValueError("backend 'cupy' needs a CUDA GPU and its driver, and found none")
        yield lambda array: None if array is None else xp.asarray(array)
