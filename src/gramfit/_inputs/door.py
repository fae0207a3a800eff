"""A call's arguments at the door: checked, broadcast and normalised, once."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gramfit._backends import backend_of
from gramfit._core.records import Array, Detail, Options, Problem
from gramfit._core.seam import Backend
from gramfit._core.solve import tolerances
from gramfit._inputs.arrays import as_floats, is_complex, native


class Inputs(NamedTuple):
    """A checked call. X and Y may still be complex."""

    backend: Backend
    problem: Problem
    options: Options
    dtype: Any  # of the results: real, even if the data are complex
    one_response: bool  # y came without a responses axis


def prepare(
    X: Any,
    y: Any,
    weights: Any = None,
    ridge: Any = 0.0,
    *,
    intercept: bool,
    detail: Detail,
    allow_complex: bool = False,
) -> Inputs:
    """Convert and check the arguments that all entry points share."""
    check_intercept(intercept)
    backend = backend_of(X, y, weights, ridge)
    xp = backend.xp
    like = native(backend, X, y, weights, ridge)
    X, y = as_floats(backend, like, X, "X"), as_floats(backend, like, y, "y")
    if weights is not None:
        weights = as_floats(backend, like, weights, "weights")
        if is_complex(xp, weights):
            raise TypeError("weights are complex; pass real numbers, zero or more")
    if not allow_complex and (is_complex(xp, X) or is_complex(xp, y)):
        raise TypeError("complex data are supported by solve and lstsq only; pass real arrays")

    X, Y, weights, one_response = _shaped(xp, X, y, weights)
    work = backend.widest_float(X)
    design_bits, y_bits, work_bits = (xp.finfo(d).bits for d in (X.dtype, Y.dtype, work))
    result_bits = max(design_bits, y_bits)
    limits = tolerances.limits(design_bits, result_bits, work_bits)
    problem = Problem(X, Y, weights, checked_ridge(backend, ridge, X, X.shape[:-2], work))
    dtype = xp.float64 if result_bits == 64 else xp.float32
    return Inputs(
        backend, problem, Options(bool(intercept), detail, limits, work), dtype, one_response
    )


def checked_ridge(
    backend: Backend, ridge: Any, like: Array, batch: tuple[int, ...], dtype: Any
) -> Array | None:
    """The penalty of each fit, or None if there is none."""
    xp = backend.xp
    if isinstance(ridge, Real):
        if not 0 <= float(ridge) < math.inf:
            raise ValueError(f"ridge must be a finite number, zero or more, not {ridge}")
        if ridge == 0:
            return None
        return xp.full(batch, float(ridge), dtype=dtype, device=backend.device(like))
    if ridge is None or isinstance(ridge, str | complex):
        raise ValueError(f"ridge must be a finite number, zero or more, not {ridge!r}")
    ridge = xp.astype(as_floats(backend, like, ridge, "ridge"), dtype)
    if not _broadcasts(ridge.shape, batch):
        raise ValueError(
            f"ridge must be a number or one per fit, shape {tuple(batch)}, "
            f"not shape {tuple(ridge.shape)}"
        )
    valid = (ridge >= 0) & xp.isfinite(ridge)
    if backend.concrete(ridge) and not bool(xp.all(valid)):
        raise ValueError("ridge must hold finite numbers, zero or more")
    return xp.broadcast_to(xp.where(valid, ridge, xp.full_like(ridge, xp.nan)), batch)


def check_intercept(intercept: Any) -> None:
    if not isinstance(intercept, bool | np.bool_):
        raise ValueError(f"intercept must be True or False, not {intercept!r}")


def check_missing(missing: Any) -> None:
    if not isinstance(missing, str) or missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}')


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(a in (1, b) for a, b in pairs)


def _shaped(
    xp: Any, X: Array, y: Array, weights: Array | None
) -> tuple[Array, Array, Array | None, bool]:
    """X as `(..., n, p)`, Y as `(..., n, k)` and weights as `(..., n)`, over one batch shape."""
    given = f"X has shape {tuple(X.shape)} and y has shape {tuple(y.shape)}"
    if X.ndim == 1:
        X = X[:, None]
    if X.ndim == 0 or y.ndim not in (1, X.ndim - 1, X.ndim) or y.ndim == 0:
        raise ValueError(f"{given}; X must be (..., n, p), and y (..., n) or (..., n, k)")
    one_response = y.ndim < X.ndim
    Y = y[..., None] if one_response else y
    n = X.shape[-2]
    if Y.shape[-2] != n:
        raise ValueError(f"{given}; they need the same number of rows, not {n} and {Y.shape[-2]}")
    shapes = [X.shape[:-2], Y.shape[:-2]]
    if weights is not None:
        given += f", and weights has shape {tuple(weights.shape)}"
        if not 0 < weights.ndim < X.ndim or weights.shape[-1] != n:
            raise ValueError(f"{given}; weights needs one entry for each of the {n} rows")
        shapes.append(weights.shape[:-1])
    if X.ndim == 2:
        return X, Y, weights, one_response
    try:
        batch = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{given}; their leading axes do not broadcast") from None
    X, Y = (xp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in (X, Y))
    return X, Y, None if weights is None else xp.broadcast_to(weights, (*batch, n)), one_response
