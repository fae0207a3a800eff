"""How each array library moves data, compiles a function and waits for its device."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bench.problems import Array, Unavailable

Call = Callable[[], Any]


@dataclass(frozen=True)
class Backend:
    name: str
    xp: Any
    device: str = "cpu"
    put: Callable[[Array], Any] = lambda a: a  # returns once the data has arrived
    get: Callable[[Any], Array] = np.asarray
    stage: Callable[..., Call] = partial  # (f, *arrays) -> a call that returns once f has finished
    float32: bool = False  # has no float64, so workloads are rounded first
    extra_bytes: Callable[[Call], int] | None = None  # device memory that one call takes


def _waiting(synchronize: Call) -> Callable[..., Call]:
    def stage(function: Callable[..., Any], *arrays: Any) -> Call:
        def call() -> Any:
            result = function(*arrays)
            synchronize()
            return result

        return call

    return stage


def _cupy() -> Backend:
    import cupy

    try:
        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"]
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise Unavailable(f"no usable GPU: {error}") from error
    stage = _waiting(cupy.cuda.Device().synchronize)

    def extra_bytes(call: Call) -> int:
        # A pool keeps what it was asked for, so a new one ends at the call's high-water mark.
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            call()
        return int(pool.total_bytes())

    return Backend(
        "cupy",
        cupy,
        card.decode(),
        put=lambda a: stage(cupy.asarray, a)(),
        get=cupy.asnumpy,
        stage=stage,
        extra_bytes=extra_bytes,
    )


def _jax(x64: bool, platform: str = "cpu") -> Backend:
    import jax

    jax.config.update("jax_enable_x64", x64)
    try:
        device = jax.devices(platform)[0]
    except RuntimeError as error:
        raise Unavailable("JAX finds no GPU") from error

    programs: deque[Any] = deque(maxlen=1)

    def stage(function: Callable[..., Any], *arrays: Any) -> Call:
        compiled = jax.jit(function).lower(*arrays).compile()
        programs.append(compiled)
        return lambda: jax.block_until_ready(compiled(*arrays))

    def extra_bytes(_: Call) -> int:
        """XLA sets it aside while compiling."""
        return int(programs.pop().memory_analysis().temp_size_in_bytes)

    return Backend(
        "jax-cuda" if platform == "cuda" else "jax" if x64 else "jax32",
        jax.numpy,
        device.device_kind,
        put=lambda a: jax.device_put(a, device).block_until_ready(),
        stage=stage,
        float32=not x64,
        extra_bytes=extra_bytes if platform == "cuda" else None,
    )


def _torch() -> Backend:
    import torch

    return Backend("torch", torch, put=torch.as_tensor)


def _torch_cuda() -> Backend:
    import torch

    if not torch.cuda.is_available():
        raise Unavailable("torch finds no GPU")
    stage = _waiting(torch.cuda.synchronize)

    def extra_bytes(call: Call) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return int(torch.cuda.max_memory_allocated() - before)

    return Backend(
        "torch-cuda",
        torch,
        torch.cuda.get_device_name(),
        put=lambda a: stage(torch.as_tensor(a).cuda)(),
        get=lambda a: np.asarray(a.cpu()),
        stage=stage,
        extra_bytes=extra_bytes,
    )


BACKENDS: dict[str, Callable[[], Backend]] = {
    "numpy": lambda: Backend("numpy", np),
    "jax": partial(_jax, x64=True),
    "jax32": partial(_jax, x64=False),
    "torch": _torch,
    "cupy": _cupy,
    "jax-cuda": partial(_jax, x64=True, platform="cuda"),
    "torch-cuda": _torch_cuda,
}
ON_GPU = ("cupy", "torch-cuda", "jax-cuda")


def activate(name: str) -> Backend:
    """Load a backend and apply its process-wide settings, or raise `Unavailable`."""
    try:
        return BACKENDS[name]()
    except ImportError as error:
        raise Unavailable(str(error)) from error
