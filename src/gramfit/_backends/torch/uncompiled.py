"""`Backend.uncompiled` as one operation, for tensors whose values a transformation hides.

It has no derivative, since its callers hold their inputs and attach one of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gramfit._backends import backend_named
from gramfit._backends.torch.recipe import Recipe, as_dtype, decode, encode, present, spread
from gramfit._core.records import Options, Problem, Solution, solution_layout

_FUNCTIONS: dict[str, Callable[..., Solution]] = {}  # an operation takes text, but no function


def call(
    function: Callable[..., Solution],
    inputs: tuple[Problem, Tensor],
    options: Options,
    leading: tuple[int, ...],
) -> Solution:
    (problem, extra), name = inputs, f"{function.__module__}.{function.__name__}"
    _FUNCTIONS[name] = function
    recipe = Recipe(options, tuple([array is not None for array in problem]))
    fields = _operation([*present(problem), extra], name, encode(recipe), list(leading))
    return Solution._make(spread(fields, _layout(problem, options)))


def _layout(operands: Sequence[Any], options: Options) -> Solution:
    return solution_layout(operands[0].shape[-1], operands[1].shape[-1], options)


@torch.library.custom_op("gramfit::uncompiled", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _operation(operands: list[Tensor], name: str, text: str, leading: list[int]) -> list[Tensor]:
    recipe = decode(text)
    inputs = recipe.problem(operands[:-1]), operands[-1]
    solution = _FUNCTIONS[name](backend_named("torch"), inputs, recipe.options)
    return [field.clone(memory_format=torch.contiguous_format) for field in present(solution)]


@_operation.register_fake
def _shapes(operands: list[Tensor], name: str, text: str, leading: list[int]) -> list[Tensor]:
    fields = present(_layout(operands, decode(text).options))
    return [operands[0].new_empty((*leading, *shape), dtype=as_dtype(d)) for shape, d in fields]


def _one_by_one(info: Any, axes: Any, operands: list[Tensor], *settings: Any) -> Any:
    def member(i: int) -> list[Tensor]:
        given = zip(operands, axes[0], strict=True)
        return [a if axis is None else a.select(axis, i) for a, axis in given]

    fits = [_operation(member(i), *settings) for i in range(info.batch_size)]
    fields = [torch.stack(field) for field in zip(*fits, strict=True)]
    return fields, [0] * len(fields)


_operation.register_vmap(_one_by_one)
