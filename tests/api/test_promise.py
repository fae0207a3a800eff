"""The promise, against exact arithmetic and the public reference data."""

import json

import numpy as np
import pytest

import gramfit as gf
from tests import reference
from tests.libraries import host
from tests.promise import assert_promise, hard_problem, rows_for

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST += [f"Wampler{i}" for i in range(1, 6)]


@pytest.mark.parametrize(("n", "p", "weighted"), [(23, 3, True), (300, 6, False)])
def test_ols_keeps_the_promise(lib, n, p, weighted):
    rng = np.random.default_rng([n, p])
    for row in rows_for(lib):
        for _ in range(25):
            X, y, w = hard_problem(rng, n, p, row, intercept=True, weighted=weighted)
            fit = gf.ols(lib.array(X), lib.array(y), weights=lib.array(w))
            coef, sigma, stderr = host(fit.coef), float(fit.sigma), host(fit.stderr)
            assert coef.dtype == stderr.dtype == row.dtype
            assert_promise(coef, X, y, w, intercept=True, row=row, sigma=sigma, stderr=stderr)


def test_the_intercepts_error_beside_nearly_equal_columns(lib64):
    # Their offsets cancel in it, as the columns do.
    rng = np.random.default_rng(0)
    for offset in [1, 10, 1000] * 4:
        x = rng.normal(offset, size=23)
        X = np.c_[x, rng.normal(size=23), 0.7 * x + 3e-9 * rng.normal(size=23)]
        y, w = x + rng.normal(size=23), np.ones(23)
        fit = gf.ols(lib64.array(X), lib64.array(y), weights=lib64.array(w))
        exact = reference.exact_fit(np.c_[w, X], y)
        np.testing.assert_allclose(host(fit.stderr), exact.se, rtol=1e-12)


def test_solve_keeps_the_promise_in_a_batch(lib):
    rng = np.random.default_rng(1)
    for row in rows_for(lib):
        problems = [
            hard_problem(rng, 40, 4, row, intercept=False, weighted=True) for _ in range(60)
        ]
        X, y, w = (lib.array(np.stack(part)) for part in zip(*problems, strict=True))
        result = gf.solve(X, y, weights=w)
        assert type(result) is type(X)
        assert result.device == X.device
        for coef, problem in zip(host(result), problems, strict=True):
            assert_promise(coef, *problem, intercept=False, row=row)


@pytest.mark.parametrize("name", NIST)
def test_nist(data_dir, name):
    case = reference.load(data_dir / "nist" / f"{name}.dat")
    exact = reference.exact_fit(case.design, case.y)
    fit = gf.ols(case.X, case.y, intercept=case.has_intercept)
    for coef in (fit.coef, gf.solve(case.design, case.y), gf.lstsq(case.design, case.y)[0]):
        assert reference.digits(coef, exact.coef) >= 13
    assert reference.digits(fit.stderr, exact.se) >= 8
    assert fit.r2 == pytest.approx(case.r2, rel=1e-7)


def test_prostate_matches_r(data_dir):
    answers = json.loads((data_dir / "prostate_r.json").read_text())["all_rows"]
    table = np.loadtxt(data_dir / "prostate.data", skiprows=1, usecols=range(1, 10))
    for formula, columns in [
        ("lpsa ~ . - train", range(8)),
        ("lpsa ~ lcavol + svi + lcp", [0, 4, 5]),
    ]:
        fit = gf.ols(table[:, columns], table[:, 8])
        for name in ("coef", "stderr", "pvalues", "sigma", "r2", "adj_r2"):
            want = answers[formula][name]
            want = list(want.values()) if isinstance(want, dict) else want
            np.testing.assert_allclose(getattr(fit, name), want, rtol=1e-10)
