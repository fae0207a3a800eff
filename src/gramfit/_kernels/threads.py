"""How many threads the CPU kernel may start. It asks `cpu/thread_limit.cpp` itself, when a job is
large enough to share out; these are Python's ways to read and lower that limit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gramfit._kernels import loader

_module = loader.module()


def count() -> int:
    """The most threads that a call from this thread would use."""
    return 1 if _module is None else int(_module.thread_limit())


@contextmanager
def limit(threads: int) -> Iterator[None]:
    """Cap the calls made by the current thread, for use inside another scheduler's tasks."""
    if _module is None:
        yield
        return
    outer = _module.limit_this_thread(threads)
    try:
        yield
    finally:
        _module.limit_this_thread(outer)
