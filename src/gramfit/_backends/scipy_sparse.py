"""The arithmetic of SciPy's sparse matrices: exact sums, and products with a fit.

A column that most rows fill is held dense and shifted, as any column is, since its mean may dwarf
its spread. The others need no shift. They are cut into slices so short that SciPy's products of
them are exact (Ozaki, Ogita, Oishi and Rump, 2012); indicators and counts make a single slice.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gramfit._backends import NUMPY
from gramfit._core.merge.stream import TRIPLE_COLUMNS, sum_chunk
from gramfit._core.precision.double_double import DoubleDouble, power_of_two, two_sum
from gramfit._core.precision.triple_double import TripleDouble
from gramfit._core.records import Array, Options, Problem, SparseRows, Sums, TripleSums
from gramfit._core.solve.scaling import columns

_DENSE_CELLS = 2**22  # of the dense columns that are sliced together


def exact_sums(X: SparseRows, Y: Array, weights: Array | None, options: Options) -> TripleSums:
    """`stream.sum_chunk` for one fit."""
    if weights is not None and not weights.all():
        X, Y, weights = X[weights != 0], Y[weights != 0], weights[weights != 0]
    p, k = X.shape[1], Y.shape[1]
    full, dense, rest = _split(X, weights)
    inner = _dense_sums(Problem(dense, Y, weights, None), options, p)
    places = np.r_[0, 1 + full, 1 + p : 1 + p + k]
    words = TripleDouble(*np.zeros((3, p + 2, 1 + p + k)))
    shift, scale, coarse = np.zeros((3, 1 + p + k))
    scale[:] = 1
    if rest.nnz:
        scale[1 : 1 + p] = _add_products(
            words, rest, (dense, Y, places), weights, inner.sums, 3 if p <= TRIPLE_COLUMNS else 2
        )
    block = np.ix_(np.r_[0, 1 + full, 1 + p], places)
    for word, own in zip(words, (*inner.sums[:2], inner.guard), strict=True):
        word[-1, : 1 + p] = word.diagonal()[: 1 + p]
        word[block] = own
    if p > TRIPLE_COLUMNS:
        coarse[:] = words.hi[-1]
    shift[places], scale[places], coarse[places] = *inner.sums[2:4], inner.coarse
    return TripleSums(Sums(*words[:2], shift, scale, *inner.sums[4:]), words.guard, coarse)


def centred_product(X: SparseRows, origin: Array, M: Array) -> Array:
    """`(X - origin) @ M`, in which the offsets of the full columns do not cancel."""
    full, dense, rest = _split(X, None)
    others = origin.copy()
    others[full] = 0
    return rest @ M - others @ M + (dense - origin[full]) @ M[full]


def per_entry(X: SparseRows, values: Array) -> Array:
    """A value for each row, repeated for each of its stored entries."""
    return np.repeat(values, np.diff(X.indptr))


def _split(X: SparseRows, weights: Array | None) -> tuple[Array, Array, SparseRows]:
    """The columns that hold over half the weight, as numbers and as an array; and X less those.

    The square of any other column's mean is at most its variance.
    """
    shares = None if weights is None else weights / weights.max(initial=0)
    held = np.bincount(X.indices, None if shares is None else per_entry(X, shares), X.shape[1])
    is_full = 2 * held > (X.shape[0] if shares is None else shares.sum())
    full = np.flatnonzero(is_full)
    if not full.size:
        return full, np.empty((X.shape[0], 0), X.dtype), X
    return full, X[:, full].toarray(), _with_values(X, np.where(is_full[X.indices], 0, X.data))


def _with_values(X: SparseRows, values: Array) -> SparseRows:
    """X's pattern with these values, less the zeros among them."""
    whole = values.all()
    result = csr_array((values, X.indices, X.indptr), X.shape, copy=not whole)
    if not whole:
        result.eliminate_zeros()
    return result


def _dense_sums(problem: Problem, options: Options, p: int) -> TripleSums:
    """Their own fit cannot tell if the whole one needs a third word, so they get it if it can."""
    if p <= TRIPLE_COLUMNS and problem.Y.size:
        one = Problem(*(None if a is None else a[None] for a in problem))
        if triple := NUMPY.triple_sums(one, options):
            return TripleSums(Sums(*(a[0, ...] for a in triple.sums)), *(a[0] for a in triple[1:]))
    return sum_chunk(NUMPY, problem, options)


def _add_products(
    words: TripleDouble,
    X: SparseRows,
    dense: tuple[Array, Array, Array],
    weights: Array | None,
    inner: Sums,
    depth: int,
) -> Array:
    """Fill in the sums of the sparse columns, to `depth` words, and return their scales.

    `dense` holds the full columns, Y, and the places of [1, those, Y], whose sums are `inner`.
    """
    (n, p), (*blocks, places) = X.shape, dense
    # Each weight's power of four moves into its row, so that a row's size is its influence.
    root = np.ones(n) if weights is None else power_of_two(np, np.sqrt(weights, dtype=float))
    lift = root * inner.row_scale
    values = X.data * (float(inner.row_scale) if weights is None else per_entry(X, lift))
    peaks = np.zeros(p)
    np.maximum.at(peaks, X.indices, np.abs(values))
    scale = 1 / power_of_two(np, peaks)
    values = values * scale[X.indices]

    spare = int(np.bincount(X.indices).max()).bit_length()  # bits, for the terms of one sum
    bits = (53 - spare) // 2
    levels = -(-(53 * depth + spare) // bits)
    right = left = [_with_values(X, piece) for piece in _slices(values, None, 2.0, bits, levels)]
    if weights is not None:
        weighted = DoubleDouble.of(np, values).times(per_entry(X, weights / root / root))
        left = [_with_values(X, piece) for piece in _slices(*weighted, 8.0, bits, levels)]
    left = [piece.T.tocsr() for piece in left]
    _add_sparse_products(words, left, right, levels)

    raw, step = columns(np, *blocks, np.float64, "cpu"), max(1, _DENSE_CELLS // n)
    for span in (slice(start, start + step) for start in range(0, places.size, step)):
        Z = two_sum(raw[:, span] * inner.scale[span], -inner.shift[span])
        Z = Z.map(lambda half: half * lift[:, None])
        found = _dense_products(left, Z, bits, levels)
        own = places[span]
        for word, part in zip(words, found, strict=True):
            word[1:-1, own] = part
            word[own[own <= p], 1 : 1 + p] = part[:, own <= p].T
    return scale


def _add_sparse_products(
    words: TripleDouble, left: list[SparseRows], right: list[SparseRows], levels: int
) -> None:
    """The cost is that of the products' own entries, however many columns there are."""
    flat = words.map(np.ravel)
    for i, a in enumerate(left):
        for j, b in enumerate(right[: levels - i]):
            product = a @ b
            at = per_entry(product, np.arange(1, 1 + a.shape[0]) * words.hi.shape[1] + 1)
            at += product.indices
            if i == j == 0:
                flat.hi[at] = product.data
                continue
            added = TripleDouble(*(word[at] for word in flat)).plus(
                TripleDouble(product.data, 0, 0)
            )
            flat.hi[at], flat.lo[at], flat.guard[at] = added


def _dense_products(
    left: list[SparseRows], Z: DoubleDouble, bits: int, levels: int
) -> TripleDouble:
    top = 2 * power_of_two(np, np.array([np.abs(column).max() for column in Z.hi.T]))
    total = TripleDouble(*np.zeros((3, left[0].shape[0], top.size)))
    for j, piece in enumerate(_slices(*Z, top, bits, levels)):
        for a in left[: levels - j]:
            total = total.plus(TripleDouble(a @ piece, 0, 0))
    return total


def _slices(hi: Array, lo: Array | None, top: Any, bits: int, levels: int) -> Iterator[Array]:
    """Up to `levels` arrays that add up to `hi + lo`, each of whole multiples of a unit.

    The first unit is `bits` bits below `top`, a power of two above every value, and so on.
    """
    for level in range(1, 1 + levels):
        unit = top * 2.0 ** (-level * bits)
        piece = np.rint(hi / unit) * unit
        yield piece
        hi = hi - piece
        if lo is not None:
            hi, lo = two_sum(hi, lo)
            lo = lo if lo.any() else None
        if not hi.any():
            return
