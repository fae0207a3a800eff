"""`missing="drop"`: a row with NaN gets zero weight."""

from __future__ import annotations

from gramfit._core.records import Problem
from gramfit._core.seam import Backend


def drop_missing(backend: Backend, problem: Problem) -> tuple[Problem, bool]:
    """The problem with those weights, and whether its responses became separate fits.

    A NaN in one of several responses removes the row for that response only. Each then has its
    own XᵀX, so the responses move to a last batch axis.
    """
    xp = backend.xp
    X, Y, weights, ridge = problem
    absent = xp.isnan(Y)
    if weights is None:
        weights = xp.ones(X.shape[:-1], dtype=xp.float32, device=backend.device(X))
    lost = xp.isnan(weights) | xp.any(xp.isnan(X), axis=-1)
    k = Y.shape[-1]
    # Responses that all lack the same rows, or none, can go on sharing XᵀX.
    if k <= 1 or (backend.concrete(absent) and bool(xp.all(absent == absent[..., :1]))):
        lost = lost | xp.any(absent, axis=-1)
        if backend.concrete(lost) and not bool(xp.any(lost)):
            return problem, False
        return problem._replace(weights=xp.where(lost, xp.zeros_like(weights), weights)), False
    weights = weights[..., None, :]
    weights = xp.where(lost[..., None, :] | absent.mT, xp.zeros_like(weights), weights)
    batch = (*X.shape[:-2], k)
    X = xp.broadcast_to(X[..., None, :, :], (*batch, *X.shape[-2:]))
    ridge = None if ridge is None else xp.broadcast_to(ridge[..., None], batch)
    return Problem(X, Y.mT[..., None], weights, ridge), True
