"""Robust errors and tests that are only rounding are NaN, with a warning."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests.libraries import host
from tests.promise import rows_for
from tests.results.exact import Exact, root


def lost():
    return pytest.warns(gf.FitWarning, match="lost in rounding")


def two_by_two(n=24):
    i = np.arange(n)
    g, post = i // (n // 2), i % 2
    return np.c_[g, post, g * post], np.sin(i**2.0), g


def test_clusters_whose_scores_add_to_zero(lib):
    if lib.name.startswith("jax"):
        pytest.skip("JAX compiles for seconds; strict-no-float64 has the same arithmetic")
    X, y, g = two_by_two()
    X, y = (lib.array(a.astype(rows_for(lib)[0].dtype)) for a in (X, y))
    with lost():
        robust = gf.ols(X, y).diagnose(X, y).robust(cluster=g)
    for values in robust.stderr, robust.pvalues, robust.cov(), robust.conf_int():
        assert np.isnan(host(values)).all()
    assert "*" not in robust.summary()
    with lost():
        assert np.isnan(host(robust.test("x0 + x2").f_pvalue))


@pytest.mark.parametrize("n", [24, 200_000])
@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("way", ["plain", "absorbed", "nested", "time"])
def test_whatever_the_size_and_the_route(n, offset, way):
    X, y, g = two_by_two(n)
    X, y, w = X + offset, y + offset * g, np.random.default_rng(0).uniform(1, 9, n)
    X, absorb = (X[:, 2:], [g, X[:, 1]]) if way == "absorbed" else (X, None)
    call = {"nested": {"cluster": [g, np.arange(n) // 4]}, "time": {"time": g, "lags": 1}}
    rows = gf.ols(X, y, weights=w, absorb=absorb).diagnose(X, y, weights=w)
    with pytest.warns(gf.FitWarning, match="NaN"):
        assert np.isnan(rows.robust(**call.get(way, {"cluster": g})).stderr).all()


@pytest.mark.parametrize("absorbed", [False, True])
def test_an_event_study_clustered_by_time(absorbed):
    unit, time = np.indices((10, 6)).reshape(2, -1)
    events = (unit < 5)[:, None] * (time[:, None] == np.arange(1, 6))
    controls = np.c_[unit[:, None] == np.arange(1, 10), time[:, None] == np.arange(1, 6)]
    X, absorb = (events, [unit, time]) if absorbed else (np.c_[controls, events], None)
    y = np.sin(np.arange(60) ** 2)
    with lost():
        robust = gf.ols(X, y, absorb=absorb).diagnose(X, y).robust(cluster=time)
    assert np.isnan(robust.stderr[-5:]).all()
    with lost():
        assert np.isnan(robust.test(np.eye(len(robust.coef))[-3:]).fvalue)


def test_one_combination_may_be_lost_alone():
    """The first group is one cluster, so its mean has no error. The other groups' have."""
    rng, g = np.random.default_rng(0), np.arange(60) % 3
    X, y = (g[:, None] == [0, 1]) * 1.0, rng.normal(size=60)
    cluster = np.where(g == 0, -1, np.arange(60) // 6)
    robust = gf.ols(X, y).diagnose(X, y).robust("HC0", cluster=cluster)
    assert_allclose(robust.stderr, root(np.diag(Exact(X, y).by_clusters(cluster))))
    with lost():
        assert np.isnan(robust.test([1, 1, 0]).stderr)
    with pytest.warns(gf.FitWarning, match="F is NaN"):
        assert np.isnan(robust.test(np.eye(3)[:2]).fvalue)


@pytest.mark.parametrize("seed", range(60))
def test_a_quiet_group_under_huge_weights_has_its_digits_or_a_warning(seed):
    rng = np.random.default_rng(seed)
    n, count = rng.integers(12, 25), rng.integers(2, 4)
    g = np.arange(n) % count
    X = (g[:, None] == np.arange(1, count)) * 1.0
    if seed % 4 == 3:
        x = rng.normal(size=n)
        X = np.c_[X, x, X * x[:, None]]
    y = rng.normal(size=n) * np.where(g == 0, 10 ** rng.uniform(-15, 0), 1) + rng.choice([0, 1]) * g
    heavy = [np.arange(n) == rng.integers(n), g == 0, rng.random(n)][seed % 3]
    w, cluster = 10 ** (heavy * rng.uniform(5, 16)), np.arange(n) // 3
    exact, rows = Exact(X, y, w), gf.ols(X, y, weights=w).diagnose(X, y, weights=w)
    for call, covariance in [
        ({"kind": "HC0"}, exact.by_rows(0)),
        ({"kind": "HC3"}, exact.by_rows(2)),
        ({"kind": "HC0", "cluster": cluster}, exact.by_clusters(cluster)),
    ]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            errors = rows.robust(**call).stderr
        known = np.isfinite(errors)
        assert bool(caught) != known.all()
        assert_allclose(errors[known], root(np.diag(covariance))[known], 1e-8)
