"""The seam's methods on the CUDA kernels, for any driver."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gramfit._backends.cupy import results, selfcheck
from gramfit._backends.cupy.driver import Driver
from gramfit._backends.cupy.job import Goal
from gramfit._backends.cupy.launch import Arrays, Launches, new_solution
from gramfit._backends.cupy.plan import Tuning, fits_at_once, takes
from gramfit._backends.generic import Generic
from gramfit._core.records import Array, Options, Problem, Solution, Sums, TripleSums
from gramfit._core.seam import each
from gramfit._core.solve.fitting import by_rows
from gramfit._core.stats import inference

T = TypeVar("T")
_TUNING = Tuning()
_SMALL = 2**16  # numbers in X and Y; to fit so few again, for the minimum norm, costs little


@dataclass(eq=False, kw_only=True)
class Cuda(Generic):
    """A library on the CUDA kernels, and on the core for the shapes that they decline."""

    launcher: Launcher

    def fit(self, problem: Problem, options: Options) -> Solution:
        """One small fit goes as it is, since adding and removing a batch axis doubles its cost."""
        X, ridged = problem.X, problem.ridge is not None
        small = X.ndim == 2 and len(X) > 0 and X.size + problem.Y.size <= _SMALL
        plain = small and not options.nonnegative
        if plain and not by_rows(X.shape[0], X.shape[1], options, ridged=ridged):
            solution = self.launcher.fit(problem, options)
            if solution and (not options.minimum_norm or self.all_ok(solution.status)):
                return solution
        return super().fit(problem, options)

    def fit_columns(self, problem: Problem, options: Options) -> Solution:
        return self.launcher.fit(problem, options) or super().fit_columns(problem, options)

    def exact_sums(self, problem: Problem, options: Options) -> Sums:
        return self.launcher.exact_sums(problem, options) or super().exact_sums(problem, options)

    def solve_sums(self, sums: Sums, ridge: Array | None, options: Options) -> Solution:
        found = self.launcher.solve_sums(sums, ridge, options)
        return found or super().solve_sums(sums, ridge, options)

    def merge_sums(self, a: TripleSums, b: TripleSums) -> TripleSums:
        return self.launcher.on_results(results.merge, a, b) or super().merge_sums(a, b)

    def statistic(self, function: Callable[..., Array], *inputs: Any) -> Array:
        if function in (inference.stderr, inference.tvalues) and len(inputs) == 1:
            errors = self.launcher.on_results(results.standard_errors, *inputs)
            if errors is not None:
                return (
                    errors if function is inference.stderr else function(self.xp, *inputs, errors)
                )
        return super().statistic(function, *inputs)

    def to_host(self, array: Array) -> Any:
        return self.launcher.to_host(array)

    def ends_in_tiny_column(self, X: Array) -> bool:
        """To look would be a second wait for the GPU in every fit."""
        return False

    def require_room(self, size: int, what: str, cure: str) -> None:
        if size > (room := self.launcher.driver.memory()) / 2:
            raise MemoryError(
                f"{what} would take {size / 2**30:,.1f} GiB, over half of this GPU's "
                f"{room / 2**30:,.1f} GiB; {cure}"
            )


class Launcher:
    """The kernels on one driver. Each step returns None for a shape that they decline, and
    otherwise its result, which is written to `out` if that is given."""

    def __init__(self, driver: Driver, tuning: Tuning = _TUNING, *, check: bool = True) -> None:
        self.driver, self.tuning, self.check = driver, tuning, check
        self._checked: set[tuple[int, selfcheck.Route | None]] = set()
        self._last = threading.local()

    def fit(
        self, problem: Problem, options: Options, out: Solution | None = None, passes: Array = None
    ) -> Solution | None:
        arrays = self._run(Goal.FIT, Arrays(problem, out, None, passes), options)
        return arrays and arrays.out

    def exact_sums(
        self, problem: Problem, options: Options, out: Sums | None = None
    ) -> Sums | None:
        arrays = self._run(Goal.SUM, Arrays(problem, None, out), options)
        return arrays and arrays.sums

    def solve_sums(
        self, sums: Sums, ridge: Array | None, options: Options, out: Solution | None = None
    ) -> Solution | None:
        (fits, rows, m), xp = sums.hi.shape, self.driver.xp
        with self.driver.on(self.driver.device_of(list(sums))):
            floats = [xp.ascontiguousarray(field, np.float64) for field in sums[:-1]]
            sums = Sums._make([*floats, xp.ascontiguousarray(sums.nobs, np.int64)])
            X, Y = xp.empty((fits, 0, rows - 2)), xp.empty((fits, 0, m - rows + 1))
        arrays = self._run(Goal.SOLVE, Arrays(Problem(X, Y, None, ridge), out, sums), options)
        return arrays and arrays.out

    def on_results(self, operation: Callable[..., T], *records: Any) -> T:
        """An operation of the module `results`, on the records' device."""
        arrays: list[Array] = []
        each(arrays.append, records)
        with self.driver.on(device := self.driver.device_of(arrays)):
            self._check(device, None)
            return operation(self.driver, *records)

    def to_host(self, array: Array) -> Any:
        """The last fit's status is read once at most, since each read waits for the GPU.

        Its array is held meanwhile, so no other can have its address, and nothing writes to it.
        """
        held, status = getattr(self._last, "status", (None, None))
        same = held is not None and (array.dtype, array.size) == (held.dtype, held.size)
        address = self.driver.address
        if not (same and array.flags.c_contiguous and address(array) == address(held)):
            return self.driver.read(array)
        if status is None:
            status = self.driver.read(held)
            self._last.status = held, status
        return status.reshape(array.shape).copy()

    def _run(self, goal: Goal, arrays: Arrays, options: Options) -> Arrays | None:
        shape = arrays.shape
        if not takes(self.tuning, shape):
            return None
        device = self.driver.device_of([array for array in arrays.problem if array is not None])
        with self.driver.on(device):
            own = (arrays.sums if goal is Goal.SUM else arrays.out) is None
            arrays = self._with_results(goal, arrays, options) if own else arrays
            step = fits_at_once(self.tuning, shape)
            if step >= shape.fits:
                status = self._launch(device, goal, arrays, options)
                # Another library may change or free its own arrays unseen.
                if own and arrays.out:
                    self._last.status = arrays.out.status, status
                return arrays
            for start in range(0, shape.fits, step):
                self._launch(device, goal, _some_fits(arrays, slice(start, start + step)), options)
        return arrays

    def _launch(self, device: int, goal: Goal, arrays: Arrays, options: Options) -> Any:
        launches = Launches(self.driver, self.tuning, goal, arrays, options)
        self._check(device, selfcheck.Route.of(launches.plan, launches.shape, options))
        return launches.run()

    def _check(self, device: int, route: selfcheck.Route | None) -> None:
        if self.check and (device, route) not in self._checked:
            selfcheck.verify(self.driver, route)
            self._checked.add((device, route))

    def _with_results(self, goal: Goal, arrays: Arrays, options: Options) -> Arrays:
        (fits, _, p, k, _), empty = arrays.shape, self.driver.xp.empty
        if goal is not Goal.SUM:
            batch = arrays.problem.X.shape[:-2]
            return arrays._replace(out=new_solution(self.driver, batch, p, k, options))
        m = 1 + p + k
        shapes = (fits, p + 2, m), (fits, p + 2, m), (fits, m), (fits, m), (fits,)
        fields = [empty(shape, np.float64) for shape in shapes]
        return arrays._replace(sums=Sums._make([*fields, empty((fits,), np.int64)]))


def _some_fits(arrays: Arrays, span: slice) -> Arrays:
    return each(lambda array: array[span], arrays)
