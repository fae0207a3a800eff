"""Hand a public function to `torch.compile` whole. Imported only while that is tracing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gramfit._backends import trees

trees.register()


def call(function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    """Dynamo does not read `function`'s bytecode: it runs as Python, on tensors without values."""
    # None is not among what it can pass, but is the default wherever it is allowed.
    while arguments and arguments[-1] is None:
        arguments = arguments[:-1]
    options = {name: _fixed(value) for name, value in options.items() if value is not None}
    return torch._dynamo.nonstrict_trace(function)(*map(_fixed, arguments), **options)


def _fixed(value: Any) -> Any:
    """A number that has changed between calls would be symbolic, and could not be checked."""
    return guard_scalar(value) if type(value) in (int, float) else value
