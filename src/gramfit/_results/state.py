"""`State`: all that a fit knows, which its statistics, reports and plots share."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from gramfit._backends import NUMPY, backend_of
from gramfit._backends.named import host
from gramfit._core.records import Array, Limits, Solution, Windows
from gramfit._core.seam import Backend, each
from gramfit._core.solve import tolerances
from gramfit._core.stats import inference, tails, wald
from gramfit._core.stats.inference import Absorbed, Penalty
from gramfit._core.stored import stored
from gramfit._inputs.arrays import as_floats


@stored
class Layout(Enum):
    """How a solution's axes map to the caller's."""

    ONE = 0  # y had no responses axis
    SHARED = 1  # the responses share one design
    SEPARATE = 2  # each response is its own fit, along the last batch axis


@stored
class State(NamedTuple):
    """A solution, and how to show it. Its fields are `Fit`'s arguments."""

    solution: Solution
    layout: Layout
    bits: int  # the width of the floats that the caller gets
    groups: Any = None  # the keys of a grouped fit
    columns: tuple[str, ...] | None = None  # the names of X's columns
    responses: tuple[str, ...] | None = None
    absorbed: Absorbed | None = None
    effects: Any = None  # the absorbed effects themselves
    # What was added to XᵀWX. Statistics that refine the fit must solve the same problem.
    ridge: Array | float | None = None  # with the first few of the solution's leading axes
    penalty: Array | None = None  # (p,) diagonal, or (p, p)
    windows: Windows | None = None  # those of a rolling fit

    @property
    def backend(self) -> Backend:
        return backend_of(self.solution.coef)

    @property
    def has_responses(self) -> bool:
        return self.layout is not Layout.ONE

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one value for each fit and response, as the caller sees it."""
        shape = tuple(self.solution.status.shape)
        return shape if self.layout is Layout.SHARED else shape[:-1]

    @property
    def within(self) -> Solution:
        """The solution as a fit to the `nobs - absorbed.rank` contrasts that the effects leave."""
        if self.absorbed is None:
            return self.solution
        return self.solution._replace(nobs=self.solution.nobs - self.absorbed.rank)

    def require_room_for_covariance(self) -> None:
        shape = self.solution.coef.shape
        self.backend.require_room(
            16 * math.prod(shape) * shape[-2],
            "a covariance for every fit and response",
            "use stderr or test, which build none, or fit fewer at a time",
            self.solution.coef,
        )

    def limits(self, design_bits: int = 64) -> Limits:
        work = self.backend.xp.finfo(self.solution.coef.dtype).bits
        return tolerances.limits(min(design_bits, self.bits), self.bits, work)

    def penalties(self) -> Penalty:
        """`ridge` and `penalty` in the solution's library, with its leading axes."""
        backend, origin = self.backend, self.solution.origin
        xp, shape = backend.xp, tuple(origin.shape)

        def moved(value: Any) -> Array:
            return xp.astype(as_floats(backend, origin, value, "the penalty"), origin.dtype)

        diagonal = matrix = None
        if self.ridge is not None:
            ridge = moved(self.ridge)
            diagonal = xp.broadcast_to(ridge[(..., *[None] * (len(shape) - ridge.ndim))], shape)
        if self.penalty is not None and self.penalty.ndim == 1:
            own = xp.broadcast_to(moved(self.penalty), shape)
            diagonal = own if diagonal is None else diagonal + own
        elif self.penalty is not None:
            matrix = xp.broadcast_to(moved(self.penalty), (*shape, shape[-1]))
        return Penalty(diagonal, matrix)

    def on_host(self) -> State:
        if self.backend is NUMPY:
            return self
        solution, ridge, penalty = each(host, (self.solution, self.ridge, self.penalty))
        return self._replace(solution=solution, ridge=ridge, penalty=penalty)

    def shown(self, values: Array, axes: int = 0) -> Array:
        """`(..., *axes, k)` values in the caller's layout and dtype."""
        xp = self.backend.xp
        if self.bits == 32 and values.dtype == xp.float64:
            values = xp.astype(values, xp.float32)
        if self.layout is not Layout.SHARED:
            values = values[..., 0]
        if self.layout is Layout.SEPARATE:
            values = xp.moveaxis(values, -1 - axes, -1)
        return values[()] if values.ndim == 0 else values

    def each_response(self, values: Array) -> Array:
        """`(...)` values, shown once for each response."""
        status = self.solution.status
        return self.shown(self.backend.xp.broadcast_to(values[..., None], status.shape) + 0)

    def coef(self) -> Array:
        solution = self.solution
        xp = self.backend.xp
        return self.shown(xp.where(solution.aliased[..., None], xp.nan, solution.coef), 1)

    def statistic(self, function: Callable[[Any, Solution], Array], axes: int = 0) -> Array:
        """`function(xp, within)`, shown. It is compiled whole, so define it in a module."""
        return self._staged(function, (self.within,), axes)

    def overall(self, function: Callable[[Any, Solution, Absorbed | None], Array]) -> Array:
        """Likewise for a statistic of the whole model, absorbed effects included."""
        return self._staged(function, (self.solution, self.absorbed), 0)

    def _staged(self, function: Callable[..., Array], inputs: tuple[Any, ...], axes: int) -> Array:
        backend = self.backend
        with backend.scope():
            return self.shown(backend.stage(_applied, inputs, function), axes)

    def f_test(self, *, tail: bool = False) -> Array:
        """F for the slopes, or its p-value."""
        backend, function = self.backend, wald.f_pvalue if tail else wald.fvalue
        with backend.scope():
            return self.shown(
                backend.stage(function, (self.within, self.penalties()), self.limits())
            )

    def interval(self, centre: Array, errors: Array, df: Array | None, level: float) -> Array:
        """Student's intervals for `(..., m, k)` values, with a last axis of (lower, upper)."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level}")
        backend = self.backend
        df = inference.df_resid(backend.xp, self.within) if df is None else df
        t = tails.t_quantile(backend, df, (1 - level) / 2, self.solution.coef)
        half = backend.xp.broadcast_to(t[..., None, :], errors.shape) * errors
        ends = [self.shown(centre + sign * half, 1) for sign in (-1, 1)]
        return backend.xp.stack(ends, axis=-1)


def _applied(backend: Backend, inputs: tuple[Any, ...], function: Callable[..., Array]) -> Array:
    return backend.statistic(function, *inputs)
