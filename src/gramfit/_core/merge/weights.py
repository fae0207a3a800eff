"""How uneven a stream's weights are, which its sums do not show: see `Limits.uneven_weights`."""

from __future__ import annotations

import math
from typing import NamedTuple

from gramfit._core.records import Limits, Options, Problem
from gramfit._core.seam import Backend
from gramfit._core.solve.passes import weight_totals
from gramfit._core.stored import stored


@stored
class WeightTotals(NamedTuple):
    """The sums of 1, w and 1/w over the positive weights of all the fits. Zeros tell nothing."""

    rows: float = 0.0
    weight: float = 0.0
    reciprocals: float = 0.0

    @classmethod
    def of(cls, backend: Backend, problem: Problem, options: Options) -> WeightTotals:
        if problem.weights is None:
            return cls(*[float(math.prod(problem.X.shape[:-1]))] * 3)
        if not backend.concrete(problem.weights) or 0 in problem.weights.shape:
            return cls()
        with backend.scope():
            weights = backend.xp.reshape(backend.hold(problem.weights), (1, -1))
            return cls(*backend.to_host(backend.stage(weight_totals, weights, options))[0].tolist())

    def plus(self, other: WeightTotals) -> WeightTotals:
        return WeightTotals(*(a + b for a, b in zip(self, other, strict=True)))

    def times(self, factor: float) -> WeightTotals:
        return WeightTotals(self.rows, self.weight * factor, self.reciprocals / factor)

    def adapted(self, limits: Limits) -> Limits:
        """`limits` for a fit to rows of these weights."""
        uneven = self.weight * self.reciprocals > limits.uneven_weights * self.rows**2
        return limits._replace(alias_raw=0.0) if uneven else limits


def for_weights(backend: Backend, problem: Problem, options: Options) -> Options:
    """`options` for fits that are solved from sums of some of these rows."""
    return options._replace(
        limits=WeightTotals.of(backend, problem, options).adapted(options.limits)
    )
