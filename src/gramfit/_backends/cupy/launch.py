"""Launch the CUDA kernels. CuPy is not imported, so the same code can drive an emulation."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gramfit._backends.cupy.job import (
    CHAIN,
    JOB,
    MOST_THREADS,
    SCRATCH_BYTES,
    Goal,
    Plan,
    Step,
    Tuning,
    pieces,
    plan,
    product_tasks,
)
from gramfit._backends.generic import Generic
from gramfit._core.records import Array, Detail, Options, Problem, Solution, Sums

_NO_VIEW = (0, 0, 0, 0, 0)
_TUNING = Tuning()


class Driver(Protocol):
    """What launching needs of a device."""

    xp: Any  # with NumPy's empty, ascontiguousarray and matmul

    def beside(self, *arrays: Array) -> AbstractContextManager[Any]:
        """Make these arrays' device the current one."""

    def address(self, array: Array) -> int:
        """Where the first entry is."""

    def launch(self, name: str, blocks: int, threads: int, shared: int, *arguments: Any) -> None:
        """Queue a kernel, with `shared` bytes of shared memory for each block."""

    def read(self, array: Array) -> Any:
        """Wait for the array, and copy it to the host."""


@dataclass(eq=False, kw_only=True)
class Cuda(Generic):
    """A library on the CUDA kernels, and on the core for the shapes that they decline."""

    launcher: Launcher

    def fit_columns(self, problem: Problem, options: Options) -> Solution:
        return self.launcher.fit(problem, options) or super().fit_columns(problem, options)

    def exact_sums(self, problem: Problem, options: Options) -> Sums:
        return self.launcher.exact_sums(problem, options) or super().exact_sums(problem, options)

    def solve_sums(self, sums: Sums, ridge: Array | None, options: Options) -> Solution:
        found = self.launcher.solve_sums(sums, ridge, options)
        return found or super().solve_sums(sums, ridge, options)

    def to_host(self, array: Array) -> Any:
        return self.launcher.to_host(array)


class Launcher:
    """A backend's tuned kernels, on one driver."""

    def __init__(self, driver: Driver, tuning: Tuning = _TUNING) -> None:
        self.driver, self.tuning = driver, tuning
        self._last = threading.local()

    def fit(self, problem: Problem, options: Options, passes: Array = None) -> Solution | None:
        """`passes`, (fits, 3) of int64, receives each fit's fast, residual and exact passes."""
        (fits, _, p), k = problem.X.shape, problem.Y.shape[-1]
        if not self._takes(fits, p, k):
            return None
        with self.driver.beside(*(array for array in problem if array is not None)):
            out = self._solution(fits, p, k, options)
            status = _Job(self, Goal.FIT, problem, options, out, None, passes).run()
        self._last.status = None if status is None else (out.status, status)
        return out

    def exact_sums(self, problem: Problem, options: Options) -> Sums | None:
        (fits, _, p), k = problem.X.shape, problem.Y.shape[-1]
        if not self._takes(fits, p, k):
            return None
        empty, m = self.driver.xp.empty, 1 + p + k
        with self.driver.beside(*(array for array in problem if array is not None)):
            shapes = (fits, p + 2, m), (fits, p + 2, m), (fits, m), (fits, m), (fits,)
            sums = Sums._make([*(empty(s, np.float64) for s in shapes), empty((fits,), np.int64)])
            _Job(self, Goal.SUM, problem, options, None, sums).run()
        return sums

    def solve_sums(self, sums: Sums, ridge: Array | None, options: Options) -> Solution | None:
        fits, rows, m = sums.hi.shape
        p, k = rows - 2, m - rows + 1
        if not self._takes(fits, p, k):
            return None
        xp = self.driver.xp
        with self.driver.beside(*sums, *([] if ridge is None else [ridge])):
            floats = [xp.ascontiguousarray(field, np.float64) for field in sums[:-1]]
            sums = Sums._make([*floats, xp.ascontiguousarray(sums.nobs, np.int64)])
            out = self._solution(fits, p, k, options)
            rowless = Problem(xp.empty((fits, 0, p)), xp.empty((fits, 0, k)), None, ridge)
            _Job(self, Goal.SOLVE, rowless, options, out, sums).run()
        return out

    def to_host(self, array: Array) -> Any:
        """A large fit has read its status to learn that it is finished, so that copy is used.

        The status array is held until then, so no other array can have its address.
        """
        known, self._last.status = getattr(self._last, "status", None), None
        if known is not None:
            held, status = known
            same = array.dtype == held.dtype and array.size == held.size
            address = self.driver.address
            if same and array.flags.c_contiguous and address(array) == address(held):
                return status.reshape(array.shape)
        return self.driver.read(array)

    def _takes(self, fits: int, p: int, k: int) -> bool:
        # Columns and tasks are counted in 32 bits; rows, fits and addresses in 64.
        return fits > 0 and 0 < k < 2**24 and p <= self.tuning.widest

    def _solution(self, fits: int, p: int, k: int, options: Options) -> Solution:
        def new(*shape: int, dtype: Any = np.float64, detail: Detail = Detail.COEF) -> Array:
            return self.driver.xp.empty((fits, *shape), dtype) if options.detail >= detail else None

        q = p + options.intercept
        return Solution(
            coef=new(q, k),
            status=new(k, dtype=np.int32),
            aliased=new(q, dtype=np.bool_),
            nobs=new(dtype=np.int64),
            origin=new(p),
            level=new(k),
            null=new(q, q),
            root=new(q, q, detail=Detail.STATISTICS),
            intercept_root=new(q, detail=Detail.STATISTICS),
            residual=new(k, detail=Detail.STATISTICS),
            total=new(k, detail=Detail.STATISTICS),
            factor=new(q, q, detail=Detail.FACTOR),
        )


class _Job:
    """One call's scratch memory and launches. CuPy's pool reuses freed memory in stream order, so
    this need not outlive its kernels."""

    def __init__(
        self,
        launcher: Launcher,
        goal: Goal,
        problem: Problem,
        options: Options,
        out: Solution | None,
        sums: Sums | None,
        passes: Array = None,
    ) -> None:
        self.driver, self.goal, self.limits = launcher.driver, goal, options.limits
        (fits, n, p), k = problem.X.shape, problem.Y.shape[-1]
        self.shape, self.most_blocks = (fits, n, p, k), 32 * launcher.tuning.wave
        self.plan: Plan = plan(launcher.tuning, fits, n, p, k, problem.X.dtype.itemsize)
        empty, (_, _, room, workspaces, segments, rows, packed) = self.driver.xp.empty, self.plan
        self.work = empty((workspaces, room), np.float64) if workspaces else None
        self.partials: Array = None
        self.waiting: Array = None
        if segments:
            # The segments' sums and cuBLAS's operands take turns in this memory.
            per_column = max(fits * segments * 2 * (p + 2), packed * (2 * CHAIN + 1 + p + k))
            self.partials = empty((per_column * (1 + p + k),), np.float64)
            self.waiting = empty((fits, k), np.int32) if out is None else out.status
        polish = fits * n * (p + k) <= options.limits.polish_cells
        fields = (
            *map(self._view, problem),
            *(fits, n, goal, polish, CHAIN),
            (p, k, options.intercept, options.detail, 0, options.limits),
            self._addresses(*out or [None] * len(Solution._fields)),
            self._addresses(*sums or [None] * len(Sums._fields)),
            *self._addresses(passes, self.work),
            *(room, segments, rows),
            *self._addresses(self.partials, self.waiting),
        )
        # CuPy passes a NumPy array of one entry by value.
        self.record = np.array([fields], JOB)

    def run(self) -> Any:
        """Queue the whole job. Returns the statuses if that meant reading them."""
        self._advance(Step.START)
        if not self.plan.segments:
            return None
        # The refinements are queued unasked: fits that need none pass them over.
        ahead = [Step.FAST, *[Step.RESIDUAL] * int(self.limits.refinements)]
        steps = ahead if self.goal is Goal.FIT else [Step.EXACT]
        while steps:
            for step in steps:
                self._pass(step)
                self._advance(step)
            status = self.driver.read(self.waiting)
            steps = [Step(-code) for code in sorted(set(status[:, 0].tolist())) if code < 0]
        return status

    def _advance(self, made: Step) -> None:
        threads, blocks, room, workspaces, *_ = self.plan
        shared = SCRATCH_BYTES * threads + (0 if workspaces else 8 * room)
        self.driver.launch("advance", blocks, threads, shared, self.record, np.int64(made))

    def _pass(self, step: Step) -> None:
        if step is Step.FAST and self.plan.packed_blocks:
            return self._through_cublas()
        (fits, _, p, k), segments = self.shape, self.plan.segments
        m = 1 + p + k
        tasks = {
            Step.FAST: product_tasks(p + 1, m),
            Step.EXACT: product_tasks(2 * p + 2, 2 * m),  # its tiles are half as wide
            Step.RESIDUAL: k * pieces(p + 2, MOST_THREADS),
            Step.SURVEY: pieces(m, MOST_THREADS),
        }
        self._spread(f"{step.name.lower()}_pass", fits * segments * tasks[step])
        if step is not Step.SURVEY:
            # About eight segments to a thread, while a warp still reads whole sectors.
            width = min(MOST_THREADS, max(4, 8 * MOST_THREADS // segments))
            blocks = fits * pieces((p + 2) * m, width)
            self._spread("gather", blocks, np.int64(step), np.int64(width))

    def _through_cublas(self) -> None:
        xp, (_, n, p, k), most = self.driver.xp, self.shape, self.plan.packed_blocks
        m = 1 + p + k
        size = most * m * CHAIN
        left = self.partials[:size].reshape(most, m, CHAIN)
        right = self.partials[size : 2 * size].reshape(most, CHAIN, m)
        products = self.partials[2 * size : 2 * size + most * m * m].reshape(most, m, m)
        for top in range(0, n, most * CHAIN):
            count = min(most, pieces(n - top, CHAIN))
            span = np.int64(top), np.int64(count)
            self._spread("pack", pieces(count * CHAIN * m, 1024), *span, left, right)
            xp.matmul(left[:count], right[:count], out=products[:count])
            self._spread("collect", pieces((p + 2) * m, MOST_THREADS), *span, products)

    def _spread(self, name: str, blocks: int, *arguments: Any) -> None:
        """Launch a kernel whose blocks take turns if there are fewer than its units of work."""
        blocks, shared = min(blocks, self.most_blocks), SCRATCH_BYTES * MOST_THREADS
        self.driver.launch(name, blocks, MOST_THREADS, shared, self.record, *arguments)

    def _view(self, array: Array | None) -> tuple[int, ...]:
        if array is None:
            return _NO_VIEW
        strides = (*array.strides, 0, 0)[:3]
        return self.driver.address(array), *strides, array.dtype.itemsize == 4

    def _addresses(self, *arrays: Array | None) -> tuple[int, ...]:
        return tuple(0 if array is None else self.driver.address(array) for array in arrays)
