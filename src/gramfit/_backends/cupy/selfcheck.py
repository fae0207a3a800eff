"""Before kernels are first trusted on a device, they fit small integers whose answer is known.

A faulty compiler, driver or library would otherwise go unseen: the error bounds assume that the
arithmetic is sound.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gramfit._backends.cupy import results
from gramfit._backends.cupy.driver import Driver
from gramfit._backends.cupy.job import Goal
from gramfit._backends.cupy.launch import Arrays, Launches, new_solution
from gramfit._backends.cupy.plan import Plan, Shape, Tuning
from gramfit._core.records import Detail, Limits, Options, Problem, Solution, Sums, TripleSums
from gramfit._core.solve import tolerances

_LIMITS = tolerances.limits(64, 64, 64)._replace(polish_cells=0)


class Route(NamedTuple):
    """The kernels that a job may launch."""

    segments: bool
    cublas: bool
    grid_factor: bool
    tiny: tuple[int, int, bool] | None  # the p, k and intercept that it is compiled for
    single: bool = False

    @classmethod
    def of(cls, plan: Plan, shape: Shape, options: Options) -> Route:
        tiny = (shape.p, shape.k, options.intercept) if plan.tiny else None
        return cls(plan.segments > 0, plan.packed_blocks > 0, plan.grid_factor, tiny, plan.single)

    def tuning(self) -> Tuning:
        """Sends a small problem this way, in several segments and panels."""
        usual = Tuning()
        return usual._replace(
            block_work=0 if self.segments else usual.block_work,
            tiny_fits=1 if self.tiny else usual.tiny_fits,
            widest_fused=0 if self.cublas else usual.widest_fused,
            widest_in_block=0 if self.grid_factor else usual.widest_in_block,
            narrowest_single=-12 if self.single else usual.narrowest_single,
            segment_rows=9,
            panel_rows=2,
        )


class _Case(NamedTuple):
    name: str
    X: Any
    Y: Any
    coef: Any
    passes: list[int]  # fast, residual and exact: a later pass must not hide an earlier one's fault
    detail: Detail = Detail.STATISTICS
    limits: Limits = _LIMITS


def verify(driver: Driver, route: Route | None) -> None:
    """Raise RuntimeError unless the current device is right by this route, or without one in the
    operations on results."""
    for name, got, wanted in _fits(driver, route) if route else _operations(driver):
        if not np.allclose(got, wanted, rtol=_LIMITS.relative, atol=0):
            raise RuntimeError(
                "gramfit's CUDA kernels failed their check on this GPU, so they were not used: "
                f"{name} came out as {np.ravel(got)}, not {np.ravel(wanted)}. Fit NumPy arrays "
                "instead, and report this with the output of gramfit.show_config()"
            )


def _fits(driver: Driver, route: Route) -> Iterator[tuple[str, Any, Any]]:
    p, k, intercept = route.tiny or (3, 1, True)
    cases = list(_cases(p, k, intercept))
    for case in [*cases, _in_floats(cases[0])] if route.single else cases:
        options = Options(intercept, case.detail, case.limits, np.float64)
        X, Y = driver.xp.asarray(case.X[None]), driver.xp.asarray(case.Y[None])
        out = new_solution(driver, (1,), X.shape[-1], k, options)
        arrays = Arrays(Problem(X, Y, None, None), out, None, driver.xp.empty((1, 3), np.int64))
        Launches(driver, route.tuning(), Goal.FIT, arrays, options).run()
        yield f"{case.name} by {route}", driver.read(out.coef)[0], case.coef
        fast, residual, exact = driver.read(arrays.passes)[0]
        # How many refinements are needed may turn on a library's rounding.
        yield f"the passes of {case.name} by {route}", (fast, min(residual, 1), exact), case.passes


def _operations(driver: Driver) -> Iterator[tuple[str, Any, Any]]:
    def put(value: Any, dtype: Any = np.float64) -> Any:
        return driver.xp.asarray(np.array(value, dtype))

    def two_rows(mean: int) -> TripleSums:
        """The responses `mean` - 1 and `mean` + 1, with no columns."""
        zeros = put([[0, 0], [0, 0]])
        sums = put([[2, 0], [2, 2]]), zeros, put([0, mean]), put([1, 1]), put(1), put(2, np.int64)
        return TripleSums(Sums._make(sums), zeros, put([0, 0]))

    merged: Any = results.merge(driver, two_rows(2), two_rows(6))
    hi, _, shift, scale, row_scale, nobs = map(driver.read, merged.sums)
    with np.errstate(all="ignore"):
        moments = shift[1] / scale[1], hi[1, 1] / (scale[1] * row_scale) ** 2, nobs
    yield "the mean, squares and count of 1, 3, 5 and 7", moments, (4, 20, 4)

    fit = Solution._make([None] * len(Solution._fields))._replace(
        coef=put([[0], [0]]),
        status=put([0], np.int32),
        aliased=put([0, 0], np.bool_),
        nobs=put(11, np.int64),
        origin=put([0]),
        root=put([[1, 0], [3, 4]]),
        intercept_root=put([5, 12]),
        residual=put([6]),
    )
    yield "two standard errors", driver.read(results.standard_errors(driver, fit)), [[26], [10]]


def _in_floats(plain: _Case) -> _Case:
    """Integers whose products a float cannot hold, refined to the digits of a double."""
    X, Y = (np.float32(4099) * a.astype(np.float32) for a in (plain.X, plain.Y))
    coef = np.vstack([4099 * plain.coef[:1], plain.coef[1:]])
    return _Case("a float32 fit", X, Y, coef, [1, 1, 0], Detail.COEF)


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
