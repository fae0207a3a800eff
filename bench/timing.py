"""Time several solvers in turns, so that a drift in the machine's speed falls on all alike."""

import gc
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bench.backends import Backend, Call
from bench.problems import Array

ROUNDS = 4
MOST_CALLS = 1000
LEAD_IN = 0.01  # seconds of untimed calls before a turn, to wake the core and the threads
LONG = 3.0  # seconds; beside such a call a cold start is small, so the first call is the sample
POLL = 0.012  # seconds; longer than a scheduler tick, at which other threads' CPU time is counted


@dataclass(frozen=True)
class Job:
    """`function(*arrays)` is timed. `coef` picks the coefficients from its result, untimed."""

    function: Callable[..., Any]
    arrays: tuple[Array, ...] = ()
    coef: Callable[[Any], Any] = lambda result: result
    reorder: Callable[[Array], Array] = lambda coef: coef  # to intercept first


@dataclass(frozen=True)
class Runner:
    """A solver that has made its first call. `burst(count)` times `count` more."""

    first: float
    coef: Array
    burst: Callable[[int], list[float]]
    facts: dict[str, float] = field(default_factory=dict)
    first_compiles: bool = False


def settle(patience: float = 1.0) -> None:
    """Wait until this process is idle.

    The workers of OpenBLAS and OpenMP spin for a while after a call. That helps their next call,
    but would take cores from another solver's threads.
    """
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(POLL)
        if time.process_time() - before < POLL / 10:
            return


def clock(call: Call) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def burst(call: Call, count: int) -> list[float]:
    """The seconds of each of `count` calls in a row. Leaves the process idle."""
    gc.disable()
    try:
        return [clock(call)[0] for _ in range(count)]
    finally:
        gc.enable()
        settle()


def warm_up(job: Job, backend: Backend, copies: int = 1) -> Runner:
    """Transfer, compile and make the first call, each on its own clock."""
    transfer, arrays = clock(lambda: [backend.put(a) for a in job.arrays])
    if copies > 1:
        arrays = [
            backend.xp.tile(a, (copies, 1)[: a.ndim])
            if own.flags.c_contiguous
            else backend.xp.tile(a.T, (1, copies)).T
            for a, own in zip(arrays, job.arrays, strict=True)
        ]
    compiling, call = clock(lambda: backend.stage(job.function, *arrays))
    first, result = clock(call)
    facts = {"transfer": transfer, "compile": compiling}
    if backend.extra_bytes:
        facts["extra_bytes"] = backend.extra_bytes(call)
    coef = job.reorder(backend.get(job.coef(result)))
    return Runner(first, coef, partial(burst, call), facts, backend.device != "cpu")


def interleave(
    runners: Mapping[str, Runner], budget: float, repeats: int | None = None
) -> dict[str, list[float]]:
    """Time `repeats` calls of each runner, or else as many as fit in `budget` seconds each."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for name, runner in runners.items():
        if runner.first > LONG and not (repeats or runner.first_compiles):
            samples[name].append(runner.first)
    settle()
    for done in range(ROUNDS):
        for name, runner in runners.items():
            times = samples[name]
            estimate = min([runner.first, *times])
            if repeats:
                count = math.ceil((repeats - len(times)) / (ROUNDS - done))
            else:
                count = _affordable(times, estimate, budget)
            if count:
                untimed = int(LEAD_IN / max(estimate, 1e-6))
                times += runner.burst(untimed + count)[untimed:]
    return samples


def _affordable(times: list[float], estimate: float, budget: float) -> int:
    """Calls in the next turn. Slow solvers overrun the budget to get two or three samples."""
    if sum(times) > {1: LONG, 2: 2 * budget}.get(len(times), budget):
        return 0
    return max(1, int(min(MOST_CALLS, budget / max(estimate, 1e-9)) / ROUNDS))


def summarise(times: list[float]) -> dict[str, float]:
    """`spread` is the interquartile range."""
    low, median, high = np.percentile(times, [25, 50, 75]).tolist()
    return {
        "calls": len(times),
        "mean": float(np.mean(times)),
        "median": median,
        "spread": high - low,
    }
