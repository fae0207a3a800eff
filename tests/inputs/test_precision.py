"""Each column of a table is judged at the precision in which it arrived."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from gramfit.sklearn import LinearRegression
from tests.libraries import host

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")

i = np.arange(40)
a, b = np.float32(10 * np.sin(i) + 30), np.float32(7 * np.cos(2 * i) + 20)
TABLE = pd.DataFrame({"a": a, "b": b, "s": a + b, "k": i % 3})
EXACT = TABLE.astype(float).assign(s=a.astype(float) + b)
y = 1 + 2 * EXACT.a.to_numpy() - b + i % 3 + np.random.default_rng(0).normal(size=40)


def saved(gram, path):
    gram.save(path / "gram.npz")
    return gf.Gram.load(path / "gram.npz")


WAYS = {
    "ols": lambda X: gf.ols(X, y).coef,
    "solve": lambda X: gf.solve(X, y),
    "lstsq": lambda X: gf.lstsq(X, y)[0],
    "weights": lambda X: gf.ols(X, y, weights=1.0 + i).stderr,
    "drop": lambda X: gf.ols(X, np.where(i == 3, np.nan, y), missing="drop").coef,
    "absorb": lambda X: gf.ols(X, y, absorb=i % 4).coef,
    "absorbed rows": lambda X: gf.ols(X, y, absorb=i % 4).predict(X, absorb=i % 4),
    "grouped": lambda X: gf.grouped(X, y, i % 2).coef,
    "rolling": lambda X: gf.rolling(X, y, 25).coef,
    "Gram": lambda X: (gf.Gram.of(X[:20], y[:20]) + gf.Gram.of(X[20:], y[20:])).solve(),
    "subset": lambda X: gf.Gram.of(X, y).ols(columns=[3, 2, 0, 1]).coef,
    "factorize": lambda X: pickle.loads(pickle.dumps(gf.factorize(X))).solve(y),
    "folds": lambda X: gf.cross_validate(X, y, columns=[[0, 1, 2], [3, 0, 1, 2]]).test_mse,
    "predict": lambda X: gf.ols(X, y).predict(EXACT),
    "leverage": lambda X: gf.ols(X, y).diagnose(X, y).leverage,
    "estimator": lambda X: LinearRegression().fit(X, y).coef_,
    "partial_fit": lambda X: LinearRegression().partial_fit(X, y).coef_,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_float32_total_is_fitted_as_an_exact_one(way, container):
    assert_allclose(WAYS[way](container(TABLE)), WAYS[way](EXACT), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", ["Float32", "float[pyarrow]"])
def test_nullable_columns(dtype):
    assert np.isnan(gf.ols(TABLE.astype(dict.fromkeys("abs", dtype)), y).coef[3])


def test_a_dask_frame():
    frame = pytest.importorskip("dask.dataframe").from_pandas(TABLE.assign(y=y), 3)
    assert_allclose(gf.ols(frame[[*"absk"]], frame.y).coef, gf.ols(EXACT, y).coef, rtol=1e-4)


def test_beside_every_library(lib64):
    coef = host(gf.ols(TABLE, lib64.array(y)).coef)
    assert_allclose(coef, gf.ols(EXACT, y).coef, rtol=1e-4)
    assert_allclose(host(gf.solve(TABLE, lib64.array(y))), gf.solve(EXACT, y), rtol=1e-4)


def test_a_file_keeps_it_and_names_reorder_it(tmp_path):
    first = saved(gf.Gram.of(EXACT[:20], y[:20]), tmp_path)
    second = saved(gf.Gram.of(TABLE[20:][[*"kbsa"]], y[20:]), tmp_path)
    assert_allclose((first + second).ols().coef, gf.ols(EXACT, y).coef, rtol=1e-4)


@pytest.mark.parametrize("more", ["k", "log(a)", "I(a^3)", "k:a", "k | g", "factor(k):b"])
def test_formulas(more):
    model, wanted = (
        gf.lm(f"y ~ a + b + s + {more}", table.assign(y=y, g=i % 4)) for table in (TABLE, EXACT)
    )
    assert_allclose(model.coef, wanted.coef, rtol=1e-4)
    assert_allclose(model.predict(TABLE.assign(g=i % 4)), wanted.fitted, rtol=1e-5)


def test_a_square_that_float32_columns_explain():
    """cos 2i is a quadratic in sin i."""
    model = gf.lm("y ~ a + b + s + I(a^2)", TABLE.assign(y=y))
    assert_allclose(model.coef, [*gf.lm("y ~ a + b", EXACT.assign(y=y)).coef, np.nan, np.nan])


@pytest.mark.parametrize("seed", range(30))
def test_drawn_tables_lose_only_the_dependent_column(seed):
    """Times and nearly equal columns stay, though float32 could not tell them from rounding."""
    rng = np.random.default_rng(seed)
    n = rng.integers(20, 400)
    parts = [rng.normal(*10 ** rng.uniform(0, 2, 2), n).astype(np.float32), rng.integers(0, 9, n)]
    parts.append(rng.normal(size=n).astype(rng.choice([np.float32, np.float64])))
    close = rng.normal(size=n)
    others = [1_700_000_000 + rng.integers(0, 50, n), close, close + 1e-8 * rng.normal(size=n)]
    columns = [*parts, np.float32(sum(part.astype(float) for part in parts)), *others]
    order = rng.permutation(7)
    fit = gf.ols(pd.DataFrame({f"x{j}": columns[j] for j in order}), rng.normal(size=n))
    assert np.flatnonzero(np.isnan(fit.coef[1:])).tolist() == [np.flatnonzero(order < 4)[-1]]


def test_whole_numbers_in_float32_were_not_rounded():
    table = pd.DataFrame({"year": np.float32(1980 + i), "y": y})
    formula = "y ~ year + I(year^2) + I(year^3) + I(year^4)"
    assert_allclose(gf.lm(formula, table).coef, gf.lm(formula, table.astype(float)).coef)
