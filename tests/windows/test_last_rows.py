"""Each window's own row keeps σ's digits when it is far, and under a compiler."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests.api.members import sample
from tests.api.test_shapes import bumps
from tests.libraries import host
from tests.results.exact import Exact
from tests.windows.test_schedule import weights_in


@pytest.mark.parametrize("size", [1e5, 999999999, 1e11])
@pytest.mark.parametrize("columns", [[0], [0, 1]])
@pytest.mark.parametrize(
    "options", [{}, {"halflife": 6}, {"ridge": 2.0}, {"on": np.arange(40)[::-1] // 2}], ids=str
)
@pytest.mark.filterwarnings("ignore:.*ILL_CONDITIONED:gramfit.FitWarning")
def test_a_far_row_has_the_error_of_a_forecast(size, columns, options):
    (X, y), w = sample(40, 2), 1 + np.arange(40) % 3
    X[20, columns] = size
    rows = gf.rolling(X, y, 12, weights=w, min_rows=6, **options).diagnose(X, y, weights=w)
    for t in 19, 20, 21:
        own = w * weights_in(t, 40, 12, None, options.get("on"), options.get("halflife"))
        exact = Exact(X, y, own, ridge=options.get("ridge", 0))
        assert_allclose(rows.loo_residuals[t], float(exact.e[t] / (1 - exact.h[t])), 1e-7)
        assert_allclose(rows.leverage[t], float(exact.h[t]), 1e-8)


def test_a_near_perfect_fit_on_every_library(lib):
    dtype, noise, digits = (
        (np.float64, 1e-13, 1e-8) if lib.has_float64 else (np.float32, 1e-6, 1e-3)
    )
    x, e = np.random.default_rng(0).normal(size=(2, 2, 12))
    x, y = x.astype(dtype), (1 + x / 3 + noise * e).astype(dtype)

    def residuals(x, y):
        return gf.rolling(x, y, 8).diagnose(x, y).residuals

    if lib.name.startswith("jax"):
        jax = pytest.importorskip("jax")
        found = host(jax.jit(jax.vmap(residuals))(x, y))
    else:
        found = host(residuals(lib.array(x[..., None]), lib.array(y)))
    for s, t in np.ndindex(2, 5):
        exact = Exact(x[s, t : t + 8], y[s, t : t + 8])
        assert abs(found[s, t + 7] - float(exact.e[-1])) <= digits * exact.variance**0.5


def test_aliasing_that_costs_the_fit_is_reported_under_jit(lib):
    if lib.name != "jax":
        pytest.skip("only JAX traces the kernel's windows")
    t = np.linspace(0, 1, 200)
    X, y = bumps(200, 50).astype(np.float32), (np.sin(6 * t) + t).astype(np.float32)
    status = pytest.importorskip("jax").jit(lambda y: gf.rolling(X, y, 200).status)(y)
    assert status[-1] == gf.Status.ILL_CONDITIONED
