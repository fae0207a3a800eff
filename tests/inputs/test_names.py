"""Indexes that differ, integer names, key columns, labelled values, and text as time."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf

pd, pl, pa, xr = map(pytest.importorskip, ["pandas", "polars", "pyarrow", "xarray"])

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(100, 3)))
Y = X @ [1, 2, 3] + RNG.normal(size=100)
MISPLACED = "shared labels at other rows"
INDEXES = {
    "int": pd.Index,
    "text": lambda labels: pd.Index(labels.astype(str)),
    "time": lambda labels: pd.to_datetime(labels, unit="D", utc=True),
    "levels": lambda labels: pd.MultiIndex.from_arrays([labels // 3, labels % 3]),
    "nullable": lambda labels: pd.Index(labels, dtype="Int64"),
}


def test_rows_that_were_dropped_apart_are_refused_and_the_cure_works():
    A, y = X.drop(3), Y.drop(90)
    for call in (gf.ols, gf.solve, gf.Gram.of, gf.cross_validate, gf.nnls):
        with pytest.raises(ValueError, match=MISPLACED + r'.*X\.align\(y, join="inner", axis=0\)'):
            call(A, y)
    with pytest.raises(ValueError, match=MISPLACED):
        gf.lm("y ~ x", {"x": A[0], "y": y})
    expected = np.linalg.lstsq(X.drop([3, 90]), Y.drop([3, 90]))[0]
    assert_allclose(gf.solve(*A.align(y, join="inner", axis=0)), expected)


def is_allowed(a, b, numbered):
    """The rule, for lists of distinct labels."""
    if sorted(a) == sorted(b):
        return a == b
    offsets = {a.index(label) - b.index(label) for label in {*a} & {*b}}
    return len(offsets) < 2 or (numbered and list(range(len(a))) in (a, b))


@pytest.mark.parametrize("kind", INDEXES)
def test_the_rule_for_two_indexes(kind):
    rng, seen = np.random.default_rng(0), set()
    for trial in range(120):
        a, b = (rng.choice(rng.integers(4, 9), 4, replace=False) for _ in range(2))
        a, b = (np.sort(a), np.sort(b)) if trial % 2 else (a, b)
        x, y = pd.Series([0, 1, 2, 3], INDEXES[kind](a)), pd.Series([7, 5, 3, 1], INDEXES[kind](b))
        allowed = is_allowed(a.tolist(), b.tolist(), kind in ("int", "nullable"))
        seen.add(allowed)
        if allowed:
            assert_allclose(gf.ols(x, y).coef, [7, -2])
        else:
            with pytest.raises(ValueError, match="y has X's index"):
                gf.ols(x, y)
    assert seen == {True, False}


@pytest.mark.parametrize("lag", [1, 3, 4, 9])
@pytest.mark.parametrize(
    "labels", [np.arange(100) // 4, np.arange(100) % 7], ids=["runs", "cycles"]
)
def test_a_lag_is_allowed_where_labels_repeat(labels, lag):
    A, y = X.set_axis(labels), Y.set_axis(labels)
    if len(labels[lag:]) % 7 or labels[7]:  # else the same labels come in another order
        assert_allclose(gf.solve(A[:-lag], y[lag:]), np.linalg.lstsq(X[:-lag], Y[lag:])[0])
    with pytest.raises(ValueError, match="y has X's index"):
        gf.solve(A[np.arange(100) != 3], y[np.arange(100) != 50 + lag])


def test_dask_s_partitions_follow_the_rule():
    dd = pytest.importorskip("dask.dataframe")
    for lost in (3, 25):  # within a partition, and at the edge of one
        A = dd.from_pandas(X.assign(row=X.index), npartitions=4)
        with pytest.raises(ValueError, match=MISPLACED):
            gf.solve(A[A.row != lost][[0, 1, 2]], dd.from_pandas(Y.drop(90), npartitions=3))
    A = dd.from_pandas(X.drop(3), npartitions=4)
    for given, y in (
        (A.reset_index(drop=True), Y.drop(90)),
        (A, Y.drop(90).reset_index(drop=True)),
    ):
        assert_allclose(gf.solve(given, y), np.linalg.lstsq(X.drop(3), y)[0])
    lagged = dd.from_pandas(X[1:-1], npartitions=4), dd.from_pandas(Y[2:], npartitions=3)
    assert_allclose(gf.solve(*lagged), np.linalg.lstsq(X[1:-1], Y[2:])[0])


def test_columns_persisted_apart_from_small_files_are_right_or_refused(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    dd.from_pandas(X.add_prefix("x").assign(y=Y), npartitions=6).to_parquet(tmp_path)
    frame, expected = dd.read_parquet(tmp_path), np.linalg.lstsq(X[[0, 1]], Y)[0]
    A, whole = frame[["x0", "x1"]].persist(), frame.persist()
    assert_allclose(gf.solve(whole[["x0", "x1"]], whole.y), expected)
    for y in (frame.y.persist(), frame.y):
        if len(A.expr.operand("keys")) == A.npartitions:  # a Dask that counts them rightly
            assert_allclose(gf.solve(A, y), expected)
        else:
            with pytest.raises(ValueError, match="persist the whole data frame"):
                gf.solve(A, y)


@pytest.mark.parametrize("fitted", [[0, 1, 2], [2, 0, 1]])
@pytest.mark.parametrize("given", [[0, 1, 2], [1, 2, 0]])
def test_integer_names_are_matched(fitted, given, tmp_path):
    A, B, coef = X[fitted], X[given], np.linalg.lstsq(X, Y)[0]
    fits = gf.ols(A, Y, intercept=False), gf.factorize(A).ols(Y)
    for fit in (*fits, pickle.loads(pickle.dumps(fits[0]))):
        assert_allclose(fit.predict(B), X @ coef)
        assert_allclose(fit.predict(A.to_numpy()), X @ coef)
        assert_allclose(fit.diagnose(B, Y).residuals, Y - X @ coef)
    gf.Gram.of(A[:50], Y[:50]).save(tmp_path / "top.gram")
    gram = gf.Gram.load(tmp_path / "top.gram") + gf.Gram.of(B[50:], Y[50:])
    assert_allclose(gram.solve(), coef[fitted])
    assert_allclose(gram.ols(intercept=False).predict(B), X @ coef)
    P = pd.DataFrame(np.diag([1.0, 20, 300]) + 0.5)
    for penalty, matrix in (
        (P.loc[given, given], P),
        (P[given], P),
        (P.sum()[given], np.diag(P.sum())),
    ):
        expected = np.linalg.solve(X.T @ X + matrix, X.T @ Y)
        assert_allclose(gf.solve(A, Y, penalty=penalty), expected[fitted])
    mask = pd.Series([True, False, False])[given]
    assert_allclose(gram.solve(columns=mask), np.linalg.lstsq(X[[0]], Y)[0])


def test_default_names_are_not_shown_and_never_hide_a_wrong_width():
    gram = gf.Gram.of(X, Y)
    assert gram.columns is None
    assert gram.ols().table().index.tolist() == ["(Intercept)", "x0", "x1", "x2"]
    assert_allclose(
        gram.ols(columns=[2, 0]).predict(X[[0, 2]]), gf.ols(X[[0, 2]].values, Y).predict(X[[0, 2]])
    )
    with pytest.raises(ValueError, match="the fit has 2 columns"):
        gf.ols(X[[1, 0]], Y).predict(X)
    with pytest.raises(ValueError, match="cannot add"):
        gf.Gram.of(X[[1, 0]], Y) + gram


KEYS = pd.DataFrame({"home": np.arange(100) % 2, "away": np.arange(100) // 2 % 2})
KEY_FORMS = {
    "pandas": lambda keys: keys,
    "numbered": lambda keys: keys.rename(columns={"home": 0, "away": 1}),
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "levels": pd.MultiIndex.from_frame,
    "struct": lambda keys: pl.from_pandas(keys).to_struct(),
}


@pytest.mark.parametrize("form", KEY_FORMS.values(), ids=KEY_FORMS)
def test_key_columns_are_matched_by_name(form):
    expected = np.empty(100)
    for rows in KEYS.groupby(["home", "away"]).indices.values():
        expected[rows] = np.polyval(np.polyfit(X[0][rows], Y[rows], 1), X[0][rows])
    fit = pickle.loads(pickle.dumps(gf.grouped(X[0], Y, form(KEYS))))
    table, turned = pd.DataFrame({"x": X[0], "y": Y}), form(KEYS[["away", "home"]])
    assert_allclose(fit.predict(X[0], by=turned), expected)
    assert_allclose(fit.predict(X[0], by=KEYS.to_numpy()), expected)
    assert_allclose(fit.diagnose(X[0], Y, by=turned).fitted, expected)
    assert_allclose(gf.lm("y ~ x", table, by=form(KEYS)).predict(table, by=turned), expected)


def test_so_are_those_that_a_model_names_and_absorbed_ones():
    table = KEYS.assign(x=X[0], y=Y)
    model = gf.lm("y ~ x", table, by=["home", "away"])
    for by in (["away", "home"], KEYS[["away", "home"]], KEYS.set_axis(["h", "a"], axis=1)):
        assert_allclose(model.predict(table, by=by), model.fitted)
    with pytest.raises(ValueError, match="lacks 'away' and has 'year'"):
        model.predict(table, by=KEYS.set_axis(["year", "home"], axis=1))
    keys, A = KEY_FORMS["numbered"](KEYS), np.c_[np.ones(100), X[0], KEYS]
    for fitted in (keys, keys[[1, 0]], [keys[1], keys[0]]):
        fit = gf.ols(X[0], Y, absorb=fitted)
        for given in (keys, keys[[1, 0]], [keys[1], keys[0]], {1: keys[1], 0: keys[0]}):
            assert_allclose(fit.predict(X[0], absorb=given), A @ np.linalg.lstsq(A, Y)[0])


def test_the_values_of_restrictions_are_matched_by_name():
    fit = gf.ols(X.set_axis(list("abc"), axis=1), Y, intercept=False)
    expected = (fit.coef[:2] - [1, 2]) / fit.stderr[:2]
    R = pd.DataFrame(np.eye(3)[:2], ["first", "second"], list("abc"))
    assert_allclose(fit.test(R, pd.Series({"second": 2, "first": 1})).tvalues, expected)
    assert_allclose(fit.test(R.reset_index(drop=True), pd.Series({1: 2, 0: 1})).tvalues, expected)
    for given in ("a, b", R.to_numpy()):
        assert_allclose(fit.test(given, pd.Series({"b": 2, "a": 1})).tvalues, expected)
    with pytest.raises(ValueError, match="lacks 'second' and has 'third'"):
        fit.test(R, pd.Series({"third": 2, "first": 1}))


def test_a_ridge_for_each_fit_keeps_to_their_labels():
    A = xr.DataArray(
        X.to_numpy().reshape(2, 50, 3), dims=["site", "t", "v"], coords={"site": ["p", "q"]}
    )
    for call in (gf.solve, gf.nnls):
        with pytest.raises(ValueError, match="ridge has X's index in another order"):
            call(A, A.sum("v"), ridge=pd.Series({"q": 9.0, "p": 1}))
        assert call(A, A.sum("v"), ridge=pd.Series({"p": 9.0, "q": 1})).shape == (2, 3)


def newey_west(x, y, lags):
    A = np.c_[np.ones(len(x)), x]
    scores = A * (y - A @ np.linalg.lstsq(A, y)[0])[:, None]
    gaps = np.abs(np.subtract.outer(*[np.arange(len(x))] * 2))
    bread = np.linalg.inv(A.T @ A)
    return np.sqrt(
        np.diag(bread @ scores.T @ np.clip(1 - gaps / (lags + 1), 0, 1) @ scores @ bread)
    )


MONTHS = pd.date_range("2015-01-13", periods=100, freq="31D")[:36]
WALK, SHUFFLE = np.cumsum(RNG.normal(size=(2, 36)), axis=1), RNG.permutation(36)
TEXTS = {
    **{
        layout: pd.date_range("2015-01", periods=36, freq="MS").strftime(layout)
        for layout in ("%Y/%b", "%Y %b", "%m%Y", "%Y%m", "%B %Y", "%Y-%m", "%Ym%m")
    },
    **{
        layout: MONTHS.strftime(layout)
        for layout in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%b %d, %Y", "%d%b%Y", "%G-W%V")
    },
    "quarters": [f"Q{1 + i % 4} {2015 + i // 4}" for i in range(36)],
    "unpadded": [f"{2015 + i // 12}-{1 + i % 12}" for i in range(36)],
    "zones": [f"2015-01-01T{9 + i % 2 * 5:02}:{i:02}+{i % 2 * 5:02}:00" for i in range(36)],
    "bytes": np.array(MONTHS.strftime("%d%b%Y"), "S"),
    "pairs": [(2015 + i // 12, f"{MONTHS[i % 12]:%b}") for i in range(36)],
}


@pytest.mark.parametrize("layout", TEXTS)
def test_text_is_put_in_the_order_of_time(layout):
    (x, y), times = WALK[:, SHUFFLE], [TEXTS[layout][i] for i in SHUFFLE]
    rows, expected = gf.ols(x, y).diagnose(x, y), newey_west(*WALK, 3)
    for given in (times, pd.Series(times), pd.Series(times, dtype="category")):
        assert_allclose(rows.robust(lags=3, time=given).stderr, expected)
    model = gf.lm("y ~ x", pd.DataFrame({"x": x, "y": y, "t": times}))
    assert_allclose(model.robust(lags=3, time="t").stderr, expected)


@pytest.mark.parametrize(
    "times",
    [
        [f"{1 + i % 6:02}/{1 + i // 6:02}/2015" for i in range(36)],
        [f"{1 + i % 12:02}{15 + i // 12}" for i in range(36)],
        [f"2015 wave {chr(90 - i)}" for i in range(36)],
        [f"t{i}" for i in range(36)],
    ],
    ids=lambda times: times[0],
)
def test_other_text_is_refused_unless_its_order_is_declared(times):
    rows = gf.ols(*WALK).diagnose(*WALK)
    with pytest.raises(ValueError, match=r"time holds text.*pass dates"):
        rows.robust(lags=3, time=times)
    for ordered in (
        pd.Categorical(times, times, ordered=True),
        pl.Series(times, dtype=pl.Enum(times)),
    ):
        assert_allclose(rows.robust(lags=3, time=ordered).stderr, newey_west(*WALK, 3))
