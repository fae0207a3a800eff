"""Grouped and rolling fits give each row the values of its own group or window."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from tests.api.members import Results, assert_exact, quiet, sample
from tests.libraries import host, opened
from tests.promise import rows_for
from tests.windows.test_schedule import weights_in

pytestmark = quiet
NAMES = "fitted", "residuals", "leverage", "std_residuals", "cooks_distance", "loo_residuals"


def by_definition(X, y, w, ridge, discounts=1.0):
    """Each of `NAMES`, for the rows of positive weight. `w` includes their discounts."""
    D, y = np.c_[np.ones(len(y)), np.nan_to_num(X)], np.nan_to_num(y)
    inverse = np.linalg.inv(D.T * w @ D + np.diag([0] + [ridge] * X.shape[1]))
    fitted, h = D @ inverse @ (D.T @ (w * y)), w * np.sum(D @ inverse * D, axis=1)
    e, q = y - fitted, D.shape[1]
    d = discounts * (w > 0)
    variance = w @ e**2 / (d.sum() - h.sum() * (d @ d) / d.sum())
    std = e * np.sqrt(w / (1 - h) / variance)
    return np.array([fitted, e, h, std, std**2 * h / (1 - h) / q, e / (1 - h)])


def awkward(lib, n):
    row = rows_for(lib)[0]
    X, Y = (a.astype(row.dtype).reshape(2, n, 2) for a in sample(2 * n, 2, (2,)))
    X[0, 7, 1] = Y[1, 12, 0] = np.nan
    w, ridge = (np.arange(n) % 7).astype(row.dtype), np.array([0, 2], row.dtype)
    return X, Y, w, ridge, 1e-8 if row.dtype == np.float64 else 3e-3


def test_groups(eager):
    X, Y, w, ridge, tolerance = awkward(eager, 40)
    by = np.where(np.arange(40) % 3, 5.0, 2.0)
    by[4] = np.nan
    given, weights = (eager.array(X), eager.array(Y)), eager.array(w)
    fit = gf.grouped(*given, by, weights=weights, ridge=eager.array(ridge), missing="drop")
    rows = fit.diagnose(*given, weights=weights, by=by)
    got = np.array([host(getattr(rows, name)) for name in NAMES])
    assert got.dtype == X.dtype
    assert np.isnan(got[:, :, 4]).all()
    assert_allclose(host(fit.predict(given[0], by=by)), got[0], atol=tolerance)
    for s, key, j in np.ndindex(2, 2, 2):
        own = w * (by == (2, 5)[key]) * np.isfinite(X[s].sum(1) + Y[s, :, j])
        want = by_definition(X[s], Y[s, :, j], own.astype(float), ridge[s])
        assert_allclose(got[:, s, own > 0, j], want[:, own > 0], atol=tolerance)
        assert host(rows.used)[s, own > 0, j].all()


def test_windows(eager):
    X, Y, w, ridge, tolerance = awkward(eager, 40)
    options = {
        "by": np.arange(40) % 2,
        "on": np.arange(40)[::-1] // 3,
        "halflife": 5,
        "min_rows": 6,
    }
    given, weights = (eager.array(X), eager.array(Y)), eager.array(w)
    more = {"weights": weights, "ridge": eager.array(ridge), "missing": "drop"}
    rows = gf.rolling(*given, 8, **options, **more).diagnose(*given, weights=weights)
    got = np.array([host(getattr(rows, name)) for name in NAMES])
    assert got.dtype == X.dtype
    for s, t, j in np.ndindex(2, 40, 2):
        d = weights_in(t, 40, 8, **options)
        own = w * d * np.isfinite(X[s].sum(1) + Y[s, :, j])
        if np.count_nonzero(own) < 6:
            assert np.isnan(got[:, s, t, j]).all()
        elif own[t]:
            want = by_definition(X[s], Y[s, :, j], own, ridge[s], d)
            assert_allclose(got[:, s, t, j], want[:, t], atol=tolerance)


def exactly(x, y, w, t):
    """Row t's residual, and its error when left out, for a line."""
    x, y, w = (np.array([Fraction(v) for v in a.tolist()]) for a in (x, y, w))
    x, y = x - w @ x / w.sum(), y - w @ y / w.sum()
    e = y[t] - x[t] * (w @ (x * y)) / (w @ (x * x))
    return float(e), float(e / (1 - w[t] * (1 / w.sum() + x[t] ** 2 / (w @ (x * x)))))


@pytest.mark.parametrize("halflife", [None, 4])
@pytest.mark.parametrize("case", ["near-perfect", "offset", "far row"])
def test_residuals_have_the_digits_of_sigma(case, halflife):
    rng, by = np.random.default_rng(0), np.arange(60) % 2
    x, noise = rng.normal(size=(2, 60))
    x[41] *= 1e7 if case == "far row" else 1
    y = {"near-perfect": x / 3 + 1e-13 * noise, "offset": 1e12 + x + noise}.get(case, x + noise)
    fit = gf.rolling(x, y, 12, by=by, halflife=halflife)
    rows, groups = fit.diagnose(x, y), gf.grouped(x, y, by).diagnose(x, y, by=by)
    for t in (23, 40, 41, 59):
        for got, w in [(rows, weights_in(t, 60, 12, by, None, halflife)), (groups, by == by[t])]:
            e, loo = exactly(x, y, 1.0 * w, t)
            assert_allclose(got.residuals[t], e, rtol=0, atol=1e-8 * fit.sigma[t])
            assert_allclose(got.loo_residuals[t], loo, rtol=1e-7)


def test_a_row_that_is_fitted_alone():
    X, y = sample(20, 2)
    X[:, 1] = np.arange(20) == 12
    rows = gf.rolling(X, y, 6).diagnose(X, y)
    assert rows.leverage[12] == 1
    assert_array_equal(np.flatnonzero(np.isnan(rows.loo_residuals)), [0, 1, 2, 3, 4, 12])
    rows = gf.rolling(X[:, 0], y, 2).diagnose(X[:, 0], y)
    assert (rows.leverage[1:] == 1).all()
    assert not rows.residuals[1:].any()


def test_predictions_for_new_rows_with_names_and_dates():
    X, y = sample(6000, 2)
    table = pd.DataFrame(X, columns=["a", "b"])
    by = np.minimum(np.arange(6000) // 5, 9).astype("M8[D]")  # sizes that need two batches
    fit, keys = gf.grouped(table, y, by), by[[5999, 0, 7]].astype("M8[ns]")
    got = fit.predict(table[["b", "a"]][:3], by=keys, interval="prediction", weights=[1, 2, 3])
    for i, key in enumerate(keys):
        alone = gf.ols(X[by == key], y[by == key])
        assert_allclose(got[i], alone.predict(X[[i]], interval="prediction", weights=[i + 1])[0])
    assert fit.estimable(X[:3], by=keys).all()
    assert fit.predict(X[:0], by=keys[:0]).shape == (0,)
    assert_allclose(fit.diagnose(X, y, by=by).residuals, y - fit.predict(X, by=by), atol=1e-12)
    with pytest.raises(ValueError, match="the key '1970-02-01' at row 1, but no such group"):
        fit.predict(X[:2], by=np.array([0, 31], "M8[D]"))
    with pytest.raises(ValueError, match="by has X's index in another order"):
        fit.predict(table, by=pd.Series(by)[::-1])


def test_other_rows_are_refused():
    (X, y), by, w = sample(30, 1), np.arange(30) % 2, 1 + np.arange(30) % 3
    groups, windows = gf.grouped(X, y, by, weights=w), gf.rolling(X, y, 5, weights=w)
    for call in (
        lambda: groups.diagnose(X, y, by=by),
        lambda: groups.diagnose(X, y, by=1 - by, weights=w),
        lambda: windows.diagnose(X, y),
        lambda: windows.diagnose(X[1:], y[1:], weights=w[1:]),
    ):
        with pytest.raises(ValueError, match="not the rows that were fitted"):
            call()
    with pytest.raises(ValueError, match="for a grouped fit pass by="):
        groups.diagnose(X, y)
    with pytest.raises(ValueError, match="by is for the fits of grouped"):
        gf.ols(X, y).predict(X, by=by)


@pytest.mark.parametrize("ridge", [0, 1])
def test_groups_that_fail_affect_no_other(ridge):
    (X, y), by = sample(30, 1), np.r_[np.arange(29) % 4, 4]
    y[0], w = np.inf, 1.0 * (by != 1)
    rows = gf.grouped(X, y, by, weights=w, ridge=ridge).diagnose(X, y, weights=w, by=by)
    assert np.isnan(rows.fitted[by == 0]).all()
    assert_allclose(
        rows.leverage[by == 2],
        by_definition(X, X[:, 0], 1.0 * (by == 2), ridge)[2, by == 2],
    )


def test_a_heavy_weight_aliases_nothing(eager):
    row = rows_for(eager)[0]
    X, y = (a.astype(row.dtype) for a in sample(40, 1))
    X, w, by = X + 1000, np.ones(40, row.dtype), np.arange(40) % 2
    w[3] = 1e28 if row.dtype == np.float64 else 1e9
    got = Results.of(gf.grouped(eager.array(X), eager.array(y), by, weights=eager.array(w)))
    assert_exact(got.at(1), X[1::2], y[1::2], w[1::2], row=row)


def test_the_ridge_reaches_the_statistics():
    X, y = sample(30, 2)
    alone = gf.ols(X[20:], y[20:], ridge=3)
    for fit in (gf.rolling(X, y, 10, ridge=3), gf.grouped(X, y, np.arange(30) // 10, ridge=3)):
        assert_allclose(fit.fvalue[-1], alone.fvalue)


def test_under_jit():
    jax = pytest.importorskip("jax")
    (X, y), by = sample(12, 1), np.arange(12) % 2

    def values(y):
        return gf.rolling(X, y, 4).diagnose(X, y).residuals, gf.grouped(X, y, by).predict(X, by=by)

    with opened("jax"):
        assert_allclose(jax.jit(values)(y), values(y), atol=1e-12)
