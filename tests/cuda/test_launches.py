"""What a call costs the device, and what the kernels are given."""

import math
import mmap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from gramfit._backends.cupy import launch
from gramfit._backends.cupy.backend import Launcher
from gramfit._backends.cupy.job import JOB
from gramfit._backends.cupy.plan import plan
from gramfit._core.merge.weights import WeightTotals
from gramfit._core.records import Detail, Options, Problem
from gramfit._core.solve import tolerances
from tests.cuda import emulator
from tests.libraries import using
from tests.promise import assert_promise

CALLS = {"solve": gf.solve, "ols": lambda X, y: gf.ols(X, y).coef}
REFINEMENT = ["residual_pass", "gather", "advance"]


@pytest.fixture
def device(emulate):
    """The emulated device, with the product's own tuning."""
    return emulate(emulator.launcher(emulator.Tuning())).driver


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("shape", [(1000, 2), (12, 30, 3)], ids=["small", "batch"])
def test_a_small_fit_or_a_batch_is_one_launch(device, call, shape):
    rng = np.random.default_rng(0)
    CALLS[call](rng.normal(size=shape), rng.normal(size=shape[:-1]))
    assert device.log == ["advance", "read"]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("noise", [0, 1])
def test_a_large_fit_synchronises_once(device, call, noise):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(17_000, 4))
    y = X @ [1, 2, 3, 4] + noise * rng.normal(size=len(X))
    assert_allclose(CALLS[call](X, y)[-4:], [1, 2, 3, 4], atol=0.05 * noise)
    assert device.log == ["advance", "fast_pass", "gather", "advance", *REFINEMENT * 2, "read"]


def test_a_status_that_was_read_is_not_taken_for_another(emulate):
    emulate(emulator.launcher("segments"))
    x = np.arange(200.0)
    gf.Gram.of(x, x).ols()
    assert gf.ols(x, x % 3).status == gf.Status.OK
    with pytest.raises(ValueError, match="y has inf at row 150"):
        gf.ols(x, np.where(x == 150, np.inf, x))


class Accountant(emulator.Emulator):
    """Adds up what is allocated, and runs nothing."""

    def __init__(self):
        super().__init__()
        self.allocated = 0
        self.xp.empty, self.xp.matmul = self.empty, lambda left, right, out: None

    def empty(self, shape, dtype=np.float64):
        array = np.zeros(shape, dtype)  # no page of it is touched
        self.allocated += array.nbytes
        return array

    def cholesky(self, matrices, sides):
        """CuPy copies the matrices, and the factor once more, and solves in place."""
        self.allocated += 2 * matrices.nbytes
        return matrices, sides

    def launch(self, name, blocks, threads, shared, *arguments, options=()):
        assert 0 < blocks < 2**31
        assert shared <= 48 * 1024


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("p", [1, 4, 16, 64, 256, 512, 1024])
def test_four_gigabytes_take_under_five_percent_more(emulate, p, dtype):
    device = emulate(Launcher(Accountant(), check=False)).driver
    n = 4_000_000_000 // (p * np.dtype(dtype).itemsize)
    X, y = (np.broadcast_to(np.ones((), dtype), shape) for shape in [(n, p), (n,)])
    gf.ols(X, y, weights=y)
    assert 0 < device.allocated < 0.05 * X.nbytes


def sparse_file(path, shape, order="C"):
    with path.open("w+b") as file:
        file.truncate(4 * math.prod(shape))
        memory = mmap.mmap(file.fileno(), 0)
    memory.madvise(mmap.MADV_RANDOM)  # reading ahead of each sampled row would take seconds
    return np.ndarray(shape, np.float32, memory, order=order)


@pytest.mark.parametrize("route", emulator.ALL_ROUTES)
@pytest.mark.parametrize("order", ["C", "F"])
def test_entries_more_than_four_gigabytes_apart(emulate, tmp_path, route, order):
    emulate(emulator.launcher(route))
    whole = sparse_file(tmp_path / "X", (2**29, 4), order)
    X, y = whole[:: 2**23, :3], whole[:: 2**23, 3]
    whole[:: 2**23] = np.random.default_rng(0).normal(size=(64, 4))
    assert_promise(gf.ols(X, y.astype(float)).coef, X, y, intercept=True)
    assert_promise(gf.solve(X, y.astype(float)), X, y, intercept=False)


def test_rows_numbered_past_32_bits(device, monkeypatch, tmp_path):
    """Only the last rows have a weight, so the segment before them is left out, as zeros."""
    n = 2**32 + 90
    X, y, w = (sparse_file(tmp_path / name, (n,)) for name in "Xyw")
    X[-50:], y[-50:], w[-50:] = np.arange(50), 3 + 2 * np.arange(50), 1
    two_segments = {"segments": 2, "segment_rows": n - 60}
    monkeypatch.setattr(launch, "plan", lambda *given: plan(*given)._replace(**two_segments))
    device.xp.empty = np.zeros
    device.first_blocks = {f"{step}_pass": 1 for step in ("fast", "exact", "residual", "survey")}
    # The generic core would add up all the weights here, which takes minutes.
    monkeypatch.setattr(WeightTotals, "of", lambda *_: WeightTotals(50, 50, 50))
    fit, sums = gf.ols(X, y, weights=w), gf.Gram.of(X, y, weights=w)
    monkeypatch.undo()
    assert (fit.coef.tolist(), fit.nobs) == ([3, 2], 50)
    assert_allclose(sums.ols().coef, [3, 2], rtol=1e-14)


@pytest.mark.parametrize("route", emulator.ALL_ROUTES)
def test_a_solve_from_sums_keeps_every_status(route):
    X, Y = np.random.default_rng(0).normal(size=(2, 30, 3))
    X[:, 2] = X[:, 0]
    with using(emulator.backend(emulator.launcher(route))), pytest.warns(gf.FitWarning):
        fit = gf.Gram.of(X, Y).ols()
    assert fit.status.tolist() == [gf.Status.RANK_DEFICIENT] * 3


def test_arguments_are_checked_against_the_signature(device):
    job = np.zeros(1, JOB)
    for wrong in [(job,), (job, np.int32(0)), (job, 0.0), (np.zeros(1, JOB.descr[:3]), 0)]:
        with pytest.raises(TypeError, match="advance takes"):
            device.launch("advance", 1, 32, 0, *wrong)
    with pytest.raises(TypeError, match="collect takes"):
        device.launch("collect", 1, 32, 0, job, 0, 0, np.zeros(3, np.float32))
    job["passes"] = device.address(np.zeros(3, np.int32))
    with pytest.raises(TypeError, match="Job::passes"):
        device.launch("advance", 1, 32, 0, job, 0)


@pytest.mark.parametrize(
    "shape", [(1, 5_000_000, 100), (1, 100_000, 2048), (10**7, 32, 4), (5000, 2000, 300)], ids=str
)
def test_no_launch_is_given_seconds_of_work(shape):
    """By the count of multiply-adds in the exact pass, at the rate of a consumer card."""
    (fits, n, p), tuning, device = shape, emulator.Tuning(), Accountant()
    launches = []
    device.launch = lambda name, *rest, **options: launches.append((name, *rest))
    device.xp.empty = lambda shape, dtype=float: np.broadcast_to(np.zeros((), dtype), shape)
    X, Y = (np.broadcast_to(1.0, (fits, n, width)) for width in (p, 1))
    options = Options(True, Detail.COEF, tolerances.limits(64, 64, 64), np.float64)
    Launcher(device, tuning, check=False).exact_sums(Problem(X, Y, None, None), options)
    working = [rest for name, *rest in launches if name == "exact_pass"] or launches
    assert fits * n * p * p / 2 * 25 / len(working) < 2**38
