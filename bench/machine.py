"""What the machine is, and the most that it can do."""

import hashlib
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

import gramfit
from bench.backends import Backend
from bench.problems import Problem
from bench.timing import burst

PACKAGES = re.compile(
    r"gramfit|numpy|scipy|jax|torch|cupy.*|cuml.*|scikit-learn|statsmodels|polars(.ds)?|dask|pandas"
)
SETTINGS = re.compile(r"GRAMFIT_ISA|.*_NUM_THREADS|POLARS_MAX_THREADS|XLA_FLAGS")
KERNEL_SUFFIXES = {".cu", ".cuh", ".cpp", ".hpp", ".h"}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe() -> dict[str, Any]:
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    blas = np.show_config(mode="dicts")["Build Dependencies"]["blas"]
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "cpu": _processor(),
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "blas": f"{blas['name']} {blas.get('version', '')}",
        "versions": {k: v for k, v in sorted(installed.items()) if PACKAGES.fullmatch(k)},
        "settings": {k: v for k, v in os.environ.items() if SETTINGS.fullmatch(k)},
        "gramfit": gramfit.show_config(mode="dicts"),
        "kernel_sources": kernel_hash(Path(gramfit.__file__).parent / "_kernels"),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def kernel_hash(folder: Path) -> str:
    """Ties a result to the C++ and CUDA text that produced it."""
    digest = hashlib.sha256()
    for path in sorted(p for p in folder.rglob("*") if p.suffix in KERNEL_SUFFIXES):
        digest.update(f"{path.relative_to(folder).as_posix()}\0{path.read_text('utf-8')}".encode())
    return digest.hexdigest()[:16]


def limits(backend: Backend, scale: float) -> dict[str, float]:
    """Bytes and floating-point operations a second, each the best of several tries."""
    on_host = backend.device == "cpu"
    data = np.ones(max(1024, int(2**26 * scale)))  # 512 MB, beyond any cache
    side = max(32, int((1536 if on_host else 8192) * scale ** (1 / 3)))
    square = backend.put(np.random.default_rng(0).random((side, side)))
    return {
        "bandwidth": _read_rate(data) if on_host else _copy_rate(backend, backend.put(data)),
        "flops": 2 * side**3 / _best(backend.stage(lambda a: a @ a, square)),
    }


def _best(call: Callable[[], object]) -> float:
    return min(burst(call, 6))


def _read_rate(data: Any) -> float:
    """All cores read at once. Which loop keeps most loads in flight depends on the processor."""
    parts, half = np.array_split(data, cores()), len(data) // 2
    matrix = data[: len(data) // 1024 * 1024].reshape(-1, 1024)
    with ThreadPoolExecutor(cores()) as pool:
        readers: list[Callable[[], object]] = [
            lambda: list(pool.map(np.max, parts)),
            lambda: data[:half] @ data[half : 2 * half],
            lambda: matrix @ matrix[0],
        ]
        return float(data.nbytes / min(_best(reader) for reader in readers))


def _copy_rate(backend: Backend, data: Any) -> float:
    """Bytes read plus bytes written, as a GPU's bandwidth is quoted."""
    return float(2 * data.nbytes / _best(backend.stage(lambda a: -a, data)))


def least_seconds(problem: Problem, rates: dict[str, float]) -> float:
    """The time to read the data once or to form XᵀX's triangle and XᵀY, whichever is longer."""
    p = problem.X.shape[-1]
    flops = problem.X.size * (p + 1) + 2 * problem.y.size * p
    size = sum(a.nbytes for a in (problem.X, problem.y, problem.weights) if a is not None)
    return float(max(size / rates["bandwidth"], flops / rates["flops"]))
