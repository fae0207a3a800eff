"""`c * gram`, and rows of very different weights in a stream."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from tests import promise
from tests.libraries import host


def test_scaling_is_reweighting(lib, tmp_path):
    if lib.name == "jax":
        pytest.skip("slow to compile, and the same program runs in JAX's default mode")
    row, rng = promise.rows_for(lib)[0], np.random.default_rng(0)
    X, y, _ = promise.hard_problem(rng, 24, 2, row, intercept=True, weighted=False)
    old, new = (gf.Gram.of(lib.array(X[s]), lib.array(y[s])) for s in (slice(12), slice(12, 24)))
    w, gram = np.repeat([0.3125, 1], 12), old * 0.3125 + new
    gram.save(tmp_path / "sums")
    fit = gf.Gram.load(tmp_path / "sums").ols()
    assert fit.nobs == 24
    assert_allclose(fit.df_resid, w.sum() ** 2 / (w @ w) - 3, rtol=row.a)
    sigma = fit.sigma * np.sqrt(w @ w / w.sum() * fit.df_resid / 21)  # as if w were precisions
    promise.assert_promise(fit.coef, X, y, w, intercept=True, row=row, sigma=sigma)
    for factor in np.float64(0.3125), lib.array(np.float32(0.3125)):
        assert_array_equal(host((old * factor + new).xty), host(gram.xty))
    assert_allclose(host((0 * old + new).xty), host(new.xty), rtol=row.a)
    assert host((0 * old).nobs) == 0


def test_a_long_stream_does_not_drift():
    """Each of twelve rows comes round again and again, so that its total weight is known."""
    rng = np.random.default_rng(1)
    X = np.vander(np.linspace(1, 2, 12), 7)[:, :-1] + 1e3
    y = X.sum(axis=1) + 1e-9 * rng.normal(size=12)
    rows = [gf.Gram.of(X[i : i + 1], y[i : i + 1]) for i in range(12)]
    gram = rows[0]
    for step in range(1, 3600):
        gram = 0.999 * gram + rows[step % 12]
    w = np.array([float(Fraction(0.999) ** (11 - i)) for i in range(12)])
    promise.assert_promise(gram.ols().coef, X, y, w, intercept=True)
    assert gram.nobs == 3600


@pytest.mark.parametrize("factor", [1e-300, 0.7, 1.9, 1e300])
def test_any_number_of_factors_leaves_the_coefficients(factor):
    x, y = np.arange(5.0), np.array([1.0, 3, 2, 5, 4])
    gram = gf.Gram.of(x, y)
    for _ in range(3000):
        gram = factor * gram
    assert_allclose(gram.solve(intercept=True), [1.4, 0.8], rtol=1e-15)
    if factor < 1:
        assert_allclose((gram + gf.Gram.of(x, 2 * x)).solve(), [2], rtol=1e-15)


def test_a_factor_for_each_fit_and_bad_ones():
    gram = gf.Gram.of(np.ones((3, 4, 1)), np.ones((3, 4)))
    scaled = np.array([0, 0.5, 2]) * gram
    assert (scaled.xtx.ravel().tolist(), scaled.nobs.tolist()) == ([0, 2, 8], [0, 4, 4])
    for bad in -1, np.nan, np.inf, np.ones(2), np.ones((2, 3)), np.array(1j):
        with pytest.raises(ValueError, match="a finite number, zero or more"):
            bad * gram
    for bad in gram, "2", 1j:
        with pytest.raises(TypeError):
            gram * bad


@pytest.mark.parametrize("cut", [1, 10])
def test_one_heavy_row_aliases_nothing(cut, tmp_path):
    for row, heavy in (promise.FLOAT64, 1e40), (promise.FLOAT32, 1e20):
        x, w = np.arange(20, 0, -1).astype(row.dtype), np.r_[heavy, np.ones(19)]
        y = 2 * x + x % 3
        a, b = (gf.Gram.of(x[s], y[s], weights=w[s]) for s in (slice(cut), slice(cut, 20)))
        (a + b).save(tmp_path / "sums")
        grams = [a + b, gf.Gram.load(tmp_path / "sums")]
        grams += [heavy * gf.Gram.of(x[:1], y[:1]) + b] if cut == 1 else []
        fits = [gram.ols() for gram in grams] + [gf.ols(x, y, weights=w, penalty=[0])]
        for fit in *fits, gf.factorize(x, intercept=True, weights=w).ols(y):
            promise.assert_promise(fit.coef, x, y, w, intercept=True, row=row)
