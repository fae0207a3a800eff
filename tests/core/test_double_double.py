"""Double-double arithmetic, against fractions."""

from fractions import Fraction

import numpy as np
import pytest

from gramfit._core.precision.double_double import (
    DoubleDouble,
    cross_products,
    power_of_two,
    total,
    two_sum,
)

pytestmark = pytest.mark.parametrize("dtype", [np.float64, np.float32])
fractions = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


def exact(pair):
    return fractions(pair.hi) + fractions(pair.lo)


def random_pairs(seed, shape, dtype):
    rng = np.random.default_rng(seed)
    hi = (rng.normal(size=shape) * 10 ** rng.uniform(-4, 4, shape)).astype(dtype)
    return two_sum(hi, (hi * rng.normal(size=shape) * np.finfo(dtype).eps).astype(dtype))


def assert_twice_the_digits(got, want, size):
    error = np.abs((exact(got) - want).astype(float) / size)
    assert error.max() <= 8 * float(np.finfo(got.hi.dtype).eps) ** 2  # the exact pass's noise


def test_the_four_operations(dtype):
    a, b = (random_pairs(seed, 300, dtype) for seed in (0, 1))
    x, y = exact(a), exact(b)
    assert (exact(two_sum(a.hi, b.hi)) == fractions(a.hi) + fractions(b.hi)).all()
    assert_twice_the_digits(a.minus(b), x - y, np.abs(a.hi) + np.abs(b.hi))
    assert_twice_the_digits(a.times(b), x * y, a.hi * b.hi)
    assert_twice_the_digits(a.over(b), x / y, a.hi / b.hi)


@pytest.mark.parametrize("count", [1, 7, 1024, 2500])
def test_totals(dtype, count):
    terms = random_pairs(count, (2, count), dtype)
    assert_twice_the_digits(total(np, terms, -1), exact(terms).sum(-1), np.abs(terms.hi).sum(-1))


def test_cross_products(dtype):
    A, B = (
        random_pairs(0, (600, 2), dtype),
        DoubleDouble.of(np, random_pairs(1, (600, 3), dtype).hi),
    )
    norms = np.outer(*(np.linalg.norm(M.hi, axis=0) for M in (A, B)))
    assert_twice_the_digits(cross_products(np, A, B), exact(A).T @ exact(B), norms)


def test_powers_of_two(dtype):
    tiny, largest = np.finfo(dtype).tiny, np.finfo(dtype).max
    sizes = np.array([0, np.inf, np.nan, 0.3, 1, 7.99, tiny / 4, largest], dtype)
    with np.errstate(all="ignore"):
        assert power_of_two(np, sizes).tolist() == [1, 1, 1, 0.25, 1, 4, tiny, 1 / tiny]
