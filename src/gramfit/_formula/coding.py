"""From variables to columns, by R's rules: levels, contrasts, and the names of coefficients."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from gramfit._core.stored import stored
from gramfit._formula.terms import Term, Terms
from gramfit._formula.values import TRUTH, Factor, Floats, Indices, label

MAX_ORDERED = 95  # R's limit for polynomial contrasts


@stored
@dataclass(frozen=True)
class Numeric:
    """A numeric variable: one suffix for each of its columns."""

    suffixes: tuple[str, ...] = ("",)

    def names(self, full: bool) -> tuple[str, ...]:
        return self.suffixes

    def column(self, values: Floats, j: int, full: bool) -> Floats:
        return values if values.ndim == 1 else values[:, j]


@stored
@dataclass(frozen=True)
class Levels:
    """A categorical variable: `full` asks for a dummy for every level, not for contrasts."""

    labels: tuple[str, ...]
    contrasts: str = "treatment"
    logical: bool = False
    titles: tuple[str, ...] | None = None  # shown in place of the labels

    @classmethod
    def of(cls, seen: dict[str, Any], like: Factor, name: str) -> Levels:
        """The levels in `seen` (label to level), in the order and coding that `like` asks for."""
        if like.kind == "logical" or (like.kind == "text" and TRUTH.keys() >= seen.keys()):
            return cls(("FALSE", "TRUE"), logical=True)
        labels = list(seen)
        if not like.declared:
            by_value = len({isinstance(level, str) for level in seen.values()}) == 1
            labels.sort(key=seen.__getitem__ if by_value else None)
        titles = list(labels if like.titles is None else like.titles)
        if len(titles) != len(labels):
            raise ValueError(f"{name} has {len(labels)} levels in its complete rows; label each")
        if like.reference is not None:
            at = _position(like.reference, titles, name)
            for sequence in (labels, titles):
                sequence.insert(0, sequence.pop(at))
        if like.contrasts == "poly" and len(labels) > MAX_ORDERED:
            raise ValueError(
                f"{name} has {len(labels)} ordered levels, and polynomial contrasts stop at "
                f"{MAX_ORDERED}; use factor({name}, ordered = FALSE)"
            )
        return cls(tuple(labels), like.contrasts, titles=tuple(titles))

    @cached_property
    def _positions(self) -> dict[str, int]:
        if self.logical:
            return {"0": 0, "1": 1} | {name: int(truth) for name, truth in TRUTH.items()}
        return {name: i for i, name in enumerate(self.labels)}

    def codes(self, factor: Factor) -> Indices:
        """Positions in `labels`: -1 where missing, and -2 for a level that is not among them."""
        return factor.spread([self._positions.get(label(v), -2) for v in factor.levels], -1)

    def names(self, full: bool) -> tuple[str, ...]:
        # A lone level keeps its dummy, so it is reported as aliased, like a constant number.
        shown = self.titles or self.labels
        if full or len(shown) == 1:
            return shown
        if self.contrasts == "treatment":
            return shown[1:]
        degrees = range(1, len(self.labels))
        if self.contrasts == "poly":
            return tuple((".L", ".Q", ".C")[k - 1] if k < 4 else f"^{k}" for k in degrees)
        return tuple(map(str, degrees))

    def column(self, codes: Indices, j: int, full: bool) -> Floats:
        count = len(self.labels)
        if full or count == 1 or self.contrasts == "SAS":
            return np.asarray(codes == j)
        if self.contrasts == "treatment":
            return np.asarray(codes == j + 1)
        if self.contrasts == "poly":
            return _polynomial_contrasts(count)[j][codes]
        per_level = np.zeros(count)
        if self.contrasts == "sum":
            per_level[j], per_level[-1] = 1, -1
        else:
            per_level[: j + 1], per_level[j + 1] = -1, j + 1
        return per_level[codes]


Coding = Numeric | Levels
TermParts = tuple[tuple[tuple[int, bool], ...], ...]  # for each term: (variable, full)


def _position(reference: str | int, titles: list[str], name: str) -> int:
    if isinstance(reference, str):
        if reference not in titles:
            raise ValueError(f"{name} has no level {reference!r} to be its reference")
        return titles.index(reference)
    if not 1 <= reference <= len(titles):
        raise ValueError(
            f"{name} has {len(titles)} levels, and a number picks one by position; "
            f'write ref = "{reference}" for the level of that name'
        )
    return reference - 1


@lru_cache(maxsize=16)
def _polynomial_contrasts(count: int) -> Floats:
    """Chebyshev's discrete polynomials, whose recurrence is exact in integers."""
    x = np.array(range(1 - count, count, 2), dtype=object)
    t = [x**0, x]
    for k in range(1, count - 1):
        t.append(((2 * k + 1) * x * t[k] - k * (count**2 - k**2) * t[k - 1]) // (k + 1))
    rows = [(row / abs(row).max()).astype(np.float64) for row in t[1:]]
    return np.array([row / math.hypot(*row) for row in rows])


def lay_out(terms: Terms, codings: tuple[Coding, ...]) -> TermParts:
    """A factor takes contrasts when the rest of its term lies within an earlier term."""
    covered: set[Term] = {()}
    needs_constant = not (terms.intercept or terms.absorbed)
    layout = []
    for term in terms.terms:
        margins = [term[:k] + term[k + 1 :] for k in range(len(term))]
        parts = []
        for i, margin in zip(term, margins, strict=True):
            is_factor = isinstance(codings[i], Levels)
            # With no intercept, the first factor of all stands in for it.
            parts.append((i, is_factor and (needs_constant or margin not in covered)))
            needs_constant &= not is_factor
        covered.update([term, *margins])
        layout.append(tuple(parts))
    return tuple(layout)


def widths(layout: TermParts, codings: tuple[Coding, ...]) -> list[int]:
    return [math.prod(len(codings[i].names(full)) for i, full in term) for term in layout]


def column_names(terms: Terms, layout: TermParts, codings: tuple[Coding, ...]) -> list[str]:
    names = []
    for term in layout:
        parts = [[terms.variables[i].label + s for s in codings[i].names(full)] for i, full in term]
        # The first variable varies fastest.
        names += [":".join(reversed(words)) for words in itertools.product(*reversed(parts))]
    return names


def fill(out: Floats, layout: TermParts, codings: tuple[Coding, ...], values: list[Any]) -> None:
    """Write the design into `out`, (p, n): a column at a time, with no larger temporary."""
    rows = iter(out)
    for term in layout:
        backwards = term[::-1]
        counts = [range(len(codings[i].names(full))) for i, full in backwards]
        for choice in itertools.product(*counts):
            row = next(rows)
            for step, (i, full) in enumerate(backwards):
                column = codings[i].column(values[i], choice[step], full)
                if step:
                    with np.errstate(over="ignore", invalid="ignore"):
                        row *= column
                else:
                    row[:] = column
