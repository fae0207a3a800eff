"""Functions that depend on a whole column: `poly`, `scale`, `mean` and their kin.

Each is a generator. It yields a function that summarises one chunk's known values, is sent the
list of summaries after a pass over the data, and at last returns a picklable function of the
rows alone. So a stream and a whole table give one model, and predictions reuse what was learned.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gramfit._core.stored import stored
from gramfit._formula.values import Floats, Matrix

T = TypeVar("T")
Passes = Generator[Callable[[Floats], Any], list[Any], T]
Learner = Passes[Callable[[Floats], Any]]

MAX_HELD = 20_000_000  # values kept for quantiles: 160 MB


@stored
def _constant(value: Any, x: Floats) -> Any:
    return value


def _moments() -> Passes[tuple[int, float, float]]:
    """Count, mean and the norm about the mean, merged as in Chan's update."""

    def summarise(x: Floats) -> tuple[int, float, float]:
        mean = float(x.mean())
        largest = float(np.abs(x - mean).max()) or 1.0
        return x.size, mean, largest * math.sqrt(np.square((x - mean) / largest).sum())

    parts = yield summarise
    count, origin = sum(n for n, _, _ in parts), parts[0][1]
    mean = origin + math.fsum(n * (m - origin) for n, m, _ in parts) / count
    norms = (math.hypot(norm, math.sqrt(n) * (m - mean)) for n, m, norm in parts)
    return count, mean, math.hypot(*norms)


def _mean() -> Learner:
    _, mean, _ = yield from _moments()
    return partial(_constant, mean)


def _spread(power: int) -> Learner:
    count, _, norm = yield from _moments()
    return partial(_constant, (norm / math.sqrt(max(count - 1, 1))) ** power)


def _reduced(reduction: Callable[[Any], Any]) -> Learner:
    return partial(_constant, float(reduction((yield reduction))))


def quantiles(probabilities: Any, keep: Callable[[Floats], Floats] = np.asarray) -> Passes[Floats]:
    held = 0

    def hold(x: Floats) -> Floats:
        nonlocal held
        if held > MAX_HELD:
            raise ValueError(f"a stream's quantiles stop at {MAX_HELD:,} rows; give the numbers")
        held += x.size
        return keep(x)

    values = np.concatenate((yield hold))
    return np.asarray(np.quantile(values, probabilities, overwrite_input=True))


def _quantile(probs: Any = (0, 0.25, 0.5, 0.75, 1)) -> Learner:
    return partial(_constant, (yield from quantiles(probs)).tolist())


@stored
def _standardise(centre: float, spread: float, x: Floats) -> Floats:
    return (x - centre) / spread


def _scale(center: Any = True, scale: Any = True) -> Learner:
    count, mean, norm = yield from _moments()
    centre = mean if center is True else float(center)
    about_centre = math.hypot(norm, math.sqrt(count) * (mean - centre))
    spread = about_centre / math.sqrt(max(count - 1, 1)) if scale is True else float(scale or 1)
    # A constant column stays constant, and is aliased; R would make it NaN and drop every row.
    return partial(_standardise, centre, spread or 1.0)


@stored
def _powers(degree: int, x: Floats) -> Matrix:
    return Matrix.numbered(x[:, None] ** np.arange(1.0, degree + 1))


def _recurrence(t: Floats, alphas: list[float], norms: list[float]) -> list[Floats]:
    """q₀, q₁, ... from norms[k+1]·qₖ₊₁ = (t − alphas[k])·qₖ − norms[k]·qₖ₋₁.

    The last is left unscaled while its norm is still unknown.
    """
    q = [np.zeros_like(t), np.full_like(t, 1 / norms[0])]
    for k, alpha in enumerate(alphas):
        raw = (t - alpha) * q[-1] - norms[k] * q[-2]
        q.append(raw / norms[k + 1] if k + 1 < len(norms) else raw)
    return q[1:]


@stored
def _orthogonal(
    centre: float, width: float, alphas: list[float], norms: list[float], x: Floats
) -> Matrix:
    return Matrix.numbered(np.array(_recurrence((x - centre) / width, alphas, norms)[1:]).T)


def _poly(degree: Any = 1, *more: Any, raw: Any = False) -> Learner:
    """R's orthonormal polynomials, by Stieltjes' procedure: one pass for each degree."""
    if more or not isinstance(degree, float | int) or degree < 1 or degree % 1:
        raise ValueError("poly takes one variable and a degree of 1, 2, ...")
    if degree > 100:
        raise ValueError("the degree can be at most 100")
    degree = int(degree)
    if raw:
        return partial(_powers, degree)
    parts = yield lambda x: (x.size, x.min(), x.max(), np.unique(x)[: degree + 1].copy(), x.sum())
    counts, lows, highs, distinct, sums = zip(*parts, strict=True)
    if np.unique(np.concatenate(distinct)).size <= degree:
        raise ValueError("the degree must be less than the number of distinct values")
    centre, width = math.fsum(sums) / sum(counts), float(max(highs) - min(lows))
    alphas: list[float] = []
    norms = [math.sqrt(sum(counts))]

    def summarise(x: Floats) -> tuple[float, float]:
        t = (x - centre) / width
        squares = np.square(_recurrence(t, alphas, norms)[-1])
        return squares.sum(), (t * squares).sum()

    for k in range(degree + 1):
        square, moment = map(math.fsum, zip(*(yield summarise), strict=True))
        if k:
            norms.append(math.sqrt(square))
        alphas.append(moment / square)
    return partial(_orthogonal, centre, width, alphas[:degree], norms)


LEARNERS: dict[str, Callable[..., Learner]] = {
    "poly": _poly,
    "scale": _scale,
    "center": partial(_scale, True, False),
    "mean": _mean,
    "sd": partial(_spread, 1),
    "var": partial(_spread, 2),
    "min": partial(_reduced, np.min),
    "max": partial(_reduced, np.max),
    "sum": partial(_reduced, np.sum),
    "median": partial(_quantile, 0.5),
    "quantile": _quantile,
}
LEARNERS |= {f"np.{name}": LEARNERS[name] for name in ("mean", "min", "max", "sum", "median")}
