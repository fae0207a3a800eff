"""The rank of three or more factors with too many levels for a dense matrix."""

import numpy as np
import pytest

import gramfit as gf
from gramfit._absorb import dummies, schur
from tests.absorb import panels


def absorbed_rank(factors, weights=None):
    n = len(factors[0])
    fit = gf.ols(np.empty((n, 0)), np.sin(np.arange(n) ** 2), absorb=factors, weights=weights)
    return fit.nobs - fit.df_resid


def ages(regions):
    region, age, period = np.indices((regions, 4, 4)).reshape(3, -1)
    return [region * 4 + age, region * 4 + period, region * 7 + period - age + 3]


def test_it_adds_over_the_connected_parts():
    x, noise = np.random.default_rng(0).normal(size=(2, 8000, 1000))
    fit = gf.ols(x[:, 0], x[:, :1] + noise, absorb=ages(500))
    assert (fit.df_resid == 1999).all()
    lower, upper = fit.conf_int()[0].T
    assert 0.92 < np.mean((lower < 1) & (upper > 1)) < 0.98


def test_trade_between_countries():
    """Each of three pairs of the indices is a factor: inclusion and exclusion give the rank."""
    a, b, t = np.indices((40, 45, 42)).reshape(3, -1)
    expected = 40 * 45 * 42 - 39 * 44 * 41
    assert absorbed_rank([a * 45 + b, a * 42 + t, b * 42 + t]) == expected


def test_workers_firms_years_and_ages():
    rng = np.random.default_rng(0)
    worker, year = np.indices((9000, 4)).reshape(2, -1)
    firm = np.where(year < 2, worker % 2500, rng.integers(2500, size=9000)[worker])
    firm = np.where(worker % 3, firm, np.where(year < 1, worker % 2500, (worker + 1) % 2500))
    age, two = year + rng.integers(10, size=9000)[worker], absorbed_rank([worker, firm])
    assert absorbed_rank([worker, firm, year]) == two + 3
    assert absorbed_rank([worker, firm, year, age]) == two + 3 + 12 - 1


@pytest.mark.parametrize("seed", range(40))
def test_any_design_has_the_rank_of_its_dummies(seed, monkeypatch):
    monkeypatch.setattr(dummies, "MOST_DENSE", 0)
    monkeypatch.setattr(schur, "SMALL", 200 * (seed % 2))
    rng = np.random.default_rng(seed)
    n = rng.integers(10, 200)
    part = rng.integers(1 + seed % 4, size=n)
    factors = [keys * 4 + part * rng.integers(2) for keys in panels.random_factors(rng, n)]
    factors += [rng.integers(rng.integers(1, n), size=n), factors[0] + factors[-1]]
    w = rng.uniform(0.1, 10, n) * (rng.random(n) < 0.8)
    D = np.column_stack([keys[w > 0, None] == np.unique(keys) for keys in factors])
    assert absorbed_rank(factors, w) == np.linalg.matrix_rank(D.astype(float))


def test_a_chain_too_slack_to_tell_from_a_relation_is_warned_of():
    a, b = np.indices((3000, 6)).reshape(2, -1)
    with pytest.warns(gf.FitWarning, match="ILL_CONDITIONED"):
        absorbed_rank([a, a + b, 2 * a + b])


def test_a_rank_that_is_out_of_reach_is_warned_of(monkeypatch):
    monkeypatch.setattr(schur, "MOST_ENTRIES", 10**4)
    a, b, t = np.indices((40, 45, 42)).reshape(3, -1)
    with pytest.warns(gf.FitWarning, match="ILL_CONDITIONED"):
        absorbed_rank([a * 45 + b, a * 42 + t, b * 42 + t])
