"""Rolling fits where JAX's only device is the CPU: the compiled kernel, on XLA's own buffers.

The generic core gives the same fits, but XLA takes tens of seconds to compile it.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from gramfit._backends import numpy as host
from gramfit._backends.jax.primitive import recentred
from gramfit._core.records import Options, Problem, Solution, Windows
from gramfit._core.seam import each


def rolling(problem: Problem, windows: Windows, options: Options) -> Solution | None:
    """The seam's `rolling`, for `Detail.STATISTICS`."""
    if host.KERNEL is None or [device.platform for device in jax.devices()] != ["cpu"]:
        return None
    solution: Solution = _compiled(problem, windows, options)
    return solution


@partial(jax.jit, static_argnums=(1, 2))
def _compiled(problem: Problem, windows: Windows, options: Options) -> Any:
    (series, n, p), k = problem.X.shape, problem.Y.shape[-1]
    q = p + options.intercept

    def field(*shape: int, dtype: Any = options.dtype) -> Any:
        return jax.ShapeDtypeStruct((series * n, *shape), dtype)

    shapes = Solution(
        coef=field(q, k),
        status=field(k, dtype=np.int32),
        aliased=field(q, dtype=bool),
        nobs=field(dtype=jnp.result_type(int)),
        origin=field(p),
        level=field(k),
        null=None,
        root=field(q, q),
        intercept_root=field(q),
        residual=field(k),
        total=field(k),
        factor=None,
    )
    run = partial(_run_kernel, windows, options)
    return buffer_callback(run, shapes, vmap_method="sequential")(problem)


def _run_kernel(
    windows: Windows, options: Options, _context: Any, outputs: Solution, buffers: Problem
) -> None:
    """Nothing here may use JAX, whose threads are waiting for it."""
    problem = each(np.asarray, buffers)
    solution = host.BACKEND.rolling(problem, windows, options._replace(dtype=np.float64))
    assert solution is not None
    with np.errstate(all="ignore"):
        if options.intercept and options.dtype != jnp.float64:
            solution = recentred(solution, solution.origin.astype(np.float32))
        each(lambda to, field: np.copyto(np.asarray(to), field), outputs, solution)
