"""Public functions that `torch.compile` takes whole. torch itself is not imported."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from sys import modules
from typing import Any, TypeVar

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def compilable(function: F) -> F:
    """Let `torch.compile` take a public function whole, since it cannot follow all of Python."""

    def entry(*arguments: Any, **options: Any) -> Any:
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            from gramfit._backends.torch.compiling import call

            return call(function, arguments, options)
        return function(*arguments, **options)

    # torch counts recompilations by code object, and gives up after eight.
    entry.__code__ = entry.__code__.replace(co_name=function.__name__)
    return wraps(function)(entry)  # type: ignore[return-value]


def compilable_members(cls: type[T]) -> type[T]:
    """`compilable` for each public property and method, but for the record `state` itself."""
    for name, member in vars(cls).items():
        if name.startswith("_") or name == "state":
            continue
        if isinstance(member, property) and member.fget is not None:
            setattr(cls, name, property(compilable(member.fget)))
        elif callable(member):
            setattr(cls, name, compilable(member))
    return cls
