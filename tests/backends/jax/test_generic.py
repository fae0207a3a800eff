"""The generic core as XLA compiles it for accelerators, meshes and export."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import gramfit as gf
from gramfit._core.solve import passes
from tests.backends.jax.compiling import TIMEOUT, for_gpu, generic_core, quick
from tests.promise import FLOAT32_ONLY, FLOAT64, assert_promise, hard_problem

pytestmark = TIMEOUT


def results(X, y, w=None):
    fit = gf.ols(X, y, weights=w)
    return fit.coef, fit.sigma, fit.stderr


def hard_batch(row, weighted):
    rng = np.random.default_rng(0)
    problems = [hard_problem(rng, 70, 4, row, intercept=True, weighted=weighted) for _ in range(40)]
    return problems, [np.stack(part) for part in list(zip(*problems, strict=True))[: 2 + weighted]]


def assert_all_kept(problems, row, found):
    for problem, coef, sigma, stderr in zip(problems, *jax.device_get(found), strict=True):
        assert coef.dtype == row.dtype
        assert_promise(coef, *problem, intercept=True, row=row, sigma=sigma, stderr=stderr)


def test_the_promise_without_x64_when_exported():
    """Fully optimised, since fused multiply-adds must not disturb the pairs."""
    problems, arrays = hard_batch(FLOAT32_ONLY, weighted=True)
    with jax.enable_x64(False):
        program = jax.export.export(jax.jit(results))(*arrays)
        assert "gramfit_fit" not in program.mlir_module()
        assert_all_kept(problems, FLOAT32_ONLY, program.call(*arrays))


def test_the_promise_under_vmaps_where_clean_data_skips_the_exact_pass(x64, monkeypatch):
    calls, exact_sums = [], passes.exact_sums

    def counted(*arguments):
        jax.debug.callback(lambda: calls.append(1))
        return exact_sums(*arguments)

    monkeypatch.setattr(passes, "exact_sums", counted)
    monkeypatch.setattr("gramfit._backends.jax.ffi.refusal", lambda: "refused")
    problems, arrays = hard_batch(FLOAT64, weighted=False)
    arrays = [a.reshape(5, 8, *a.shape[1:]) for a in arrays]
    mapped, rng = quick(jax.vmap(jax.vmap(results))), np.random.default_rng(1)
    assert np.isfinite(mapped(*(rng.normal(size=a.shape) for a in arrays))[0]).all()
    assert not calls
    assert_all_kept(problems, FLOAT64, [np.concatenate(np.asarray(a)) for a in mapped(*arrays)])
    assert calls


def assert_full_precision(text):
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert len(products) >= 5
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


def test_a_gpus_program_has_full_precision_and_one_size():
    def program(n, p):
        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(n, p), (n,)])
        with jax.enable_x64(False), jax.default_matmul_precision("bfloat16"), generic_core():
            return for_gpu(results, *shapes)

    small, large = program(10_000_001, 4), program(1_000_000_001, 256)
    assert large.count("\n") < 1.15 * small.count("\n")
    assert_full_precision(large)
    assert "custom_call" not in large
    assert "f64" not in large


def test_statistics_and_derivatives_have_full_precision():
    X, y = np.ones((9, 2)), np.ones(9)

    def loss(X, y):
        fit, (x, _, _, s) = gf.ols(X, y), gf.lstsq(X, y, 0.01)
        return sum(a.sum() for a in (fit.cov(), fit.predict(X), x, s))

    with jax.enable_x64(False), jax.default_matmul_precision("bfloat16"):
        text = jax.jit(lambda *a: jax.jvp(jax.grad(loss), a, a)).lower(X, y).as_text()
    assert_full_precision(text)


def test_on_four_devices():
    """The number of devices is fixed when JAX starts, so these tests have their own process."""
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("meshes.py"))]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
