import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf

pd = pytest.importorskip("pandas")
NAMES = ["a", "b", "c"]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(40, 3)) + np.array([0, 5, 1e6]), columns=NAMES)
    return table.assign(y=table @ [2, -3, 1] + rng.normal(size=40), z=rng.normal(size=40))


@pytest.mark.parametrize("gaps", [(), (3,), (30,), (3, 30)])
def test_columns_and_responses_are_added_by_name(table, gaps):
    table.loc[list(gaps), "z"] = np.nan
    top, rest = table[:20], table[20:]
    gram = gf.Gram.of(top[NAMES], top[["y", "z"]], missing="drop")
    gram += gf.Gram.of(rest[["c", "a", "b"]], rest[["z", "y"]], missing="drop")
    whole = gf.ols(table[NAMES], table[["y", "z"]], missing="drop")
    assert pickle.loads(pickle.dumps(gram)).columns == ("a", "b", "c")
    assert_allclose(gram.ols().coef, whole.coef, rtol=1e-10)
    assert gram.ols().table().index.equals(whole.table().index)


def test_other_names_are_refused_and_none_go_by_position(table):
    gram = gf.Gram.of(table[["a", "b"]], table.y)
    with pytest.raises(ValueError, match="lacks 'b' and has 'c'"):
        gram + gf.Gram.of(table[["a", "c"]], table.y)
    with pytest.raises(ValueError, match="lacks 'y' and has 'z'"):
        gram + gf.Gram.of(table[["a", "b"]], table.z)
    plain = gf.Gram.of(table[["a", "b"]].to_numpy(), table.y.to_numpy())
    for total in gram + plain, plain + gram:
        assert total.columns == ("a", "b")
        assert_allclose(total.xtx, 2 * gram.xtx)


@pytest.mark.parametrize(
    ("columns", "meant"),
    [
        (["c", "a"], ["c", "a"]),
        (["b", -1], ["b", "c"]),
        ("b", ["b"]),
        (pd.Index(["b", "a"]), ["b", "a"]),
        (np.array(["c"]), ["c"]),
        (slice("a", "b"), ["a", "b"]),
        (slice("b", "a", -1), ["b", "a"]),
        (pd.Series({"c": True, "b": False, "a": False}), ["c"]),
    ],
)
def test_columns_are_chosen_by_name(table, columns, meant):
    fit = gf.Gram.of(table[NAMES], table.y).ols(columns=columns)
    assert fit.table().index.tolist()[1:] == meant
    assert_allclose(
        fit.predict(table[meant[::-1]]), gf.ols(table[meant], table.y).predict(table[meant])
    )
    by_name = gf.cross_validate(table[NAMES], table.y, columns=[columns, ["a"]], folds=2)
    assert_allclose(by_name.test_mse[0], gf.cross_validate(table[meant], table.y, folds=2).test_mse)


def test_a_name_that_is_absent_or_ambiguous_is_refused(table):
    with pytest.raises(ValueError, match="has 'd', but the columns of X are 'a', 'b', 'c'"):
        gf.Gram.of(table[NAMES], table.y).ols(columns=["d"])
    with pytest.raises(ValueError, match="more than one column of X is named 'a'"):
        gf.Gram.of(table[["a", "a"]], table.y).ols(columns=["a"])
    with pytest.raises(ValueError, match="have no names"):
        gf.Gram.of(table[NAMES].to_numpy(), table.y).ols(columns=["a"])


def test_a_warning_names_the_aliased_column(table):
    gram = gf.Gram.of(table[NAMES].assign(twice=2 * table.a), table.y)
    with pytest.warns(gf.FitWarning, match="column 'twice' is aliased"):
        gram.ols(columns=["a", "twice"])
