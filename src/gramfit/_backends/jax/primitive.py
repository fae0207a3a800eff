"""A fit as one JAX primitive, whose code is chosen once the program's devices are known.

A program for one CPU device calls the compiled CPU kernel on XLA's own buffers. Any other, for an
accelerator, for a mesh or for export, holds the generic core. Transformations see a single
operation either way, so the core is traced once however they are nested.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import ManualAxisType, PartitionSpec

from gramfit._backends import numpy as host
from gramfit._core.records import Array, Detail, Options, Problem, Solution
from gramfit._core.seam import Backend, each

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
    """Those of a `Solution`'s fields, up to the last that is wanted."""
    (X, Y), options = operands[:2], call.options
    p, k, work = X.shape[-1], Y.shape[-1], options.dtype
    q, count = p + options.intercept, np.int64 if work == jnp.float64 else np.int32
    fields = [((q, k), work), ((k,), np.int32), ((q,), bool), ((), count)]
    shapes: list[tuple[int, ...]] = [(p,), (k,), (q, q)]
    shapes += [(q, q), (q,), (k,), (k,)] * (options.detail >= Detail.STATISTICS)
    shapes += [(q, q)] * (options.detail >= Detail.FACTOR)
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
        for shape, dtype in fields + [(shape, work) for shape in shapes]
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


def _on_host(*operands: Array, call: _Call) -> list[Array]:
    types = _types(*map(jax.typeof, operands), call=call)
    shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]
    return list(buffer_callback(partial(_run_kernel, call), shapes)(*operands))


def _run_kernel(call: _Call, _context: Any, outputs: Any, *buffers: Any) -> None:
    """Nothing here may use JAX, whose threads are waiting for it."""
    arrays = [np.asarray(buffer) for buffer in buffers]
    leading = _leading(arrays, call)

    def flat(array: Array) -> Array:
        own = array.shape[len(leading) :]
        return np.broadcast_to(array, leading + own).reshape(math.prod(leading), *own)

    X, Y, weights, ridge = call.tree.unflatten(map(flat, arrays))
    problem = Problem(X, Y, weights, each(lambda a: a.astype(np.float64), ridge))
    solution: Any = host.BACKEND.fit_columns(problem, call.options._replace(dtype=np.float64))
    with np.errstate(all="ignore"):
        if call.options.intercept and call.options.dtype != jnp.float64:
            solution = recentred(solution, solution.origin.astype(np.float32))
        for output, field in zip(outputs, solution, strict=False):
            np.asarray(output)[...] = field.reshape(output.shape)


def recentred(solution: Solution, origin: Array) -> Solution:
    """The same fit, with an intercept, described from a nearby origin."""
    move = (origin - solution.origin)[:, None, :]

    def moved(A: Array) -> Array:
        return np.concatenate([A[:, :1] + move @ A[:, 1:], A[:, 1:]], axis=1)

    level = solution.level + (move @ solution.coef[:, 1:])[:, 0]
    null, root = each(moved, (solution.null, solution.root))
    return solution._replace(origin=origin, level=level, null=null, root=root)


def _lower(function: Callable[..., Any], context: Any, operands: Any, call: _Call) -> Any:
    """Nothing in a fit crosses shard_map's axes, so its loops need not track what varies."""

    def plain(types: Any) -> list[Any]:
        return [t.update(manual_axis_type=ManualAxisType()) for t in types]

    context = context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))
    return mlir.lower_fun(function)(context, *operands, call=call)


def _lower_for_cpu(context: Any, *operands: Any, call: _Call) -> Any:
    module = context.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1
    local = (
        alone
        and call.use_kernels
        and host.KERNEL is not None
        and not module.lowering_parameters.for_export
    )
    return _lower(_on_host if local else _in_xla, context, operands, call)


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
