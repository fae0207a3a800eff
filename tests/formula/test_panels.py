"""Absorbed factors against fixest and `lm` with dummies (see oracle/panel.R), and `by`."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import gramfit as gf
from tests.formula.r import FOLDER, agrees

ANSWERS = json.loads((FOLDER / "panel.json").read_text(encoding="utf-8"))


@pytest.fixture
def panel():
    return pd.DataFrame(ANSWERS["data"])


@pytest.mark.parametrize("case", ANSWERS["cases"], ids=lambda case: case["formula"])
def test_absorbed_factors_against_r(case, panel):
    model = gf.lm(case["formula"], panel, weights=case["weights"])
    assert list(model.names) == case["names"]
    agrees(model.table(), case["table"], atol=0)
    for name in ("df_resid", "sigma", "r2", "adj_r2", "within_r2", "loglik", "aic", "bic"):
        agrees(getattr(model, name), case[name])
    agrees(model.residuals, case["residuals"], atol=1e-11)
    agrees(model.pad(model.fitted), model.predict(panel))
    agrees(model.leverage, case["leverage"])
    agrees(model.cooks_distance, case["cooks"])
    if "lone" in case["formula"]:  # R counts its three singletons as rows and as clusters
        agrees(model.robust("HC0").stderr, case["robust"]["HC0"])
        rest = gf.lm(case["formula"], panel[panel.lone < 100])
        agrees(model.robust(cluster="lone").conf_int(), rest.robust(cluster="lone").conf_int())
        return
    for kind, errors in case["robust"].items():
        agrees(model.robust(kind).stderr, errors)
    for expected in case["clustered"]:
        robust = model.robust(cluster=expected["by"])
        agrees(robust.stderr, expected["stderr"], rtol=1e-8)
        agrees(robust.pvalues, expected["pvalues"], rtol=1e-6, atol=0)


def test_keys_come_from_every_kind_of_table(convert, panel):
    formula = "y ~ x | industry:year"
    model, expected = (gf.lm(formula, table, by="region") for table in (convert(panel), panel))
    agrees(model.predict(convert(panel)), expected.fitted)


def test_effects_tests_and_anova_against_r(panel):
    model = gf.lm("y ~ x + z | firm + year", panel)
    for name, values in ANSWERS["effects"].items():
        assert model.effects[name].index.tolist() == sorted(set(panel[name]))
        agrees(model.effects[name], values, atol=1e-8)
    agrees(model.robust("HAC", lags=2, time="year").stderr, ANSWERS["driscoll_kraay"])
    agrees(gf.anova(gf.lm("y ~ x | firm", panel), model), ANSWERS["anova"])
    dummies = gf.lm("y ~ factor(firm) + factor(year) + x + z", panel)
    agrees(gf.anova(model)[1:], gf.anova(dummies)[2:])
    agrees(gf.anova(model)["Sum Sq"].iloc[0], gf.anova(dummies)["Sum Sq"][:2].sum())
    agrees(model.test("x = 2, z = -0.4").f_pvalue, dummies.test("x = 2, z = -0.4").f_pvalue)


def test_anova_knows_which_factors_are_nested(panel):
    large = gf.lm("y ~ x | firm", panel)
    for formula in ("y ~ x", "y ~ x + size", "y ~ x | industry"):
        gf.anova(gf.lm(formula, panel), large)
    with pytest.warns(gf.FitWarning, match="not nested"):
        gf.anova(gf.lm("y ~ x | year", panel), large)


def test_the_formula_s_other_parts_work_beside_a_bar(panel):
    table = panel[["y", "x", "z", "firm"]]
    assert gf.lm("y ~ . | firm", table).names == ("x", "z")
    assert gf.lm("y ~ 0 + region | firm", panel).names[0] == "regionnorth"
    assert gf.lm("y ~ x | 0", table).names == ("(Intercept)", "x")
    for terms, factor in [("I(x > 0 | z > 5) + offset(z)", "factor(firm)"), ("x", "(z > 5)")]:
        model, full = (gf.lm(f"y ~ {terms} {bar} {factor}", panel) for bar in "|+")
        agrees(model.predict(panel), full.fitted)
        agrees([model.mse(), model.mse(panel), model.loo_mse], [full.mse()] * 2 + [full.loo_mse])
    several = gf.lm("cbind(y, z) ~ x | firm", panel)
    agrees(several.effects["firm"]["z"], gf.lm("z ~ x | firm", panel).effects["firm"])


def test_what_the_effects_explain_or_lack_is_named(panel):
    panel.loc[panel.firm == 3, "x"] = None
    with pytest.warns(gf.FitWarning, match="'size' is aliased with the absorbed effects"):
        model = gf.lm("y ~ x + size | firm + year", panel)
    assert model.aliased == ("size",)
    assert 3 not in model.effects["firm"]
    with pytest.raises(ValueError, match="'firm' has the new level 3 at row 1"):
        model.predict({"x": [None, 1], "size": 0, "firm": 3, "year": 2001})
    with pytest.warns(gf.FitWarning, match="1 of 1 rows cannot be estimated"):
        model.predict({"x": 1, "size": 50, "firm": 1, "year": 2001})
    with pytest.raises(ValueError, match="NumPy only"):
        gf.lm("y ~ x | firm", panel, backend="jax")


def test_columns_are_named_later_though_the_table_has_changed(panel):
    model = gf.lm("y ~ holes | firm", panel)
    expected = model.robust(cluster=[panel.industry, panel.year.to_numpy()])
    summary, industry = model.summary(), panel.industry.copy()
    panel["industry"], panel["year"], panel.index = "a", 0, panel.index[::-1]
    robust = model.robust(cluster=["industry", "year"])
    agrees(robust.stderr, expected.stderr)
    assert all(word in robust.summary() for word in ("y ~ holes | firm", "industry", "year"))
    copy = pickle.loads(pickle.dumps(model))
    assert copy.summary() == summary
    assert b"north" not in pickle.dumps(model)
    for cluster in ("firm", industry):
        agrees(copy.robust(cluster=cluster).stderr, model.robust(cluster=cluster).stderr)
    with pytest.raises(ValueError, match=r"pickled has no table; pass cluster=data\['year'\]"):
        copy.robust(cluster="year")
    with pytest.raises(ValueError, match="did you mean 'year'"):
        model.robust(cluster="years")


@pytest.mark.parametrize(
    "formula", ["y ~ x + holes + offset(z)", "cbind(y, z) ~ x", "y ~ x + holes | firm"]
)
def test_each_group_gets_its_own_model(formula, panel):
    panel.loc[3, "industry"] = None
    model = pickle.loads(pickle.dumps(gf.lm(formula, panel, by="industry", weights="w")))
    assert model.groups.tolist() == list("abcdef")
    interval = None if "|" in formula else "prediction"
    predicted = model.predict(panel, interval=interval)
    assert np.isnan(predicted[3]).all()
    for g, key in [(0, "a"), (4, "e")]:
        rows = (panel.industry == key).to_numpy()
        alone = gf.lm(formula, panel[rows], weights="w")
        for name in ("coef", "stderr", "r2", "df_resid", "aic"):
            agrees(getattr(model, name)[g], getattr(alone, name))
        for name in ("fitted", "residuals", "leverage"):
            agrees(model.pad(getattr(model, name))[rows], alone.pad(getattr(alone, name)))
        agrees(predicted[rows], alone.predict(panel[rows], interval=interval))
        agrees(model.table().loc[key], alone.table())
        agrees(model.group(key).robust("HC1").stderr, alone.robust("HC1").stderr)
    agrees(model.mse(panel), model.mse())
    assert "by='industry'" in model.summary()


def test_groups_come_from_columns_or_keys(panel):
    panel["late"] = panel.year > 2004
    model = gf.lm("y ~ .", panel[["y", "x", "region", "late"]], by=["region", "late"])
    assert (model.names, model.groups[1]) == (("(Intercept)", "x"), ("east", True))
    keyed = gf.lm("y ~ x", panel, by=panel[["region", "late"]])
    agrees(keyed.coef, model.coef)
    agrees(keyed.predict(panel, by=panel[["region", "late"]]), model.fitted)
    agrees(model.group(("east", True)).coef, model.coef[1])
    for call, message in [
        (lambda: keyed.predict(panel), "pass by="),
        (lambda: model.predict({"x": 1, "region": "up", "late": True}), "row 0 .* group .'up'"),
        (lambda: model.robust(), r"\.group\(key\)"),
        (lambda: gf.lm("y ~ x", panel, by=["region", "lat"]), "did you mean 'late'"),
        (lambda: gf.lm("y ~ x", panel).predict(panel, by="late"), "no groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("bar", ["", "| year"])
def test_a_group_that_cannot_be_fitted_leaves_the_others(bar, panel):
    panel.loc[panel.industry == "a", "x"] = 1
    panel.loc[panel.industry == "b", "w"] = 0
    with pytest.warns(gf.FitWarning, match="2 of 6 fits"):
        model = gf.lm(f"y ~ x {bar}", panel, by="industry", weights="w")
    assert model.status[:3].tolist() == [gf.Status.RANK_DEFICIENT, gf.Status.EMPTY, gf.Status.OK]
    assert np.isnan(model.residuals).tolist() == (panel.industry == "b").tolist()
    with pytest.warns(gf.FitWarning, match="first being row 1"):
        model.predict({"x": 2, "year": 2002, "industry": ["c", "a"]})
