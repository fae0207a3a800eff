"""Discounted rows, penalties and singletons count for what they contribute."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests.api.penalised import exact, second_difference
from tests.libraries import host
from tests.promise import rows_for
from tests.windows.test_schedule import weights_in

STATISTICS = "df_resid", "sigma", "stderr", "pvalues", "adj_r2", "fvalue", "aic", "bic"


def assert_covers(intervals, truth):
    """The first axis holds the simulations."""
    share = np.mean((intervals[..., 0] < truth) & (truth < intervals[..., 1]), axis=0)
    assert ((share > 0.92) & (share < 0.98)).all(), share


def by_definition(X, y, w, d, ridge=0.0):
    """`STATISTICS`, for precisions w and discounts d."""
    from scipy import stats

    X, y, w, d = (a[w * d > 0].astype(float) for a in (X, y, w, d))
    D, mean = np.c_[np.ones(len(y)), X], d @ d / d.sum()
    rows, v = d.sum() / mean, w * d / mean
    A = D.T * v @ D
    inverse = np.linalg.inv(A + np.diag([0] + [ridge / mean] * X.shape[1]))
    coef, trace = inverse @ (D.T @ (v * y)), np.sum(A * inverse)
    rss, total = v @ (y - D @ coef) ** 2, v @ (y - v @ y / v.sum()) ** 2
    df = rows - trace
    errors = np.sqrt(rss / df * np.diag(inverse))
    deviance = rows * (np.log(2 * np.pi * rss / rows) + 1)
    tests = 2 * stats.t.sf(abs(coef / errors), df), 1 - rss / df / (total / (rows - 1))
    criteria = deviance + 2 * (trace + 1), deviance + np.log(rows) * (trace + 1)
    return df, np.sqrt(rss / df), errors, *tests, (total - rss) / X.shape[1] / (rss / df), *criteria


def assert_statistics(fit, expected, at=(), rtol=1e-9):
    for name, value in zip(STATISTICS, expected, strict=True):
        assert_allclose(host(getattr(fit, name))[at], value, rtol, rtol / 10, err_msg=name)


def drawn(*shape, p=2, weighted=True):
    rng = np.random.default_rng(shape)
    X, w = rng.normal(size=(*shape, p)), rng.uniform(0.2, 5, shape) ** weighted
    return X, X.sum(axis=-1) / 4 + rng.normal(size=shape) / np.sqrt(w), w


@pytest.mark.parametrize("ridge", [0.0, 3.0])
@pytest.mark.parametrize("gaps", [False, True])
def test_a_half_life(ridge, gaps):
    (X, y, w), rng = drawn(90), np.random.default_rng(0)
    Y, options = np.c_[y, y[::-1]], {"by": rng.integers(2, size=90), "halflife": 7.5}
    options["on"] = rng.integers(40, size=90)
    if gaps:
        Y[::4, 0], w[5::7] = np.nan, 0
    more = {"weights": w if gaps else None, "ridge": ridge, "missing": "drop"}
    fit = pickle.loads(pickle.dumps(gf.rolling(X, Y, 25, min_rows=4, **options, **more)))
    for t in np.argsort(options["on"])[[-1, -20, -40]]:
        for j in range(2):
            d = weights_in(t, 90, 25, **options) * np.isfinite(Y[:, j])
            assert_statistics(fit, by_definition(X, Y[:, j], w**gaps, d, ridge), (t, ..., j))
            assert_allclose(fit.rss[t, j], gf.ols(X, Y[:, j], weights=w**gaps * d, ridge=ridge).rss)


def test_every_library(lib):
    if lib.name.startswith("jax"):
        pytest.skip("JAX compiles for seconds; strict-no-float64 has the same arithmetic")
    row = rows_for(lib)[0]
    X, y, w = (a.astype(row.dtype) for a in drawn(16))
    w[3], d = 0, 0.5 ** (np.arange(16)[::-1] / 8)
    own = lib.array(X), lib.array(y), lib.array(w)
    fit = gf.rolling(*own[:2], None, weights=own[2], halflife=8, ridge=2.0)
    assert_statistics(fit, by_definition(X, y, w, d, 2), -1, row.statistics)
    gram = 0.25 * gf.Gram.of(*own[:2], weights=own[2]) + gf.Gram.of(*own[:2], weights=own[2])
    expected = by_definition(*(np.r_[a, a] for a in (X, y, w)), np.repeat([0.25, 1], 16))
    assert_statistics(gram.ols(), expected, rtol=row.statistics)


def test_under_jit(lib):
    if lib.name != "jax":
        pytest.skip("the weights are traced only by JAX")
    jax, (X, y, w) = pytest.importorskip("jax"), drawn(16)
    w[3], d = 0, 0.5 ** (np.arange(16)[::-1] / 8)
    fit = jax.jit(lambda w: gf.rolling(X, y, None, weights=w, halflife=8))(w)
    assert_allclose(jax.jit(lambda fit: fit.stderr)(fit)[-1], by_definition(X, y, w, d)[2])


def test_forgetting_survives_files_pickles_and_other_layouts(tmp_path):
    X, y, w = drawn(2, 40)
    Y = np.stack([y, y[:, ::-1]], axis=-1)
    Y[:, 35, 1], factor = np.nan, np.array([0.3, 1.5])
    old, new = (
        gf.Gram.of(X[:, at], Y[:, at], weights=w[:, at], missing="drop")
        for at in (slice(30), slice(30, 40))
    )
    (factor * old + new).save(tmp_path / "sums")
    for gram in gf.Gram.load(tmp_path / "sums"), pickle.loads(pickle.dumps(new + old * factor)):
        fit = gram.ols(ridge=[[0], [4]])
        for i, s, j in np.ndindex(2, 2, 2):
            d = np.repeat([factor[s], 1], [30, 10]) * np.isfinite(Y[s, :, j])
            assert_statistics(fit, by_definition(X[s], Y[s, :, j], w[s], d, 4 * i), (i, s, ..., j))


@pytest.mark.parametrize("factor", [1e-200, 0.5, 1e200])
def test_one_discount_for_all_the_rows_changes_no_error(factor):
    X, y, _ = drawn(20)
    plain, fit = gf.ols(X, y), (factor * gf.Gram.of(X, y)).ols()
    assert_statistics(fit, [getattr(plain, name) for name in STATISTICS])
    for interval in "confidence", "prediction":
        assert_allclose(fit.predict(X, interval=interval), plain.predict(X, interval=interval))
    rows, own = fit.diagnose(X, y, weights=np.full(20, factor)), plain.diagnose(X, y)
    assert_allclose(rows.std_residuals, own.std_residuals)
    assert_allclose(
        rows.robust("HC1").test([0, 1, 1]).pvalues, own.robust("HC1").test([0, 1, 1]).pvalues
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("window", "halflife"), [(None, 20), (None, 8), (30, 15)])
def test_intervals_cover_under_a_half_life(window, halflife, weighted):
    X, y, w = drawn(1000, 121, weighted=weighted)
    given = w[:, :-1] if weighted else None
    fit = gf.rolling(X[:, :-1], y[:, :-1], window, halflife=halflife, weights=given)
    assert_covers(fit.conf_int()[:, -1], [0, 0.25, 0.25])
    ahead = fit.predict(X[:, None, -1:], interval="prediction", weights=w[:, None, -1:])
    assert_covers(ahead[:, -1, 0, 1:], y[:, -1])


def test_intervals_cover_after_forgetting():
    X, y, w = drawn(60, 1000, 10)
    gram = gf.Gram.of(X[0], y[0], weights=w[0])
    for step in range(1, 60):
        gram = 0.9 * gram + gf.Gram.of(X[step], y[step], weights=w[step])
    assert_covers(gram.ols().conf_int(), [0, 0.25, 0.25])
    assert 0.02 < np.mean(gram.ols().test("x0 = 0.25, x1 = 0.25").f_pvalue < 0.05) < 0.08


def test_a_huge_ridge_leaves_the_deviation_of_y():
    X, y, _ = drawn(30, p=27)
    path = gf.ols(X, y, ridge=[0, 1e9])
    assert_allclose(path.df_resid, [2, 29], 1e-6)
    fits = [
        gf.ols(X, y, ridge=1e9),
        gf.ols(X, y, penalty=np.full(27, 1e9)),
        gf.Gram.of(X, y).ols(penalty=1e9 * np.eye(27)),
        gf.factorize(X, intercept=True, ridge=1e9).ols(y),
        gf.ols(X, y, ridge=1e9, absorb=np.zeros(30)),
        gf.grouped(X, y, np.zeros(30), ridge=1e9),
        gf.rolling(X, y, 30, ridge=1e9),
    ]
    for fit in fits:
        assert_allclose(np.ravel(fit.sigma)[-1], y.std(ddof=1), 1e-6)
    assert "on 29 degrees of freedom" in fits[0].summary()
    assert gf.anova(gf.ols(X[:, :0], y), fits[0])["Pr(>F)"].iloc[1] > 0.99


@pytest.mark.parametrize("stiffness", [1, 1e8, 1e16])
def test_a_smoother_spends_its_trace(stiffness):
    y, P = drawn(12)[1], stiffness * second_difference(12)
    fit = gf.ols(np.eye(12), y, intercept=False, penalty=P)
    assert_allclose(fit.df_resid, 12 - float(exact(np.eye(12), y, None, False, P=P)[3]), 1e-9)


@pytest.mark.parametrize(("n", "p", "ridge"), [(30, 27, 20.0), (30, 5, 10.0), (20, 30, 40.0)])
@pytest.mark.parametrize("general", [False, True])
def test_intervals_cover_slopes_that_the_penalty_describes(n, p, ridge, general):
    rng = np.random.default_rng(n * p)
    P = ridge * (np.eye(p) + general * second_difference(p))
    X, w = rng.normal(size=(n, p)), rng.uniform(0.5, 2, n)
    slopes = np.linalg.cholesky(np.linalg.inv(P)) @ rng.normal(size=(p, 2000))
    Y = X @ slopes + rng.normal(size=(n, 2000)) / np.sqrt(w)[:, None]
    fit = gf.ols(X, Y, weights=w, **({"penalty": P} if general else {"ridge": ridge}))
    assert_covers(fit.conf_int()[1:].swapaxes(0, 1), slopes.T)
    assert_allclose(np.mean(fit.sigma**2), 1, 0.03)


def lone_panel():
    i = np.arange(320)
    x = np.sin(i**2)
    return {"id": np.where(i < 20, i // 5, i), "x": x, "y": x / 2 + np.cos(3 * i**2)}


def test_singletons_are_no_clusters():
    pytest.importorskip("formulaic")
    model = gf.lm("y ~ x | id", lone_panel())
    robust = model.robust(cluster="id")
    assert_allclose(robust.conf_int(), [[-0.347, 0.823]], atol=5e-4)
    assert (robust.df, model.nobs) == (3, 320)
    assert "300 singletons" in model.summary()
    assert "300 singletons" in robust.summary()
    assert "300 singletons" in gf.lm("y ~ x | id", lone_panel(), by=np.zeros(320)).summary()


def without_singletons(factors, kept):
    while True:
        alone = np.any([np.bincount(keys, kept)[keys] == 1 for keys in factors], axis=0) & kept
        if not alone.any():
            return kept
        kept = kept & ~alone


@pytest.mark.parametrize("seed", range(6))
def test_robust_errors_are_those_of_the_other_rows(seed):
    (X, y, w), rng = drawn(120 + seed), np.random.default_rng(seed)
    n, Y = len(y), np.c_[y, y[::-1]]
    factors = [rng.integers(size, size=n) for size in (55, 25)[: 1 + seed % 2]]
    w[::9], time = 0, rng.integers(60, size=n)
    Y[::5, 0] = np.nan if seed > 2 else Y[::5, 0]
    options = {"absorb": factors, "missing": "drop", "ridge": 0.5 * (seed % 3 == 1)}
    rows = gf.ols(X, Y, weights=w, **options).diagnose(X, Y, weights=w)
    calls = [{"kind": "HC0"}, {"kind": "HC1"}, {"cluster": factors[0]}, {"lags": 2, "time": time}]
    calls += [{"kind": "HC3"}] * (len(factors) == 1)
    for j in range(2):
        own = w * without_singletons(factors, (w > 0) & np.isfinite(Y[:, j]))
        rest = gf.ols(X, Y[:, j], weights=own, **options).diagnose(X, Y[:, j], weights=own)
        for call in calls:
            assert_allclose(rows.robust(**call).conf_int()[:, j], rest.robust(**call).conf_int())


def test_intervals_cover_beside_singletons():
    rng = np.random.default_rng(0)
    firm = np.r_[np.arange(160) // 4, 40 + np.arange(400)]
    x, w = rng.normal(size=560), rng.uniform(0.5, 2, 560)
    Y = (x + firm)[:, None] + rng.normal(size=(560, 1500)) / np.sqrt(w)[:, None]
    fit = gf.ols(x, Y, weights=w, absorb=firm)
    rows = fit.diagnose(x, Y, weights=w)
    for errors in fit, rows.robust(), rows.robust("HC2"), rows.robust(cluster=firm):
        assert_covers(errors.conf_int()[0], 1)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("absorbed", [False, True])
@pytest.mark.parametrize("noise", ["uneven", "clustered", "serial"])
def test_robust_intervals_cover_their_own_kind_of_noise(noise, absorbed, weighted):
    (X, _, w), rng = drawn(600, p=1, weighted=weighted), np.random.default_rng(1)
    group, E = np.arange(600) // 10, rng.normal(size=(600, 1000))
    E, call = {
        "uneven": (E * np.abs(X), {"kind": "HC3"}),
        "clustered": (E + X * rng.normal(size=(60, 1000))[group], {"cluster": group}),
        "serial": (E + np.roll(E, 1, axis=0), {"lags": 4}),
    }[noise]
    Y = X + E / np.sqrt(w)[:, None]
    fit = gf.ols(X, Y, weights=w, absorb=group if absorbed else None)
    assert_covers(fit.diagnose(X, Y, weights=w).robust(**call).conf_int()[-1], 1)
