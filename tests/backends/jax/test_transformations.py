"""jit, vmap and scan, and Fit as a pytree."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from tests.backends.jax.compiling import TIMEOUT, quick

pytestmark = TIMEOUT
rng = np.random.default_rng(0)
X, y, w = rng.normal(size=(30, 3)), rng.normal(size=30), rng.random((2, 30))


def test_a_fit_passes_in_and_out_of_jit(x64):
    names = "coef", "stderr", "pvalues", "f_pvalue", "r2", "aic", "cond", "rank", "status"

    def report(fit):
        values = [getattr(fit, name) for name in names]
        return [*values, fit.cov(), fit.predict(X[:2], interval="prediction", level=0.9)]

    fit = quick(gf.ols)(X, y)
    assert type(fit) is gf.Fit
    for got, want in zip(quick(report)(fit), report(gf.ols(X, y)), strict=True):
        assert_allclose(got, want, rtol=1e-10)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).coef, fit.coef)


def test_a_fit_made_in_numpy_predicts_under_jit():
    fit = gf.ols(X, y)
    with jax.enable_x64(False):
        got = quick(lambda X: fit.predict(X, interval="confidence"))(X)
    assert_allclose(got, fit.predict(X, interval="confidence"), atol=1e-5)
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(gf.ols, X, y))


def test_keys_of_text_survive_jit(x64):
    fit = gf.grouped(X, y, np.array(["b", "a", "größe"] * 10))
    copy = quick(lambda fit: fit)(fit)
    assert copy.groups.tolist() == ["a", "b", "größe"]
    assert jax.tree.structure(copy) == jax.tree.structure(fit)


def test_jax_may_be_imported_after_gramfit():
    code = (
        "import sys, gramfit; assert 'jax' not in sys.modules; import jax; "
        "assert len(jax.tree.leaves(gramfit.ols([1, 2, 3], [1, 3, 4]))) > 1"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nested_vmaps_share_what_is_not_mapped(x64):
    def fit(X, w, ridge):
        return gf.ols(X, y, weights=w, ridge=ridge)

    ridges = np.array([0, 1, 5.0])
    over_weights = jax.vmap(jax.jit(fit), (None, 1, None))
    fits = quick(jax.vmap(over_weights, (None, None, 0)))(X, w.T, ridges)
    coef = np.asarray(fits.coef)
    for i, j in np.ndindex(3, 2):
        assert_allclose(coef[i, j], fit(X, w[j], ridges[i]).coef, rtol=1e-12)


def test_faults_become_statuses(x64):
    designs = np.stack([X, X[:, [0, 1, 1]], X * np.nan, X, X])
    weights = np.stack([w[0], w[0], w[0], 0 * w[0], -w[0]])

    def fit(X, w):
        return gf.ols(X, y, weights=w).status, gf.solve(X, y, weights=w)

    status, coef = quick(jax.vmap(fit))(designs, weights)
    S = gf.Status
    assert status.tolist() == [S.OK, S.RANK_DEFICIENT, S.NONFINITE, S.EMPTY, S.NONFINITE]
    root = np.sqrt(w[0])
    for got, design in zip(coef[:2], designs, strict=False):
        assert_allclose(got, np.linalg.lstsq(design * root[:, None], y * root)[0], rtol=1e-12)
    assert np.isnan(coef[2:]).all()
    with pytest.raises(ValueError, match="same number of rows"):
        quick(gf.solve)(X, y[1:])


def test_lstsq_with_a_cutoff_under_vmap(x64):
    designs = np.stack([X, X * [1, 1, 1e-9]])
    x, rss, rank, s = quick(jax.vmap(lambda a: gf.lstsq(a, y, 1e-6)))(designs)
    for i, a in enumerate(designs):
        want = np.linalg.lstsq(a, y, 1e-6)
        assert_allclose(x[i], want[0], atol=1e-13)
        assert_allclose(rss[i], [np.sum((y - a @ want[0]) ** 2)], rtol=1e-12)
        assert rank[i] == want[2]
        assert_allclose(s[i], want[3], atol=1e-14)


def test_missing_rows_in_a_scan(x64):
    Y = np.column_stack([y, y**2])
    Y[3, 0] = np.nan

    def step(shift, _):
        return shift + 1, gf.ols(X, Y + shift, missing="drop").coef

    _, got = quick(lambda: jax.lax.scan(step, 0.0, length=2))()
    assert_allclose(got[1], gf.ols(X, Y + 1, missing="drop").coef, rtol=1e-12)


def test_data_far_from_zero_without_x64():
    x = np.float32(1e6 + rng.normal(size=50))
    response = np.float32(2 * (x - 1e6) + rng.normal(size=50))
    with jax.enable_x64(False):
        fit = jax.device_get(quick(gf.ols)(x, response))
    want = gf.ols(np.float64(x), np.float64(response))
    assert_allclose(*(f.predict(x, interval="confidence") for f in (fit, want)), atol=1e-5)


def test_eager_calls_compile_once_and_change_no_setting(caplog):
    def call(shift):
        arrays = jnp.asarray(X + shift), jnp.asarray(y)
        return gf.ols(*arrays, ridge=shift).coef, gf.solve(*arrays)

    before = dict(jax.config.values)
    call(1.0)
    assert dict(jax.config.values) == before
    with jax.log_compiles():
        call(2.0)
        assert not caplog.records
        jax.jit(lambda a: a + 1)(1.0)
        assert caplog.records


def test_without_jit(x64):
    with jax.disable_jit():
        assert_allclose(gf.solve(jnp.asarray(X), y), np.linalg.lstsq(X, y)[0], rtol=1e-12)


@pytest.mark.parametrize("shape", [(0, 2, 1), (5, 0, 1), (5, 2, 0), (3, 520, 1)], ids=str)
def test_odd_shapes_are_as_in_numpy(x64, shape):
    n, p, k = shape
    a, b = rng.normal(size=(2, n, p)), rng.normal(size=(2, n, k))
    got = quick(jax.vmap(gf.solve))(a, b)
    assert_allclose(got, np.linalg.pinv(a) @ b if n else np.full((2, p, k), np.nan), atol=1e-14)
