"""Tails of F and of Student's t, by quadrature on the arrays' own device unless SciPy is at hand.

With a and b half the residual and the model degrees of freedom, z = log F has the density e^h, up
to a factor, where

    h(z) = b z - (a + b) log(1 + b (e^z - 1) / (a + b)).

That is concave, peaks at h(0) = 0, and has a width of √(1/a + 1/b). So one fixed rule integrates
it outward from any point: there is no series to converge, and no gamma function to cancel when
the rows are millions. t² is F with one model degree of freedom.
"""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Any, NamedTuple

from gramfit._core.records import Array
from gramfit._core.seam import Backend

# The trapezoid rule in τ for a distance of exp(τ - e^-τ) decay lengths: from 1e-18 of one to 100.
_STEP = 0.075
_TAUS = [_STEP * i - 3.65 for i in range(112)]
_DISTANCES = [math.exp(tau - math.exp(-tau)) for tau in _TAUS]
_WEIGHTS = [_STEP * d * (1 + math.exp(-tau)) for d, tau in zip(_DISTANCES, _TAUS, strict=True)]
_FAR = 60.0  # past this z, the 1s beside e^z are lost to rounding
_NEWTON_STEPS = 6


def two_sided_p(backend: Backend, t: Array, df: Array) -> Array:
    """P(|T| > |t|) under Student's distribution."""
    if backend.special() is None:
        return backend.stage(_t_tail, (t, df), None)
    return backend.xp.astype(2 * backend.special().stdtr(df, -abs(t)), t.dtype)


def f_tail(backend: Backend, f: Array, df_model: Array, df: Array) -> Array:
    """P(F > f)."""
    if backend.special() is None:
        return backend.stage(_f_tail, (f, df_model, df), 1)
    return backend.xp.astype(backend.special().fdtrc(df_model, df, f), f.dtype)


def t_quantile(backend: Backend, df: Array, tail: float, like: Array) -> Array:
    """The value that T exceeds with probability `tail`, which is below a half."""
    df = backend.xp.astype(df, like.dtype)
    if backend.special() is None:
        return backend.stage(_t_quantile, df, float(tail))
    return backend.xp.astype(-backend.special().stdtrit(df, tail), like.dtype)


class _LogF(NamedTuple):
    """The distribution of z."""

    backend: Backend
    a: Array
    b: Array

    def height(self, z: Array) -> Array:
        # Swapping a and b mirrors h. With b the smaller, its terms cancel least.
        xp = self.backend.xp
        a, b = xp.maximum(self.a, self.b), xp.minimum(self.a, self.b)
        z = xp.where(self.b > self.a, -z, z)
        near = xp.minimum(z, xp.full_like(z, _FAR))
        return b * near - (a + b) * xp.log1p(b / (a + b) * xp.expm1(near)) - a * (z - near)

    def beyond(self, z: Array, sign: Array) -> Array:
        """The log of the integral of e^h from z, which way `sign` says: away from the peak."""
        backend, xp, a, b = self.backend, self.backend.xp, self.a, self.b
        start = backend.hold(z)
        growth = xp.expm1(xp.minimum(start, xp.full_like(start, _FAR)))
        slope = a * xp.abs(growth / (1 + a / b + growth))
        length, top = 1 / (slope + 1 / xp.sqrt(1 / a + 1 / b)), self.height(start)
        device, nodes = backend.device(z), self._replace(a=a[None, ...], b=b[None, ...])
        # All the nodes at once, or four at a time where that would take much memory.
        turns = 1 if math.prod(top.shape) * len(_TAUS) <= backend.chunk else len(_TAUS) // 4
        rule = xp.asarray([_DISTANCES, _WEIGHTS], dtype=z.dtype, device=device)
        rule = xp.reshape(rule, (2, turns, -1) + (1,) * top.ndim)

        def add(i: Any, total: Array) -> Array:
            points = z[None, ...] + (sign * length)[None, ...] * rule[0, i, ...]
            density = xp.exp(nodes.height(points) - top[None, ...])
            return total + xp.sum(density * rule[1, i, ...], axis=0)

        total = xp.zeros_like(top)
        total = add(0, total) if turns == 1 else backend.loop(turns, add, total)
        return top + xp.log(total * length)

    def log_tail(self, z: Array) -> tuple[Array, Array]:
        """The logs of the chance of exceeding z, and of the whole integral of e^h."""
        xp = self.backend.xp
        zero, one = xp.zeros_like(z), xp.ones_like(z)
        starts, signs = xp.stack([z, zero, zero]), xp.stack([xp.where(z < 0, -one, one), one, -one])
        parts = self._replace(a=self.a[None, ...], b=self.b[None, ...]).beyond(starts, signs)
        whole = xp.logaddexp(parts[1, ...], parts[2, ...])
        share = parts[0, ...] - whole
        return xp.where(z < 0, xp.log1p(-xp.exp(share)), share), whole


def _t_tail(backend: Backend, inputs: tuple[Array, Array], _: None) -> Array:
    xp, (t, df) = backend.xp, inputs
    return _f_tail(backend, (xp.abs(t), xp.ones_like(df), df), 2)


def _f_tail(backend: Backend, inputs: tuple[Array, Array, Array], power: int) -> Array:
    """P(F > x ** power). Values with no finite logarithm are set aside, for the gradient's sake."""
    xp, x = backend.xp, inputs[0]
    df_model, df = (xp.astype(d, x.dtype) for d in inputs[1:])
    defined = (df_model > 0) & (df > 0)
    a, b = (xp.where(defined, d, xp.ones_like(d)) / 2 for d in (df, df_model))
    inside = defined & (x > 0) & xp.isfinite(x)
    z = power * xp.log(xp.where(inside, x, xp.ones_like(x)))
    tail, _ = _LogF(backend, a, b).log_tail(z)
    p = xp.where(inside, xp.exp(tail), xp.astype(x == 0, x.dtype))
    return xp.where(defined & ~xp.isnan(x), p, xp.full_like(p, xp.nan))


def _t_quantile(backend: Backend, df: Array, chance: float) -> Array:
    """Newton's method on the log of the tail, which is concave in z, from the normal quantile."""
    xp, p, normal = backend.xp, 2 * chance, NormalDist().inv_cdf(chance)
    a = xp.where(df > 0, df, xp.ones_like(df)) / 2
    shape = _LogF(backend, a, xp.full_like(a, 0.5))

    def step(_: Any, z: Array) -> Array:
        tail, whole = shape.log_tail(z)
        return z + (tail - math.log(p)) * xp.exp(tail + whole - shape.height(z))

    # log(1 + t²/df) is about normal² / df.
    spread = normal**2 / (2 * a - 0.5)
    start = xp.log(2 * a) + spread + xp.log(-xp.expm1(-spread))
    t = xp.exp(backend.loop(_NEWTON_STEPS, step, start) / 2)
    return xp.where(df > 0, t, xp.full_like(t, xp.nan))
