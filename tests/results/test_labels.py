"""Names and indexes, in what a fit gives back."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests.formula.r import TABLE

X, Y = TABLE[["x", "z"]], TABLE[["y", "age"]]
TABLES = {"pandas": lambda t: t, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_columns_are_matched_by_name(table):
    fit, swapped = gf.ols(table(X), table(Y)), table(X[["z", "x"]])
    assert_allclose(fit.predict(swapped), fit.predict(X.to_numpy()))
    assert fit.estimable(swapped).all()
    residuals = fit.diagnose(swapped, table(Y[["age", "y"]])).residuals
    assert_allclose(residuals, Y - fit.predict(X), atol=1e-12)
    for call in (fit.predict, fit.estimable, lambda other: fit.diagnose(other, Y)):
        with pytest.raises(ValueError, match="lacks 'z' and has 'w' besides"):
            call(table(TABLE[["x", "w"]]))


def test_default_names_count_as_none():
    fit = gf.ols(X, Y.y)
    assert_allclose(fit.predict(pd.DataFrame(X.to_numpy())), fit.predict(X))
    assert_allclose(gf.ols(X.to_numpy(), Y.y).predict(X), fit.predict(X))


def test_an_index_in_another_order_is_refused():
    fit, shuffled = gf.ols(X, Y.y), TABLE.sort_values("age")
    for call in [
        lambda: fit.diagnose(X, shuffled.y),
        lambda: fit.diagnose(X, Y.y, weights=shuffled.w * 0 + 1),
        lambda: fit.predict(X, interval="prediction", weights=shuffled.w),
        lambda: fit.diagnose(X, Y.y).robust(cluster=shuffled.firm),
        lambda: fit.diagnose(X, Y.y).robust(cluster=shuffled[["firm", "k"]]),
        lambda: fit.diagnose(X, Y.y).robust(time=shuffled.age),
    ]:
        with pytest.raises(ValueError, match="index in another order"):
            call()


def test_names_reach_summaries_and_tables():
    fit = gf.ols(X, Y)
    assert fit.table().loc[("age", "z"), "Estimate"] == fit.coef[2, 1]
    assert "Response age:" in fit.summary()
    assert list(gf.ols(X, Y.y).diagnose(X, Y.y).robust().table().index) == ["(Intercept)", "x", "z"]


def test_an_uncentred_r2_is_labelled():
    assert "R-squared (uncentred)" in gf.ols(X, Y.y, intercept=False).summary()
    assert "uncentred" not in gf.ols(X, Y.y).summary()


def test_group_keys_keep_their_type():
    years, zone = 1980 + np.arange(72) % 2, ZoneInfo("Asia/Tokyo")
    fit = gf.grouped(X, Y.y, years)
    assert_allclose(fit.table().loc[1981, "Estimate"], fit.coef[1])
    times = pl.Series([dt.datetime(year, 1, 1, tzinfo=zone) for year in years])
    table = gf.grouped(X, Y, times).table()
    assert str(table.index.levels[0].tz) == "Asia/Tokyo"
    assert_allclose(table.loc[(times[1], "y"), "Estimate"], fit.coef[1])
    pairs = gf.grouped(X, Y.y, TABLE[["g", "h"]])
    assert pairs.table().loc[("a", "up", "x"), "Estimate"] == pairs.coef[1, 1]


def test_a_terminal_escape_is_printed_escaped_and_still_looks_up():
    name = "a\x1b[2Jb"
    named = X.rename(columns={"x": name})
    single = gf.ols(named, Y.y)
    tables = single.table(), gf.ols(named, Y.rename(columns={"y": name})).table()
    tables += (gf.grouped(named, Y.y, [name, "c"] * 36).table(),)
    for shown in (*tables, tables[0].Estimate, single.summary(), single.test([0, 1, 0])):
        assert "\x1b" not in f"{shown}{shown!r}"
        assert "a\\x1b[2Jb" in str(shown)
    assert tables[0].loc[name, "Estimate"] == single.coef[1]


def test_rows_that_change_after_diagnose_are_noticed():
    y = Y.y.to_numpy().copy()
    rows = gf.ols(X, y).diagnose(X, y)
    y[3] += 1
    with pytest.raises(ValueError, match="changed after"):
        rows.robust()
