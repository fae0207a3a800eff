"""CuPy arrays through every entry point, with `--backend cupy`: on a card, or on the stand-in."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._backends import backend_named
from gramfit._core.seam import each
from gramfit._inputs.door import prepare
from tests.libraries import host, opened
from tests.promise import assert_promise

rng = np.random.default_rng(0)
X, w, keys = rng.normal(3, size=(60, 3)), rng.random(60), rng.integers(0, 3, 60)
y = X @ [1, 2, 3] + rng.normal(size=60)
STATISTICS = "coef stderr tvalues pvalues rss sigma r2 adj_r2 fvalue f_pvalue aic bic cond"


@pytest.fixture
def cupy(request):
    if "cupy" not in (request.config.getoption("backend") or ()):
        pytest.skip("needs --backend cupy")
    import cupy

    return cupy


@pytest.fixture
def card(cupy):
    if not hasattr(cupy.cuda, "Event"):
        pytest.skip("needs a real GPU")
    return cupy


def statistics(fit):
    values = [getattr(fit, name) for name in [*STATISTICS.split(), "nobs", "rank", "df_resid"]]
    return [*values, fit.cov(), fit.conf_int(), fit.status == gf.Status.OK]


def diagnostics(X, y, w):
    fit = gf.ols(X, y, weights=w)
    return [fit.diagnose(X, y, weights=w).leverage, fit.predict(X, interval="prediction")]


def with_gaps(X, y, w):
    return statistics(gf.ols(X, y * (y > 15) / (y > 15), missing="drop"))


def sums(X, y, w):
    total = gf.Gram.of(X[:25], y[:25]) + gf.Gram.of(X[25:], y[25:])
    return [total.xtx, total.xty, total.solve(), *statistics(total.ols())]


CALLS = {
    "solve": lambda X, y, w: [gf.solve(X, y, weights=w, ridge=0.5), gf.solve(X[::-1, 1], y)],
    "host arguments": lambda X, y, w: [gf.solve(X, list(range(60)), weights=np.ones(60))],
    "integers": lambda X, y, w: [gf.solve(X.astype(np.int32), y > 18)],
    "complex": lambda X, y, w: [gf.solve(X + 1j * w[:, None], y)],
    "no columns": lambda X, y, w: [gf.ols(X[:, :0], y).coef, gf.solve(X[:, :0], y)],
    "lstsq": lambda X, y, w: [*gf.lstsq(X, y), *gf.lstsq(X, y, 0.5), *gf.lstsq(X.T, y[:3])],
    "ols": lambda X, y, w: statistics(pickle.loads(pickle.dumps(gf.ols(X, y, weights=w)))),
    "batch": lambda X, y, w: statistics(gf.ols(X.reshape(2, 3, 10, 3), y[:10])),
    "diagnostics": diagnostics,
    "missing": with_gaps,
    "grouped": lambda X, y, w: statistics(gf.grouped(X, y, keys)),
    "keys on the device": lambda X, y, w: [(fit := gf.grouped(X, y, w > 0.5)).coef, fit.groups],
    "rolling": lambda X, y, w: statistics(gf.rolling(X[:12], y[:12], 7)),
    "Gram": sums,
}


@pytest.mark.parametrize("name", CALLS)
def test_cupy_agrees_with_numpy(cupy, name):
    with np.errstate(invalid="ignore"):
        wanted = CALLS[name](X, y, w)
    for got, want in zip(CALLS[name](*map(cupy.asarray, (X, y, w))), wanted, strict=True):
        assert (type(got), got.dtype) == (cupy.ndarray, want.dtype)
        assert_allclose(got.get().astype(complex), want.astype(complex), rtol=1e-8, atol=1e-12)


def test_messages_and_reports(cupy, tmp_path):
    A, b = cupy.asarray(X), cupy.asarray(y)
    assert str(gf.ols(A, b).summary()) == str(gf.ols(X, y).summary())
    gf.Gram.of(A, b).save(tmp_path / "sums.gram")
    assert_promise(gf.Gram.load(tmp_path / "sums.gram").ols().coef, X, y, intercept=True)
    with pytest.warns(gf.FitWarning, match="column 1 is aliased"):
        assert_allclose(gf.solve(A[:, [0, 0]], A[:, 0]).get(), [0.5, 0.5])
    A[17, 2] = np.nan
    with pytest.raises(ValueError, match="X has NaN at row 17, column 2"):
        gf.ols(A, b)


def test_a_formula(cupy):
    pytest.importorskip("formulaic")
    model = gf.lm("y ~ a + b + c", dict(zip("abcy", [*X.T, y], strict=True)), backend="cupy")
    assert type(model.coef) is np.ndarray
    assert_promise(model.coef, X, y, intercept=True, sigma=model.sigma, stderr=model.stderr)


def test_a_second_device(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        A, b = cupy.asarray(X), cupy.asarray(y)
        assert gf.ols(A, b, ridge=1.0).stderr.device.id == 1
    coef = gf.solve(A, b)
    assert (coef.device.id, cupy.cuda.runtime.getDevice()) == (1, 0)
    assert_promise(coef.get(), X, y, intercept=False)
    with pytest.raises(ValueError, match=r"devices \[0, 1\]"):
        gf.solve(A, cupy.asarray(y))


class Foreign:
    """Another library's array."""

    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = {
            "data": (array.data.ptr, False),
            **{"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str},
            "version": 2,
        }


@pytest.mark.parametrize("declined", [False, True])
def test_other_libraries_buffers_are_fitted_in_place(cupy, declined, monkeypatch):
    from gramfit._backends.cupy import external

    launcher, scratch = backend_named("cupy").launcher, []
    tuning = launcher.tuning._replace(block_work=0, largest_solve=0 if declined else 999)
    monkeypatch.setattr(launcher, "tuning", tuning)
    inputs = prepare(cupy.asarray(X.T[None]).mT, cupy.asarray(y[None]), intercept=True)
    plain = cupy.zeros(2**20, np.uint8)

    def allocate(size):
        start = sum(scratch)
        scratch.append(-(-size // 512) * 512)
        return Foreign(plain[start : start + size])

    with external.borrowed(0, 0, None if declined else allocate):
        problem = external.view(each(Foreign, inputs.problem))
        out = external.BACKEND.fit_columns(problem, inputs.options)
    assert_promise(out.coef.get()[0, :, 0], X, y, intercept=True)
    assert declined or scratch


def test_a_job_is_judged_by_the_memory_of_the_device(cupy):
    total = cupy.cuda.Device().mem_info[1]
    backend_named("cupy").require_room(total // 2, "this", "make it smaller")
    with pytest.raises(MemoryError, match=r"over half of this GPU's .* make it smaller"):
        backend_named("cupy").require_room(total // 2 + 1, "this", "make it smaller")


def test_work_is_queued_on_the_current_stream(card):
    A, b = card.asarray(X), card.zeros(60)
    square = card.ones((4096, 4096))
    gf.solve(A, b)  # compile first
    with card.cuda.Stream(non_blocking=True):
        # A kernel on any other stream would read b before this long product let it be filled.
        b[...] = card.asarray(y) + 0 * (square @ square)[0, 0]
        assert_promise(gf.solve(A, b).get(), X, y, intercept=False)


@pytest.mark.parametrize("p", [4, 16, 64, 100, 256, 1024])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_fits_are_right_and_repeatable(card, p, order):
    A = card.random.default_rng(p).integers(-99, 99, (20_000_000 // p, p)).astype(float, order)
    beta = np.arange(1.0, p + 2)
    b = beta[0] + A @ card.asarray(beta[1:])
    coef = gf.ols(A, b).coef.get()
    assert_allclose(coef, beta, rtol=1e-11)
    assert_array_equal(gf.ols(A, b).coef.get(), coef)


@pytest.mark.parametrize(("fits", "p"), [(1, 300), (3, 100)])
def test_a_wide_aliased_column_is_found(card, fits, p):
    A = card.random.default_rng(p).integers(-99, 99, (fits, 5000, p)).astype(float)
    A[..., -1] = A[..., 0] - A[..., 1]
    with pytest.warns(gf.FitWarning):
        coef = gf.ols(A, 1 + A[..., :-1].sum(axis=-1)).coef.get()
    assert_allclose(coef[:, :-1], 1, rtol=1e-11)
    assert np.isnan(coef[:, -1]).all()


def test_many_tiny_fits(card):
    A, b = rng.normal(size=(100_000, 32, 4)), rng.normal(size=(100_000, 32, 1))
    got = gf.solve(card.asarray(A), card.asarray(b)).get()
    assert_allclose(got, np.linalg.solve(A.mT @ A, A.mT @ b), atol=1e-12)


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_other_libraries_reach_the_kernels(card, library, monkeypatch):
    module = pytest.importorskip(library)
    if not (
        module.cuda.is_available() if library == "torch" else module.default_backend() == "gpu"
    ):
        pytest.skip(f"{library} finds no GPU")
    driver, launched = backend_named("cupy").launcher.driver, []
    launch = driver.launch
    monkeypatch.setattr(driver, "launch", lambda *a, **k: launched.append(launch(*a, **k)))
    with opened(library) as lib:
        assert_promise(host(gf.ols(lib.array(X), lib.array(y)).coef), X, y, intercept=True)
    assert launched


def test_more_rows_than_32_bits_count(card):
    n = 2**31 + 1000
    if card.cuda.Device().mem_info[0] < 5 * n:
        pytest.skip("needs 11 GB free on the card")
    x = card.zeros(n, np.float32)
    x[-50:] = card.arange(50)
    fit = gf.ols(x, x)
    assert int(fit.nobs) == n
    assert_allclose(fit.coef.get(), [0, 1], atol=1e-7)


def test_float32_subnormals_are_read(card):
    tiny = np.float32(1e-42) * np.arange(1, 9, dtype=np.float32)
    assert_allclose(gf.solve(card.asarray(tiny), card.asarray(2 * tiny)).get(), [2])
