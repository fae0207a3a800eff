"""Files as people save them give the clean table, or a message that names the cause."""

import csv
import gzip
import io
import unicodedata
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")

import pyarrow.parquet as pq  # noqa: E402

from gramfit._cli import delimited, typed  # noqa: E402
from gramfit._cli.files import open_source  # noqa: E402
from gramfit._cli.options import ReadOptions  # noqa: E402
from gramfit._cli.source import FileError, Request  # noqa: E402

CLEAN = "y,x,g\n1.5,10,a\n-2.25,2000,b\n3,30,Köln\n1234.5,45,a\n"
TABLE = {"y": [1.5, -2.25, 3, 1234.5], "x": [10, 2000, 30, 45], "g": ["a", "b", "Köln", "a"]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(change, text=CLEAN):
    return "".join(change(i, line) + "\n" for i, line in enumerate(text.splitlines()))


def quoted(line, separator=","):
    return separator.join(f'"{cell}"' for cell in line.split(","))


@pytest.fixture(params=["one block", "a block per line"])
def read(request, tmp_path, monkeypatch):
    if request.param != "one block":
        monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 1)

    def read(content, words=("y", "x"), factors=(), name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_source(path, words, ReadOptions(**options)) as source:
            chunks = source.chunks(Request(source.names, factors), lambda _: None)
            return pa.concat_tables(chunks).to_pydict()

    return read


SAME = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas, aligned": GERMAN.replace(";", "   "),
    "decimal commas, quoted": each_line(lambda _, line: quoted(line).replace(".", ",")),
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234").replace("2000", "2\u202f000"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "exponents and signs": CLEAN.replace("2000", "2E+3").replace("30", "+30"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "padding": CLEAN.replace(",", " , "),
    "padded quotes": each_line(lambda _, line: quoted(line, " , ")),
    "empty rows": CLEAN.replace("a\n", "a\n\n  \n,,\n"),
    "title": "Response y against x\n\n" + CLEAN,
    "title as wide as the table": "x,against,y\n" + CLEAN,
    "row commented out": CLEAN.replace("b\n", "b\n#7,8,c\n"),
    "comment as wide as the table": CLEAN.replace(",", " ").replace("b\n", "b\n# see below\n"),
    "padded title": "y,,\n,,\n" + CLEAN,
    "title with a quote": '"Final" y data\n' + CLEAN,
    "export details": "Exported,2024-01-02,10:30\nUser,me,\n" + CLEAN,
    "excel's separator line": "sep=;\n" + GERMAN,
    "group names": "Result,Input,\n" + CLEAN,
    "comments and fences": "```csv\n" + CLEAN.replace("b\n", "b\n# checked\n") + "```\n",
    "header in capitals": CLEAN.replace("y,x", "Y,X"),
    "trailing separators": each_line(lambda _, line: line + ",,"),
    "trailing separator in rows only": each_line(lambda i, line: line + "," * (i > 0)),
    "trailing separator in header only": each_line(lambda i, line: line + "," * (i == 0)),
    "write.csv": each_line(lambda i, line: f'"{i or ""}",{line}'),
    "pandas, saved twice": each_line(lambda i, line: f"{i or 'Unnamed: 0'},{line}"),
    "write.table": each_line(lambda i, line: f'"row {i}" ' * (i > 0) + quoted(line, " ")),
    "write.table with commas": each_line(lambda i, r: f'"{i}",' * (i > 0) + quoted(r)),
    "write.table with tabs": each_line(lambda i, r: f"{i}\t" * (i > 0) + r.replace(",", "\t")),
    "printed by R": each_line(lambda i, line: f"{i or '':>3} " + line.replace(",", "    ")),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_same_table(read, content):
    assert read(content) == TABLE


LONGER = CLEAN + "4,5,b\n"
REFUSED = {
    "empty": ("\n", "the file is empty"),
    "header only": ("y,x\n", "no rows"),
    "empty column": ("y,x\n1,\n2,\n", "column 'x' has no values"),
    "duplicate name": ("y,x,x\n1,2,3\n", "columns 2 and 3 are both named 'x'"),
    "short row": (CLEAN + "7,8\n", "line 6 has 2 cells where 3 .* --skip 6"),
    "long row": (CLEAN + "7,8,a,b\n", "line 6 has 4 cells"),
    "aligned row with a gap": ("y x z\n1 2 3\n4   6\n7 8 9\n", "line 3 has 2 cells"),
    "error cell": (CLEAN.replace("30", "#DIV/0!"), "line 4, column 'x': .* --na='#DIV/0!'"),
    "infinity": (CLEAN.replace("30", "inf"), "line 4, column 'x': 'inf' is not a finite"),
    "overflow": (CLEAN.replace("30", "1e999"), "line 4, column 'x'"),
    "hexadecimal": (CLEAN.replace("30", "0x1F"), "line 4, column 'x'"),
    "line after a two-line cell": ('y,x,g\n1,2,"a\nb"\n\n3,?,c\n', "line 5, column 'x'"),
    "open quote": (CLEAN.replace("b", '"b'), "line 3 has a quote"),
    "two stray quotes": (CLEAN.replace(",a", ',"a'), "line 2 has a quote"),
    "comma or thousand": ('y,x\n1.5,"1,234"\n2.5,17\n', "line 2.*'1,234' can be read in two"),
    "point or thousand": ("y;x\n1;17\n2;1.234\n", "line 3.* --decimal ',' if it is 1234"),
    "point among decimal commas": ("y\tx\n1,5\t1.234\n2,5\t7\n", "'1.234' can be read in two"),
    "two marks in a column": ("y;x\n1,5;1\n2,5;2\n3.5;3\n", "line 4, column 'y'.*--decimal"),
    "unquoted decimal commas": ("y,x\n1,2,5\n2,3,5\n", "line 2 has 3 cells .* --row-names"),
    "labelled total": (LONGER + ",2090,Total\n", "line 7 is labelled 'Total'.* --skip 7"),
    "bare total": (LONGER + "1240.75,2090,\n", "line 7 holds the sums of 'y' and 'x'"),
    "cp1252": (CLEAN.encode("cp1252"), "not utf-8 text.* --encoding"),
    "utf-16": (CLEAN.encode("utf-16"), "--encoding utf-16"),
    "workbook": (b"PK\x03\x04....", "save the table as CSV"),
    "cut-off parquet": (b"PAR1....", "data.csv: .*[Pp]arquet"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refusal_names_the_cause(read, content, message):
    with pytest.raises(FileError, match=message):
        read(content)


def test_each_option_settles_its_doubt(read):
    assert read("y;x\n1;1.234\n", decimal=",")["x"] == [1234]
    assert read("y;x\n1;1.234\n", decimal=".")["x"] == [1.234]
    assert read("y,x\n1,2,5\n2,3,5\n", row_names=True) == {"y": [2, 3], "x": [5, 5]}
    assert read("id,y,x\n1,2,5\n", row_names=True) == {"y": [2], "x": [5]}
    assert read(CLEAN.replace(",", ":"), separator=":") == TABLE
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == TABLE
    assert (
        read(CLEAN.replace("g\n", "g\nkg,m,\n") + "9,9,Total", skip=(range(2, 3), range(7, 8)))
        == TABLE
    )
    assert read(CLEAN + "9,9,Total", keep_totals=True)["g"][-1] == "Total"
    assert read(CLEAN.replace("30", "?"), missing=("?",))["x"] == [10, 2000, None, 45]
    assert read("y,x\n1,NA\n2,\n3,US\n", missing=("",))["x"] == ["NA", None, "US"]


def test_missing_markers_depend_on_the_column(read):
    table = read("y,x\n1,a\nn/a,None\nNaN,NA\n,b\n")
    assert table == {"y": [1, None, None, None], "x": ["a", "None", None, "b"]}


def test_late_cells_settle_a_column(read):
    assert read("y;x\n1;1.234\n2;2,5\n")["x"] == [1234, 2.5]
    assert read("y;x\n1;1.234\n2;2.5\n")["x"] == [1.234, 2.5]
    assert read("y;x\n1,5;1,234\n2;3\n")["x"] == [1.234, 3]
    assert read("y,x\n1,\n2,a\n")["x"] == [None, "a"]
    assert read("y,x\n1,1\n2,2\n3,3+\n", factors={"x"})["x"] == ["1", "2", "3+"]


def test_long_codes_stay_distinct_in_a_factor(read):
    codes = ["9007199254740992", "9007199254740993"]
    assert read(f"y,x\n1,{codes[0]}\n2,{codes[1]}\n", factors={"x"})["x"] == codes


def test_text_that_looks_the_same_is_the_same(read):
    table = read("y,my\u00a0x\n1,a b\n2,a\u00a0b\n3,\u200ba\u202fb\n", words=["y", "my x"])
    assert table["my x"] == ["a b"] * 3


def test_write_table_s_escaped_quotes(read):
    assert read('"y" "x"\n"1" 2 "a \\"b\\""\n') == {"y": [2], "x": ['a "b"']}


def test_one_column(read):
    assert read("y\n1,5\n2,25\n", words=["y"]) == {"y": [1.5, 2.25]}


def test_numbers_as_names(read):
    assert read("Sales\n2019,2020\n1,2\n", words=["2020"]) == {"2019": [1], "2020": [2]}


def test_compressed(read):
    assert read(gzip.compress(CLEAN.encode()), name="data.csv.GZ") == TABLE


def test_parquet_in_chunks_without_the_pandas_index(read, monkeypatch):
    monkeypatch.setattr(typed, "CHUNK_CELLS", 6)
    stored = io.BytesIO()
    pq.write_table(pa.table({**TABLE, "__index_level_0__": [3, 5, 7, 9]}), stored)
    assert read(stored.getvalue()) == TABLE


LABELS = st.text('ab ,;\t"|\n#', max_size=5).map(lambda text: f"<{text}>")
FLOATS = st.floats(allow_nan=False, allow_infinity=False)


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    table=st.lists(st.tuples(FLOATS, LABELS), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_csv_writes_is_read_back(read, table, separator, mark, quoting):
    text = io.StringIO()
    written = [(repr(y).replace(".", mark), x) for y, x in table]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("y", "x"), *written])
    expected = {"y": [y for y, _ in table], "x": [x for _, x in table]}
    assert read(text.getvalue(), decimal=mark) == expected


def test_units_are_read_and_announced(read):
    with pytest.warns(UserWarning, match=r"'y' is read without its \$|'x' is read as fractions"):
        table = read('y,x\n"$1,234.50",0.39%\n-$2.25,12 %\nNA,-1%\n')
    assert table["y"] == [1234.5, -2.25, None]
    assert table["x"] == pytest.approx([0.0039, 0.12, -0.01], rel=1e-15)
    with pytest.warns(UserWarning, match="without its €"):
        assert read("y;x\n1.234,5 €;1\n2,5 €;2\n")["y"] == [1234.5, 2.5]
    with warnings.catch_warnings(action="ignore"):
        for odd in ("0.3", "€3"):
            with pytest.raises(FileError, match="line 4, column 'y'"):
                read(f"y,x\n1%,1\n2%,2\n{odd},3\n")


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
@pytest.mark.parametrize("mark", ["# ", "#"])
def test_a_comment_is_the_header_only_if_it_names_every_column(read, separator, mark):
    def saved(names, columns):
        text = io.StringIO()
        rows = np.arange(1.0, 3 * columns + 1).reshape(3, -1)
        np.savetxt(
            text, rows, delimiter=separator, header=names.replace(" ", separator), comments=mark
        )
        return "# Run 7\n" + text.getvalue()

    assert read(saved("x y", 2)) == {"x": [1, 3, 5], "y": [2, 4, 6]}
    for names, columns in (("x y", 3), ("x y in metres", 3)):
        with pytest.raises(FileError, match=r"line 2 does not name every column.*V1 to V3"):
            read(saved(names, columns))
        assert read(saved(names, columns), words=["V3"])["V3"] == [3, 6, 9]


def test_a_column_may_be_named_with_a_hash(read):
    assert read("#,y,x\n1,2,3\n") == {"#": [1], "y": [2], "x": [3]}
    assert read("# y,x\n2,3\n", words=["# y"]) == {"# y": [2], "x": [3]}
    assert read("# y x g\n" + CLEAN) == TABLE


@pytest.mark.parametrize("separator", [",", " ", ";", "\t"])
@pytest.mark.parametrize("words", [["V1"], ["V2", "a"], []], ids=str)
def test_without_a_header_the_names_are_r_s(read, separator, words):
    rows = CLEAN.partition("\n")[2].replace(",", separator)
    assert read(rows, words) == dict(zip(("V1", "V2", "V3"), TABLE.values(), strict=True))
    assert read(CLEAN.replace(",", separator), words[:1]) == TABLE


def test_a_separator_of_several_bytes(read):
    text = CLEAN.replace(",", "§").replace("b", '"b§"')
    assert read(text, separator="§") == TABLE | {"g": ["a", "b§", "Köln", "a"]}


def saved_by(frame, path, writer, **options):
    getattr(frame, writer)(path, **options)
    return path.read_bytes()


@pytest.mark.parametrize("writer", ["to_parquet", "to_feather", "to_stata", "to_excel"])
@pytest.mark.parametrize("kind", [str, "category"])
def test_typed_files_and_workbooks(read, tmp_path, writer, kind):
    frame = pd.DataFrame(TABLE).astype({"g": kind}).set_axis([7, 3, 9, 4])
    options = {"write_index": False, "version": 118} if writer == "to_stata" else {}
    assert read(saved_by(frame, tmp_path / "a.xlsx", writer, **options)) == TABLE


def test_a_stored_index_is_read_only_if_the_formula_names_it(read, tmp_path):
    frame = pd.DataFrame(TABLE).assign(id=[7, 3, 9, 4]).set_index("id")
    stored = saved_by(frame, tmp_path / "a", "to_parquet")
    assert read(stored) == TABLE
    assert read(stored, words=["y", "id"])["id"] == [7, 3, 9, 4]


def test_stata_s_labels_make_a_factor_only_if_every_value_has_one(read, tmp_path):
    frame = pd.DataFrame({"y": [1, 2, 9], "x": [1, 2, 1], "g": ["a", "", "b"]})
    labels = {"y": {9: "most"}, "x": {1: "no", 2: "yes"}}
    stored = saved_by(frame, tmp_path / "a", "to_stata", value_labels=labels, write_index=False)
    assert read(stored) == {"y": [1, 2, 9], "x": ["no", "yes", "no"], "g": ["a", None, "b"]}


def test_a_workbook_s_sheet_is_found_or_asked_for(read, tmp_path):
    def book(**sheets):
        with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
            for name, table in sheets.items():
                pd.DataFrame(table).to_excel(writer, sheet_name=name, index=False, startrow=2)
        return (tmp_path / "a.xlsx").read_bytes()

    assert read(book(notes={"about": ["a study"]}, data=TABLE)) == TABLE
    both = book(old=TABLE, new={"y": [1.234, 2], "x": [1, "?"]})
    with pytest.raises(FileError, match="sheets 'old', 'new'; name one with --sheet"):
        read(both)
    with pytest.raises(FileError, match="line 5, column 'x'"):
        read(both, sheet="new")
    assert read(both, sheet="new", missing=("?",)) == {"y": [1.234, 2], "x": [1, None]}
