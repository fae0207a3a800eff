"""The CPU kernel's own promises: which passes it makes, threads, forks and mapped files."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from gramfit._kernels import loader
from tests.libraries import KERNELS


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]


def run(kernel, X, y, weights=None, intercept=True, count=1):
    """A Solution's fields, and the numbers of (fast, refine, exact) passes."""
    X, y, weights = (a if a is None or X.ndim == 3 else a[None] for a in (X, y, weights))
    problem, _, options, *_ = prepare(X, y, weights, intercept=intercept, detail=Detail.STATISTICS)
    return kernel.fit(problem, options, count)


def sample(n=3000, p=6, condition=1.0, noise=1.0, k=()):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(p, p)))[0]
    X = (rng.normal(size=(n, p)) * np.geomspace(1, 1 / condition, p)) @ rotation
    return X, X @ rng.normal(size=(p, *k)) + noise * rng.normal(size=(n, *k))


def test_everyday_data_take_one_pass(kernel):
    X, y = sample()
    w = np.r_[np.zeros(2000), np.ones(1000)]
    assert run(kernel, X, y)[1] == (1, 0, 0)
    assert run(kernel, X + 1e9, y)[1] == (1, 0, 0)
    assert run(kernel, np.where(w[:, None], X, 1e15), y, w)[1] == (1, 0, 0)
    assert run(kernel, np.c_[X + 100, np.ones(3000)], y, intercept=False)[1] == (1, 0, 0)
    assert run(kernel, np.c_[X, np.zeros(3000)], y)[1] == (1, 0, 0)


def test_harder_data_take_only_what_they_need(kernel):
    assert run(kernel, *sample(noise=0))[1] == (1, 1, 0)
    assert run(kernel, *sample(condition=1e3, noise=1e-3))[1] == (1, 1, 0)
    assert run(kernel, *sample(condition=1e7))[1] == (1, 0, 1)
    X, y = (np.stack([a] * 9) for a in sample())
    X[4, :, 1] = X[4, :, 0]
    assert run(kernel, X, y)[1] == (9, 0, 1)


@pytest.mark.parametrize(
    "problem",
    [
        sample(250_000, 5),
        sample(9000, 40, 1e7),
        sample(9000, 3, noise=0, k=(210,)),
        sample(1100, 170, k=(30,)),
        sample(700, 560, 1e6),
        sample(3000, 9, k=(333,)),
    ],
    ids=["fast", "exact", "responses", "slices", "elimination", "panels"],
)
def test_the_thread_count_changes_no_bit(kernel, problem):
    X, y = problem
    alone, shared = (run(kernel, X, y, count=count)[0] for count in (1, 7))
    for a, b in zip(alone, shared, strict=True):
        assert_array_equal(a, b)
    D = np.c_[np.ones(len(X)), X]
    assert_allclose(D @ alone[0][0], D @ np.linalg.lstsq(D, y.reshape(len(y), -1))[0], atol=1e-7)


def test_calls_from_several_threads_at_once():
    X, y = sample(200_000)
    want = [gf.solve(X[:n], y[:n]) for n in (50, 200_000)] * 16
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda n: gf.solve(X[:n], y[:n]), [50, 200_000] * 16))
    assert_array_equal(got, want)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this system")
@pytest.mark.timeout(60)
def test_a_forked_child_can_fit():
    X, y = sample(200_000)
    want = gf.solve(X, y)
    with warnings.catch_warnings(action="ignore"):  # other libraries' threads object to any fork
        child = os.fork()
    if child == 0:
        os._exit(0 if np.array_equal(gf.solve(X, y), want) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_read_only_mapped_file(tmp_path):
    X, y = sample()
    np.save(tmp_path / "X.npy", X)
    coef = gf.solve(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
    assert type(coef) is np.ndarray
    assert_array_equal(coef, gf.solve(X, y))


def test_choosing_an_instruction_set(monkeypatch):
    for name in KERNELS:
        monkeypatch.setenv("GRAMFIT_ISA", name)
        assert loader.chosen().name == name
    monkeypatch.setenv("GRAMFIT_ISA", "mmx")
    with pytest.raises(ValueError, match=r"offer: .*generic"):
        loader.chosen()


def test_a_missing_kernel_is_never_a_silent_fallback():
    code = "import sys; sys.modules['gramfit._kernels._cpu'] = None; import gramfit as gf;"
    code += "print(gf.solve([1, 2], [2, 4]))"
    failed, chosen = (
        subprocess.run(
            [sys.executable, "-c", code],
            env={**os.environ, "GRAMFIT_ISA": isa},
            capture_output=True,
            text=True,
        )
        for isa in ("", "generic")
    )
    assert "compiled kernel did not load" in failed.stderr
    assert chosen.stdout.strip() == "[2.]"
