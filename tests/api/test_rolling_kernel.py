"""`rolling` on the CPU kernel, whose tiles, lanes and two precisions each have their edges."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit import Status
from tests.api.members import (
    Results,
    assert_exact,
    assert_same_bits,
    for_kernel,
    quiet,
    sample,
)
from tests.promise import FLOAT32, FLOAT64, hard_problem

pytestmark = quiet


@pytest.mark.usefixtures("cpu")
class TestEveryInstructionSet:
    @pytest.mark.parametrize("window", [1, 2, 3, 4, 5, 63, 128, 129, 250, 777, 8321, None])
    def test_every_window_holds_its_own_rows(self, window):
        """Sums of small integers are exact, so differences of running sums are an oracle."""
        n = 20_000 if window in (8321, None) else 1500  # long windows have tiles of tiles
        y, w = np.random.default_rng(0).integers([[0], [1]], [[1000], [4]], (2, n))
        total, weight, count = sums = np.cumsum([w * y, w, w > 0], axis=1)
        if window:
            sums[:, window:] -= sums[:, :-window].copy()
        fit = gf.rolling(np.empty((n, 0)), y, window, min_rows=1, weights=w)
        assert_array_equal(fit.nobs, count)
        assert_allclose(fit.coef[:, 0], total / weight, rtol=1e-11)

    @pytest.mark.parametrize("seed", range(12))
    def test_the_promise_across_changes_of_regime(self, seed):
        rng, p, intercept = np.random.default_rng(seed), 1 + seed % 4, seed % 3 > 0
        row, weighted = FLOAT32 if seed % 5 == 4 else FLOAT64, seed % 2 == 1
        parts = [
            hard_problem(rng, 150, p, row, intercept=intercept, weighted=weighted) for _ in "ab"
        ]
        X, y, w = (None if a is None else np.r_[a, b] for a, b in zip(*parts, strict=True))
        window = int(rng.choice([15, 40, 140]))
        got = Results.of(gf.rolling(X, y, window, weights=w, intercept=intercept))
        for end in (window, 150, 150 + window, 300):
            rows = slice(end - window, end)
            own = X[rows], y[rows], None if w is None else w[rows]
            assert_exact(got.at(end - 1), *own, intercept=intercept, row=row)

    @pytest.mark.parametrize("window", [6, 50, 300])
    def test_a_value_changes_no_bit_of_the_windows_without_it(self, window):
        values = [0.5, 1e9, -1.7e308, 5e-324, np.inf, np.nan]
        X, y = sample(900, 2)
        data = np.tile(np.c_[X, y, np.ones(900)], (1 + 3 * len(values), 1, 1))
        for i, value in enumerate(values):
            data[3 * i + np.array([1, 2, 3]), 333, [0, 2, 3]] = value, value, abs(value)
        got = Results.of(gf.rolling(data[..., :2], data[..., 2], window, weights=data[..., 3]))
        others = np.r_[:333, 333 + window : 900]
        for series in range(1, len(data)):
            assert_same_bits(got.at(series, others), got.at(0, others))
        assert (got.status[-6:, 333 : 333 + window] == Status.NONFINITE).all()
        for series, end in [(4, 334), (5, 333 + window), (6, 336)]:
            own = data[series, end - window : end]
            assert_exact(got.at(series, end - 1), own[:, :2], own[:, 2], own[:, 3])

    @pytest.mark.parametrize("noise", [0, 1e-13, 1e-7])
    def test_near_perfect_fits_on_a_long_trend(self, noise):
        t, (Z, e) = np.arange(3000.0), sample(3000, 1)
        X = np.c_[1.7e9 + t, 1e-200 * (t + Z[:, 0])]
        y = 0.1 * t + 0.3 * Z[:, 0] + noise * t * e
        got = Results.of(gf.rolling(X, y, None))
        for end in (5, 65, 3000):
            assert_exact(got.at(end - 1), X[:end], y[:end])

    def test_a_column_that_is_aliased_for_a_while(self):
        X, y = sample(400, 3)
        X[100:250, 2] = 0.1 * X[100:250, 0] + 0.3 * X[100:250, 1]
        got = Results.of(gf.rolling(X, y, 40))
        assert_array_equal(np.flatnonzero(got.status == Status.RANK_DEFICIENT), np.r_[139:250])
        assert np.isnan(got.coef[139:250, 3]).all()
        kept = Results(got.coef[200, :3], got.stderr[200, :3], got.sigma[200], Status.OK, 40)
        assert_exact(kept, X[161:201, :2], y[161:201])
        assert_exact(got.at(250), X[211:251], y[211:251])

    def test_a_bad_response_or_weight_spoils_only_its_own_fits(self):
        X, Y = sample(60, 2, (3,))
        Y[20, 1], w = np.inf, np.where(np.arange(60) == 40, -1.0, 1.0)
        got = Results.of(gf.rolling(X, Y, 8, weights=w))
        want = np.zeros((60, 3))
        want[:7], want[20:28, 1], want[40:48] = Status.EMPTY, Status.NONFINITE, Status.NONFINITE
        assert_array_equal(got.status, want)
        assert_exact(got.response(2).at(22), X[15:23], Y[15:23, 2])

    def test_the_layout_changes_no_bit(self):
        X, y = (a.astype(np.float32).astype(float) for a in sample(700, 3))
        want = Results.of(gf.rolling(X, y, 30))
        unaligned = np.zeros(700, [("pad", "u1"), ("X", "f8", 3)])
        unaligned["X"] = X
        layouts = [np.asfortranarray(X), X[::-1, ::-1].copy()[::-1, ::-1], unaligned["X"]]
        for view in [*layouts, X.astype(np.float32)]:
            assert_same_bits(Results.of(gf.rolling(view, y.repeat(2)[::2], 30)), want)

    def test_many_columns(self):
        X, y = sample(130, 70)
        fit = gf.rolling(X, y, 100)
        want = np.linalg.lstsq(np.c_[np.ones(100), X[30:]], y[30:])[0]
        assert_allclose(fit.coef[-1], want, atol=1e-11)
        short = gf.rolling(X[:20], y[:20], 5)
        assert (short.rank[4:] == 5).all()
        assert (short.status[4:] == Status.RANK_DEFICIENT).all()
        assert_allclose(short.predict(X[15:20])[-1], y[15:20], atol=1e-10)


@pytest.mark.parametrize("window", [3, 250, 2**40])
def test_the_thread_count_changes_no_bit(kernel, window):
    X, y = sample(12_000, 2)
    y[5000:5400] = X[5000:5400, 0]
    problem, options = for_kernel(X, y)
    alone, shared = (kernel.rolling(problem, (window, 0, 1), options, count) for count in (1, 3))
    assert_same_bits(alone[0], shared[0])


@pytest.mark.parametrize("window", [30, 250, 5000, 2**40])
def test_everyday_windows_of_any_length_need_only_plain_sums(kernel, window):
    X, y = sample(10_000, 4)
    problem, options = for_kernel(X + 1e9, y)
    _, unsettled = kernel.rolling(problem, (window, 0, 20), options, 1)
    assert unsettled <= 64  # the first tile has no earlier rows to take its shift from
