"""Contests inside JAX's and torch's transformations, against the same library's one-liner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import gramfit as gf
from bench import problems
from bench.backends import Backend, Call
from bench.contests import Calls, Contest, contest, one_liner, sample
from bench.problems import Array, Sizes

CONTESTS: list[Contest] = []
_contest = partial(contest, CONTESTS, "gradients")


def _gradient(backend: Backend, fit: Callable[[Any, Any], Any], X: Array, y: Array) -> Call:
    """That of the coefficients' sum of squares, with respect to X."""
    X, y = backend.put(X), backend.put(y)

    def loss(X: Any, y: Any) -> Any:
        return (fit(X, y) ** 2).sum()

    if backend.name == "torch":
        leaf: Any = X
        leaf.requires_grad_()
        return lambda: backend.xp.autograd.grad(loss(leaf, y), leaf)[0]
    import jax

    return backend.stage(jax.grad(loss), X, y)


@_contest("scan", "`solve` on the line, 100 times inside `scan`; the one-liner", 1, backend="jax")
def _scan(sizes: Sizes, backend: Backend) -> Calls:
    import jax

    line = problems.line()
    X, ys = backend.put(line.design), backend.put(line.y + np.arange(100.0)[:, None])

    def scanned(fit: Callable[[Any, Any], Any]) -> Call:
        def step(X: Any, y: Any) -> tuple[Any, Any]:
            coef = fit(X, y)
            return X.at[0, 1].add(1e-9 * coef[0]), coef  # so that XᵀX cannot leave the loop

        return backend.stage(lambda X, ys: jax.lax.scan(step, X, ys)[1], X, ys)

    return {"gf": scanned(gf.solve), "peer": scanned(partial(one_liner, backend.xp))}


@_contest(
    "backward", "`solve` on the line, forward and backward; the one-liner", 0.5, backend="torch"
)
def _backward(sizes: Sizes, backend: Backend) -> Calls:
    line, solve = problems.line(), backend.xp.linalg.solve
    fits: dict[str, Any] = {"gf": gf.solve, "peer": lambda X, y: solve(X.T @ X, X.T @ y)}
    return {case: _gradient(backend, fit, line.design, line.y) for case, fit in fits.items()}


def _ridge_head(sizes: Sizes, backend: Backend) -> Calls:
    xp, (X, Y) = backend.xp, sample(4, 25, 512, k=5, dtype=np.float32)
    identity = backend.put(np.eye(25, dtype=np.float32))
    fits: dict[str, Any] = {
        "gf": partial(gf.solve, ridge=1.0),
        "peer": lambda X, Y: X.mT @ xp.linalg.solve(X @ X.mT + identity, Y),
    }
    return {case: _gradient(backend, fit, X, Y) for case, fit in fits.items()}


for _library in ("jax32", "torch"):
    _meaning = (
        "The gradient of a float32 ridge head, 4 × 25 × 512 with 5 responses; the dual form's"
    )
    _contest(f"ridge-head-{_library}", _meaning, 1 / 3, backend=_library)(_ridge_head)
