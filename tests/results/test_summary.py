import pickle
from xml.etree import ElementTree

import numpy as np
import pytest

import gramfit as gf

X, Y = np.array([0.0, 1, 2, 3]), np.array([1.1, 2.9, 4.9, 7.1])


def test_one_fit():
    assert str(gf.ols(X, Y).summary(["dose"])).splitlines() == [
        "Coefficients:",
        "             Estimate  Std. Error  t value  Pr(>|t|)",
        "(Intercept)     1.000     0.11832    8.452    0.0137  *",
        "dose            2.000     0.06325   31.623  0.000999  ***",
        "",
        "Signif. codes: *** 0.001, ** 0.01, * 0.05, . 0.1",
        "Residual standard error: 0.1414 on 2 degrees of freedom",
        "Multiple R-squared: 0.998, Adjusted R-squared: 0.997",
        "F-statistic: 1000 on 1 and 2 DF, p-value: 0.000999",
    ]


def test_names_stay_text():
    name = "<script>alert(1)</script> & \x1b[2J\n"
    summary = pickle.loads(pickle.dumps(gf.ols(X, Y).summary([name])))
    page = ElementTree.fromstring(summary._repr_html_().replace("<br>", "<br/>"))
    shown = "<script>alert(1)</script> & \\x1b[2J\\n"
    assert [row[0].text for row in page.iter("tr")] == [None, "(Intercept)", shown]
    assert shown in summary
    assert repr(summary) == str(summary)


def test_extreme_units_keep_their_digits():
    assert "2.000e-200" in gf.ols(X * 1e200, Y).summary()


def test_a_constant_response_claims_no_significance():
    text = gf.ols(X, np.full(4, 7.3)).summary()
    assert "*" not in text.partition("Signif")[0]
    assert "R-squared: NaN" in text
    assert "F-statistic: NaN" in text


def test_a_few_fits_are_reported_in_full_with_their_trouble():
    with pytest.warns(gf.FitWarning):
        fit = gf.ols(X[:, None], np.column_stack([Y, [1, np.inf, 3, 4]]))
    first, second = fit.summary().split("response 1:")
    assert "F-statistic: 1000" in first
    assert "NONFINITE" in second
    assert fit.table().loc[("response 0", "x0"), "Estimate"] == pytest.approx(2)


def test_many_fits_are_listed_briefly():
    lines = gf.ols(X[:, None], Y[:, None] * np.arange(1, 1001)).summary().splitlines()
    assert lines[0] == "1,000 fits: 1,000 OK"
    assert len(lines) == 15
    assert lines[-1].split()[:6] == ["response", "999", "1000", "(118)", "2000", "(63.2)"]


def test_groups_are_labelled_by_their_keys():
    fit = gf.grouped(np.tile(X, 2), np.tile(Y, 2), ["north"] * 4 + ["south"] * 4)
    assert "group south:" in fit.summary()


def test_names_must_match_the_columns():
    with pytest.raises(ValueError, match="each of the 1 columns, not 3"):
        gf.ols(X, Y).summary(list("abc"))
