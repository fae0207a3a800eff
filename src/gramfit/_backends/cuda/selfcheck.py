"""Before kernels are first trusted on a device, they fit small integers beside NumPy.

A faulty compiler or driver, or a card that nobody has tried, would otherwise go unseen: the error
bounds assume that the arithmetic is sound.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit._backends.cuda.card import Card
from gramfit._backends.cuda.job import NOT_OK, WANTS_MORE, Goal, Job, Request, View
from gramfit._backends.cuda.plan import Stage
from gramfit._backends.cuda.variants import KINDS, WIDEST
from gramfit._core.solve import tolerances

_LIMITS = tolerances.limits(64, 64, 64)._replace(absolute=tolerances.SELF_CHECK)
_NAMES = {kind: name for name, kind in reversed(KINDS.items())}


def passes(card: Card, job: Job, stages: Sequence[Stage]) -> bool:
    """Whether the kernels of these stages can be used. The first time, they are compiled."""
    needed = sorted({Stage.FIRST, *stages})
    return card.trusts(job.launches(needed), lambda: _verify(card, job, needed))


def require(name: str, got: Any, wanted: Any) -> None:
    if not np.allclose(got, wanted, rtol=tolerances.SELF_CHECK, atol=tolerances.SELF_CHECK):
        shown = (np.array2string(np.ravel(a), threshold=8) for a in (got, wanted))
        raise RuntimeError("on known data, {} came out as {}, not {}".format(name, *shown))


def unwritten(shape: Sequence[int], dtype: Any) -> Any:
    """NaN or -1, so that a kernel which does nothing is caught."""
    array = np.empty(shape, dtype)
    as_bytes(array)[...] = 0xFF
    return array


def as_bytes(array: Any) -> Any:
    return array.ravel("K").view(np.uint8)


def _verify(card: Card, job: Job, stages: list[Stage]) -> None:
    """A later pass must not hide an earlier one's fault, so the passes are counted too."""
    trial, goal = _Trial(card, job), job.request.goal
    general = Stage.GENERAL in stages or not (job.route.whole or job.route.sums)
    if goal is Goal.SUM:
        (hi, _, shift, *_), _ = trial.run(stages)
        return require("the sums", hi, trial.sums(shift))
    refines = goal is Goal.FIT and (general or job.route.whole or Stage.REFINE in stages)
    for polish in (False, True)[: 1 + bool(refines)]:
        (coef, *_, counts), flags = trial.run(stages, polish)
        finished = 2 if general else 1
        require("the coefficients", coef[:finished], trial.coef()[:finished])
        if goal is Goal.FIT and not job.route.general["single"]:
            require("the fast, residual and exact passes", counts[0], (1, polish, 0))
        if trial.X.shape[-1]:
            wanted = NOT_OK if general else WANTS_MORE
            require("the flags", flags & wanted, wanted)


class _Trial:
    """Two fits by a job's own kernels: a plain one, and one whose last column adds nothing."""

    def __init__(self, card: Card, job: Job) -> None:
        self.card, self.job, (_, _, p, k) = card, job, job.request.sizes
        # Two panels of X will do, with the last as it is; and two of Y.
        width = job.route.width or WIDEST
        p, k = min(p, width + 1 + (p - 1) % width), min(k, job.card.widest_triangle)
        n, rng = 2 * p + (150 if job.route.width else 530), np.random.default_rng(0)

        def drawn(kind: int, *shape: int) -> Any:
            lowest = 0 if _NAMES.get(kind, "u").startswith("u") else -2
            return rng.integers(lowest, 4, (2, n, *shape)).astype(float)

        X, Y, weights = job.request.shape.kinds
        self.X, self.Y = drawn(X, p), drawn(Y, k)
        self.weights = drawn(0) if weights else np.ones((2, n))
        self.X[1, :, -1:] = self.X[1, :, :1] * (p > 1)
        self.intercept = job.request.options.intercept

    def sums(self, shift: Any) -> Any:
        Z = np.concatenate([np.ones_like(self.Y[..., :1]), self.X, self.Y], -1) - shift[:, None]
        weighted = Z * self.weights[..., None]
        squares = (weighted * Z).sum(axis=1, keepdims=True)
        return np.concatenate([weighted[..., : 1 + self.X.shape[-1]].mT @ Z, squares], 1)

    def coef(self) -> Any:
        q, first = 1 + self.X.shape[-1], 1 - self.intercept
        sums = self.sums(np.zeros((2, 1)))
        coef = np.zeros((2, q, self.Y.shape[-1]))
        for fit, end in enumerate((q, max(1, q - 1))):
            A, b = sums[fit, first:end, first:end], sums[fit, first:end, q:]
            coef[fit, first:end] = np.linalg.solve(A, b)
        return coef[:, first:]

    def run(self, stages: list[Stage], polish: bool = False) -> tuple[list[Any], int]:
        """The results, and the flags."""
        (goal, _, like, options), (_, n, p) = self.job.request[:4], self.X.shape
        given, views = [], []
        for values, view in zip((self.X, self.Y, self.weights), like[:3], strict=True):
            if view:
                given.append(_stored(values, _NAMES[view.kind]))
            if view and values is self.X and self.job.request.shape.by_columns:
                given[-1] = np.ascontiguousarray(given[-1].mT).mT
            views.append(view and View.of(given[-1].strides, _NAMES[view.kind]))
        limits = _LIMITS._replace(polish_cells=np.inf if polish else 0)
        sizes = 2, 0 if goal is Goal.SOLVE else n, p, self.Y.shape[-1]
        request = Request(goal, sizes, (*views, None), options._replace(limits=limits), False, True)
        job = Job(self.card.hardware._replace(least_rows=64), request, self.job.route)
        if goal is Goal.SOLVE:
            hi = self.sums(np.zeros((2, 1)))
            counts = np.full(2, n, np.int64)
            given = [hi, 0 * hi, 0 * hi[:, 0], 1 + 0 * hi[:, 0], np.ones(2), counts]
        fields = request.sums() if goal is Goal.SUM else request.solution()
        results = [unwritten((2, *shape), dtype) for shape, dtype in filter(None, fields)]
        results.append(unwritten((2, 3), np.int64))
        arrays = list(map(as_bytes, [*given, *results, unwritten([job.scratch], np.uint8)]))
        self.card.load(launches := job.launches(stages, to_the_end=True))
        return results, self.card.driver.rehearse(self.card.number, job.program(launches), arrays)


def _stored(values: Any, dtype: str) -> Any:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    if dtype == "bfloat16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)
