"""A row far smaller than the others sets part of a minimum-norm fit, or the status says not."""

import warnings

import numpy as np
import pytest

import gramfit as gf
from tests.shapes import exact_shortest, relative_error


def draw(seed, n, p, dtype):
    rng = np.random.default_rng(seed)
    X = rng.integers(-2, 3, size=(n, p)) if seed % 2 else rng.normal(size=(n, p))
    return (X + 5 * np.eye(n, p)).astype(dtype), rng.normal(size=n).astype(dtype)


def said(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(*arguments, **options), " ".join(str(one.message) for one in caught)


@pytest.mark.parametrize(("dtype", "bound"), [(np.float64, 1e-11), (np.float32, 2e-7)])
@pytest.mark.parametrize("padding", [1, 2, 20])
@pytest.mark.parametrize("seed", range(2))
def test_rows_of_zero_weight_do_not_hide_light_ones(seed, padding, dtype, bound):
    X, y = draw(seed, 5 + padding, 6, dtype)
    weights = np.r_[1, 1e-40, 1, 1e-36, 2, np.zeros(padding)]
    x, message = said(gf.solve, X, y, weights=weights)
    assert relative_error(x, exact_shortest(X[:5], y[:5])) < bound
    assert "ILL_CONDITIONED" not in message


@pytest.mark.parametrize(("dtype", "size"), [(np.float64, 1e-20), (np.float32, 1e-9)])
@pytest.mark.parametrize("p", [4, 9])
@pytest.mark.parametrize("seed", range(2))
def test_a_gram_says_when_it_loses_a_row(seed, p, dtype, size):
    X, y = draw(seed, 4, p, dtype)
    scale = np.array([1, 1, size, 1], dtype)
    grams = [gf.Gram.of(X, y, weights=scale.astype(float) ** 2)]
    if dtype is np.float32:
        grams.append(gf.Gram.of(X * scale[:, None], y))
    for gram in grams:
        assert "ILL_CONDITIONED" in said(gram.solve)[1]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("seed", range(6))
def test_a_repeated_row_is_no_lost_one(seed, dtype):
    X, y = draw(seed, 6, 9 + 10 * seed, dtype)
    X[3] = X[1]
    x, message = said(gf.Gram.of(X, y).solve)
    assert relative_error(x, np.linalg.pinv(X.astype(float), 1e-10) @ y) < 1e-6
    assert "ILL_CONDITIONED" not in message


@pytest.mark.parametrize("p", [2, 3])
def test_factorize_keeps_a_small_row(p):
    X, y = np.array([[1, 1, 1], [1e-20, -1e-20, 0]])[:, :p], np.array([1, 1e-20])
    assert relative_error(said(gf.factorize(X).solve, y)[0], exact_shortest(X, y)) < 1e-11


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_factorize_keeps_the_bound_in_norm_on_a_square_design(seed):
    X, beta = draw(seed, 3, 3, float)
    X = X * [1e-4, 1e4, 1]
    y = X @ beta
    assert relative_error(gf.factorize(X).solve(y), exact_shortest(X, y)) < 1e-11


@pytest.mark.parametrize("padding", [0, 9])
def test_a_light_row_that_has_some_columns_to_itself(padding):
    X = np.array([[1, 2, 0, 0], [3, -1, 1, 2], *[[1, 1, 1, 1]] * padding], np.float32)
    y, weights = np.ones(len(X), np.float32), np.r_[1, 1e-20, np.zeros(padding)]
    exact = exact_shortest(X[:2], y[:2])
    assert relative_error(said(gf.solve, X, y, weights=weights)[0], exact) < 2e-7
    x, message = said(gf.Gram.of(X, y, weights=weights).solve)
    assert relative_error(x, exact) < 2e-7 or "ILL_CONDITIONED" in message


@pytest.mark.parametrize("seed", range(4))
def test_uneven_weights_alone_flag_nothing(seed):
    X, y = draw(seed, 6, 10 + 9 * seed, float)
    x, message = said(gf.Gram.of(X, y, weights=np.logspace(0, 8, 6)).solve)
    assert relative_error(x, exact_shortest(X, y)) < 1e-11
    assert "ILL_CONDITIONED" not in message
