"""JAX."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from gramfit._backends.seam import Backend

BACKEND = Backend(
    "jax",
    jnp,
    device=lambda array: None,
    concrete=lambda array: not isinstance(array, jax.core.Tracer),
    to_host=np.asarray,
    scope=lambda: jax.default_matmul_precision("highest"),
)
