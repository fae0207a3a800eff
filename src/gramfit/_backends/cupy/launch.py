"""One job's scratch memory and its sequence of launches."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gramfit._backends.cupy import job
from gramfit._backends.cupy.driver import Driver
from gramfit._backends.cupy.job import Goal, Step
from gramfit._backends.cupy.plan import (
    EXACT_COST,
    MOST_THREADS,
    PRODUCT_ROWS,
    SCRATCH_BYTES,
    Plan,
    Shape,
    Tuning,
    pieces,
    plan,
    product_tasks,
)
from gramfit._core.records import Array, Detail, Options, Problem, Solution, Sums, solution_layout
from gramfit._core.solve.tolerances import BLOCK_ROWS
from gramfit._kernels import cuda

_NO_VIEW = (0,) * 5
_NO_SOLUTION, _NO_SUMS = (None,) * len(Solution._fields), (None,) * len(Sums._fields)


class Arrays(NamedTuple):
    """What a job reads and writes. All have the fits along axis 0, or for one fit none has."""

    problem: Problem
    out: Solution | None = None
    sums: Sums | None = None
    passes: Array | None = None  # (fits, 3) of int64: the fast, residual and exact passes made

    @property
    def shape(self) -> Shape:
        X = self.problem.X
        fits, n, p = (1, *X.shape)[-3:]
        return Shape(fits, n, p, self.problem.Y.shape[-1], X.dtype.itemsize)


@lru_cache(maxsize=256)
def _layout(
    batch: tuple[int, ...], p: int, k: int, options: Options
) -> list[tuple[Any, Any] | None]:
    fields = solution_layout(p, k, options)
    return [field and ((*batch, *field[0]), np.dtype(field[1])) for field in fields]


def new_solution(
    driver: Driver, batch: tuple[int, ...], p: int, k: int, options: Options
) -> Solution:
    empty = driver.xp.empty
    return Solution._make([field and empty(*field) for field in _layout(batch, p, k, options)])


@lru_cache(maxsize=256)
def _prepared(
    tuning: Tuning, goal: Goal, shape: Shape, options: Options, floats: bool
) -> tuple[Plan, bytes]:
    (fits, n, p, k, _), limits = shape, options.limits
    chosen = plan(tuning, shape, floats and goal is Goal.FIT and options.detail == Detail.COEF)
    chosen = chosen._replace(tiny=chosen.tiny and goal is Goal.FIT)
    if chosen.packed_blocks:  # the noise of plain sums is in proportion to their longest chain
        limits = limits._replace(fast_noise=limits.fast_noise * max(1, PRODUCT_ROWS / BLOCK_ROWS))
    return chosen, job.settings(
        **chosen._asdict(),
        fits=fits,
        n=n,
        goal=goal,
        polish=fits * n * (p + k) <= limits.polish_cells,
        chain=BLOCK_ROWS,
        spec=(p, k, options.intercept, options.detail, 0, limits),
    )


class Launches:
    """Memory that is freed is reused in stream order, so this need not outlive its kernels."""

    def __init__(
        self, driver: Driver, tuning: Tuning, goal: Goal, arrays: Arrays, options: Options
    ) -> None:
        self.driver, self.tuning, self.goal, self.options = driver, tuning, goal, options
        self.shape = fits, _, _, k, _ = arrays.shape
        (problem, out, sums, passes), empty = arrays, driver.xp.empty
        floats = problem.weights is None and self.shape.itemsize == problem.Y.dtype.itemsize == 4
        self.plan, settings = _prepared(tuning, goal, self.shape, options, floats)
        workspaces, segments = self.plan.workspaces, self.plan.segments
        self.work = empty((workspaces, self.plan.room), np.float64) if workspaces else None
        self.scratch: Array = empty((self._scratch_size(),), np.float64) if segments else None
        self.waiting = out.status if out else empty((fits, k), np.int32)
        words: list[int] = []
        alone = (0,) * (3 - problem.X.ndim)
        for array in problem.X, problem.Y, problem.weights, problem.ridge:
            words += _NO_VIEW if array is None else self._view(array, alone)
        pointed = *(out or _NO_SOLUTION), *(sums or _NO_SUMS), passes
        for array in (*pointed, self.work, self.scratch, self.waiting):
            words.append(0 if array is None else driver.address(array))
        self.record = job.record(words, settings)

    def run(self) -> Any:
        """Queue the whole job. Returns the statuses if that meant reading them."""
        if self.plan.tiny:
            self._tiny_fits()
        self._advance(Step.START)
        if not self.plan.segments:
            return None
        # A fit that tries floats is finished by the usual steps, or has gone back to doubles.
        steps, single = self._usual_steps(), self.plan.single
        while steps:
            for step in steps:
                self._make(step, single)
                self._advance(step)
            status, single = self.driver.read(self.waiting), False
            steps = [Step(-code) for code in np.unique(status[..., 0]).tolist() if code < 0]
        return status

    def _usual_steps(self) -> list[Step]:
        """These are queued unasked, which saves waiting: a fit passes over any it does not need."""
        if self.goal is not Goal.FIT:
            return [Step.EXACT if self.goal is Goal.SUM else Step.ELIMINATE]
        refinements = [Step.RESIDUAL] * int(self.options.limits.refinements)
        return [Step.FAST, *[Step.CHOLESKY] * self.plan.grid_factor, *refinements]

    def _scratch_size(self) -> int:
        """The segments' sums, cuBLAS's operands and cuSOLVER's take turns in the same memory."""
        fits, _, p, k, _ = self.shape
        m = 1 + p + k
        partial_sums = fits * self.plan.segments * 2 * (p + 2) * m
        return max(partial_sums, self.plan.packed_blocks * (2 * PRODUCT_ROWS + m) * m)

    def _carve(self, *shapes: tuple[int, int, int]) -> list[Array]:
        parts, start = [], 0
        for a, b, c in shapes:
            parts.append(self.scratch[start : start + a * b * c].reshape(a, b, c))
            start += a * b * c
        return parts

    def _tiny_fits(self) -> None:
        fits, _, p, k, _ = self.shape
        options = cuda.shape_options(p, k, self.options.intercept)
        # Small blocks, so that a modest batch still reaches every multiprocessor.
        self.driver.launch("tiny_fits", pieces(fits, 64), 64, 0, self.record, options=options)

    def _advance(self, made: Step) -> None:
        threads, blocks, room, workspaces = self.plan[:4]
        shared = SCRATCH_BYTES * threads + (0 if workspaces else 8 * room)
        self.driver.launch("advance", blocks, threads, shared, self.record, int(made))

    def _make(self, step: Step, single: bool) -> None:
        if step is Step.CHOLESKY:
            self._through_cusolver()
        elif step is Step.ELIMINATE:
            self._eliminate()
        elif step is Step.FAST and self.plan.packed_blocks and not single:
            self._through_cublas()
        else:
            self._pass(step, f"{'single_' * single}{step.name.lower()}_pass")

    def _pass(self, step: Step, name: str) -> None:
        (fits, n, p, k, _), segments, rows = self.shape, self.plan.segments, self.plan.segment_rows
        q, m = p + 1, p + 1 + k
        tasks, row_work = {
            Step.FAST: (product_tasks(q, m), q * m),
            Step.EXACT: (product_tasks(2 * q, 2 * m), EXACT_COST * q * m),  # tiles half as wide
            Step.RESIDUAL: (count := k * pieces(q + 1, MOST_THREADS), EXACT_COST * 2 * q * count),
            Step.SURVEY: (pieces(m, MOST_THREADS), EXACT_COST * m),
        }[step]
        height = pieces(rows, pieces(fits * n * row_work, self.tuning.launch_work))
        for skip in range(0, min(rows, n), height):
            self._spread(name, fits * segments * tasks, skip, min(height, rows - skip))
        if step is not Step.SURVEY:
            # About eight segments to a thread, while a warp still reads whole sectors.
            width = min(MOST_THREADS, max(4, 8 * MOST_THREADS // segments))
            self._spread("gather", fits * pieces((q + 1) * m, width), int(step), width)

    def _through_cublas(self) -> None:
        (_, n, p, k, _), most = self.shape, self.plan.packed_blocks
        m, rows = 1 + p + k, PRODUCT_ROWS
        left, right, products = self._carve((most, m, rows), (most, rows, m), (most, m, m))
        for top in range(0, n, most * rows):
            count = min(most, pieces(n - top, rows))
            if count < most:
                left, right, products = left[:count], right[:count], products[:count]
            self._spread("pack", pieces(count * rows * m, 1024), top, count, left, right)
            self.driver.xp.matmul(left, right, out=products)
            self._spread("collect", pieces((p + 2) * m, MOST_THREADS), top, count, products)

    def _through_cusolver(self) -> None:
        fits, _, p, k, _ = self.shape
        q, m = p + 1, p + 1 + k
        system = self._carve((fits, q, q), (fits, m, q))
        self._spread("write_system", fits * m, *system)
        self._spread("read_factor", fits * q, *self.driver.cholesky(*system))

    def _eliminate(self) -> None:
        fits, q = self.shape.fits, self.shape.p + 1
        for top in range(0, q, self.tuning.panel_rows):
            bottom = min(q, top + self.tuning.panel_rows)
            self._spread("eliminate_panel", fits, top, bottom)
            if bottom < q:
                self._spread("subtract_panel", fits * (q - bottom), top, bottom)

    def _spread(self, name: str, blocks: int, *arguments: Any) -> None:
        """Launch a kernel whose blocks take turns if there are fewer than its units of work."""
        blocks, shared = min(blocks, 32 * self.tuning.wave), SCRATCH_BYTES * MOST_THREADS
        self.driver.launch(name, blocks, MOST_THREADS, shared, self.record, *arguments)

    def _view(self, array: Array, alone: tuple[int, ...]) -> tuple[int, ...]:
        """`alone` holds the stride from fit to fit, if the array has no such axis."""
        strides = (*alone, *array.strides, 0, 0)[:3]
        return self.driver.address(array), *strides, array.dtype.itemsize == 4
