"""Refuse a job whose arrays could not be held, before the system has to kill it."""

from __future__ import annotations

import math
import os


def physical() -> float:
    """This machine's memory in bytes."""
    if not hasattr(os, "sysconf"):
        return math.inf  # Windows refuses an allocation that it cannot back
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_room(size: int, what: str, cure: str) -> None:
    """Raise MemoryError if `size` bytes are over half the memory, which also holds the data."""
    if size > physical() / 2:
        raise MemoryError(
            f"{what} would take {size / 2**30:,.1f} GiB, over half of this machine's "
            f"{physical() / 2**30:,.1f} GiB; {cure}"
        )
