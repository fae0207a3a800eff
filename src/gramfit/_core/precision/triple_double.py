"""Three times the precision, for sums whose rows are gone and so cannot be read again.

The rules of `double_double` hold here too: every product that enters the first two words is exact.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gramfit._core.precision.double_double import DoubleDouble, two_sum
from gramfit._core.records import Array


class TripleDouble(NamedTuple):
    """`hi + lo + guard`, with `DoubleDouble`'s methods. Each word holds the last's rounding."""

    hi: Array
    lo: Array
    guard: Array

    def map(self, function: Callable[[Array], Array]) -> TripleDouble:
        return TripleDouble(function(self.hi), function(self.lo), function(self.guard))

    def plus(self, other: TripleDouble) -> TripleDouble:
        hi, carry = two_sum(self.hi, other.hi)
        lo, first = two_sum(self.lo, other.lo)
        lo, second = two_sum(lo, carry)
        hi, lo = two_sum(hi, lo)
        return TripleDouble(hi, *two_sum(lo, (first + second) + (self.guard + other.guard)))

    def times(self, other: DoubleDouble) -> TripleDouble:
        top = _product(self.hi, other.hi)
        left, right = _product(self.lo, other.hi), _product(self.hi, other.lo)
        lo, first = two_sum(left.hi, right.hi)
        lo, second = two_sum(lo, top.lo)
        rest = self.lo * other.lo + self.guard * other.hi
        return TripleDouble(top.hi, lo, (first + second) + (left.lo + right.lo) + rest)


def _product(a: Array, b: Array) -> DoubleDouble:
    """`a * b` without rounding."""
    return DoubleDouble(a, a - a).times(b)
