import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")


@pytest.fixture
def table():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    return table.assign(y=2 * table.a - 3 * table.b, key=np.arange(60))


def test_partitions_are_matched_by_name(table, tmp_path):
    table[["a", "b"]][:30].to_csv(tmp_path / "0.csv", index=False)
    table[["b", "a"]][30:].to_csv(tmp_path / "1.csv", index=False)
    fit = gf.ols(dd.read_csv(tmp_path / "*.csv"), table.y.to_numpy())
    assert_allclose(fit.table().iloc[:, 0][["a", "b"]], [2, -3])
    pieces = [table[["a", "b"]][:30], table[["a", "key"]][30:]]
    other = dd.from_map(lambda piece: piece, pieces, meta=pieces[0][:0], enforce_metadata=False)
    with pytest.raises(ValueError, match=r"a partition of X.*lacks 'b' and has 'key'"):
        gf.solve(other, table.y)


def test_an_index_in_another_order_is_refused(table):
    X = dd.from_pandas(table[["a", "b"]], npartitions=3)
    within = table.y.iloc[np.r_[1, 0, 2:60]]
    for y in within, table.y.sort_values():
        for given in y, dd.from_pandas(y, npartitions=4, sort=False):
            with pytest.raises(ValueError, match="y has X's index in another order"):
                gf.solve(X, given)
    with pytest.raises(ValueError, match="weights has X's index in another order"):
        gf.Gram.of(X, table.y.to_numpy(), weights=table.key[::-1])
    assert_allclose(gf.solve(X, table.y.set_axis(table.index + 1)), [2, -3])


@pytest.mark.parametrize("step", ["merge", "merge and more", "shuffle", "nothing"])
def test_rows_after_a_shuffle_are_right_or_refused(table, step):
    frame = dd.from_pandas(table, npartitions=3)
    if step == "shuffle":
        frame = frame.shuffle("key")
    elif step != "nothing":
        right = table[["key", "y"]].sample(frac=1, random_state=0).reset_index(drop=True)
        frame = frame[["key", "a", "b"]].merge(dd.from_pandas(right, npartitions=3))
    if step == "merge and more":
        frame = frame.dropna().assign(z=1).rename(columns={"z": "w"}).astype(float).fillna(0)
    X, y, whole = frame[["a", "b"]], frame.y, frame.persist()
    for safe in (X, y), dask.persist(X, y), (whole[["a", "b"]].values, whole.y.values):
        assert_allclose(gf.solve(*safe), [2, -3])
    for apart in (X.persist(), y.persist()), (X.values, y.values), (X.persist(), y):
        try:
            coef = gf.solve(*apart)
        except ValueError as error:
            coef = None
            reason = str(error)
        if coef is None:
            assert step != "nothing"
            assert "persist" in reason
        else:
            assert_allclose(coef, [2, -3])


def test_a_chunked_data_array(table):
    xr = pytest.importorskip("xarray")
    X = xr.DataArray(table[["a", "b"]], dims=["time", "term"])
    y = xr.DataArray(table.y, dims="time")
    for given in (X.chunk(time=25), y.chunk(time=20)), (X.chunk(time=25), y), (X, y.chunk(time=7)):
        assert_allclose(gf.ols(*given).table().iloc[:, 0][["a", "b"]], [2, -3])
    with pytest.raises(ValueError, match="index in another order"):
        gf.ols(X.chunk(time=25), y[::-1].chunk(time=25))
