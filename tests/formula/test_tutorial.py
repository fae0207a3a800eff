import json
import re
import shutil
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import gramfit as gf
from tests.formula.r import agrees

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_tutorial_prints_what_it_shows(data_dir, tmp_path, monkeypatch, capsys):
    matplotlib.use("Agg")
    shutil.copy(data_dir / "prostate.data", tmp_path)
    monkeypatch.chdir(tmp_path)
    page, names = PAGE.read_text(encoding="utf-8"), {}
    code, shown = (re.findall(rf"```{kind}\n(.*?)```", page, re.S) for kind in ("python", "text"))
    with pytest.warns(gf.FitWarning, match="trainTRUE") as caught:
        exec("\n".join(code), names)
    pyplot.close("all")
    assert len(caught) == 2
    assert capsys.readouterr().out == "".join(shown)
    assert len(list(tmp_path.glob("*.png"))) == 4

    answers = json.loads((data_dir / "prostate_r.json").read_text())["fitted_on_train_rows"]
    for model in (names["full"], names["reduced"]):
        agrees(model.coef, [*answers[model.formula]["coef"].values()])
