"""How many threads the CPU kernel may start."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_limit: ContextVar[int | None] = ContextVar("limit", default=None)


def count() -> int:
    """The CPUs that this thread may run on, capped by GRAMFIT_NUM_THREADS and by `limit`."""
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    setting = os.environ.get("GRAMFIT_NUM_THREADS", "").strip() or str(cpus)
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"GRAMFIT_NUM_THREADS must be a positive integer, not {setting!r}")
    return min(cpus, int(setting), _limit.get() or cpus)


@contextmanager
def limit(threads: int) -> Iterator[None]:
    """Cap the calls made by the current thread, for use inside another scheduler's tasks."""
    token = _limit.set(threads)
    try:
        yield
    finally:
        _limit.reset(token)
