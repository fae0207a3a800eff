"""A ridge path for more columns than rows: β = Xᵀα, with α = V(Λ + r)⁻¹Vᵀy for XXᵀ = VΛVᵀ.

An error E in XXᵀ moves β by Xᵀ(XXᵀ + r)⁻¹Eα, which is at most ‖E‖‖α‖ / √(λ + r) for the least
eigenvalue λ. The promise for such a design bounds just that norm.
"""

from __future__ import annotations

from gramfit._core.records import Array, Detail, Options, Problem, Solution, Status
from gramfit._core.reuse.products import blockwise
from gramfit._core.reuse.tikhonov import unanchored_sums
from gramfit._core.seam import Backend


def suits(backend: Backend, problem: Problem, options: Options) -> bool:
    """It gives only the coefficients, of an unweighted fit with no intercept."""
    plain = options.detail == Detail.COEF and not options.intercept and problem.weights is None
    return plain and options.dtype == backend.xp.float64


def fit(backend: Backend, inputs: tuple[Problem, Array], options: Options) -> Solution:
    """With leading axes `(fits, L)`. The fits that are not OK must be made another way."""
    xp, limits, ((X, Y, _, _), ridges) = backend.xp, options.limits, inputs
    (fits, n, p), L, k = X.shape, ridges.shape[-1], Y.shape[-1]
    sums = unanchored_sums(backend, Problem(X.mT, X.mT[..., :1], None, None), options)
    unit = sums.scale[:, 1 : n + 1, None] * sums.row_scale[:, None, None]
    K = sums.hi[:, 1 : n + 1, 1 : n + 1] / unit / unit.mT
    finite = xp.all(xp.isfinite(K), axis=(-2, -1), keepdims=True)
    values, V = xp.linalg.eigh(xp.where(finite, K, xp.zeros_like(K)))
    along = V.mT @ xp.astype(Y, options.dtype, copy=False)
    along = along[:, :, None, :] / (values[..., None] + ridges[:, None, :])[..., None]
    alpha = V @ xp.reshape(along, (fits, n, L * k))
    coef = blockwise(backend, xp.astype(X, options.dtype, copy=False), alpha)
    coef = xp.moveaxis(xp.reshape(coef, (fits, p, L, k)), 1, 2)

    # The noise of the sums, then of the decomposition, and then of the product with X.
    squares = xp.linalg.diagonal(K)
    top, least = values[:, -1:] + ridges, values[:, :1] + ridges
    moved = limits.fast_noise * (2 * xp.linalg.vector_norm(squares, axis=-1, keepdims=True) + top)
    product = limits.fast_noise * xp.sqrt(xp.sum(squares, axis=-1, keepdims=True))
    length, size = (xp.linalg.vector_norm(a, axis=i) for a, i in ((along, 1), (coef, 2)))
    error = (moved / xp.sqrt(least) + product)[..., None] * length
    smallest = limits.smallest_square
    sound = finite[..., 0] & (moved <= limits.contraction * least) & (least >= smallest)
    sound = sound & (ridges > 0)  # without one the rank is short, and the fit must say so
    held = (length >= smallest**0.5) & (size + 1 / size <= limits.largest_coef**0.25)
    good = sound[..., None] & held & (error <= limits.relative * size)
    nobs = xp.broadcast_to(xp.full_like(sums.nobs, n)[:, None], (fits, L))
    origin = xp.zeros((fits, L, p), dtype=options.dtype, device=backend.device(X))
    status = int(Status.ILL_CONDITIONED) * xp.astype(~good, xp.int32)
    fields = coef, status, origin != 0, nobs, origin, xp.zeros_like(size)
    return Solution(*fields, None, None, None, None, None, None)
