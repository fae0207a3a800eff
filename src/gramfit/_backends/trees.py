"""Classes that JAX's and torch's transformations may look inside.

Neither library is imported here until the caller has imported it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module
from sys import modules
from threading import Lock
from typing import Any

Flatten = Callable[[Any], tuple[list[Any], Any]]
Unflatten = Callable[[Any, Any], Any]

_for_jax: list[tuple[type, Flatten, Unflatten]] = []
_for_torch: list[tuple[type, Flatten, Unflatten]] = []
_lock = Lock()


def declare(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    """Make `cls` a pytree, now or at the first `register` after a library is imported."""
    _for_jax.append((cls, flatten, unflatten))
    _for_torch.append((cls, flatten, unflatten))
    register()


def register() -> None:
    """Cheap enough to call for each new instance."""
    if _for_jax and modules.get("jax") is not None:
        _drain(_for_jax, import_module("jax.tree_util").register_pytree_node)
    if _for_torch and modules.get("torch") is not None:
        _drain(_for_torch, _register_with_torch)


def _drain(waiting: list[Any], register: Callable[..., Any]) -> None:
    with _lock:
        while waiting:
            register(*waiting[-1])
            waiting.pop()


def _register_with_torch(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    def to_leaves(value: Any) -> tuple[list[Any], Any]:
        children, static = flatten(value)
        leaves: list[Any] = []
        return leaves, (static, tuple(_outline(child, leaves) for child in children))

    def from_leaves(leaves: Any, context: Any) -> Any:
        remaining = iter(leaves)
        return unflatten(context[0], [_filled(outline, remaining) for outline in context[1]])

    import_module("torch.utils._pytree").register_pytree_node(cls, to_leaves, from_leaves)


def _outline(value: Any, leaves: list[Any]) -> Any:
    """A record with its arrays moved to `leaves`. torch would take None and floats for leaves too,
    and then fail to map them."""
    if isinstance(value, tuple):
        return type(value), tuple(_outline(item, leaves) for item in value)
    if value is None or isinstance(value, float):
        return value
    leaves.append(value)
    return "leaf"


def _filled(outline: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(outline, tuple):
        return outline[0](*[_filled(item, leaves) for item in outline[1]])
    return next(leaves) if outline == "leaf" else outline
