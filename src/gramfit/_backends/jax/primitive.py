"""A fit as one JAX primitive, whose code is chosen once the program's devices are known.

A program for one CPU device calls the compiled CPU kernel on XLA's own buffers. Any other, for an
accelerator, for a mesh or for export, holds the generic core. Transformations see a single
operation either way, so the core is traced once however they are nested.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import ManualAxisType, PartitionSpec

from gramfit._backends.jax import ffi
from gramfit._core.records import Array, Options, Problem, Solution
from gramfit._core.seam import Backend

Generic = Callable[[Backend, Problem, Options], Solution]


class _Call(NamedTuple):
    """All but the operands, which are a problem's arrays behind an axis for each `vmap`.

    Such an axis has length 1 where an operand is not mapped, so a shared X is never copied.
    """

    generic: Generic
    backend: Backend
    options: Options
    tree: Any
    use_kernels: bool
    maps: int = 0

    def __repr__(self) -> str:
        return self.options.detail.name


def route(
    generic: Generic, backend: Backend, problem: Problem, options: Options, use_kernels: bool
) -> Solution:
    """The seam's `fit_columns`, which is `generic` wherever the kernel cannot run."""
    operands, tree = jax.tree.flatten(problem)
    fields = _FIT.bind(*operands, call=_Call(generic, backend, options, tree, use_kernels))
    return Solution(*fields, *[None] * (len(Solution._fields) - len(fields)))


def _leading(operands: Any, call: _Call) -> tuple[int, ...]:
    return np.broadcast_shapes(*(a.shape[: call.maps + 1] for a in operands))


def _types(*operands: Any, call: _Call) -> list[Any]:
    """Those of the `Solution`'s fields that are wanted."""
    X, fields = operands[0], ffi.layout(call.tree.unflatten(operands), call.options)
    # Under shard_map, the results vary between devices wherever an operand does.
    varying = frozenset().union(*(a.manual_axis_type.varying for a in operands))
    leading, place = (
        _leading(operands, call),
        {
            "sharding": X.sharding.update(spec=PartitionSpec()),
            "manual_axis_type": ManualAxisType(varying=varying),
        },
    )
    return [
        jax.core.ShapedArray(leading + shape, np.dtype(dtype), **place)
        for shape, dtype in filter(None, fields)
    ]


def _map(operands: Any, axes: Any, *, call: _Call) -> tuple[Any, list[int]]:
    moved = (
        a[None] if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(operands, axes, strict=True)
    )
    fields = _FIT.bind(*moved, call=call._replace(maps=call.maps + 1))
    return fields, [0] * len(fields)


def _in_xla(*operands: Array, call: _Call) -> list[Array]:
    if call.maps:
        size = _leading(operands, call)[0]
        axes = [0 if len(a) == size else None for a in operands]
        inner = partial(_in_xla, call=call._replace(maps=call.maps - 1))
        return jax.vmap(inner, axes)(*(a if len(a) == size else a[0] for a in operands))
    with call.backend.scope():
        fields: Any = call.generic(call.backend, call.tree.unflatten(operands), call.options)
    types = _types(*map(jax.typeof, operands), call=call)
    return [jnp.astype(field, t.dtype) for field, t in zip(fields, types, strict=False)]


def _in_kernel(*operands: Array, call: _Call) -> list[Array]:
    return jax.tree.leaves(ffi.fit_columns(call.tree.unflatten(operands), call.options))


def _lower(function: Callable[..., Any], context: Any, operands: Any, call: _Call) -> Any:
    """Nothing in a fit crosses shard_map's axes, so its loops need not track what varies."""

    def plain(types: Any) -> list[Any]:
        return [t.update(manual_axis_type=ManualAxisType()) for t in types]

    context = context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))
    return mlir.lower_fun(function)(context, *operands, call=call)


def _lower_for_cpu(context: Any, *operands: Any, call: _Call) -> Any:
    module = context.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1
    local = alone and call.use_kernels and not module.lowering_parameters.for_export
    return _lower(_in_kernel if local and not ffi.refusal() else _in_xla, context, operands, call)


def _lower_for_accelerator(context: Any, *operands: Any, call: _Call) -> Any:
    """Each turn of a loop costs several launches, so the chunks are larger than on a CPU."""
    backend = replace(call.backend, chunk=2**24)
    return _lower(_in_xla, context, operands, call._replace(backend=backend))


@partial(jax.jit, static_argnames="call")
def _compiled(*operands: Array, call: _Call) -> Any:
    return _FIT.bind(*operands, call=call)


def _eager(*operands: Array, call: _Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


_FIT = Primitive("gramfit")
_FIT.multiple_results = True
_FIT.def_impl(_eager)
_FIT.def_abstract_eval(_types)
batching.primitive_batchers[_FIT] = _map
mlir.register_lowering(_FIT, _lower_for_accelerator)
mlir.register_lowering(_FIT, _lower_for_cpu, platform="cpu")
