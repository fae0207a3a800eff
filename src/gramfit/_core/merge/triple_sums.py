"""Sums that outlive their rows: what a `Gram` holds.

A third word takes the rounding of every merge, so the result does not depend on how many merges
there were, or on their order.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gramfit._core.merge import sums as algebra
from gramfit._core.precision.triple_double import TripleDouble
from gramfit._core.records import Array, Sums
from gramfit._core.seam import Backend, each
from gramfit._core.solve.scaling import Scaling
from gramfit._core.stored import stored


@stored
class TripleSums(NamedTuple):
    """`Sums` with a third word, and an account of how far that word can be believed."""

    sums: Sums
    guard: Array  # (..., p + 2, m)
    # The part of each sum of squares that came from passes in only twice the precision.
    coarse: Array  # (..., m)

    @classmethod
    def of(cls, xp: Any, sums: Sums) -> TripleSums:
        # JAX would compile a merge again for a count whose type is weak.
        sums = sums._replace(nobs=xp.astype(sums.nobs, sums.nobs.dtype))
        return cls(sums, xp.zeros_like(sums.lo), sums.hi[..., -1, :])

    @property
    def matrix(self) -> TripleDouble:
        return TripleDouble(self.sums.hi, self.sums.lo, self.guard)


def merge(
    backend: Backend, both: tuple[TripleSums, TripleSums], options: None = None
) -> TripleSums:
    """The sums of the rows of both. The signature is that of `backend.stage`."""
    a, b = both
    scaling = algebra.common_scaling(backend.xp, a.sums, b.sums)
    a, b = rescaled(backend, a, scaling), rescaled(backend, b, scaling)
    hi, lo, guard = a.matrix.plus(b.matrix)
    return TripleSums(Sums(hi, lo, *scaling, a.sums.nobs + b.sums.nobs), guard, a.coarse + b.coarse)


def rescaled(
    backend: Backend, triple: TripleSums, scaling: Scaling, *, shifts: bool = True
) -> TripleSums:
    """The same sums in other units, and about another origin unless `shifts` is false."""
    xp = backend.xp
    by = algebra.change(xp, triple.sums, scaling)
    shifts = shifts and (not backend.concrete(by.gap.hi) or bool(xp.any(by.gap.hi != 0)))
    hi, lo, guard = algebra.moved(xp, triple.matrix, by, shifts=shifts)
    return TripleSums(
        Sums(hi, lo, *scaling, triple.sums.nobs), guard, triple.coarse * by.factor * by.factor
    )


def select(xp: Any, triple: TripleSums, kept: Array) -> TripleSums:
    """The sums of some columns, as in `sums.select`."""
    return TripleSums(
        algebra.select(xp, triple.sums, kept),
        algebra.submatrix(xp, triple.guard, kept),
        xp.take(triple.coarse, kept, axis=-1),
    )


def broadcast(xp: Any, triple: TripleSums, batch: tuple[int, ...]) -> TripleSums:
    """The sums repeated over more leading axes."""
    axes = triple.sums.nobs.ndim
    return each(lambda a: xp.broadcast_to(a, (*batch, *a.shape[axes:])), triple)


def separate(xp: Any, triple: TripleSums) -> TripleSums:
    """Sums of its own for each response, along a new last leading axis."""
    batch = triple.sums.nobs.shape
    q, m = triple.guard.shape[-2] - 1, triple.guard.shape[-1]

    def spread(array: Array) -> Array:
        array = xp.expand_dims(array, axis=len(batch))
        if array.ndim == len(batch) + 1:
            return xp.broadcast_to(array, (*batch, m - q))
        design = xp.broadcast_to(
            array[..., :q], (*batch, m - q, *array.shape[len(batch) + 1 : -1], q)
        )
        responses = xp.moveaxis(array[..., q:], (len(batch), -1), (-1, len(batch)))
        return xp.concat([design, responses], axis=-1)

    return each(spread, triple)
