"""Indexes and names are respected, or the call is refused."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._inputs.keys import as_keys
from gramfit._inputs.labels import column_names, match_columns
from tests.libraries import host

pd, pl, pa, xr, nw = map(pytest.importorskip, ["pandas", "polars", "pyarrow", "xarray", "narwhals"])

D = pd.DataFrame({"x": [0, 1, 2, 3], "y": [7, 5, 3, 1], "w": [1, 2, 3, 4], "g": list("bbaa")})
CALLS = {
    "solve": gf.solve,
    "ols": gf.ols,
    "Gram.of": gf.Gram.of,
    "cross_validate": lambda X, y, **more: gf.cross_validate(X, y, folds=4, **more),
    "grouped": lambda X, y, **more: gf.grouped(X, y, [0] * 4, **more),
    "rolling": lambda X, y, **more: gf.rolling(X, y, 3, **more),
}
RNG = np.random.default_rng(0)
X, Y = RNG.integers(-9, 9, (12, 2)), RNG.normal(size=12)
COLUMNS = {"a": X[:, 0], "b": X[:, 1] * 1.0}
TABLES = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "pandas-nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "pandas-arrow": lambda: pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "arrow": lambda: pa.table(COLUMNS),
    "arrow-batch": lambda: pa.record_batch(COLUMNS),
    "narwhals": lambda: nw.from_native(pl.DataFrame(COLUMNS)),
    "xarray": lambda: xr.DataArray(X, dims=["t", "v"], coords={"v": ["a", "b"]}),
}
SERIES = {
    "list": list,
    "tuple": tuple,
    "pandas": pd.Series,
    "pandas-index": pd.Index,
    "polars": pl.Series,
    "arrow": pa.array,
    "arrow-chunks": lambda values: pa.chunked_array([values[:5], values[5:]]),
    "narwhals": lambda values: nw.from_native(pd.Series(values), series_only=True),
    "xarray": lambda values: xr.DataArray(values, dims="t"),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_same_index_in_another_order_is_refused(name):
    both_cures = r"X's index in another order.*\.loc\[X\.index\].*to_numpy"
    with pytest.raises(ValueError, match="y has " + both_cures):
        CALLS[name](D[["x"]], D.y.sort_values())
    with pytest.raises(ValueError, match="weights has " + both_cures):
        CALLS[name](D.x, D.y.to_numpy(), weights=D.w[::-1])
    with pytest.raises(ValueError, match="weights has y's index"):
        CALLS[name](D.x.to_numpy(), D[["y"]], weights=D.w[::-1])


def test_so_are_keys_and_lstsq_s_arguments():
    with pytest.raises(ValueError, match="by has X's index"):
        gf.grouped(D.x, D.y, D.g.sort_values())
    with pytest.raises(ValueError, match="folds has y's index"):
        gf.cross_validate(D.x.to_numpy(), D.y, folds=D.w[::-1])
    with pytest.raises(ValueError, match="b has a's index"):
        gf.lstsq(D[["x"]], D.y.sort_values())


def test_both_cures_work_and_other_labels_go_by_position():
    y = D.y.sort_values()
    assert_allclose(gf.ols(D[["x"]], y.loc[D.index]).coef, [7, -2])
    assert_allclose(gf.ols(D[["x"]], y.to_numpy()).coef, [1, 2])
    assert_allclose(gf.ols(D.x[:-1], D.y[1:]).coef, [5, -2])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 4), min_size=4, max_size=4),
    st.permutations(range(4)),
    st.booleans(),
    st.sampled_from(["int", "text", "nan", "time", "levels", "category"]),
)
def test_indexes_of_any_kind(own, order, lagged, kind):
    other = [own[i] + lagged for i in order]

    def index(labels, zone):
        labels = np.array(labels)
        return {
            "int": lambda: pd.Index(labels),
            "text": lambda: pd.Index(labels.astype(str)),
            "nan": lambda: pd.Index(np.where(labels == 2, np.nan, labels)),
            "time": lambda: pd.to_datetime(labels, utc=True).tz_convert(zone),
            "levels": lambda: pd.MultiIndex.from_arrays([labels // 2, labels % 2]),
            "category": lambda: pd.CategoricalIndex(labels),
        }[kind]()

    x, y = D.x.set_axis(index(own, "UTC")), D.y.set_axis(index(other, "Asia/Tokyo"))
    if own != other and sorted(own) == sorted(other):
        with pytest.raises(ValueError, match="another order"):
            gf.ols(x, y)
    elif own == other or set(own).isdisjoint(other):
        assert_allclose(gf.ols(x, y).coef, [7, -2])


def test_xarray_s_coordinates_and_dimensions():
    values = RNG.normal(size=(2, 3, 3))
    A = xr.DataArray(values, dims=["site", "t", "v"], coords={"site": ["p", "q"], "t": [1, 2, 3]})
    y = A.sum("v")
    assert_allclose(gf.solve(A, y), np.ones((2, 3)))
    for wrong in (y.sortby("t", ascending=False), y.sortby("site", ascending=False)):
        with pytest.raises(ValueError, match=r"another order.*reindex_like"):
            gf.solve(A, wrong)
        assert_allclose(gf.solve(A, wrong.reindex_like(A)), np.ones((2, 3)))
    with pytest.raises(ValueError, match="dimension 'v' of X would be matched with 't' of y"):
        gf.solve(A[0].T, y[0])


@pytest.mark.parametrize("table", TABLES)
def test_every_table_gives_its_numbers_and_names(table):
    fit = gf.ols(TABLES[table](), Y)
    assert_allclose(fit.coef, np.linalg.lstsq(np.c_[np.ones(12), X], Y)[0])
    assert list(fit.table().index[1:]) == ["a", "b"]


@pytest.mark.parametrize("series", SERIES)
def test_every_series_serves_as_y_weights_and_keys(series):
    make, w, by = SERIES[series], np.arange(1, 13), np.arange(12) % 2
    got, want = gf.grouped(X, make(Y), make(by), weights=make(w)), gf.grouped(X, Y, by, weights=w)
    assert_array_equal(got.coef, want.coef)
    assert got.groups.tolist() == [0, 1]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_with_gaps_dates_or_text(make):
    gaps = make({"a": [1, None, 3, 4, 2], "b": [True, False, True, None, False]})
    assert gf.ols(gaps, [1, 2, 3, 4, 5], missing="drop").nobs == 3
    days = np.arange(3).astype("datetime64[D]").tolist()
    for odd in (days, ["1", "2", "3"]):
        with pytest.raises(TypeError, match=r"X holds (dates|text|values that are not numbers)"):
            gf.ols(make({"a": [1.0, 2, 4], "b": odd}), [1, 2, 3])


def test_a_warning_names_the_column():
    with pytest.warns(gf.FitWarning, match=r"column 'again\\x1b' is aliased"):
        gf.ols(D[["x"]].assign(**{"again\x1b": D.x}), D.y)


def test_names_are_matched_or_refused():
    assert column_names(pd.DataFrame(X)) == ()
    assert column_names(pd.DataFrame(X, columns=[1990, 2000])) == ("1990", "2000")
    assert match_columns(("b", "c", "a"), ("a", "b", "c")) == [2, 0, 1]
    assert match_columns(None, ("a",)) is None
    with pytest.raises(ValueError, match="lacks 'b' and has 'c' besides"):
        match_columns(("a", "c"), ("a", "b"))
    with pytest.raises(ValueError, match="more than one is named 'a'"):
        match_columns(("a", "b", "a"), ("a", "a", "b"))


def test_a_lone_series_may_have_any_name():
    assert_allclose(gf.ols(D.x, D.y).predict(D.w), 7 - 2 * D.w)
    with pytest.raises(ValueError, match="lacks 'x'"):
        gf.ols(D.x, D.y).predict(D[["w"]])


def test_a_mask_is_never_dropped():
    rows = list(np.ma.array(X, mask=X[0, 0] == X))
    for masked in (rows, [list(row) for row in rows], tuple(rows)):
        with pytest.raises(TypeError, match="masked"):
            gf.ols(masked, Y)
    keys = np.ma.array([5, 6, 7], mask=[0, 1, 0])
    for given_as in (keys, list(keys), [(key, 1) for key in keys]):
        assert as_keys(given_as, 3).labels.tolist() == [0, -1, 1]


def test_huge_ids_stay_distinct():
    ids = [2**60, None, 2**60 + 1]
    for keys in (pd.Series(ids, dtype="Int64"), pl.Series(ids), pa.array(ids), ids):
        assert as_keys(keys, 3).distinct.tolist() == [2**60, 2**60 + 1]
    assert as_keys([2**63 + 1, -1, 2**63], 3).labels.tolist() == [2, 0, 1]


def test_keys_keep_their_zone_and_order():
    times = pd.Series(pd.to_datetime([1, 0, None, 1], unit="h", utc=True)).dt.tz_convert(
        "Asia/Tokyo"
    )
    for keys in (times, pl.from_pandas(times), pa.array(times)):
        distinct, labels = as_keys(keys, 4)
        assert [key.hour for key in distinct] == [9, 10]
        assert labels.tolist() == [1, 0, -1, 1]
    sizes = pd.Series(pd.Categorical(["s", "l", "s"], ["s", "m", "l"], ordered=True))
    for keys in (sizes, pa.array(sizes)):
        assert as_keys(keys, 3).distinct.tolist() == ["s", "l"]


def test_weights_and_ridge_add_leading_axes(lib):
    A, y = X.astype(np.float32), Y.astype(np.float32)
    w, ridges = RNG.integers(1, 4, (3, 12)), np.array([[0.0], [2.0]])
    got = gf.solve(lib.array(A), lib.array(y), weights=w, ridge=ridges.tolist())
    want = [[np.linalg.solve(X.T * v @ X + r * np.eye(2), X.T * v @ y) for v in w] for r in ridges]
    assert_allclose(host(got), want, rtol=1e-4)


def test_sparse_tensors_get_the_documented_error():
    torch, sparse = pytest.importorskip("torch"), pytest.importorskip("jax.experimental.sparse")
    for A, cure in ((torch.eye(3).to_sparse(), "to_dense"), (sparse.eye(3), "todense")):
        with pytest.raises(TypeError, match=rf"X is a sparse matrix; pass X\.{cure}"):
            gf.solve(A, [1, 2, 3])


def test_an_index_is_respected_wherever_it_came_from():
    x, y, other = D.x.to_numpy(), D.y.to_numpy() + np.array([0, 1, 0, 0]), D[::-1]
    stored = pickle.loads(pickle.dumps(gf.lm("w ~ x + I(x^2)", D)))
    assert stored.robust(cluster=D.g).df == 1
    calls = [
        lambda: gf.ols(x, y).diagnose(x, y).robust(cluster=[D.g, other.w]),
        lambda: gf.lm("y ~ x", nw.from_native(D), weights=other.w),
        lambda: gf.factorize(x, weights=D.w).solve(other.y),
        lambda: stored.robust(cluster=other.g),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="index in another order"):
            call()


def test_a_penalty_in_a_table_without_an_index_is_matched_by_its_columns():
    P = pl.DataFrame({"b": [30.0, 0.5], "a": [0.5, 1]})
    expected = gf.solve(X, Y, penalty=[[1, 0.5], [0.5, 30]])
    assert_allclose(gf.solve(pl.DataFrame(COLUMNS), Y, penalty=P), expected)
