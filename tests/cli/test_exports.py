"""What other programs write, where a quirk of theirs could change the fit or stop it."""

import lzma
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")

RNG = np.random.default_rng(0)
D = pd.DataFrame({"k": np.arange(12) % 4, "x": 1 + RNG.random(12), "y": RNG.random(12)}).round(3)
LINE = np.polyfit(D.x, D.y, 1)[::-1]
TEXT = D.to_csv(index=False)


@pytest.mark.parametrize("separator", [",", " "])
def test_a_row_that_is_commented_out_is_not_fitted_though_its_first_cell_is_unused(fit, separator):
    Path("t.txt").write_text((TEXT + "#3,50,900\n").replace(",", separator))
    assert_allclose(fit.json("t.txt", "y ~ x")["coef"], LINE)


def test_a_label_or_a_spreadsheet_s_error_is_no_comment(fit):
    D.assign(k="#" + D.k.astype(str)).to_csv("labels.csv", index=False)
    D.assign(k=["#REF!", "#N/A", *D.k[2:]]).to_csv("errors.csv", index=False)
    for name in ("labels.csv", "errors.csv"):
        assert_allclose(fit.json(name, "y ~ x")["coef"], LINE)


def test_a_code_for_missing_is_known_however_it_is_written(fit):
    Path("t.csv").write_text(TEXT + "1,-999.0,5\n1,2,-9.99e2\n1,-999,1\n")
    assert_allclose(fit.json("t.csv", "y ~ x", "--na=-999")["coef"], LINE)


@pytest.mark.parametrize(("top", "warns"), [("Run 7", False), ("12 3", True), ("1 2 3 4", True)])
def test_a_line_above_a_table_with_no_header(fit, top, warns):
    Path("t.txt").write_text(f"{top}\n{D.to_csv(sep=' ', index=False, header=False)}")
    assert_allclose(fit.json("t.txt", "V3 ~ V2")["coef"], LINE)
    assert ("line 1" in fit.stderr) == warns


def test_an_index_that_only_some_files_of_a_folder_store(fit):
    Path("parts").mkdir()
    table = D[["x", "y"]].rename_axis("id")
    table[:6].to_parquet("parts/0.parquet")
    table.loc[[7, 6, 11, 9, 8, 10]].to_parquet("parts/1.parquet")
    assert_allclose(fit.json("parts", "y ~ .")["coef"], LINE)


def test_stata_codes_that_share_a_label_stay_apart(fit):
    D.to_stata("t.dta", write_index=False, value_labels={"k": dict(enumerate("abbc"))})
    assert fit.json("t.dta", "y ~ k")["names"][1:] == ["kb (1)", "kb (2)", "kc"]


def test_streamed_clusters_of_string_views(fit):
    labels = pa.array(D.k.astype(str).tolist(), pa.string_view())
    table = pa.table({"x": D.x, "y": D.y, "k": labels})
    with pa.ipc.new_file("t.arrow", table.schema) as file:
        file.write(table)
    call = "t.arrow", "y ~ x", "--cluster", "k"
    assert_allclose(fit.json(*call, "--stream")["stderr"], fit.json(*call)["stderr"])


def test_a_decimal_comma_for_a_workbook_s_text_leaves_its_numbers_alone(fit):
    pytest.importorskip("openpyxl")
    D.assign(x=[f"{x:.3f}".replace(".", ",") for x in D.x]).to_excel("t.xlsx", index=False)
    assert "--decimal ','" in fit.error("t.xlsx", "y ~ x")
    assert_allclose(fit.json("t.xlsx", "y ~ x", "--decimal", ",")["coef"], LINE)


def test_no_encoding_is_advised_for_a_file_that_is_not_text(fit):
    Path("t.csv.xz").write_bytes(lzma.compress(TEXT.encode()))
    assert "unpack it" in fit.error("t.csv.xz", "y ~ x")
