"""Rows that are shown to a finished fit, converted and lined up with its solution's axes."""

from __future__ import annotations

from typing import Any

from gramfit._backends import backend_of
from gramfit._core.records import Array
from gramfit._core.seam import each
from gramfit._inputs.arrays import as_floats
from gramfit._results.state import Layout, State


def beside(state: State, X: Any) -> State:
    """A fit made in NumPy moves to X's library and device."""
    backend = backend_of(state.solution.coef, X)
    if backend is state.backend:
        return state

    def moved(field: Array) -> Array:
        if field.dtype.kind == "f":
            return as_floats(backend, X, field, "the fit")
        return backend.xp.asarray(field.copy(), device=backend.device(X))

    return state._replace(solution=each(moved, state.solution))


def design(state: State, X: Any) -> Array:
    """X as `(..., n, p)` in the working dtype."""
    X, p = _floats(state, X, "X"), state.solution.origin.shape[-1]
    shape = tuple(X.shape)
    if X.ndim == 1:
        X = X[:, None]
    if X.ndim == 0 or X.shape[-1] != p:
        raise ValueError(f"X has shape {shape}, but the fit has {p} columns; pass (..., n, {p})")
    return X[..., None, :, :] if state.layout is Layout.SEPARATE else X


def responses(state: State, y: Any, X: Array) -> Array:
    """y as `(..., n, k)`, to go with `design`."""
    y, n = _floats(state, y, "y"), X.shape[-2]
    tail = (n, state.shape[-1]) if state.has_responses else (n,)
    if tuple(y.shape[-len(tail) :]) != tail:
        raise ValueError(f"y has shape {tuple(y.shape)}, but it must end in {tail}")
    if state.layout is Layout.SHARED:
        return y
    return (y.mT if state.has_responses else y)[..., None]


def weights(state: State, given: Any, X: Array) -> Array:
    """Weights as `(..., n, 1)`, to go with `design`."""
    backend, n = state.backend, X.shape[-2]
    if given is None:
        return backend.xp.ones((n, 1), dtype=X.dtype, device=backend.device(X))
    w = _floats(state, given, "weights")
    if w.ndim == 0 or w.shape[-1] != n:
        raise ValueError(f"weights has shape {tuple(w.shape)}, but X has {n} rows")
    if backend.concrete(w) and bool(backend.xp.any(w < 0)):
        raise ValueError("weights has a negative value; pass numbers that are zero or more")
    return w[..., None, :, None] if state.layout is Layout.SEPARATE else w[..., None]


def _floats(state: State, value: Any, name: str) -> Array:
    like = state.solution.coef
    backend = backend_of(like, value)
    return backend.xp.astype(as_floats(backend, like, value, name), like.dtype, copy=False)
