"""Columns that hold only rounding: residue of zero, and constants that differ in their last bit."""

import numpy as np
import pytest
import scipy.optimize

import gramfit as gf
from gramfit.sklearn import LinearRegression
from tests.libraries import host
from tests.promise import assert_promise, design, rows_for

k = np.arange(120)
noise = np.random.default_rng(0).normal(size=(2, 120))
y = 3 + np.cos(np.pi * k / 6) + noise[0]
RESIDUE = "column 3 is aliased.*rounding error"


def seasonal(phase=k, dtype=np.float64):
    """The first and the last harmonic of a period of 12."""
    angles = [(np.pi * h / 6 * phase).astype(dtype) for h in (1, 6)]
    return np.column_stack([wave(angle) for angle in angles for wave in (np.cos, np.sin)])


def test_residue_is_aliased_and_named(lib):
    for row in rows_for(lib)[: 1 if "jax" in lib.name else None]:
        X, b = seasonal().astype(row.dtype), y.astype(row.dtype)
        with pytest.warns(gf.FitWarning, match=RESIDUE):
            fit = gf.ols(lib.array(X), lib.array(b))
        assert int(fit.status) == gf.Status.RANK_DEFICIENT
        assert_promise(host(fit.coef)[:4], X[:, :3], b, intercept=True, row=row)
    with pytest.warns(gf.FitWarning, match=RESIDUE):
        coef = host(gf.solve(lib.array(X), lib.array(b)))
    assert coef[3] == 0
    assert_promise(coef[:3], X[:, :3], b, intercept=False, row=row)


WAYS = {
    "lstsq": lambda X, y: gf.lstsq(X, y)[0],
    "solve": gf.solve,
    "many responses": lambda X, y: gf.solve(X, np.tile(y[:, None], 40))[:, -1],
    "batch": lambda X, y: gf.solve(np.stack([X + 1] + [X] * 20), y)[-1],
    "Gram": lambda X, y: gf.Gram.of(X, y).solve(),
    "subset": lambda X, y: gf.Gram.of(np.c_[X, k], y).solve(columns=range(12)),
    "factorize": lambda X, y: gf.factorize(X).solve(y),
    "penalty": lambda X, y: gf.solve(X, y, penalty=1e-15 * (np.arange(12) == 0)),
    "complex": lambda X, y: (1j * gf.solve(1j * X, y)).real,
    "complex y": lambda X, y: gf.solve(X, (1 + 2j) * y).real,
    "estimator": lambda X, y: LinearRegression(fit_intercept=False).fit(X, y).coef_,
    "rolling": lambda X, y: gf.rolling(X, y, 120, intercept=False).coef[-1],
    "grouped": lambda X, y: gf.grouped(X, y, 0 * k, intercept=False).coef[0],
}
t = np.arange(144)
HARMONICS = np.column_stack([f(np.pi * h * t / 6) for h in range(1, 7) for f in (np.sin, np.cos)])


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("noisy", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_every_function_forecasts_as_without_the_residue(way, noisy):
    X, response = HARMONICS[:120], np.sin(np.pi * k / 6) + noisy * noise[0]
    wanted = np.linalg.lstsq(X * (np.arange(12) != 10), response)[0]
    np.testing.assert_allclose(np.nan_to_num(WAYS[way](X, response)), wanted, atol=1e-12)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("sign", [1, -1])
def test_residue_in_other_models(sign):
    X, clean, b = HARMONICS[:120], np.delete(HARMONICS, 10, axis=1), sign * y
    np.testing.assert_allclose(
        gf.nnls(X, b), np.insert(scipy.optimize.nnls(clean[:120], b)[0], 10, 0), atol=1e-12
    )
    fit, wanted = (gf.ols(A, b, absorb=k % 5) for A in (X, clean[:120]))
    np.testing.assert_allclose(fit.coef, np.insert(wanted.coef, 10, np.nan), atol=1e-12)


@pytest.mark.parametrize("intercept", [True, False])
def test_new_residue_is_estimable_but_a_real_value_is_not(intercept):
    clean = np.delete(HARMONICS, 10, axis=1)
    with pytest.warns(gf.FitWarning):
        fit = gf.ols(HARMONICS[:120], y, intercept=intercept)
    wanted = gf.ols(clean[:120], y, intercept=intercept).predict(clean)
    np.testing.assert_allclose(fit.predict(HARMONICS), wanted, atol=1e-12)
    assert fit.estimable(HARMONICS).all()
    assert not fit.estimable(HARMONICS + 1e-3).any()


@pytest.mark.parametrize(
    "X",
    [
        seasonal(k[::-1]),
        seasonal((k + 1) % 12),
        seasonal(k + 24_000),
        seasonal(dtype=np.float32),
        np.c_[k, k**2, 5 * noise[1], np.sin(np.pi * k)],
    ],
    ids=["reversed", "cyclic", "far phase", "made in float32", "beside a trend"],
)
def test_residue_of_any_kind(X):
    weights = 1e9 * (1 + k % 3)
    for call, columns in ((gf.ols, X), (gf.solve, np.c_[X, np.ones(120, X.dtype)])):
        with pytest.warns(gf.FitWarning, match=RESIDUE):
            call(columns, y, weights=weights)


def test_residue_through_sums_and_formulas():
    with pytest.warns(gf.FitWarning, match=RESIDUE):
        gf.Gram.of(seasonal(), y).ols()
    with pytest.warns(gf.FitWarning, match="'d'.* aliased"):
        gf.lm("y ~ a + b + c + d", {"y": y, **dict(zip("abcd", seasonal().T, strict=True))})


@pytest.mark.parametrize(
    ("column", "response"),
    [
        (1e-14 * noise[1], y + noise[1]),
        (1e-200 * noise[1], y),
        (1e-6 * noise[1], y),
        (np.exp(-k / 4), y),
        (np.cos(np.pi * k) + 1e-11 * noise[1], y),
        (1e-14 * (np.cos(np.pi * k / 6) + 1e-3 * noise[1]), y),
    ],
    ids=["explains y", "far too small", "too large", "small at the end", "dependent", "collinear"],
)
def test_other_tiny_columns_are_kept(column, response):
    X = np.c_[seasonal()[:, :3], column]
    assert gf.ols(X, response).status == gf.Status.OK
    assert np.isfinite(gf.solve(design(X, True), response)).all()


def test_a_complex_column_is_judged_whole(lib64):
    """Its coefficient is nearly real, so only one of its two parts explains y."""
    X, b = np.c_[seasonal()[:, :3], 1e-14 * noise[1]] + 0j, y + 9 * noise[1] + 1j * noise[0]
    np.testing.assert_allclose(host(gf.solve(lib64.array(X), lib64.array(b)))[3], 9e14, rtol=0.1)


def test_a_ridge_makes_residue_harmless():
    assert abs(gf.ols(seasonal(), y, ridge=1e-3).coef[-1]) < 1e-6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_the_estimator_warns_of_a_nearly_constant_column(dtype, method):
    def fitted(column):
        X = np.c_[noise[1], column, np.full(120, 0.1)].astype(dtype)
        return getattr(LinearRegression(), method)(X, y.astype(dtype), sample_weight=1 + k % 3)

    with pytest.warns(gf.FitWarning, match="column 1 is constant but for the last bit"):
        model = fitted(dtype(0.3) + np.spacing(dtype(0.3)) * (k % 3).astype(dtype))
    assert model.rank_ == 1
    np.testing.assert_allclose(model.coef_[1:], 0, atol=1e-8)
    assert fitted(2 * noise[1]).rank_ == 1  # silent, as scikit-learn is


@pytest.mark.parametrize(
    ("x", "heavy"),
    [
        (np.float32(20240102 + 2 * k[:15]), 1),
        (np.float32(1 + k[:20]), 1e14),
        (np.float64(1 + k[:20]), 1e32),
    ],
    ids=["dates", "float32", "float64"],
)
def test_the_estimator_keeps_a_column_that_only_looks_constant(x, heavy):
    for row in (0, 14):
        weights = np.where(k[: len(x)] == row, heavy, 1).astype(x.dtype)
        model = LinearRegression().fit(x[:, None], 2 * (x - x[0]), weights)
        np.testing.assert_allclose(model.coef_, 2, rtol=1e-6)
