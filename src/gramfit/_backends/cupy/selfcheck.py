"""Before kernels are first trusted on a device, they fit small integers whose answer is known.

A faulty compiler, driver or library would otherwise go unseen: the error bounds assume that the
arithmetic is sound.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gramfit._backends.cupy.driver import Driver
from gramfit._backends.cupy.job import Goal
from gramfit._backends.cupy.launch import Arrays, Launches, new_solution
from gramfit._backends.cupy.plan import Plan, Shape, Tuning
from gramfit._core.records import Detail, Options, Problem
from gramfit._core.solve import tolerances


class Route(NamedTuple):
    """The kernels that a job may launch."""

    segments: bool
    cublas: bool
    grid_factor: bool
    tiny: tuple[int, int, bool] | None  # the p, k and intercept that it is compiled for

    @classmethod
    def of(cls, plan: Plan, shape: Shape, options: Options) -> Route:
        tiny = (shape.p, shape.k, options.intercept) if plan.tiny else None
        return cls(plan.segments > 0, plan.packed_blocks > 0, plan.grid_factor, tiny)

    def tuning(self) -> Tuning:
        """Sends a small problem this way, in several segments and panels."""
        usual = Tuning()
        return usual._replace(
            block_work=0 if self.segments else usual.block_work,
            tiny_fits=1 if self.tiny else usual.tiny_fits,
            widest_fused=0 if self.cublas else usual.widest_fused,
            widest_in_block=0 if self.grid_factor else usual.widest_in_block,
            segment_rows=9,
            panel_rows=2,
        )


class _Case(NamedTuple):
    name: str
    X: Any
    Y: Any
    coef: Any
    passes: list[int]  # fast, residual and exact: a later pass must not hide an earlier one's fault


def verify(driver: Driver, route: Route) -> None:
    """Raise RuntimeError unless the current device gets every case right by this route."""
    p, k, intercept = route.tiny or (3, 1, True)
    limits = tolerances.limits(64, 64, 64)._replace(polish_cells=0)
    options = Options(intercept, Detail.STATISTICS, limits, np.float64)
    for case in _cases(p, k, intercept):
        X, Y = driver.xp.asarray(case.X[None]), driver.xp.asarray(case.Y[None])
        out = new_solution(driver, 1, X.shape[-1], k, options)
        arrays = Arrays(Problem(X, Y, None, None), out, None, driver.xp.empty((1, 3), np.int64))
        Launches(driver, route.tuning(), Goal.FIT, arrays, options).run()
        coef, passes = driver.read(out.coef)[0], driver.read(arrays.passes)[0].tolist()
        if passes != case.passes or not np.allclose(coef, case.coef, limits.relative, 0):
            raise RuntimeError(
                f"gramfit's CUDA kernels failed their check on this GPU, so no fit was made: for "
                f"{case.name}, {route} gave {coef.ravel().tolist()} in {passes} passes, not "
                f"{case.coef.ravel().tolist()} in {case.passes}. Fit NumPy arrays instead, and "
                "report this with the output of gramfit.show_config()"
            )


def _cases(p: int, k: int, intercept: bool) -> Iterator[_Case]:
    """Each row comes twice, with errors of 1 and -1, which therefore leave the fit alone."""
    i, j = np.ogrid[: p + 4, :p]
    X = np.repeat((i + 1) * (j + 2) % 5 - 2.0 + 9 * (i == j), 2, axis=0)
    coef = 1.0 + np.arange((p + intercept) * k).reshape(-1, k)
    exact = X @ coef[intercept:] + intercept * coef[0]
    Y = exact + np.resize([1.0, -1.0], (len(X), 1))
    yield _Case("a plain fit", X, Y, coef, [1, 0, 0])
    yield _Case("a perfect fit", X, exact, coef, [1, 1, 0])
    aliased = np.hstack([X, X[:, :1] * 2.0**600])
    yield _Case("a huge aliased column", aliased, Y, np.vstack([coef, [0] * k]), [2, 0, 1])
