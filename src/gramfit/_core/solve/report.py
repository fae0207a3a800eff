"""From an estimate in its scaling to a `Solution` in the data's units."""

from __future__ import annotations

from typing import Any

from gramfit._core.records import Array, Detail, Options, Solution, Status
from gramfit._core.solve.estimate import Design, Estimate, accurate, coefficients, finite
from gramfit._core.stats.inference import blank


def report(xp: Any, state: Estimate, options: Options) -> Solution:
    """Undo the scales, give each fit its status, and blank those that failed."""
    design = state.design
    shift, scale, row_scale = design.scaling
    q = design.penalty.shape[-1]
    first = 0 if options.intercept else 1
    units, y_units = scale[:, :q, None], scale[:, q:]
    coef = (coefficients(xp, state) * units / y_units[:, None, :])[:, first:, :]

    usable = xp.all(xp.isfinite(design.squares[:, :q] + design.penalty), axis=-1) & (
        design.nobs > 0
    )
    aliased = design.aliased[:, first:] & usable[:, None]
    status = _status(xp, state, coef, aliased, options)

    def per_response(values: Array) -> Array:
        failed = status >= int(Status.NONFINITE)
        failed = failed[:, None, :] if values.ndim == 3 else failed
        return blank(xp, failed, values)

    def per_design(matrix: Array) -> Array:
        return blank(xp, ~usable[:, None, None], matrix[:, first:, first:])

    root = intercept_root = residual = total = factor = None
    if options.detail >= Detail.STATISTICS:
        root = per_design(design.root * row_scale[:, None, None] * units)
        intercept_root = blank(xp, ~usable[:, None], design.intercept_root * row_scale[:, None])
        intercept_root = intercept_root[:, first:]
        rss = xp.where(state.rss < 0, xp.zeros_like(state.rss), state.rss)
        residual = per_response(xp.sqrt(rss) / row_scale[:, None] / y_units)
        total = per_response(design.norms[:, q:] / row_scale[:, None] / y_units)
    if options.detail >= Detail.FACTOR:
        rows = design.pivot_rows / xp.sqrt(xp.linalg.diagonal(design.pivot_rows))[..., None]
        rows = xp.where(design.aliased[..., None], xp.zeros_like(rows), rows)
        factor = per_design(rows / row_scale[:, None, None] / units.mT)
    return Solution(
        coef=per_response(coef),
        status=status,
        aliased=aliased,
        nobs=design.nobs,
        origin=shift[:, 1:q] / scale[:, 1:q],
        level=per_response((state.beta.hi[:, 0, :] + shift[:, q:]) / y_units),
        null=per_design(_null(xp, design, options) * units / units.mT),
        root=root,
        intercept_root=intercept_root,
        residual=residual,
        total=total,
        factor=factor,
    )


def _status(xp: Any, state: Estimate, coef: Array, aliased: Array, options: Options) -> Array:
    representable = xp.all(xp.abs(coef) <= options.limits.largest_coef, axis=-2)
    status = xp.zeros_like(state.rss, dtype=xp.int32)
    for condition, value in (
        (xp.any(aliased, axis=-1, keepdims=True), Status.RANK_DEFICIENT),
        (~(accurate(xp, state, options) & representable), Status.ILL_CONDITIONED),
        ((state.design.nobs == 0)[:, None], Status.EMPTY),
        (~finite(xp, state.design), Status.NONFINITE),
    ):
        status = xp.where(condition, xp.full_like(status, int(value)), status)
    return status


def _null(xp: Any, design: Design, options: Options) -> Array:
    """The aliased columns' relations, without the terms that are only rounding.

    Such a term, on a column in tiny units, would steer the minimum-norm solution.
    """
    q = design.penalty.shape[-1]
    terms = xp.abs(design.directions) * xp.sqrt(design.squares[:, :q, None])
    matters = terms >= options.limits.alias_cancelled * xp.sum(terms, axis=-2, keepdims=True)
    own = design.directions == 1
    keep = design.aliased[:, None, :] & (matters | own)
    return xp.where(keep, design.directions, xp.zeros_like(terms))
