"""JAX: the generic core, compiled whole, under any transformation and on any mesh."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec, auto_axes

from gramfit._backends import jax_fit, jax_rows, jax_windows, seam
from gramfit._backends.records import Array
from gramfit._backends.seam import Backend, each

T = TypeVar("T")


def _concrete(array: Array) -> bool:
    return not isinstance(array, jax.core.Tracer)


def _scope() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest")  # type: ignore[no-any-return]


@partial(jax.jit, static_argnums=(0, 1, 3))
def _stage(function: Callable[..., T], backend: Backend, inputs: Any, options: Any) -> T:
    """Explicit mesh axes become Auto, so the compiler places each sum. Results are replicated."""

    def run(inputs: Any) -> T:
        with _scope():
            return function(backend, inputs, options)

    for array in jax.tree.leaves(inputs):
        mesh = jax.typeof(array).sharding.mesh
        if mesh.explicit_axes:
            everywhere = NamedSharding(mesh, PartitionSpec())
            result: T = auto_axes(run, axes=mesh.explicit_axes, out_sharding=everywhere)(inputs)
            return result
    return run(inputs)


def _derive(
    function: Callable[..., T],
    surrogate: Callable[..., T],
    backend: Backend,
    inputs: Any,
    options: Any,
) -> T:
    @jax.custom_jvp
    def plain(inputs: Any) -> T:
        return function(backend, inputs, options)

    def rule(primals: tuple[Any], tangents: tuple[Any]) -> Any:
        leaves, tree = jax.tree.flatten(primals[0])
        moving = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents[0]))
            if not isinstance(tangent, SymbolicZero)
        }

        def smooth(changed: dict[int, Array]) -> T:
            inputs = jax.tree.unflatten(tree, [changed.get(i, a) for i, a in enumerate(leaves)])
            return surrogate(backend, inputs, options)

        with _scope():  # the rule is traced whenever the caller differentiates
            return jax.jvp(smooth, ({i: leaves[i] for i in moving},), (moving,))

    plain.defjvp(rule, symbolic_zeros=True)
    return plain(inputs)


@jax.custom_batching.custom_vmap
def _any(flags: Array) -> Array:
    return jnp.any(flags)


@_any.def_vmap
def _any_in_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    # One answer for the whole batch. With an answer each, `cond` would run both branches.
    return _any(flags), False


def _repeat(xp: Any, step: Callable[[T], tuple[T, Array]], state: T) -> T:
    def body(current: tuple[T, Array]) -> tuple[T, Array]:
        state, again = step(current[0])
        return state, _any(again)

    result: T = lax.while_loop(lambda current: current[1], body, (state, jnp.array(True)))[0]
    return result


def _redo(xp: Any, needed: Array, function: Callable[..., T], inputs: Any, kept: T) -> T:
    """Shapes are fixed, so every fit is redone if any needs it."""
    if _concrete(needed):
        return seam.redo(xp, needed, function, inputs, kept)

    def merge(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(needed, range(1, old.ndim)), new, old)

    result: T = lax.cond(_any(needed), lambda: each(merge, function(*inputs), kept), lambda: kept)
    return result


BACKEND = Backend(
    "jax",
    jnp,
    device=lambda array: None,
    has_float64=lambda: jax.dtypes.canonicalize_dtype(np.float64) == np.float64,
    concrete=_concrete,
    to_host=np.asarray,
    scope=_scope,
    reduce_rows=jax_rows.reduce_rows,
    sample_rows=jax_rows.sample_rows,
    loop=jax_rows.loop,
    repeat=_repeat,
    redo=_redo,
    stage=_stage,
    derive=_derive,
    route=jax_fit.route,
    rolling=jax_windows.rolling,
    hold=lax.stop_gradient,
)
