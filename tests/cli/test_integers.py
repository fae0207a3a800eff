"""Whole numbers in a text file keep their digits, as those of a table do."""

from pathlib import Path

import pytest

START = 1_700_000_000_000_000_000


def write(step):
    rows = "".join(f"{START + step * i},{i}\n" for i in range(20))
    Path("times.csv").write_text(f"t,y\n{rows}NA,3\n")


@pytest.mark.parametrize("options", [(), ("--stream",)])
def test_timestamps_are_fitted_or_refused(fit, options):
    write(100)
    assert "subtract their offset" in fit.error("times.csv", "y ~ t", *options)
    write(10**12 + 1)
    model = fit.json("times.csv", "y ~ t", *options)
    assert (model["coef"][1] * (10**12 + 1), model["dropped"]) == (pytest.approx(1, rel=1e-9), 1)
