import pickle
import subprocess
import sys

import numpy as np
import pytest

import gramfit as gf
from tests import reference
from tests.formula.r import agrees, aliasing


def test_printing_shows_the_call_and_named_coefficients():
    table = {"y": [1.0, 3, 5, 7], "x": [0, 1, 2, None], "w": [1, 2, 1, 1]}
    assert repr(gf.lm("y ~ x", table, weights="w")).splitlines() == [
        *("Call:", "lm('y ~ x', weights='w')", "", "Coefficients:"),
        *("  (Intercept)      x", "        1.000  2.000"),
        *("", "(1 observation deleted due to missingness)"),
    ]


def test_aliased_terms_are_named_once_and_marked(data):
    with pytest.warns(gf.FitWarning, match=r"'I\(2 \* x\)' is aliased") as caught:
        model = gf.lm("y ~ x + I(2*x)", data)
    assert [warning.filename for warning in caught] == [__file__]
    assert model.aliased == ("I(2 * x)",)
    assert "1 not defined because of singularities" in model.summary()
    assert ["I(2", "*", "x)", "aliased"] in [line.split() for line in model.summary().splitlines()]


def test_rows_that_cannot_be_estimated_are_flagged(data, new):
    empty_cell = (data.g == "a") & (data.h == "up")
    with aliasing(True):
        model = gf.lm("y ~ g*h + x", data[~empty_cell])
    expected = ~((new.g == "a") & (new.h == "up"))
    assert model.estimable(new).tolist() == expected.tolist()
    with pytest.warns(gf.FitWarning, match=f"{(~expected).sum()} of 12 rows cannot be estimated"):
        model.predict(new)
    assert np.isfinite(model.predict(new[expected])).all()


def test_a_model_survives_pickling_and_changes_to_its_table(data, new):
    table = {name: data[name].to_numpy(copy=True) for name in ("y", "x", "z", "g", "w")}
    model = gf.lm("y ~ poly(x, 2) + ns(z, 2) + g + offset(x)", table, weights="w")
    residuals = model.residuals.copy()
    model.residuals[:] = 0
    for name in "yxzw":
        table[name][:] = 0
    copy = pickle.loads(pickle.dumps(model))
    assert isinstance(copy, gf.Model)
    assert isinstance(copy, gf.Fit)
    assert copy.summary() == model.summary()
    agrees(copy.residuals, residuals)
    agrees(copy.predict(new), model.predict(new))
    with pytest.raises(AttributeError, match="immutable"):
        model.names = ()


def test_weights_may_be_numbers_and_may_be_missing(data):
    w = data.w.to_numpy(copy=True)
    w[7] = np.nan
    model = gf.lm("y ~ x", data, weights=w)
    assert model.dropped == 1
    agrees(model.coef, gf.lm("y ~ x", data.drop(7), weights="w").coef)
    w[9] = -1
    for weights, message in [(w, "weight is -1.0 at row 9"), ([1, 2], "60 numbers"), ("v", "'v'")]:
        with pytest.raises(ValueError, match=message):
            gf.lm("y ~ x", data, weights=weights)


def test_a_new_observation_s_weight_narrows_its_interval(data, new):
    model = gf.lm("y ~ x", data, weights="w")
    mean = model.predict(new, interval="confidence")
    one = model.predict(new, interval="prediction", weights="w")
    t = (model.conf_int()[0, 1] - model.coef[0]) / model.stderr[0]
    extra = (one[:, 2] - one[:, 0]) ** 2 - (mean[:, 2] - mean[:, 0]) ** 2
    agrees(extra, (t * model.sigma) ** 2 / new.w)
    own = model.predict(data, interval="prediction", weights=data.w)
    agrees(model.predict(interval="prediction"), own)


def test_an_offset_is_subtracted_before_anything_is_measured(data):
    model, plain = gf.lm("y ~ x + offset(z)", data), gf.lm("y - z ~ x", data)
    agrees([model.r2, model.fvalue, model.aic], [plain.r2, plain.fvalue, plain.aic])
    agrees(model.fitted + model.residuals, data.y)
    agrees(model.mse(data), model.mse())


def test_timestamps_keep_their_digits():
    x = 1.7e9 + np.arange(20)
    y = 10 + 0.5 * np.arange(20) + np.resize([1, -1, -1, 1], 20)
    model, centred = gf.lm("y ~ x", {"x": x, "y": y}), gf.lm("y ~ x", {"x": x - 1.7e9, "y": y})
    agrees(model.coef, reference.exact_lstsq(np.column_stack([x**0, x]), y), rtol=1e-11)
    for name in ("residuals", "leverage", "loo_mse"):
        agrees(getattr(model, name), getattr(centred, name), rtol=1e-12)
    agrees(model.robust().stderr[1], centred.robust().stderr[1], rtol=1e-12)


def test_jax_fits_in_float64_whatever_its_mode():
    pytest.importorskip("jax")
    table = {"x": 1.7e9 + np.arange(20), "y": 5 + 0.5 * np.arange(20)}
    model = gf.lm("y ~ x", table, backend="jax")
    agrees(model.coef, [5 - 0.85e9, 0.5], rtol=1e-11)
    agrees(model.predict(table), table["y"])


def test_an_unknown_backend_is_named(data):
    with pytest.raises(ValueError, match=r"backend must be one of .* not 'gpu'"):
        gf.lm("y ~ x", data, backend="gpu")


def test_anova_refuses_models_that_cannot_be_compared(data):
    base = gf.lm("y ~ x", data)
    for other, message in [
        (gf.lm("y ~ x + holes", data), "rows with missing values"),
        (gf.lm("z ~ x + g", data), "one response"),
        (gf.lm("y ~ x + g", data, weights="w"), "different rows or weights"),
        (gf.lm("y ~ x + g", data.assign(y=data.z)), "different rows or weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            gf.anova(base, other)


@pytest.mark.parametrize(
    ("small", "large", "nested"),
    [
        ("y ~ z", "y ~ x + g", False),
        ("y ~ x + offset(z)", "y ~ x + g", False),
        ("y ~ x", "y ~ 0 + x + z + age", False),
        ("y ~ x + offset(z)", "y ~ x + z", True),
        ("y ~ big + I(big^2)", "y ~ poly(big, 4)", True),
        ("y ~ x", "y ~ 0 + g/x", True),
    ],
)
def test_anova_warns_unless_the_models_are_nested(small, large, nested, data):
    models = gf.lm(small, data), gf.lm(large, data)
    with aliasing(not nested):
        gf.anova(*models)


def test_anova_compares_array_fits_in_either_order(data):
    small, large = gf.ols(data[["x"]], data.y), gf.ols(data[["x", "z"]], data.y)
    for pair in ((small, large), (large, small)):
        agrees(gf.anova(*pair).iloc[1, -2:], [large.tvalues[2] ** 2, large.pvalues[2]], atol=0)


def test_a_missing_extra_is_named():
    code = "import sys, gramfit; sys.modules['formulaic'] = None; gramfit.lm"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "gramfit[stats]"' in result.stderr


def test_cross_validation_equals_refitting(data):
    formula = "y ~ holes + g + offset(z)"
    model, folds = gf.lm(formula, data), np.arange(60) % 4
    scores = [gf.lm(formula, data[folds != i]).squared_error(data[folds == i]) for i in range(4)]
    total, count = np.sum(scores, axis=0)
    agrees(model.cross_validate(folds).test_mse, total / count)
    agrees(model.cross_validate(int(model.nobs)).test_mse, model.loo_mse)


def test_weights_in_another_order_are_refused(data):
    with pytest.raises(ValueError, match="index in another order"):
        gf.lm("y ~ x", data, weights=data.w.sort_values())


def test_a_row_of_zero_weight_may_hold_anything(data):
    spoiled = data.assign(x=data.x.where(data.w0 > 0, np.inf))
    model, clean = (gf.lm("y ~ x + offset(x)", t, weights="w0") for t in (spoiled, data))
    assert model.summary() == clean.summary()
