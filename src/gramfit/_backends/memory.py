"""Refuse a job whose arrays could not be held, before the system has to kill it."""

from __future__ import annotations

import math
import os
from pathlib import Path, PurePosixPath

# Any machine that runs Python has room for this much, so a smaller job reads no limits.
_SMALL = 2**26
# Where each version of Linux's control groups keeps its limit, by controller.
_CGROUPS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def limit(root: Path = Path("/")) -> float:
    """The bytes that this process may hold, by the machine, its container and its own limits."""
    if not hasattr(os, "sysconf"):
        return math.inf  # Windows refuses an allocation that it cannot back
    import resource

    own = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(size for size in own if size > 0), *_cgroup_limits(root)])


def require_room(size: int, what: str, cure: str) -> None:
    """Raise MemoryError if `size` bytes are over half the limit, which also holds the data."""
    if size > _SMALL and size > (room := limit()) / 2:
        raise MemoryError(
            f"{what} would take {size / 2**30:,.1f} GiB, over half of the {room / 2**30:,.1f} GiB "
            f"that this process may use; {cure}"
        )


def _cgroup_limits(root: Path) -> list[int]:
    """Those of this process's group and of its ancestors. A container sees its own as the root."""
    texts = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUPS.keys() & controllers.split(","):
            mount, file = _CGROUPS[controller]
            own = PurePosixPath(group.lstrip("/"))
            texts += [
                _read(root / "sys/fs/cgroup" / mount / up / file) for up in (own, *own.parents)
            ]
    return [int(text) for text in texts if text.strip().isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
