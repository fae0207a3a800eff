"""What the rows' levels alone show of the dummies' rank."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gramfit._absorb.demean import Factors, Floats
from gramfit._absorb.schur import Indices

_GLANCE = 4096  # rows, which mostly suffice to link a small factor's levels


def singletons(factors: Factors, used: NDArray[np.bool_] | None = None) -> Indices:
    """The rows that are alone in a level, or become so once such rows are gone (Correia, 2015).

    Each is fitted exactly by its own effect, so the other rows give the same slopes without it.
    """
    rows = np.arange(factors.codes.shape[1]) if used is None else np.flatnonzero(used)
    levels = factors.codes[:, rows] + factors.starts[:-1, None]
    counts = np.bincount(levels.ravel(), minlength=factors.starts[-1])
    found, alone = [np.arange(0)], np.flatnonzero(counts == 1)
    # A level that has one row left has its place as the total of its rows' places.
    totals = np.zeros(len(counts), np.intp)
    for own in levels if len(alone) else ():
        np.add.at(totals, own, np.arange(len(rows)))
    while len(alone):
        found.append(gone := np.unique(totals[alone]))
        touched = levels[:, gone].ravel()
        np.subtract.at(counts, touched, 1)
        np.subtract.at(totals, touched, np.tile(gone, len(levels)))
        alone = touched[counts[touched] == 1]
    return rows[np.concatenate(found)]


def only_two_matter(codes: Indices, mass: Floats, factors: Factors) -> bool:
    """Whether all the factors but the two largest are seen to add their levels, less one each.

    Two rows that differ in one factor alone fix the difference of its two effects (Weeks and
    Williams, 1964). Once all its levels are so linked, it can be left out of the comparison.
    """
    sizes = np.diff(factors.starts)
    order = np.argsort(-sizes, kind="stable")

    def links_all(rows: Indices, i: int) -> bool:
        larger, own = rows[order[:i]], rows[order[i]]
        by_cell = np.lexsort(larger)
        larger, own = larger[:, by_cell], own[by_cell]
        same = (larger[:, 1:] == larger[:, :-1]).all(axis=0)
        labels = linked(own[1:][same], own[:-1][same], sizes[order[i]])
        return bool(np.ptp(labels[mass[factors.span(order[i])] > 0]) == 0)

    first = codes[order[0]]
    few = codes[:, first <= _GLANCE * sizes[order[0]] // len(first)]
    return all(links_all(few, i) or links_all(codes, i) for i in range(2, len(order)))


def linked(a: Indices, b: Indices, count: int) -> Indices:
    """The connected set of each of `count` nodes, given the links from `a` to `b`."""
    links = sparse.coo_array((np.ones(len(a), bool), (a, b)), (count, count))
    return connected_components(links, directed=False)[1]


def renumbered(codes: Indices) -> Factors:
    """These rows' factors, without the levels that they lack."""
    places = [np.cumsum(np.bincount(own) > 0) for own in codes]
    kept = [place[own] - 1 for place, own in zip(places, codes, strict=True)]
    return Factors(np.array(kept, np.int32), np.cumsum([0, *(place[-1] for place in places)]))
