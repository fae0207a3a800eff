"""Public functions that `torch.compile` takes whole. torch itself is not imported."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from sys import modules
from typing import Any, TypeVar

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


_waiting: list[type] = []  # classes whose members are to be wrapped


def is_compiling() -> bool:
    return "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()


def compiled(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """The call as one step of torch's graph, since its compiler cannot follow all of Python."""
    from gramfit._backends.torch.compiling import call

    return call(function, arguments, options)


def compilable(function: F) -> F:
    """A public function that is `compiled` while torch `is_compiling`."""

    def entry(*arguments: Any, **options: Any) -> Any:
        if is_compiling():
            return compiled(function, *arguments, **options)
        return function(*arguments, **options)

    # torch counts recompilations by code object, and gives up after eight.
    entry.__code__ = entry.__code__.replace(co_name=function.__name__)
    return wraps(function)(entry)  # type: ignore[return-value]


def compilable_members(cls: type[T]) -> type[T]:
    """`compilable` for each public property and method, once torch is in use."""
    _waiting.append(cls)
    if "gramfit._backends.torch" in modules:
        wrap_members()
    return cls


def wrap_members() -> None:
    """That costs each a fifth of a microsecond, which those who have no tensors are spared."""
    while _waiting:
        cls = _waiting.pop()
        for name, member in vars(cls).items():
            if name.startswith("_") or name == "state":
                continue
            if isinstance(member, property) and member.fget is not None:
                setattr(cls, name, property(compilable(member.fget)))
            elif callable(member):
                setattr(cls, name, compilable(member))
