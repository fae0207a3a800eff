"""Every dtype, in every container, gives each entry point the numbers that it holds."""

import decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import gramfit as gf
from tests.libraries import host

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])
linear_model = pytest.importorskip("sklearn.linear_model")
estimators = pytest.importorskip("gramfit.sklearn")

N = 24
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMPY = ["bool", *INTEGERS, "float32", "float64"]


def titled(dtype):
    return "Boolean" if dtype == "bool" else dtype.title().replace("Ui", "UI")


def in_pandas(dtype):
    return lambda values: pd.Series(values).astype(dtype)


def in_polars(dtype):
    return lambda values: pl.Series(values).cast(dtype)


def decimals(values):
    return [decimal.Decimal(int(value)) for value in values]


# Name -> the dtype of the values, and what makes a column of them.
COLUMNS = {
    **{f"pandas-{t}": (t, in_pandas(t)) for t in [*NUMPY, "float16"]},
    **{f"pandas-{titled(t)}": (t, in_pandas(titled(t).replace("Bool", "bool"))) for t in NUMPY},
    **{f"pandas-{t}-arrow": (t, in_pandas(pd.ArrowDtype(pa.from_numpy_dtype(t)))) for t in NUMPY},
    **{
        f"pandas-{t}-sparse": (t, in_pandas(pd.SparseDtype(t, np.dtype(t).type(0).item())))
        for t in NUMPY
    },
    "pandas-sparse-nan": ("float64", in_pandas(pd.SparseDtype(float))),
    "pandas-sparse-one": ("int64", in_pandas(pd.SparseDtype(int, 1))),
    "pandas-sparse-true": ("bool", in_pandas(pd.SparseDtype(bool, True))),
    "pandas-object": ("int64", in_pandas(object)),
    "pandas-decimal": ("int16", lambda values: pd.Series(decimals(values))),
    **{f"polars-{t}": (t, in_polars(getattr(pl, titled(t)))) for t in NUMPY},
    "polars-int128": ("int64", in_polars(pl.Int128)),
    "polars-decimal": ("int16", lambda values: pl.Series(decimals(values))),
}
FORMATS = [
    f"{form}_{kind}"
    for form in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia")
    for kind in ("array", "matrix")
]


def drawn(rng, dtype):
    """Many zeros and ones, among values that a cast would round and a product overflow."""
    if dtype == "bool":
        return rng.permutation(N) % 2 == 0
    values = rng.integers(0 if dtype[0] == "u" else -120, 120, N)
    values = values * {"int32": 2**18 + 1, "int64": 2**18 + 1}.get(dtype.lstrip("u"), 1)
    values = values / 8 if dtype[0] == "f" else values
    return np.where(rng.random(N) < 0.4, rng.integers(0, 2, N), values).astype(dtype)


def exact(A, y, w, ridge=0.0):
    """By NumPy, with the intercept first."""
    A = np.c_[np.ones(len(A)), A]
    return np.linalg.solve((A.T * w) @ A + np.diag([0] + [ridge] * (A.shape[1] - 1)), (A.T * w) @ y)


def left_out(A, y, w, ridge=0.0):
    return [y[i] - np.r_[1, A[i]] @ exact(A, y, w * (np.arange(N) != i), ridge) for i in range(N)]


def check(got, expected):
    got = np.asarray(got)
    assert got.dtype in (np.float32, np.float64)
    digits = 1e-4 if got.dtype == np.float32 else 1e-9
    assert_allclose(got, expected, rtol=digits, atol=digits * np.abs(expected).max())


def check_functions(X, y, w, A, b, v):
    """X, y and w are as given, and A, b and v their values."""
    line, rooted = exact(A, b, v), (A * np.sqrt(v)[:, None], b * np.sqrt(v))
    fit = gf.ols(X, y, weights=w)
    check(fit.coef, line)
    check(fit.predict(X), line[0] + A @ line[1:])
    check(gf.solve(X, y, weights=w), np.linalg.lstsq(*rooted)[0])
    check(gf.Gram.of(X, y, weights=w).ols().coef, line)
    check(
        gf.nnls(X, y, weights=w),
        linear_model.LinearRegression(fit_intercept=False, positive=True).fit(*rooted).coef_,
    )
    if sparse.issparse(X):
        return
    check(fit.diagnose(X, y, weights=w).residuals, b - line[0] - A @ line[1:])
    check(gf.factorize(X, intercept=True, weights=w).solve(y), line)
    check(gf.grouped(X, y, [0] * N, weights=w).coef[0], line)
    check(gf.rolling(X, y, N, weights=w).coef[-1], line)
    check(gf.ols(X, y, weights=w, absorb=[0] * N).coef, line[1:])
    score = gf.cross_validate(X, y, folds=range(N), weights=w).test_mse
    check(score, np.average(np.square(left_out(A, b, v)), weights=v))
    if "float16" not in str(getattr(y, "dtype", "")):  # which NumPy refuses too
        check(gf.lstsq(X, y)[0], np.linalg.lstsq(A, b)[0])


def check_estimators(X, y, w, A, b, v):
    for model, ridge in (
        (estimators.LinearRegression().fit(X, y, w), 0),
        (estimators.LinearRegression().partial_fit(X, y, w), 0),
        (estimators.Ridge(2).fit(X, y, w), 2),
        (estimators.RidgeCV([2]).fit(X, y, w), 2),
    ):
        line = exact(A, b, v, ridge)
        check(np.r_[model.intercept_, model.coef_], line)
        check(model.predict(X), line[0] + A @ line[1:])
    assert_allclose(model.best_score_, -np.mean(v * np.square(left_out(A, b, v, 2))), rtol=1e-4)


@pytest.mark.filterwarnings("ignore:pandas.DataFrame with sparse columns:UserWarning")
@pytest.mark.filterwarnings("ignore:Concatenating sparse arrays with multiple fill values")
@pytest.mark.filterwarnings("ignore:Allowing arbitrary scalar fill_value")  # within pandas 2
@pytest.mark.parametrize("mixed", [False, True], ids=["alike", "mixed"])
@pytest.mark.parametrize("name", COLUMNS)
def test_tables(name, mixed):
    rng = np.random.default_rng([list(COLUMNS).index(name), mixed])
    library = [other for other in COLUMNS if other[:6] == name[:6]]
    kinds = [COLUMNS[rng.choice(library) if mixed and j else name] for j in range(4)]
    values = [drawn(rng, dtype) for dtype, _ in kinds]
    values[3] = values[3] if values[3].dtype == bool else np.abs(values[3]) + 1
    a, b, y, w = (make(own) for (_, make), own in zip(kinds, values, strict=True))
    frame = pd.DataFrame if name.startswith("pandas") else pl.DataFrame
    floats = [own.astype(float) for own in values]
    given = frame({"a": a, "b": b}), y, w, np.column_stack(floats[:2]), *floats[2:]
    check_functions(*given)
    check_estimators(*given)
    model = gf.lm("y ~ a + b", frame({"a": a, "b": b, "y": y, "w": w}), weights="w")
    check(model.coef, exact(*given[3:]))


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("dtype", NUMPY)
@pytest.mark.parametrize("form", FORMATS)
def test_sparse_matrices(form, dtype):
    rng = np.random.default_rng([FORMATS.index(form), NUMPY.index(dtype)])
    A, y, w = (
        np.column_stack([drawn(rng, dtype), drawn(rng, dtype)]),
        drawn(rng, dtype),
        rng.integers(1, 4, N),
    )
    given = getattr(sparse, form)(A), y, w, A.astype(float), y.astype(float), w.astype(float)
    check_functions(*given)
    check_estimators(*given)


@pytest.mark.parametrize(
    "name", [name for name in COLUMNS if "-sparse" not in name] + ["pandas-sparse-nan"]
)
def test_a_missing_cell_is_never_a_number(name):
    (dtype, make), rng = COLUMNS[name], np.random.default_rng(0)
    x, z, y = drawn(rng, dtype), drawn(rng, dtype), rng.normal(size=N)
    if name.startswith("polars"):
        X = pl.DataFrame({"x": make(x), "z": make(z)}).select(pl.col("x").shift(1), "z")
    else:
        X = pd.DataFrame({"x": make(x).shift(1), "z": make(z)})
    line = exact(np.c_[x[:-1], z[1:]].astype(float), y[1:], np.ones(N - 1))
    check(gf.ols(X, y, missing="drop").coef, line)
    check(gf.lm("y ~ x + z", {"x": X["x"], "z": X["z"], "y": y}).coef, line)
    for fit in (gf.ols, gf.solve, estimators.LinearRegression().fit, estimators.Ridge().fit):
        with pytest.raises(ValueError, match="NaN"):
            fit(X, y)


STEPS = np.arange(20)
TIMES = 1_700_000_000_000_000_000 + 100 * STEPS
OTHER = np.cos(STEPS)
DESIGNS = {
    "array": lambda t: t[:, None],
    "unsigned": lambda t: t[:, None].astype(np.uint64),
    "objects": lambda t: t[:, None].astype(object),
    "list": lambda t: t[:, None].tolist(),
    "tuples": lambda t: tuple(zip(t.tolist(), OTHER.tolist(), strict=True)),
    "pandas": lambda t: pd.DataFrame({"t": t, "z": OTHER}),
    "nullable": lambda t: pd.DataFrame({"t": t, "z": OTHER}).convert_dtypes(),
    "polars": lambda t: pl.DataFrame({"t": t, "z": OTHER}),
    "arrow": lambda t: pa.table({"t": t, "z": OTHER}),
}
SLOPES = {
    "ols": lambda X, y: gf.ols(X, y).coef[1],
    "Gram": lambda X, y: gf.Gram.of(X, y).ols().coef[1],
    "factorize": lambda X, y: gf.factorize(X, intercept=True).solve(y)[1],
    "grouped": lambda X, y: gf.grouped(X, y, [0] * 20).coef[0, 1],
    "rolling": lambda X, y: gf.rolling(X, y, 20).coef[-1, 1],
    "absorb": lambda X, y: gf.ols(X, y, absorb=[0] * 20).coef[0],
    "LinearRegression": lambda X, y: estimators.LinearRegression().fit(X, y).coef_[0],
    "RidgeCV": lambda X, y: estimators.RidgeCV([1e-9]).fit(X, y).coef_[0],
}
BLURRED = "vary too little for float64.*subtract their offset"


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("slope", SLOPES)
def test_integers_that_float64_would_blur_are_refused(design, slope):
    with pytest.raises(ValueError, match="X has integers.*" + BLURRED):
        SLOPES[slope](DESIGNS[design](TIMES), 100.0 * STEPS)
    for step in (256, 10**12 + 1):  # held exactly, or with room to spare
        X = DESIGNS[design](TIMES[0] + step * STEPS)
        assert_allclose(SLOPES[slope](X, 1.0 * step * STEPS), 1, rtol=1e-9)


def test_so_they_are_wherever_they_come_in():
    dd, table = pytest.importorskip("dask.dataframe"), pd.DataFrame({"t": TIMES, "y": OTHER})
    gap = table.t.astype("Int64").where(STEPS > 0)
    calls = [
        lambda: gf.ols(OTHER, TIMES),
        lambda: gf.ols(OTHER, tuple(TIMES.tolist())),
        lambda: gf.ols(OTHER, pa.array(TIMES)),
        lambda: gf.ols(TIMES[0] + STEPS, OTHER),
        lambda: gf.ols(gap, OTHER, missing="drop"),
        lambda: gf.ols(np.stack([STEPS, TIMES])[..., None], OTHER),
        lambda: gf.solve(np.c_[TIMES, STEPS**0], OTHER, ridge=[0, 1]),
        lambda: gf.lstsq(np.c_[TIMES, STEPS**0], OTHER),
        lambda: gf.nnls(TIMES, OTHER),
        lambda: gf.cross_validate(TIMES, OTHER),
        lambda: gf.grouped(TIMES + STEPS // 10 * 10**15, OTHER, STEPS // 10),
        lambda: gf.ols(sparse.coo_array(TIMES[:, None]), OTHER),
        lambda: gf.ols(dd.from_pandas(table, npartitions=2).t, OTHER),
        lambda: gf.ols(pl.Series(np.c_[TIMES, STEPS % 3]), OTHER),
        lambda: gf.lm("y ~ t", table),
        lambda: gf.lm("y ~ t", table.assign(t=pd.to_datetime(TIMES))),
        lambda: gf.lm("y ~ t", {"t": np.c_[TIMES, STEPS % 3], "y": OTHER}),
        lambda: estimators.Ridge().fit(table[["t"]].astype(pd.SparseDtype(int)), OTHER),
        lambda: gf.lm("t ~ y", pl.from_pandas(table)),
        lambda: gf.lm("y ~ I(t - min(t))", pa.table(table)),
        lambda: gf.lm("y ~ u", table, env={"u": TIMES}),
        lambda: estimators.Ridge().fit(sparse.csr_array(TIMES[:, None]), OTHER),
        lambda: estimators.Ridge().fit(OTHER[:, None], table.t),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=BLURRED):
            call()
    assert_allclose(gf.ols(TIMES - TIMES.min(), 100 * STEPS).coef[1], 1)
    ids = table.assign(t=TIMES[STEPS % 2])
    assert_allclose(gf.lm("y ~ factor(t)", ids).coef[1], OTHER[1::2].mean() - OTHER[::2].mean())


def test_another_library_s_integers_too(lib64):
    with pytest.raises(ValueError, match=BLURRED):
        gf.ols(lib64.array(TIMES), lib64.array(OTHER))
    wide = TIMES[0] + (10**12 + 1) * STEPS
    assert_allclose(host(gf.ols(lib64.array(wide), lib64.array(1e12 * STEPS)).coef)[1], 1)


@pytest.mark.parametrize("route", ["solve", "ols", "Gram"])
def test_a_penalty_from_numpy_keeps_its_values(lib, route):
    if route == "Gram" and lib.name.startswith("jax"):
        pytest.skip("it takes seconds to compile, and the strict library runs the same code")
    D = np.diff(np.eye(40), 2, axis=0)
    P, y = 33333.3 * D.T @ D, (10 + np.sin(np.arange(40.0))).astype(np.float32)
    data = lib.array(np.eye(40, dtype=np.float32)), lib.array(y)
    coef = {
        "solve": lambda: gf.solve(*data, penalty=P),
        "ols": lambda: gf.ols(*data, penalty=P, intercept=False).coef,
        "Gram": lambda: gf.Gram.of(*data).solve(penalty=P),
    }[route]()
    assert_allclose(host(coef), np.linalg.solve(np.eye(40) + P, y), rtol=1e-5)


def test_so_it_does_under_jit():
    jax, D = pytest.importorskip("jax"), np.diff(np.eye(40), 2, axis=0)
    P, y = 33333.3 * D.T @ D, (10 + np.sin(np.arange(40.0))).astype(np.float32)
    coef = jax.jit(lambda y: gf.solve(np.eye(40, dtype=np.float32), y, penalty=P))(y)
    assert_allclose(coef, np.linalg.solve(np.eye(40) + P, y), rtol=1e-5)


def test_so_does_a_restriction(lib):
    seconds, y = 1_700_000_000 + STEPS, (STEPS + OTHER).astype(np.float32)
    fit = gf.ols(lib.array(seconds.astype(np.int32)), lib.array(y))
    expected = np.polyval(np.polyfit(STEPS, y.astype(float), 1), 7)
    assert_allclose(host(fit.test([1, seconds[7]]).estimate), [expected], rtol=1e-4)


@pytest.mark.parametrize("followed", ["X", "weights", "ridge"])
@pytest.mark.parametrize("penalised", [False, True])
def test_torch_s_gradient_outlives_changes_to_numpy_s_arrays(followed, penalised):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    given = {"X": rng.normal(size=(9, 2)), "y": rng.normal(size=9), "weights": rng.random(9)}
    given |= {"ridge": np.array(0.5), "penalty": np.array([1.0, 2]) if penalised else np.zeros(2)}
    own = {
        name: torch.tensor(value, requires_grad=name == followed) for name, value in given.items()
    }
    weighted = own["X"].T * own["weights"]
    matrix = weighted @ own["X"] + torch.diag(own["ridge"] + own["penalty"])
    (expected,) = torch.autograd.grad(
        torch.linalg.solve(matrix, weighted @ own["y"]).sum(), own[followed]
    )
    coef = gf.solve(
        **{**given, followed: own[followed], **({} if penalised else {"penalty": None})}
    )
    for value in given.values():
        value[...] = 0
    assert_allclose(torch.autograd.grad(coef.sum(), own[followed])[0], expected)
