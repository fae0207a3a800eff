"""Programs for the tests, whose time is nearly all compilation."""

from contextlib import contextmanager
from dataclasses import replace

import jax
import pytest

from gramfit._backends.jax import BACKEND

CORE = replace(BACKEND, use_kernels=False)

TIMEOUT = pytest.mark.timeout(300)

# LLVM's optimiser takes most of the time. Only the arithmetic in pairs could notice its absence.
QUICK = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False


@contextmanager
def generic_core():
    """Send JAX arrays through the generic core, as on a mesh or a TPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gramfit._backends.jax.BACKEND", CORE)
        patch.setattr("gramfit._backends._by_type", {})
        yield


def quick(function):
    return jax.jit(function, compiler_options=QUICK)


def for_gpu(function, *arguments):
    """The program that a CUDA device would be given, as text."""
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
