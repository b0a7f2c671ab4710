import csv
from pathlib import Path

import duckdb
import jax.numpy as jnp
import numpy as np
import pytest
from support.commands import CONFIG, run, train

import deepkernel as dk
from deepkernel import datasets
from deepkernel.cli.config.data import File
from deepkernel.models import Scaler

CLEAN = "size,weight,kind\n1.5,2,a\n-3,4e2,b\n5,6.25,a\n7,8,b\n"
NUMBERS = [[1.5, 2], [-3, 400], [5, 6.25], [7, 8]]
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, name="data.csv", encode="utf-8", **options):
    Path(name).write_bytes(text.encode(encode))
    options = {"task": "classification", "target": "kind", **options}
    return File(source="file", path=name, **options)._table()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        (CLEAN, {"name": "DATA [1].CSV"}),
        (CLEAN, {"encode": "utf-8-sig"}),
        (CLEAN, {"encode": "utf-16", "encoding": "utf-16"}),
        (CLEAN, {"features": ["SIZE", 1], "target": -1}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace(",", "\t"), {"name": "data.tsv"}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("\n", "\n\n  \n"), {}),
        (CLEAN.replace("\n", "\n,,\n"), {}),
        (CLEAN.replace("size,weight,kind", "Size,WEIGHT,Kind"), {}),
        (CLEAN.replace("\n", "\r\n", 2), {}),
        ("in €\n" + CLEAN, {"encode": "cp1252", "encoding": "cp1252", "skip_rows": 1}),
        (SEMICOLONS, {}),
        (SEMICOLONS.replace(".", ","), {"decimal": ","}),
        ("My measurements\n\n" + CLEAN, {"skip_rows": 2}),
        ("size;weight;kind\n1,5;2,0;a\n-3,0;400,0;b\n5,0;6,25;a\n7,0;8,0;b\n", {"decimal": ","}),
        ("My measurements,,\n" + CLEAN, {"skip_rows": 1}),
    ],
)
def test_a_table_as_people_save_it(text, options):
    X, y, columns = read(text, **options)
    assert (X.tolist(), y.tolist()) == (NUMBERS, list("abab"))
    assert [name.lower() for name in columns] == ["size", "weight"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("6.25", ""), {}, "row 3, column 'weight' has an empty cell"),
        (CLEAN.replace("6.25", "NaN"), {}, "row 3, column 'weight' has 'NaN'"),
        (CLEAN.replace("-3", "#N/A"), {}, "row 2, column 'size' has '#N/A'"),
        (CLEAN.replace("6.25", "heavy"), {}, "row 3, column 'weight' has 'heavy'"),
        (CLEAN.replace("6.25", "6_25"), {}, "row 3, column 'weight'"),
        (CLEAN.replace("8,b", "8,NA"), {}, "row 4, column 'kind'.*missing label"),
        (SEMICOLONS.replace(".", ","), {}, "'1,5'.*set decimal"),
        (SEMICOLONS, {"decimal": ","}, "'1.5'.*thousands"),
        ("My measurements,,\n" + CLEAN, {}, "no column 'kind'.*skip_rows"),
        (CLEAN.replace("weight", "size"), {}, "2 columns named 'size'"),
        (CLEAN.replace("size", ""), {}, "Column 1 .* has no name"),
        (CLEAN.replace("5,6.25,a", "5,a"), {}, "as many cells"),
        (CLEAN.replace("5,6.25,a", "5,6,25,a"), {}, "as many cells"),
        (CLEAN + "size,weight,kind,more\n1,2,a,3\n", {}, "as many cells"),
        ("My measurements\n" + CLEAN, {}, "skip_rows"),
        (CLEAN.partition("\n")[2], {"target": -1}, "Add a header"),
        (CLEAN, {"features": ["size", "kind"]}, "both in"),
        (CLEAN.replace("a", "é"), {"encode": "latin-1"}, "encoding"),
        (CLEAN, {"name": "data.parquet"}, "cannot be read"),
        (CLEAN.replace("2,a", '2,"a').replace("25,a", '25,a"'), {}, "row 1, has a quoted cell"),
        (CLEAN, {"features": ["size", "SIZE"]}, "a column of its own"),
        (CLEAN, {"name": "data.xlsx"}, "'.csv'"),
        ("", {}, "needs a header"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_place(text, options, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        read(text, **options)


def test_a_blank_row_in_a_single_column_is_a_missing_value():
    Path("x.csv").write_text("x\n1\n\n3\n\n")
    with pytest.raises(ValueError, match="row 2, column 'x' has an empty cell"):
        datasets.read_table(Path("x.csv")).numbers(["x"])


def test_parquet_and_npy_keep_every_digit(rng):
    values = rng.normal(size=(5, 3))
    np.save("plain.npy", values)
    np.save("named.npy", np.rec.fromarrays(values.T, names="a,b,y"))
    with duckdb.connect() as database:
        columns = dict(zip("aby", values.T.copy(), strict=True))
        database.register("arrays", {**columns, "__index_level_0__": np.arange(5)})
        database.table("arrays").write_parquet("table.parquet")
    for path, target in [("plain.npy", -1), ("named.npy", "y"), ("table.parquet", "Y")]:
        X, y, _ = File(source="file", path=path, task="regression", target=target)._table()
        np.testing.assert_array_equal(np.column_stack([X, y]), values)


def test_predict_matches_columns_by_name_and_keeps_formulas_text():
    labels = np.repeat(["=1+1", "-1", "@A1"], 20)
    rows = list(zip(range(60), 1.7e9 + np.arange(60), np.arange(60) % 2, labels, strict=True))
    Path("data.csv").write_text(
        "id,time,odd,y\n" + "".join(f"{','.join(map(str, row))}\n" for row in rows)
    )
    config = CONFIG.replace("npz", "csv").replace("dim = 1", "dim = 3")
    config = config.replace('"regression"', '"classification"\nfeatures = ["time", "odd"]')
    assert train(config).exit_code == 0
    assert dk.load("out/model.safetensors").columns == ("time", "odd")

    Path("new.tsv").write_text(
        "ODD\tnote\tTime\n0\tx\t1700000050\n1\t\t1700000005\n0\ty\t1700000030\n"
    )
    assert run("predict", "out/model.safetensors", "new.tsv", "--out", "y.csv").exit_code == 0
    written = list(csv.reader(Path("y.csv").read_text().splitlines()))
    assert written == [["prediction"], ["'@A1"], ["'=1+1"], ["-1"]]

    Path("gap.csv").write_text("time,odd\n1,0\n,\n3,1\n")
    assert "row 2" in run("predict", "out/model.safetensors", "gap.csv", "--out", "z.csv").output
    Path("short.csv").write_text("time,even\n1,2\n")
    result = run("predict", "out/model.safetensors", "short.csv", "--out", "z.csv")
    assert (result.exit_code, "no column 'odd'" in result.output) == (2, True)
    result = run("predict", "out/model.safetensors", "data.csv", "--out", "data.csv", "--overwrite")
    assert "is an input" in result.output


def write_parquet(select):
    with duckdb.connect() as database:
        database.sql(f"{select} FROM range(4) AS rows(i)").write_parquet("data.parquet")


@pytest.mark.parametrize("last", ["notes", ""])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "row", ["1,400,3,a,", "1,3,a,,", "1,3,a,,,,,", "1,3,a,x,y,z", "1,3,a", "1"]
)
def test_a_ragged_row_is_refused_with_its_line(last, separator, row):
    text = f"Title\n\narea,rooms,kind,{last}\n9,2,b,\n\n{row}\n8,1,a,\n".replace(",", separator)
    with pytest.raises(ValueError, match=r"line 6, has (more cells than|only . of) the header's 4"):
        read(text, skip_rows=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,kind\n1,2,a\n3,b\n", "line 3, has only 2 of the header's 3 cells"),
        ("a,b,kind\n1,2,a\n3,b", "line 3, has only 2"),
        ("a;b;kind\n1;a\n3;b\n", "line 2, has only 2"),
        ("a, m;b, kg;kind\n1;2;a\n3;b\n4;5;a\n", "line 3, has only 2"),
        ("area,rooms,kind,notes\n1,400,3,a,\n", "line 2, has more cells"),
        ("area,rooms,kind,\n1,400,3,a,\n2,100,4,b,\n", "line 2, has more cells"),
        ("a,kind\n1,a\n2,b,\n", "line 3, has more cells"),
        ('"a"\t"kind"\n"r1"\t1\t"a"\n"r2"\t2\t"b"\n', "line 2, has more cells.*row name"),
        ('"a\nin m",b,kind\n1,2,"x\ny"\n\n3,b\n', "line 6, has only 2"),
        ('"a\nin m",b,kind\n1,2,"x\ny"\n\n3,4,5,6,7,b\n', "line 6, has more cells"),
        ('"a\nin m",b,kind\r\n1,2,"x\ny"\r\n\r\n3,,b\r\n', "line 6, data row 2, column 'b'"),
        pytest.param("a,kind,\n" + "1,a,\n" * 30_000 + "1,4,b,\n", "line 30002,", id="far down"),
        ('a,kind\n1,a\n2,"b\n3,a\n', "line 3, has a quote"),
        ('a,kind\n1,a\n"2,b\n3,a\n', "line 3, has a quote"),
        ('a,kind\n1,"a"\n"2,b\n3,a\n', "line 3, has a quote"),
        ('a,kind\n1,a\n2,b,"\n3,a\n', "line 3, has a quote"),
        ('a,kind\n1,a\n2,b,"', "line 3, has a quote"),
        ('a,kind\n1,a\n2,"b"c\n3,a\n', "line 3, has a quote"),
        ('"a,kind\n1,a\n', "line 1, has a quote"),
    ],
)
def test_the_line_is_the_files_own(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN.replace("\n", ",\n").replace("kind,", "kind"), {}),
        (CLEAN.replace("\n", ",\n").replace("kind,", "kind,notes"), {}),
        (CLEAN.replace(",", " "), {"separator": " ", "name": "data.txt"}),
        (CLEAN.replace(",", "\t"), {"separator": "tab"}),
        (CLEAN, {"separator": ",", "name": "data.tsv"}),
        (CLEAN.replace("-", "\u2212"), {}),
        ('size,weight,kind\n"1,5",2,a\n-3,400,b\n5,"6,25",a\n7,8,b\n', {"decimal": ","}),
    ],
)
def test_separators_and_empty_columns(text, options):
    X, y, columns = read(text, **options)
    assert (X.tolist(), y.tolist(), columns) == (NUMBERS, list("abab"), ("size", "weight"))


@pytest.mark.parametrize(
    ("name", "separator"), [("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", "\t"), ("a.txt", "|")]
)
def test_commas_in_names_and_numbers_split_nothing(name, separator):
    text = "len, m;mass, kg\n1,5;2,5\n3,5;4,5\n".replace(";", separator)
    X, y, columns = read(text, name, task="regression", target="mass, kg", decimal=",")
    assert (X.tolist(), y.tolist(), columns) == ([[1.5], [3.5]], [2.5, 4.5], ("len, m",))


def test_another_separator_in_a_name_splits_nothing():
    assert read('P(a|b),kind\n"0,5",a\n', decimal=",")[0].tolist() == [[0.5]]


def test_a_comma_between_digits_has_two_readings():
    text = 'price,kind\n950,a\n"1,234",b\n"12,500",a\n'
    with pytest.raises(
        ValueError, match=r'line 3.*1234, .*thousands = ",".*1\.234, .*decimal = ","'
    ):
        read(text)
    assert read(text, thousands=",")[0].ravel().tolist() == [950, 1234, 12500]
    assert read(text, decimal=",")[0].ravel().tolist() == [950, 1.234, 12.5]
    with pytest.raises(ValueError, match="are both"):
        read(text, thousands=".")


@pytest.mark.parametrize(
    ("cell", "decimal", "thousands"),
    [
        ("-1,234,567.5", ".", ","),
        ("-1.234.567,5", ",", "."),
        ("-1 234\u202f567,5", ",", " "),
        ("-1'234\u2019567.5", ".", "'"),
    ],
)
def test_thousands(cell, decimal, thousands):
    X, _, _ = read(f"x;kind\n{cell};a\n1000;b\n", decimal=decimal, thousands=thousands)
    assert X.ravel().tolist() == [-1234567.5, 1000]


@pytest.mark.parametrize("cell", ["1,23", "1,2345", "1234,567", "0,123", ",123", "1.234,567"])
def test_other_groupings_are_refused(cell):
    with pytest.raises(ValueError, match=r"line 2.*groups of three"):
        read(f"x;kind\n{cell};a\n", thousands=",")


@pytest.mark.parametrize(
    "label",
    ["?", "<NA>", "NaT", ".", "\\N", "#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "#¡VALOR!", "#NV"],
)
def test_markers_of_missing_labels(label):
    with pytest.raises(ValueError, match=r"line 5, data row 4.*missing label"):
        read(CLEAN.replace("8,b", f"8,{label}"))


@pytest.mark.parametrize("label", ["café\u00a0noir", "cafe\u0301 noir"])
def test_labels_that_look_the_same_are_refused(label):
    with pytest.raises(ValueError, match=r"line 3.*line 2.*same label"):
        read(f"x,kind\n1,café noir\n2,{label}\n")


def test_names_that_resemble_markers_are_classes():
    labels = ["None", "unknown", "-", "+", "Nat", "NAT", "#1", "#yes!", "inf", "01", "2"]
    labels += ["12345678901234567890", "12345678901234567891"]
    assert read("x,kind\n" + "".join(f"1,{label}\n" for label in labels))[1].tolist() == labels


@pytest.mark.parametrize("ending", ["csv", "npy", "npz", "parquet"])
@pytest.mark.parametrize(
    ("label", "message"),
    [(label, "missing label") for label in ("?", "None")]
    + [(label, "same label spelled '1'") for label in ("1.0", "01", "1e0")],
)
def test_labels_are_checked_in_every_kind_of_file(ending, label, message):
    labels = ["0", "1", label, label]
    Path("data.csv").write_text("X,y\n" + "".join(f"1,{label}\n" for label in labels))
    np.save("data.npy", np.rec.fromarrays([np.arange(4), labels], names="X,y"))
    np.savez("data.npz", X=np.arange(4), y=labels)
    write_parquet(f"SELECT i, {labels}[i + 1] AS y")
    with pytest.raises(ValueError, match=message):
        File(source="file", path=f"data.{ending}", task="classification").load(0)


@pytest.mark.parametrize("name", ["", '""', "Unnamed: 0", "Unnamed: 0.1", "__index_level_0__"])
def test_row_names_are_features_only_on_request(name):
    text = f"{name},size,kind\n0,1.5,a\n1,2.5,b\n"
    assert read(text)[2] == ("size",)
    assert read(text, features=[name.strip('"'), "size"])[0].tolist() == [[0, 1.5], [1, 2.5]]


def test_row_names_of_several_generations():
    assert read(",Unnamed: 0.1,Unnamed: 0,size,kind\nFiat,0,0,1.5,a\n")[2] == ("size",)


def test_booleans_are_zero_and_one():
    write_parquet("SELECT i % 2 = 1 AS odd, i > 1 AS y")
    X, y, _ = File(source="file", path="data.parquet", task="regression")._table()
    assert (X.ravel().tolist(), y.tolist()) == ([0, 1, 0, 1], [0, 0, 1, 1])
    _, y, _ = File(source="file", path="data.parquet", task="classification")._table()
    assert y.tolist() == ["false", "false", "true", "true"]
    assert read("odd,kind\nTrue,a\nFALSE,b\n1,a\n")[0].ravel().tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="line 3, data row 2, column 'x' has 'TRUE'"):
        read("x,kind\n2.5,a\nTRUE,b\n")
    with pytest.raises(ValueError, match="line 3, data row 2, column 'x' has an empty cell"):
        read("x,kind\nTRUE,a\n,b\n")


def test_predict_takes_the_options_and_refuses_ragged_rows(monkeypatch):
    model = dk.Predictor(
        jnp.sum, Scaler.from_data(np.ones((1, 2)), "none"), columns=("Unnamed: 0", "area")
    )
    monkeypatch.setattr("deepkernel.cli.commands.load", lambda path: model)
    Path("new.csv").write_text("Unnamed: 0~area\n1~1,400\n\n2~950\n")
    run("predict", "model", "new.csv", "--out", "y.npy", "--separator", "~", "--thousands", ",")
    assert np.load("y.npy").tolist() == [1401, 952]
    Path("new.csv").write_text("Unnamed: 0,area,notes\n0,950,\n1,1,400,\n")
    result = run("predict", "model", "new.csv", "--out", "z.npy")
    assert (result.exit_code, "line 3, has more cells" in result.output) == (2, True)
