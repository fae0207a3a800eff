"""The derivative rule under JAX's transformations. The torch tests try more designs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests import derivatives as oracle
from tests.backends.jax.compiling import TIMEOUT, quick

pytestmark = TIMEOUT


def coef(X, y, w, ridge):
    return gf.ols(X, y, weights=w, ridge=ridge).coef


def test_forward_mode_for_every_argument(x64):
    path = oracle.weighted_ridge_path()

    def results(s):
        X, y, w, ridge = path.at(s, jnp.asarray)
        fit = gf.ols(X, y, weights=w, ridge=ridge)
        return oracle.statistics(jnp, fit), fit.pvalues

    statistics, pvalues = quick(jax.jacfwd(results))(path.zero)
    assert_allclose(statistics, path.jacobian(oracle.textbook_ols), rtol=1e-9)
    assert_allclose(pvalues, oracle.pvalue_jacobian(path), rtol=1e-8)


def test_hessian_under_vmap_without_x64():
    path = oracle.weighted_ridge_path()
    with jax.enable_x64(False):
        hessian = jax.hessian(lambda s: coef(*path.at(s, jnp.asarray)).sum())
        got = quick(jax.vmap(hessian))(jnp.zeros((2, 4)))
    want = path.hessian(oracle.textbook_ols)[:4].sum(0)
    assert got.dtype == np.float32
    assert_allclose(got, [want, want], atol=1e-4 * np.abs(want).max())


def test_gradient_of_a_gradient_of_the_minimum_norm(x64):
    path = oracle.low_rank_path()

    def loss(s):
        A, B, y = path.at(s, jnp.asarray)
        return jax.jit(gf.solve)(A @ B, y).sum()

    first, second = quick(jax.value_and_grad(lambda s: jax.grad(loss)(s).sum()))(path.zero)
    assert_allclose(first, path.jacobian(oracle.textbook_shortest).sum(), rtol=1e-9)
    assert_allclose(second, path.hessian(oracle.textbook_shortest).sum((0, 1)), rtol=1e-6)


@pytest.mark.parametrize("call", [gf.solve, lambda X, y: gf.lstsq(X, y)[0]], ids=["solve", "lstsq"])
def test_a_factorial_design_has_the_closed_form_gradient(call):
    X, y = oracle.factorial_design()
    with jax.enable_x64(call is gf.solve):
        got = quick(jax.grad(lambda X: call(X, y).sum()))(X)
    assert_allclose(got, oracle.gradient_of_sum(X, y), atol=10 * np.finfo(got.dtype).eps)


def test_grad_of_vmap_with_aliased_and_failed_members(x64):
    X, y = oracle.factorial_design()
    designs = np.stack([X, X[:, [0, 0, 1]], np.where(X > 0, np.nan, X)])

    def loss(designs):
        return jnp.nansum(jax.vmap(lambda X: gf.ols(X, y, intercept=False))(designs).coef)

    got = quick(jax.grad(loss))(designs)
    assert_allclose(got[0], oracle.gradient_of_sum(X, y), atol=1e-14)
    kept = oracle.gradient_of_sum(X[:, :2], y)
    assert_allclose(got[1], np.insert(kept, 1, 0, axis=1), atol=1e-14)
    assert np.isnan(got[2]).all()


def test_bare_grad_still_names_a_bad_cell(x64):
    X, y = oracle.factorial_design()
    gradient = jax.grad(lambda y, X: gf.solve(X, y).sum())
    assert_allclose(gradient(y, X), np.linalg.pinv(X).sum(0), atol=1e-15)
    y[2] = np.nan
    with pytest.raises(ValueError, match="y has NaN at row 2"):
        gradient(y, X)
