import json

import numpy as np
import pandas as pd
import pytest

import gramfit as gf
from tests.formula.r import ANSWERS, agrees, aliasing


def cases(kind):
    return pytest.mark.parametrize("case", ANSWERS[kind], ids=lambda case: case["formula"])


@cases("brief")
def test_names_coefficients_and_predictions(case, data, new):
    with aliasing(None in case["coef"] or case["formula"] in ("y ~ x^2", "y ~ x*x")):
        model = gf.lm(case["formula"], data)
    assert list(model.names) == case["names"]
    assert model.dropped == case["dropped"]
    agrees(model.coef, case["coef"], atol=0)
    agrees(model.stderr, case["stderr"], atol=0)
    agrees(model.predict(new), case["predicted"])


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ factor(k)", "y ~ I(x > 0) + I(g == 'a')"])
def test_every_kind_of_table(formula, convert, data, new):
    case = next(case for case in ANSWERS["brief"] if case["formula"] == formula)
    model = gf.lm(formula, convert(data))
    assert (list(model.names), model.dropped) == (case["names"], case["dropped"])
    agrees(model.coef, case["coef"])
    agrees(model.predict(new), case["predicted"])
    agrees(gf.lm(formula, data).predict(convert(new)), case["predicted"])


@cases("thorough")
def test_inference(case, data, new):
    with aliasing("I(2*x)" in case["formula"]):
        model = gf.lm(case["formula"], data, weights=case["weights"])
    kept = ~np.isnan(model.coef)
    agrees(model.table()[kept], case["table"], atol=0)
    agrees(model.conf_int(), case["conf_int"])
    for name in ("sigma", "r2", "adj_r2", "df_resid", "loglik", "aic", "bic", "loo_mse"):
        agrees(getattr(model, name), case[name])
    agrees([model.fvalue, model.f_pvalue], [case["f"], case["f_p"]], atol=0)
    agrees(model.fitted, case["fitted"])
    agrees(model.residuals, case["residuals"])
    used = model.leverage > 0
    agrees(model.leverage[used], case["leverage"])
    agrees(model.std_residuals[used], case["standardized"])
    agrees(model.cooks_distance[used], case["cooks"])
    for kind, errors in case["robust"].items():
        agrees(model.robust(kind).stderr[kept], errors)
    for kind, errors in case["clustered"].items():
        agrees(model.robust(kind, cluster=data.firm).stderr[kept], errors)
    for interval in ("confidence", "prediction"):
        agrees(model.predict(new, interval=interval, level=0.9), case[interval])
    table = gf.anova(model)
    assert list(table.index) == case["sequential"]["terms"]
    agrees(table, case["sequential"]["table"], atol=0)


def test_nested_models(data):
    models = [gf.lm(formula, data) for formula in ANSWERS["nested"]["formulas"]]
    agrees(gf.anova(*models), ANSWERS["nested"]["table"], atol=0)


def test_several_responses(data, new):
    model = gf.lm("cbind(y, z) ~ x + g", data)
    agrees(model.coef, ANSWERS["several"]["coef"])
    agrees(model.predict(new), ANSWERS["several"]["predicted"])
    agrees(model.table().loc["z"], gf.lm("z ~ x + g", data).table())
    assert "Response z:" in model.summary()


def test_summaries_of_a_column_are_frozen_at_the_fit(data):
    case = ANSWERS["summaries"]
    model = gf.lm(case["formula"], data)
    assert list(model.names) == case["names"]
    agrees(model.coef, case["coef"])
    agrees(model.predict(data[:3]), model.fitted[:3])


@pytest.fixture(params=[("prostate.data", r"\s+"), ("prostate_tabs.data", "\t")], ids=["R", "tabs"])
def prostate(request, data_dir):
    name, separator = request.param
    answers = json.loads((data_dir / "prostate_r.json").read_text())
    return pd.read_csv(data_dir / name, sep=separator), answers


def test_prostate(prostate):
    table, answers = prostate
    for formula, case in answers["all_rows"].items():
        model = gf.lm(formula, table)
        expected = [*case["coef"]]
        assert list(model.names) in (expected, [n.removesuffix("TRUE") for n in expected])
        for name in ("coef", "stderr", "pvalues"):
            agrees(getattr(model, name), [*case[name].values()], atol=0)
        for name in ("sigma", "r2", "adj_r2", "aic", "bic", "loo_mse"):
            agrees(getattr(model, name), case[name])
        agrees(model.fvalue, case["f"])
        agrees(model.robust().stderr, [*case["hc3"].values()])
    models = (gf.lm(f, table) for f in ("lpsa ~ lcavol + svi + lcp", "lpsa ~ . - train"))
    agrees(gf.anova(*models).iloc[1, -2:], [*answers["reduced_against_full"].values()], atol=0)


def test_prostate_split_aliases_the_constant_column(prostate):
    table, answers = prostate
    is_train = table.train.isin(["T", 1])
    for formula, case in answers["fitted_on_train_rows"].items():
        with aliasing("." in formula):
            model = gf.lm(formula, table[is_train])
        with aliasing("." in formula):
            agrees(model.mse(table[~is_train]), case["test_mse"])
        agrees(model.coef, [*case["coef"].values()])
        agrees(model.mse(), case["train_mse"])
