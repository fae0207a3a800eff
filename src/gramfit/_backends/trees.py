"""Classes that JAX's transformations may look inside, once the caller has imported JAX."""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import Lock
from typing import Any

_waiting: list[tuple[type, Callable[..., Any], Callable[..., Any]]] = []
_lock = Lock()


def declare(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """Make `cls` a pytree, now or at the first `register` after JAX is imported."""
    _waiting.append((cls, flatten, unflatten))
    register()


def register() -> None:
    """Cheap enough to call for each new instance."""
    if _waiting and sys.modules.get("jax") is not None:
        from jax.tree_util import register_pytree_node

        with _lock:
            while _waiting:
                register_pytree_node(*_waiting[-1])
                _waiting.pop()
