"""What `env` lends a formula gives the right predictions, or none."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import gramfit as gf

RNG = np.random.default_rng(0)
K = RNG.normal(size=100)
D = pd.DataFrame({"x": RNG.normal(size=100), "g": list("ab") * 50})
D["y"] = 2 * D.x + 3 * K
TABLES = {"pandas": lambda d: d, "polars": pl.from_pandas, "dict": lambda d: d.to_dict("list")}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("form", [np.array, list, pd.Series, pl.Series])
@pytest.mark.parametrize("formula", ["y ~ x + k", "y ~ g + x + I(2*k)", "y ~ x + offset(3*k)"])
def test_a_column_serves_only_the_fitted_rows(formula, form, table):
    model = pickle.loads(pickle.dumps(gf.lm(formula, table(D), env={"k": form(K)})))
    assert_allclose(model.predict(table(D)), D.y)
    assert_allclose(model.predict(table(D[["x", "g"]])), D.y)
    for other in (D[::-1], D[::-1].reset_index(drop=True), D.assign(x=-D.x)):
        for call in (model.predict, model.mse):
            with pytest.raises(ValueError, match=r"env\['k'\] belongs to the 100 rows"):
                call(table(other))
    for rows in (slice(None, None, -1), slice(3)):
        assert_allclose(model.predict(table(D.assign(k=K)[rows])), D.y[rows])


def test_so_it_does_if_it_is_the_only_regressor():
    model = gf.lm("y ~ k", {"y": 3 * K}, env={"k": K})
    assert_allclose(model.predict({"k": [1, 2]}), [3, 6])
    with pytest.raises(ValueError, match="belongs to"):
        model.predict({"y": 3 * K[::-1]})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.mean()) / x.std(),
        lambda x: x / x.max(),
        lambda x: x > np.median(x),
        lambda x: np.where(x > x.mean(), "high", "low"),
        lambda x: np.argsort(np.argsort(x)),
        lambda x: pd.Series(x).shift(1),
        lambda x: x * K,
        np.cumsum,
    ],
)
def test_a_function_that_looks_at_other_rows_serves_only_the_fitted_ones(function):
    model = gf.lm("y ~ z(x)", D, env={"z": function})
    assert_allclose(model.predict(D), model.pad(model.fitted))
    for new in (D.nsmallest(3, "x"), D.assign(x=D.x + 5)):
        with pytest.raises(ValueError, match=r"env\['z'\] to treat each row alone"):
            model.predict(new)


@pytest.mark.parametrize(
    "term",
    [
        "hinge(x, at = 0.5)",
        "pair(x, g)",
        "sign(x)",
        "powers(x)",
        "I(x - m(x))",
        "poly(hinge(x, 0), 2)",
    ],
)
def test_any_other_serves_all(term):
    env = {
        "hinge": lambda x, at: np.maximum(x - at, 0),
        "pair": lambda x, g: np.where(g == "a", x, np.exp(x)),
        "sign": lambda x: np.where(x > 0, "up", "down"),
        "powers": lambda x: np.c_[x, x**2],
        "m": np.mean,
    }
    model = gf.lm(f"y ~ {term}", D, env=env)
    for rows in (slice(None, None, -1), slice(3), slice(1)):
        assert_allclose(model.predict(D[rows]), model.fitted[rows])
