"""A contest is one of gramfit's calls beside the peer that does the same job, with its target.

Workloads set many solvers to one fit. Contests are for the jobs that each need a peer of their own.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bench.backends import Backend, Call
from bench.problems import Array, Sizes

Calls = Mapping[str, Call]  # by case; gramfit's, "gf", comes first
Make = Callable[[Sizes, Backend], Calls]


@dataclass(frozen=True)
class Contest:
    name: str
    suites: tuple[str, ...]
    make: Make
    meaning: str  # the job, and the peer
    bound: float | None  # the least speed over the case "peer"
    backend: str = "numpy"
    same_answer: bool = True  # whether the calls return the same numbers, to be compared
    effort: float = 1.0
    facts: Mapping[str, Any] = field(default_factory=dict)  # copied to each row


def contest(
    contests: list[Contest], suite: str, name: str, meaning: str, bound: float, **options: Any
) -> Callable[[Make], Make]:
    """A decorator that adds its function to `contests`."""

    def add(make: Make) -> Make:
        contests.append(Contest(name, (suite,), make, meaning, bound, **options))
        return make

    return add


def one_liner(xp: Any, X: Any, y: Any) -> Any:
    """The normal equations as people write them: stacked, complex, or by the rows if n < p."""
    is_complex = "complex" in str(X.dtype)
    Xh, stacked = (X.conj() if is_complex else X).mT, X.ndim > 2 and y.ndim < X.ndim
    Y = y[..., None] if stacked else y
    wide = X.shape[-2] < X.shape[-1]
    coef = Xh @ xp.linalg.solve(X @ Xh, Y) if wide else xp.linalg.solve(Xh @ X, Xh @ Y)
    return coef[..., 0] if stacked else coef


def sample(*shape: int, k: int | None = None, dtype: Any = np.float64) -> tuple[Array, Array]:
    """Normal X of this shape, and y with `k` responses if that is given."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        if np.dtype(dtype).kind == "c":
            return rng.standard_normal((*shape, 2)).view(np.complex128)[..., 0].astype(dtype)
        return rng.standard_normal(shape, dtype)

    X = normal(*shape)
    Y = X @ (1 + normal(shape[-1], k or 1) / 4) + normal(*shape[:-1], k or 1)
    return X, Y if k else Y[..., 0].copy()


def agreement(got: Array, want: Array) -> float:
    """The digits to which two answers agree, by their norms, passing over `want`'s NaN."""
    known = np.isfinite(want)
    gap = np.linalg.norm(got[known] - want[known]) / np.linalg.norm(want[known])
    return float(np.clip(-np.log10(max(np.nan_to_num(gap, nan=1), 1e-15)), 0, 15))
