"""Programs for the tests, whose time is nearly all compilation."""

import jax
import pytest

TIMEOUT = pytest.mark.timeout(300)

# LLVM's optimiser takes most of the time. Only the arithmetic in pairs could notice its absence.
QUICK = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False


def quick(function):
    return jax.jit(function, compiler_options=QUICK)


def for_gpu(function, *arguments):
    """The program that a CUDA device would be given, as text."""
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
