import numpy as np
import pytest

from bench import oracle, problems
from tests import reference


@pytest.mark.parametrize("seed", range(8))
def test_refinement_matches_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    cond = 10.0 ** (seed + 1)
    data = problems.conditioned(problems.tall(int(rng.integers(2500, 5000)), 4), cond)
    weights = rng.uniform(0.5, 2, len(data.y)) if seed % 2 else None
    exact = reference.exact_lstsq(data.design, data.y, weights)
    digits = reference.digits(oracle.refined(data.design, data.y, weights), exact)
    assert digits >= (14.5 if cond <= 1e4 else 12)


@pytest.mark.parametrize("variant", problems.VARIANTS)
def test_digits_tell_a_right_answer_from_a_wrong_one(variant):
    data = problems.VARIANTS[variant](problems.tall(300, 4))
    root = np.sqrt(np.ones(300) if data.weights is None else data.weights)
    coef = np.linalg.lstsq(data.design * root[:, None], data.y * root)[0]
    assert data.digits(coef) > 6
    assert data.digits(coef * 1.001) == pytest.approx(3, abs=0.01)


def test_the_ones_column_of_small_is_last_and_its_intercept_first():
    data = problems.small()
    assert (data.design[:, -1] == 1).all()
    np.testing.assert_allclose(data.solution, [12.345, 4.5], atol=0.7)


def test_synthetic_prostate_data_says_so():
    data = problems.prostate(None)
    assert data.X.shape == (97, 8)
    assert "synthetic" in data.note


def test_prostate_is_read_without_its_row_numbers(data_dir):
    data = problems.prostate(data_dir)
    residuals = data.y - data.design @ data.solution
    assert 1 - residuals.var() / data.y.var() == pytest.approx(0.663, abs=1e-3)
