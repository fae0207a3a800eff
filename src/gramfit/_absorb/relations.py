"""What the rows' levels alone show of the dummies' rank."""

from __future__ import annotations

from itertools import repeat

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gramfit._absorb.demean import Factors, Floats
from gramfit._absorb.schur import Indices

_GLANCE = 4096  # rows, which mostly suffice to link a small factor's levels


def singletons(factors: Factors, counts: Indices | None = None) -> Indices:
    """The rows that are alone in a level, or become so once such rows are gone.

    Each is fitted exactly by its own effect, so the other rows give the same slopes without it.
    `counts` are those of each level's rows, if they are known.
    """
    codes, sizes, starts = factors.codes, np.diff(factors.starts), factors.starts[:-1, None]
    if counts is None:
        counts = np.concatenate(list(map(np.bincount, codes, repeat(None), sizes)))
    counts, lone = counts.copy(), np.zeros(codes.shape[1], bool)
    for f, own in enumerate(codes):
        if (alone := counts[factors.span(f)] == 1).any():
            lone |= alone.take(own)
    found, totals = [np.flatnonzero(lone)], None
    while len(gone := found[-1]):
        touched = (codes[:, gone] + starts).ravel()
        np.subtract.at(counts, touched, 1)
        if not len(alone := touched[counts[touched] == 1]):
            break
        if totals is None:  # of each level's rows' numbers, which names the row once one is left
            totals = np.zeros(len(counts), np.intp)
            for own in codes + starts:
                np.add.at(totals, own, np.arange(len(own)))
        np.subtract.at(totals, touched, np.tile(gone, len(codes)))
        found.append(np.unique(totals[alone]))
    return np.concatenate(found)


def only_two_matter(codes: Indices, mass: Floats, factors: Factors) -> bool:
    """Whether all the factors but the two largest are seen to add their levels, less one each.

    Two rows that differ in one factor alone fix the difference of its two effects. Once
    all its levels are so linked, it can be left out of the comparison.
    """
    sizes = np.diff(factors.starts)
    order = np.argsort(-sizes, kind="stable")
    first = codes[order[0]]
    few = codes[:, np.flatnonzero(first <= _GLANCE * int(sizes[order[0]]) // len(first))]

    def links_all(i: int) -> bool:
        rows = few[:, np.lexsort(few[order[:i]])]
        same = (rows[order[:i], 1:] == rows[order[:i], :-1]).all(axis=0)
        labels = linked(rows[order[i], 1:][same], rows[order[i], :-1][same], sizes[order[i]])
        return bool(np.ptp(labels[mass[factors.span(order[i])] > 0]) == 0)

    return all(map(links_all, range(2, len(order))))


def linked(a: Indices, b: Indices, count: int) -> Indices:
    """The connected set of each of `count` nodes, given the links from `a` to `b`."""
    links = sparse.coo_array((np.ones(len(a), bool), (a, b)), (count, count))
    return connected_components(links, directed=False)[1]


def renumbered(codes: Indices) -> Factors:
    """These rows' factors, without the levels that they lack."""
    places = [np.cumsum(np.bincount(own) > 0) for own in codes]
    kept = [place[own] - 1 for place, own in zip(places, codes, strict=True)]
    return Factors(np.array(kept, np.int32), np.cumsum([0, *(place[-1] for place in places)]))
