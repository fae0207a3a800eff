"""Options and shapes of `ols` and `solve`."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from tests.libraries import host
from tests.promise import assert_promise, design


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(("n", "ridge"), [(30, 4.0), (30, 2.0**-40), (3, 0.25)])
@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_is_a_fit_with_extra_rows(rng, n, ridge, intercept):
    X, y = rng.normal(size=(n, 5)) + 100, rng.normal(size=n)
    X[:, 4] = X[:, 3]
    fit = gf.ols(X, y, ridge=ridge, intercept=intercept)
    D = design(X, intercept)
    extra = np.sqrt(ridge) * np.eye(D.shape[1])[int(intercept) :]
    assert_promise(fit.coef, np.vstack([D, extra]), np.r_[y, np.zeros(5)], intercept=False)
    assert fit.rss == pytest.approx(np.sum((y - fit.predict(X)) ** 2), rel=1e-8)
    assert fit.status == gf.Status.OK


def test_ridge_with_tiny_columns(rng):
    x, y = rng.normal(size=(2, 30))
    assert_allclose(gf.solve(x * 1e-200, y, ridge=2), [x @ y / 2 * 1e-200], rtol=1e-12)


def test_batches_and_responses_match_single_fits(lib64, rng):
    X, Y = rng.normal(size=(2, 3, 15, 2)), rng.normal(size=(2, 1, 15, 4))
    X[1, 1, :, 1] = X[1, 1, :, 0] + 1e-7 * X[1, 1, :, 1]
    w, ridge = rng.random(15), np.array([1.0, 0, 2])
    fit = gf.ols(lib64.array(X), lib64.array(Y), weights=w, ridge=ridge)
    values = {
        name: host(getattr(fit, name)) for name in ("coef", "stderr", "pvalues", "r2", "cond")
    }
    for a, b, k in np.ndindex(2, 3, 4):
        one = gf.ols(X[a, b], Y[a, 0, :, k], weights=w, ridge=ridge[b])
        for name, value in values.items():
            assert_allclose(value[a, b, ..., k], getattr(one, name), rtol=1e-7)


def test_each_member_of_a_batch_has_its_own_status(lib64, rng):
    X, y, w = rng.normal(size=(6, 10, 2)), rng.normal(size=(6, 10)), np.ones((6, 10))
    X[1, :, 1], X[2, 3, 0], w[3, 0], w[4], y[5, 0] = 7, np.nan, -1, 0, np.inf
    with pytest.warns(gf.FitWarning, match="5 of 6 fits") as caught:
        fit = gf.ols(lib64.array(X), lib64.array(y), weights=lib64.array(w))
    assert len(caught) == 1
    S = gf.Status
    assert host(fit.status).tolist() == [
        S.OK,
        S.RANK_DEFICIENT,
        S.NONFINITE,
        S.NONFINITE,
        S.EMPTY,
        S.NONFINITE,
    ]
    assert_promise(host(fit.coef)[0], X[0], y[0], intercept=True)
    for name in ("coef", "stderr", "sigma", "r2"):
        assert np.isnan(host(getattr(fit, name))[2:]).all()
    assert np.isnan(host(fit.cond)[2:5]).all()


def test_dropping_is_per_response(lib64, rng):
    X, Y = rng.normal(size=(30, 2)), rng.normal(size=(30, 3))
    X[0, 1] = Y[5, 0] = Y[6:9, 2] = np.nan
    fit = gf.ols(lib64.array(X), lib64.array(Y), missing="drop")
    assert host(fit.nobs).tolist() == [28, 29, 26]
    assert fit.cov().shape == (3, 3, 3)
    predicted = host(fit.predict(lib64.array(X[1:])))
    for k in range(3):
        keep = np.isfinite(X).all(1) & np.isfinite(Y[:, k])
        coef, statistics = host(fit.coef)[:, k], {"stderr": host(fit.stderr)[:, k]}
        assert_promise(
            coef, X[keep], Y[keep, k], intercept=True, sigma=host(fit.sigma)[k], **statistics
        )
        assert_allclose(predicted[:, k], coef[0] + X[1:] @ coef[1:], atol=1e-13)


def test_ten_thousand_responses(rng):
    X, Y = rng.normal(size=(200, 5)), rng.normal(size=(200, 10_000))
    tracemalloc.start()
    t = gf.ols(X, Y).tvalues
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * Y.nbytes
    D = design(X, True)
    coef, rss = np.linalg.lstsq(D, Y)[:2]
    assert_allclose(
        t, coef / np.sqrt(np.outer(np.diag(np.linalg.inv(D.T @ D)), rss / 194)), atol=1e-10
    )


@pytest.mark.parametrize("p", [9, 700])
def test_more_columns_than_rows(rng, p):
    X, y = rng.normal(size=(6, p)), rng.normal(size=6)
    X[:, 1] = X[:, 0]
    with pytest.warns(gf.FitWarning, match="columns 1, 6, 7, 8"):
        fit = gf.ols(X, y)
    assert_promise(fit.coef[[0, 1, 3, 4, 5, 6]], X[:, [0, 2, 3, 4, 5]], y, intercept=True)
    assert np.isnan(fit.coef[7:]).all()
    assert (fit.rank, fit.df_resid) == (6, 0)
    assert_allclose(fit.predict(X), y, atol=1e-12)
    X[5] = X[4]
    w = np.arange(6.0)
    with pytest.warns(gf.FitWarning, match="minimum norm"):
        coef = gf.solve(X, y, weights=w)
    assert_allclose(coef, np.linalg.pinv(X * w[:, None] ** 0.5) @ (y * w**0.5), atol=1e-13)
    centred = X - X.mean(0)
    slopes = centred.T @ np.linalg.solve(centred @ centred.T + 3 * np.eye(6), y - y.mean())
    want = np.r_[y.mean() - X.mean(0) @ slopes, slopes]
    assert_allclose(gf.ols(X, y, ridge=3).coef, want, atol=1e-13)
    X[2, -1] = np.nan
    with pytest.raises(ValueError, match=f"NaN at row 2, column {p - 1}"):
        gf.solve(X, y)


def test_wide_on_every_library(lib64, rng):
    X, y = rng.normal(size=(4, 520)), rng.normal(size=4)
    with pytest.warns(gf.FitWarning, match="minimum norm"):
        coef = gf.solve(lib64.array(X), lib64.array(y))
    assert_allclose(host(coef), np.linalg.pinv(X) @ y, atol=1e-14)


def test_past_the_promise_is_as_good_as_qr_or_flagged(rng):
    U, V = np.linalg.qr(rng.normal(size=(50, 4)))[0], np.linalg.qr(rng.normal(size=(4, 4)))[0]
    X = (U * np.logspace(0, -12.5, 4)) @ V.T
    y = X @ np.ones(4)
    with pytest.warns(gf.FitWarning, match="ILL_CONDITIONED"):
        fit = gf.ols(X, y, intercept=False)
    assert fit.status == gf.Status.ILL_CONDITIONED
    assert fit.cond > 1e12
    assert_promise(fit.coef, X, y, intercept=False)


def test_a_result_out_of_range_is_flagged():
    with pytest.warns(gf.FitWarning, match="out of range"):
        assert np.isinf(gf.solve(np.float32([1e-30, 2e-30]), np.float32([1e30, 2e30]))).all()


def test_statistics_against_textbook_formulas(rng):
    from scipy import stats

    X, y = rng.normal(size=(25, 3)) * [1, 100, 0.01] + 5, rng.normal(size=25)
    X[:, 1] += 300 * X[:, 0]
    fit, D = gf.ols(X, y), design(X, True)
    assert_allclose(fit.cov(), fit.sigma**2 * np.linalg.inv(D.T @ D), rtol=1e-7)
    want = stats.t.interval(0.9, 21, fit.coef, fit.stderr)
    assert_allclose(fit.conf_int(0.9), np.transpose(want), rtol=1e-12)
    assert fit.cond == pytest.approx(np.linalg.cond((X - X.mean(0)) / X.std(0)), rel=1e-9)


def test_no_columns(rng):
    y = rng.normal(size=9)
    fit = gf.ols(np.empty((9, 0)), y)
    assert_allclose([*fit.coef, fit.sigma], [y.mean(), y.std(ddof=1)], rtol=1e-13)
    assert gf.solve(np.empty((9, 0)), y).shape == (0,)
    assert gf.ols(np.empty((0, 9, 2)), np.empty((0, 9))).coef.shape == (0, 3)
    assert gf.solve(rng.normal(size=(9, 2)), np.empty((9, 0))).shape == (2, 0)


def test_fit_is_immutable_and_picklable(rng):
    fit = gf.ols(*rng.normal(size=(2, 10)))
    copy = pickle.loads(pickle.dumps(fit))
    with pytest.raises(AttributeError):
        fit.coef = 0
    fit.coef[:] = 0
    assert_array_equal(copy.coef, fit.coef)
    assert_array_equal(copy.stderr, fit.stderr)


def test_pvalues_and_intervals_on_every_library(lib, rng):
    X, y = rng.normal(size=(2, 9)).astype(np.float64 if lib.has_float64 else np.float32)
    fit, want = gf.ols(lib.array(X), lib.array(y)), gf.ols(X, y)
    assert type(fit.pvalues) is type(fit.coef)
    rtol = 1e-10 if lib.has_float64 else 1e-4
    assert_allclose(host(fit.pvalues), want.pvalues, rtol=rtol)
    assert_allclose(host(fit.conf_int(0.8)), want.conf_int(0.8), rtol=rtol)
    assert_allclose(host(want.predict(lib.array(X))), want.predict(X), rtol=rtol)
