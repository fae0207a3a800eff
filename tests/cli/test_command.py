"""The command's output, options and errors."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib import image

import gramfit as gf
from gramfit._cli import main
from tests.formula.r import ANSWERS, TABLE, agrees

DATA, NEW = TABLE[:60], TABLE[60:]
either_way = pytest.mark.parametrize("way", [[], ["--stream"]], ids=["whole", "streamed"])


def test_it_prints_the_model_s_summary(fit):
    assert fit.text("data.csv", "y ~ holes + g") == f"{gf.lm('y ~ holes + g', DATA).summary()}\n"
    assert fit.stderr == ""


def test_json_keys_are_attributes(fit):
    model = gf.lm("y ~ holes + g", DATA)
    found = fit.json("data.csv", "y ~ holes + g")
    assert found == {key: np.asarray(getattr(model, key)).tolist() for key in found}
    assert found.keys() >= {
        *("names", "coef", "stderr", "tvalues", "pvalues", "rss", "sigma", "r2", "adj_r2"),
        *("nobs", "df_resid", "rank", "cond", "status"),
    }


@either_way
@pytest.mark.parametrize("case", ANSWERS["thorough"], ids=lambda case: case["formula"])
def test_numbers_are_r_s(fit, case, way):
    weights = ["--weights", case["weights"]] if case["weights"] else []
    found = fit.json("data.csv", case["formula"], *weights, *way)
    rows = zip(*(found[key] for key in ("coef", "stderr", "tvalues", "pvalues")), strict=True)
    agrees([row for row in rows if row != (None,) * 4], case["table"], atol=0)
    for key in ("sigma", "r2", "adj_r2", "df_resid", "aic", "bic"):
        agrees(found[key], case[key])
    aliased = "I(2*x)" in case["formula"]
    assert found["status"] == (gf.Status.RANK_DEFICIENT if aliased else gf.Status.OK)
    assert fit.stderr.count("gramfit: warning: column 'I(2 * x)' is aliased") == aliased


@pytest.mark.parametrize("name", ["prostate.data", "prostate_tabs.data"])
def test_prostate(fit, data_dir, name):
    answers = json.loads((data_dir / "prostate_r.json").read_text())
    found = fit.json(data_dir / name, "lpsa ~ .")
    agrees(found["coef"], [*answers["all_rows"]["lpsa ~ ."]["coef"].values()])
    assert round(found["r2"], 3) == 0.663

    header, *lines = (data_dir / name).read_text().splitlines(keepends=True)
    for part, marks in (("train", "T1"), ("test", "F0")):
        Path(part).write_text(header + "".join(r for r in lines if r.split()[-1] in marks))
    found = fit.json("train", "lpsa ~ .", "--test", "test")
    assert found["aliased"][0].startswith("train")
    assert round(found["test_mse"], 6) == 0.521274
    assert "30 of 30 rows cannot be estimated" in fit.stderr


@either_way
def test_errors_on_a_test_file(fit, way):
    case = next(case for case in ANSWERS["thorough"] if case["formula"] == "y ~ holes + g")
    errors = (NEW.y - np.array(case["confidence"], dtype=float)[:, 0]).dropna()
    NEW[["g", "y", "holes"]].to_csv("new.csv", sep=";", decimal=",")
    arguments = ("data.csv", "y ~ holes + g", "--weights", "w", "--test", "new.csv", *way)
    found = fit.json(*arguments)
    agrees(found["train_mse"], np.mean(np.square(case["residuals"])))
    agrees(found["test_mse"], np.mean(errors**2))
    assert (found["test_nobs"], found["test_dropped"]) == (len(errors), 12 - len(errors))
    assert f"Test MSE: {found['test_mse']:.6g} on {len(errors)} rows" in fit.text(*arguments)


@either_way
def test_as_many_folds_as_rows_leave_one_out(fit, way):
    DATA[:12].to_csv("few.csv", index=False)
    arguments = ("few.csv", "y ~ x + offset(z)", "--weights", "w", "--cv", 12, *way)
    found = fit.json(*arguments)
    agrees(found["cv_mse"], gf.lm("y ~ x + offset(z)", DATA[:12], weights="w").loo_mse)
    assert f"Cross-validation MSE: {found['cv_mse']:.6g} (12 folds" in fit.text(*arguments)


@either_way
def test_several_responses(fit, way):
    found = fit.json("data.csv", "cbind(y, z) ~ x + g", "--test", "new.csv", "--cv", 2, *way)
    agrees(found["coef"], ANSWERS["several"]["coef"])
    errors = NEW[["y", "z"]].to_numpy() - ANSWERS["several"]["predicted"]
    agrees(found["test_mse"], np.mean(errors**2, axis=0))
    assert found["responses"] == ["y", "z"]
    assert len(found["cv_mse"]) == 2


def test_parquet_and_text_mix(fit):
    DATA.to_parquet("data.parquet")
    NEW.to_parquet("new.parquet")
    expected = fit.json("data.csv", "y ~ . - k + factor(k)", "--test", "new.csv")
    assert fit.json("data.parquet", "y ~ . - k + factor(k)", "--test", "new.csv") == expected
    assert fit.json("data.csv", "y ~ . - k + factor(k)", "--test", "new.parquet") == expected


def test_a_plot_is_saved(fit):
    fit.text("data.csv", "y ~ x + g", "--plot", "out.png", "--stream")
    assert (image.imread("out.png")[..., :3] < 0.9).any(axis=-1).mean() > 0.02


def test_another_backend_is_used(fit, monkeypatch):
    torch = pytest.importorskip("torch")
    moved, asarray = [], torch.asarray
    monkeypatch.setattr(torch, "asarray", lambda a, **k: moved.append(a) or asarray(a, **k))
    expected = fit.json("data.csv", "y ~ x + g")
    for way in ([], ["--stream"]):
        moved.clear()
        found = fit.json("data.csv", "y ~ x + g", "--backend", "torch", *way)
        agrees([found["coef"], found["stderr"]], [expected["coef"], expected["stderr"]])
        assert any(np.ndim(array) == 2 and len(array) >= 60 for array in moved)


def test_a_file_s_text_is_neither_run_nor_sent_to_the_terminal(fit):
    Path("odd.csv").write_text("y,print(1),\x1b[2J\n1,2,a\n2,1,b\n4,7,a\n3,3,b\n5,1,a\n")
    text = fit.text("odd.csv", "y ~ .")
    assert text.startswith("Call:")
    assert "`print(1)`" in text
    assert "\x1b" not in text
    assert fit.json("odd.csv", "y ~ .")["names"][2] == "`\x1b[2J`b"
    assert "\x1b" not in fit.error("odd.csv", "y ~ nothing")


ERRORS = [
    (["nowhere.csv", "y ~ x"], "nowhere.csv: No such file"),
    ([".", "y ~ x"], ".: "),
    (["data.csv"], "required: FORMULA"),
    (["data.csv", "y"], "a formula reads 'response ~ terms'"),
    (["data.csv", "y ~ x +"], "cannot read the formula"),
    (["data.csv", "y ~ agee"], "no column 'agee'; did you mean 'age'?"),
    (["data.csv", "y ~ open(x)"], "there is no function open"),
    (["data.csv", "g ~ x"], "column 'g' has 'a' at row 1"),
    (["data.csv", "y ~ I(1/(k - 4))"], "is inf at row 2"),
    (["data.csv", "y ~ x", "--weights", "v"], "no column 'v'"),
    (["data.csv", "y ~ z", "--weights", "x"], "weight is -0.36 at row 1"),
    (["data.csv", "y ~ x", "--cv", "1"], "2 or more"),
    (["data.csv", "y ~ x", "--cv", "61"], "60"),
    (["data.csv", "y ~ x", "--cv", "61", "--stream"], "--cv 61 needs as many rows"),
    (["data.csv", "y ~ x", "--cv", "101", "--stream"], "at most 100 folds"),
    (["data.csv", "y ~ x", "--backend", "gpu"], "invalid choice: 'gpu'"),
    (["data.csv", "y ~ x", "--plot", "data.csv"], "name a picture"),
    (["data.csv", "y ~ x", "--plot", "no/out.png"], "there is no folder no"),
    (["data.csv", "cbind(y, z) ~ x", "--plot", "out.png"], "draws one response"),
    (["data.csv", "y ~ x", "--test", "nowhere.csv"], "nowhere.csv: No such file"),
    (["data.csv", "y ~ x + z", "--test", "other.csv"], "other.csv: there is no column 'z'"),
    (["data.csv", "y ~ g", "--test", "other.csv"], "other.csv: g has the new level 'd' at row 2"),
    (["data.csv", "y ~ x", "--sep", "ab"], "expected one character"),
    (["data.csv", "y ~ x", "--encoding", "klingon"], "unknown encoding"),
    (["data.csv", "y ~ x", "--encoding", "hex"], "unknown encoding"),
    (["data.csv", "y ~ x", "--skip", "9-2"], "expected lines"),
    (["data.csv", "y ~ factor(y)*factor(x)*factor(z)"], "factor(y):factor(x):factor(z) alone"),
]


@pytest.mark.parametrize(("arguments", "cause"), ERRORS, ids=[" ".join(a) for a, _ in ERRORS])
def test_an_error_is_one_line_with_its_cause(fit, arguments, cause):
    Path("other.csv").write_text("y,x,g\n1,2,a\n2,3,d\n")
    assert cause in fit.error(*arguments)


def test_an_endless_term_is_one_line_too(fit):
    assert "nested more" in fit.error("data.csv", f"y ~ I({'^'.join('x' * 1500)})")


def test_reading_options_reach_both_files(fit):
    text = "y:x:städte\n1,5:1.000:a\n?:5:a\n2,5:2.000:a\n"
    Path("a.txt").write_text(text + "oops\n", encoding="cp1252")
    Path("b.txt").write_text(text.replace("?", "oops\n?"), encoding="cp1252")
    options = ["--sep", ":", "--decimal", ",", "--encoding", "cp1252", "--na", "?", "--skip", "5"]
    options += ["--test", "b.txt"]
    assert "--test-skip 3" in fit.error("a.txt", "y ~ x", *options)
    found = fit.json("a.txt", "y ~ x", *options, "--test-skip", "3")
    agrees([*found["coef"], found["dropped"], found["test_mse"]], [0.5, 0.001, 1, 0])


@pytest.mark.parametrize(
    ("module", "users", "options", "extra"),
    [
        ("pyarrow", ["_cli.command"], [], "stats"),
        (
            "formulaic",
            ["_cli.command", "_formula", "_formula.design", "_formula.terms"],
            [],
            "stats",
        ),
        ("matplotlib", ["plot"], ["--plot", "out.png"], "plot"),
        ("jax", ["_backends.jax"], ["--backend", "jax"], "jax"),
        ("cupy", ["_backends.cupy"], ["--backend", "cupy"], "cuda13"),
    ],
)
def test_a_missing_extra_is_named(fit, monkeypatch, module, users, options, extra):
    for name in users:
        monkeypatch.delitem(sys.modules, f"gramfit.{name}", raising=False)
    for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert f'pip install "gramfit[{extra}]"' in fit.error("data.csv", "y ~ x", *options)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"gramfit {gf.__version__}\n"


def test_as_a_process_on_a_pipe():
    command = [sys.executable, "-m", "gramfit", "fit", "-", "y ~ x", "--json"]
    done = subprocess.run(command, input=b"y x\n1 0\n3 1\n5 2\n", capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    agrees(json.loads(done.stdout)["coef"], [1, 2])
